# Question: how soon can a laptop reach 2.12 bits per byte on tiny Shakespeare, which is nanoGPT's result on an A100?
# Cost: one run of 900,000 tokens.
# Its settings were chosen on the last 5% of the training part.
defaults:
  - override /model: swift
  - override /data: tinyshakespeare
model:
  n_layers: 3
  qk_norm: true
tokenizer:
  vocab_size: 1024
train:
  tokens: 900000
  eval_every: 1000
