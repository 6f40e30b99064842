# Question: does PLE help tiny at 8 passes, when both arms have their learning rate, weight decay and dropout tuned?
# Cost: 24 trials and 6 runs of tiny, of 8 passes over 90,000 tokens each.
defaults:
  - override /model: tiny
  - override /hydra/sweeper: optuna
model:
  dropout: 0  # where each search starts, as in the untuned runs of backtest.yaml
data:
  max_tokens: 90000
train:
  epochs: 8
  batch_size: 8
  eval_every: 1000  # at the end alone
run:
  jobs: auto
hydra:
  sweeper:
    n_trials: 12
    params:
      model.ple: false,true
      seed: 0,1,2
      optim.lr: tag(log,interval(3e-3,0.1))
      optim.weight_decay: interval(0,1.5)
      model.dropout: interval(0,0.3)
