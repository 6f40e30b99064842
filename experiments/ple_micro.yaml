# Question: does PLE's gain at tiny hold at micro, also against a wider feed-forward of equal parameters?
# Cost: 9 runs of micro, of 100 steps each.
defaults:
  - override /model: micro
model:
  dropout: 0
train:
  steps: 100
  eval_every: 100
ablation:
  arms:
    "off": {model.ple: false}
    both: {model.ple: true}
    wide_ff: {model.ple: false, model.d_ff: "${d_ff_matching_ple:}"}
hydra:
  sweeper:
    params:
      seed: 0,1,2
