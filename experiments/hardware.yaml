# Question: does a GPU reach the CPU's loss, and how much sooner? Devices that are not there are skipped.
# Cost: 3 runs of tiny on each device, of 240 steps each.
defaults:
  - override /model: tiny
model:
  dropout: 0  # each kind of device draws other masks
train:
  steps: 240
  batch_size: 8
  eval_every: 80
hydra:
  sweeper:
    params:
      hardware: cpu,gpu,mps
      seed: 0,1,2
