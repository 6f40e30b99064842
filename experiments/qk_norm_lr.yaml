# Question: does qk-norm widen the range of learning rates that work?
# Cost: 24 runs of tiny, about 15 minutes on 2 cores.
defaults:
  - override /model: tiny
model:
  dropout: 0
ablation:
  tuned: [optim.lr]
hydra:
  sweeper:
    params:
      model.qk_norm: false,true
      optim.lr: 0.0025,0.01,0.04,0.16
      seed: 0,1,2
