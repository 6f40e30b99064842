# Question: is PLE worth it at equal time, and at a quarter of the budget and four times it?
# Cost: 18 runs of tiny, which train for 8 minutes in all. Leave the machine idle at first, while the steps are timed.
defaults:
  - override /model: tiny
model:
  dropout: 0
train:
  batch_size: 8
ablation:
  by: train.minutes
hydra:
  sweeper:
    params:
      model.ple: false,true
      train.minutes: 0.0625,0.25,1
      seed: 0,1,2
