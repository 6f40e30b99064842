# Question: do PLE, qk-norm and dropout help mini, at 8 passes over this text?
# Cost: 30 minutes for a trend from proxy runs. A verdict needs ablation.minutes=null, and a GPU.
defaults:
  - override /model: mini
model:
  dropout: 0
train:
  epochs: 8
ablation:
  minutes: 30
  arms:
    baseline: {}
    ple: {model.ple: true}
    qk_norm: {model.qk_norm: true}
    dropout: {model.dropout: 0.1}
