# @package _global_
# The GPT-2 family, small.
model:
  arch: gpt2
  n_layers: 6
  d_model: 512
  n_heads: 8
  d_ff: null
  context: 1024
  ple: false
tokenizer:
  vocab_size: 32000
