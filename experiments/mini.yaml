# Question: are PLE, qk-norm and dropout likely to help mini, at 8 passes over this text?
# Cost: 12 minutes for scaled-down copies. With '~ablation.minutes' it is the real sweep, which needs a GPU.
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
