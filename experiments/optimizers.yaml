# Question: does Muon beat AdamW, each at its best learning rate?
# Cost: 18 runs of tiny, of 240 steps each.
defaults:
  - override /model: tiny
model:
  dropout: 0
train:
  steps: 240
  batch_size: 8
  eval_every: 80
ablation:
  tuned: [optim.lr]
  arms:
    adamw: [optim=adamw, "optim.lr=0.001,0.002,0.004"]
    muon: [optim=muon, "optim.lr=0.015,0.03,0.06"]
hydra:
  sweeper:
    params:
      seed: 0,1,2
