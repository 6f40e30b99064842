# @package _global_
# For tens of millions of tokens, on a GPU.
model:
  arch: llama
  n_layers: 8
  d_model: 384
  n_heads: 6
  d_ff: null
  context: 1024
  ple: false
tokenizer:
  vocab_size: 12288
