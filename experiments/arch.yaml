# Question: at one width and depth, does the llama family beat the GPT-2 family, each at its best learning rate?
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
hydra:
  sweeper:
    params:
      model/arch: gpt2,llama
      optim.lr: 0.015,0.03,0.06
      seed: 0,1,2
