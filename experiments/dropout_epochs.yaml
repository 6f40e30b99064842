# Question: from how many passes over a small text does dropout pay?
# Cost: 24 runs of tiny, on 50,000 tokens.
defaults:
  - override /model: tiny
data:
  max_tokens: 50000
train:
  batch_size: 8
hydra:
  sweeper:
    params:
      model.dropout: 0,0.1
      train.epochs: 1,2,4,8
      seed: 0,1,2
