# @package _global_
# For a few million tokens.
model:
  arch: llama
  n_layers: 6
  d_model: 256
  n_heads: 4
  d_ff: null
  context: 512
  ple: false
tokenizer:
  vocab_size: 4096
