# @package model
# Gemma 4: as llama, with a GELU gate and more norms. The one family that llama.cpp can run with PLE.
arch: gemma
