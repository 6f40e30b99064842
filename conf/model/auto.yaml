# @package _global_
# The best recipe that lm knows. lm/config/composing/auto.py fits the keys marked * to the text and the budget.
model:
  arch: llama
  n_layers: 2  # *
  d_model: 64  # *
  n_heads: 1  # *
  d_ff: 128  # *
  context: 64  # *
  memory: null  # *
  members: 1  # *
  ple: false
  qk_norm: false  # *
  dropout: 0.0  # *
ideas:
  counts: true
  recent: true
  bigram_rows: false  # *
  untied_head: false  # *
tokenizer:
  vocab_size: 4096  # *
loss:
  sampled_tokens: null  # *
optim:
  lr: 0.012
  adamw_lr_ratio: 1.5
  momentum: 0.85
  betas: [0.8, 0.995]
  weight_decay: 0.1  # *
train:
  minutes: 2
  batch_size: 32  # *
  eval_every: null  # *
