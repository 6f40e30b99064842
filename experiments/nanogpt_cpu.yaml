# Question: do we reproduce nanoGPT's published CPU result on tiny Shakespeare, a loss of 1.88 per character?
# Cost: one run of 2,000 steps.
defaults:
  - override /data: tinyshakespeare
  - override /optim: adamw
model:
  arch: gpt2
  n_layers: 4
  n_heads: 4
  d_model: 128
  context: 64
  dropout: 0
  bias: false
tokenizer:
  type: char  # 324 tokens: the 65 characters, 256 bytes to fall back on, and 3 control tokens
loss:
  z_loss: 0
optim:
  lr: 0.001
  betas: [0.9, 0.99]
  warmup: 100
  schedule: cosine
  final_lr_ratio: 0.1
train:
  steps: 2000
  batch_size: 12
  log_every: 50
