# @package _global_
# swift's ideas in a model for a GPU and a few million tokens. Its settings are scaled from swift's, and not tuned.
defaults:
  - swift
  - _self_
model:
  n_layers: 6
  d_model: 384
  n_heads: 6
  d_ff: null
  context: 512
  qk_norm: true
tokenizer:
  vocab_size: 8192
ideas:
  bigram_rows:
    rows_per_token: 10
  untied_head:
    lr: 0.004
train:
  tokens: 8000000
