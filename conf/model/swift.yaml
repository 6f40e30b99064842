# @package _global_
# The quick way to a good model: narrow, with ideas that add almost no arithmetic, and learning rates of its own.
model:
  arch: llama
  n_layers: 2
  d_model: 96
  n_heads: 3
  d_ff: 192
  context: 128
  ple: false
  qk_norm: false
  dropout: ${by_passes:0@1,0.1@4,0.2@16}
ideas:
  bigram_rows:
    dropout: ${by_passes:0@1,0.5@2,0.8@4,0.95@16}
  short_conv: true
  untied_head: true
  value_embeddings: true
tokenizer:
  vocab_size: 4096
optim:
  lr: 0.012
  adamw_lr_ratio: 1.5
  momentum: 0.85
  betas: [0.8, 0.995]
  weight_decay: ${by_passes:0.05@1,0.3@4,1.5@16}
train:
  tokens: 1146880  # as many as the default 560 steps of micro
  batch_size: 8
