# @package _global_
# The best recipe that lm knows. lm/config/auto.py fits the keys marked * to the text and the budget.
# Until then, round_up keeps their values valid beside whatever the user has set.
model:
  arch: llama
  n_layers: 2  # *
  d_model: ${round_up:64,2,${model.n_heads}}  # *
  n_heads: ${round_up:1,${model.n_kv_heads}}  # *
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
  batch_size: ${round_up:32,${hardware.devices},${hardware.nodes}}  # *
  eval_every: null  # *
