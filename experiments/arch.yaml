# Question: at one width and depth, does the llama family beat the GPT-2 family, each at its best learning rate?
# Cost: 18 runs of tiny, about 10 minutes on 2 cores.
defaults:
  - override /model: tiny
model:
  dropout: 0
ablation:
  tuned: [optim.lr]
hydra:
  sweeper:
    params:
      model/arch: gpt2,llama
      optim.lr: 0.005,0.01,0.02
      seed: 0,1,2
