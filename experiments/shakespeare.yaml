# Question: can a laptop reach 2.12 bits per byte on tiny Shakespeare, which is nanoGPT's result on an A100?
# Cost: one run of 1,500 steps.
# Its settings were chosen on the last 5% of the training part.
defaults:
  - override /data: tinyshakespeare
model:
  n_layers: 4
  n_heads: 4
  d_model: 128
  context: 128
  qk_norm: true
  ple: true
  dropout: 0
tokenizer:
  vocab_size: 1024
optim:
  lr: 0.01
  momentum: 0.85
  betas: [0.9, 0.95]
  weight_decay: 0.3
train:
  steps: 1500
  batch_size: 8
