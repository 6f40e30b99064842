# Question: llama.cpp runs PLE only in the gemma family. Does that family learn as well as llama, with and without PLE?
# Cost: 12 runs of tiny, of 120 steps each.
defaults:
  - override /model: tiny
model:
  dropout: 0
train:
  steps: 120
  batch_size: 8
  eval_every: 60
hydra:
  sweeper:
    params:
      model/arch: llama,gemma
      model.ple: false,true
      seed: 0,1,2
