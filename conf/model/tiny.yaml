# @package _global_
# For sweeps on a laptop.
model:
  arch: llama
  n_layers: 2
  d_model: 128
  n_heads: 4
  d_ff: null
  context: 128
  ple: false
tokenizer:
  vocab_size: 4096
