# Question: does PLE help, which of its two inputs does the work, and would the same parameters do as well in a wider
# feed-forward?
# Cost: 15 runs of tiny, of 240 steps each.
defaults:
  - override /model: tiny
model:
  dropout: 0
train:
  steps: 240
  batch_size: 8
  eval_every: 80
ablation:
  arms:
    "off": {model.ple: false}
    table: {model.ple: true, model.ple_source: table}
    projection: {model.ple: true, model.ple_source: projection}
    both: {model.ple: true, model.ple_source: both}
    wide_ff: {model.ple: false, model.d_ff: "${d_ff_matching_ple:}"}
hydra:
  sweeper:
    params:
      seed: 0,1,2
