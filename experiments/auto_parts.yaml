# Question: what does each part of model=auto add? Every arm leaves one out, at the same number of tokens.
# Cost: 18 runs, of 600,000 tokens each.
defaults:
  - override /model: auto
train:
  tokens: 600000
run:
  jobs: auto
ablation:
  arms:
    all: {}
    no_counts: {ideas.counts: false}
    no_recent: {ideas.recent: false}
    no_memory: {model.memory: null}
    rare_phrases_kept: {ideas.counts.forget_rare: false}
    network_alone: {ideas.counts: false, ideas.recent: false, model.memory: null}
hydra:
  sweeper:
    params:
      seed: 0,1,2
