# Question: does qk-norm widen the range of learning rates that work?
# Cost: 24 runs of tiny, of 240 steps each.
defaults:
  - override /model: tiny
model:
  dropout: 0
train:
  steps: 240
  batch_size: 8
  eval_every: 120
ablation:
  tuned: [optim.lr]
hydra:
  sweeper:
    params:
      model.qk_norm: false,true
      optim.lr: 0.01,0.03,0.1,0.3
      seed: 0,1,2
