# Question: do PLE, qk-norm and dropout help a model of 2.1 million parameters, at 8 passes over 2.3 MB of speeches?
# Cost: 12 runs, of 8 passes over 540,000 tokens each.
defaults:
  - override /model: tiny
model:
  n_layers: 3
  d_model: 192
  n_heads: 3
  context: 256
  dropout: 0
data:
  max_tokens: 540000
train:
  epochs: 8
  batch_size: 8
hardware:
  precision: bf16
run:
  jobs: auto
ablation:
  arms:
    baseline: {}
    ple: {model.ple: true}
    qk_norm: {model.qk_norm: true}
    dropout: {model.dropout: 0.1}
hydra:
  sweeper:
    params:
      seed: 0,1,2
