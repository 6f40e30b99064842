# Question: does PLE's gain survive many passes over little text?
# Cost: 9 runs of tiny, of 8 passes over 50,000 tokens each.
defaults:
  - override /model: tiny
model:
  dropout: 0
data:
  max_tokens: 50000
train:
  epochs: 8
  batch_size: 8
ablation:
  arms:
    "off": {model.ple: false}
    both: {model.ple: true}
    wide_ff: {model.ple: false, model.d_ff: "${d_ff_matching_ple:}"}
hydra:
  sweeper:
    params:
      seed: 0,1,2
