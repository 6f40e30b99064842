# @package model
# Rotary positions, RMSNorm, SwiGLU, no biases.
arch: llama
