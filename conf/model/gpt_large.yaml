# @package _global_
# The GPT-2 family, large. train.recompute=true saves memory.
model:
  arch: gpt2
  n_layers: 24
  d_model: 1024
  n_heads: 16
  d_ff: null
  context: 2048
  ple: false
tokenizer:
  vocab_size: 32000
