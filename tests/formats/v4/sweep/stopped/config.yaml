model:
  arch: llama
  n_layers: 1
  d_model: 8
  n_heads: 2
  d_ff: 8
  context: 8
  activation: null
  bias: null
  dropout: 0.1
  attn_dropout: null
  qk_norm: false
  ple: false
  d_ple: 2
  ple_source: both
  doc_mask: false
  n_kv_heads: null
  head_dim: null
  rope_base: 10000.0
  norm_eps: null
  tied_head: true
  first_vocab_size: null
data:
  path: /srv/project/text.txt
  sha256: null
  text_field: null
  encoding: utf-8
  val_path: null
  val_fraction: null
  split: auto
  max_tokens: null
  template: null
  quotes: null
  hold_out_by: null
tokenizer:
  type: bpe
  vocab_size: 310
  symbols: []
  path: null
  add_roles: true
loss:
  z_loss: 0.0001
  chunk_tokens: null
  ignore_symbols: []
  ignore_roles: []
optim:
  name: muon
  lr: 0.03
  adamw_lr_ratio: 0.6
  momentum: 0.75
  betas:
  - 0.75
  - 0.95
  weight_decay: 0.1
  clip: 1.0
  warmup: 1
  schedule: wsd
  decay_fraction: 0.8
  final_lr_ratio: 0.0
  options: {}
hardware:
  device: cpu
  devices: 1
  nodes: 1
  precision: fp32
  compile: auto
  threads: null
train:
  steps: 4
  epochs: null
  tokens: null
  flops: null
  minutes: null
  tokens_per_parameter: null
  batch_size: 4
  batch_order: 0
  micro_batch_size: null
  recompute: false
  log_every: 10
  eval_every: 2
  save_every: null
  save_minutes: 3.0
  init_from: null
run:
  root: .
  name: sweep
  resume: null
  extend: null
  dry: false
  jobs: 1
wandb:
  mode: disabled
  project: lm
  entity: null
  samples: false
plugins: []
ideas:
  gated_attention: {}
callbacks: {}
loggers: {}
seed: 0
