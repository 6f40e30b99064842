# @package model
# Learned positions, LayerNorm, GELU, biases, attention dropout.
arch: gpt2
