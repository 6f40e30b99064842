# Question: which published remedies help a model that sees its text 4 times, or 16 times?
# Cost: 36 runs of swift, on 20,000 tokens.
defaults:
  - override /model: swift
data:
  max_tokens: 20000
  fresh_part: 0  # swift's rules follow from this, so it is scored on a part of the training text
tokenizer:
  vocab_size: 2048
model:
  dropout: 0.1
ideas:
  bigram_rows:
    dropout: 0.9
optim:
  weight_decay: 0.5
train:
  batch_size: 4
  eval_every: 1000
run:
  jobs: auto
ablation:
  by: train.epochs
  arms:
    baseline: {}
    more_decay: {optim.weight_decay: 2.0}
    more_dropout: {model.dropout: 0.3}
    input_noise: {ideas.input_noise.rate: 0.15}
    weight_average: {ideas.weight_average: true}
    two_members: {model.members: 2}
hydra:
  sweeper:
    params:
      train.epochs: 4,16
      seed: 0,1,2
