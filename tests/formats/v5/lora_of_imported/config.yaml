model:
  arch: transformers
  n_layers: 1
  d_model: 8
  n_heads: 2
  d_ff: 8
  context: 16
  activation: swiglu
  bias: false
  dropout: 0.0
  attn_dropout: null
  qk_norm: false
  ple: false
  d_ple: 64
  ple_source: both
  doc_mask: false
  n_kv_heads: null
  head_dim: null
  rope_base: 10000.0
  norm_eps: null
  tied_head: true
  memory: null
  members: 1
  first_vocab_size: null
  pretrained_context: 16
  published: '{"config": {"architectures": ["Qwen2ForCausalLM"], "attention_dropout":
    0.0, "bos_token_id": null, "dtype": "float32", "eos_token_id": 0, "hidden_act":
    "silu", "hidden_size": 8, "initializer_range": 0.02, "intermediate_size": 8, "layer_types":
    ["full_attention"], "max_position_embeddings": 16, "max_window_layers": 28, "model_type":
    "qwen2", "num_attention_heads": 2, "num_hidden_layers": 1, "num_key_value_heads":
    1, "pad_token_id": null, "rms_norm_eps": 1e-06, "rope_parameters": {"rope_theta":
    10000.0, "rope_type": "default"}, "sliding_window": null, "tie_word_embeddings":
    true, "transformers_version": "5.27.1", "use_cache": true, "use_sliding_window":
    false, "vocab_size": 290}, "plain_head": true, "cacheable": true}'
data:
  path: /srv/project/text.txt
  weights: null
  sha256: null
  text_field: null
  encoding: utf-8
  val_path: null
  val_fraction: null
  split: auto
  max_tokens: null
  thin_to: null
  template: null
  quotes: null
  speaker_field: null
  time_field: null
  channel_field: null
  pattern: null
  gap_minutes: 120.0
  placeholders: true
  mentions: true
  bots: false
  hold_out_by: null
  fresh_part: null
tokenizer:
  type: bpe
  vocab_size: 4096
  symbols: []
  path: null
  add_roles: true
loss:
  z_loss: 0.0001
  sampled_tokens: null
  chunk_tokens: null
  ignore_symbols: []
  ignore_roles: []
optim:
  name: adamw
  lr: 0.05
  adamw_lr_ratio: 0.6
  momentum: 0.75
  betas:
  - 0.9
  - 0.95
  weight_decay: 0.0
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
  threads: 1
train:
  steps: 6
  epochs: null
  tokens: null
  flops: null
  minutes: null
  tokens_per_parameter: null
  batch_size: 2
  batch_order: 1
  micro_batch_size: null
  recompute: false
  log_every: 10
  eval_every: 2
  save_every: null
  save_minutes: 3.0
  init_from: /srv/project/imported
  frozen: false
  lora: 2
run:
  root: scratch
  name: default
  resume: null
  extend: null
  dry: false
  jobs: 1
wandb:
  mode: disabled
  project: lm
  entity: null
  name: null
  notes: null
  tags: []
  samples: false
plugins: []
ideas: {}
callbacks: {}
loggers: {}
seed: 0
