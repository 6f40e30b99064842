# @package _global_
# The GPT-2 family, about the size of GPT-2 itself.
model:
  arch: gpt2
  n_layers: 12
  d_model: 768
  n_heads: 12
  d_ff: null
  context: 2048
  ple: false
tokenizer:
  vocab_size: 32000
