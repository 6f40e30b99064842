# Question: do proxy runs foresee what these real runs find? `python -m benchmarks.backtest` compares them.
# Cost: 27 runs of tiny, of one pass over 500,000 tokens each.
defaults:
  - override /model: tiny
model:
  dropout: 0
data:
  max_tokens: 500000
train:
  epochs: 1
  batch_size: 8
  eval_every: 1000  # at the end alone
run:
  jobs: auto
ablation:
  arms:
    baseline: {}
    ple: {model.ple: true}
    qk_norm: {model.qk_norm: true}
    dropout: {model.dropout: 0.1}
    weight_decay: {optim.weight_decay: 0.5}
    input_noise: {ideas.input_noise: true}
    relu_squared: {ideas.relu_squared: true}
    short_conv: {ideas.short_conv: true}
    untied_head: {ideas.untied_head: true}
hydra:
  sweeper:
    params:
      seed: 0,1,2
