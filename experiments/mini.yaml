# Question: do PLE, qk-norm and dropout help mini, at 8 passes over this text?
# Cost: 12 minutes for a trend from scaled-down copies. A verdict needs '~ablation.minutes', and a GPU.
defaults:
  - override /model: mini
model:
  dropout: 0
train:
  epochs: 8
ablation:
  minutes: 12
  arms:
    baseline: {}
    ple: {model.ple: true}
    qk_norm: {model.qk_norm: true}
    dropout: {model.dropout: 0.1}
