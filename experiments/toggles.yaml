# Question: do per-layer embeddings, qk-norm and dropout help, alone and together?
# Cost: 24 runs of tiny, of 240 steps each.
defaults:
  - override /model: tiny
train:
  steps: 240
  batch_size: 8
  eval_every: 80
hydra:
  sweeper:
    params:
      model.ple: false,true
      model.qk_norm: false,true
      model.dropout: 0,0.1
      seed: 0,1,2
