# Question: what is each published idea worth on this text? Add plugins=FILE, and your own ideas join in.
# Cost: 54 runs of tiny, of about 160 steps each. Leave the machine idle at first, while the steps are timed.
defaults:
  - override /model: tiny
model:
  dropout: 0
train:
  steps: 160
  batch_size: 8
  eval_every: 160
run:
  jobs: auto
ablation:
  ladder: [0.5, 1, 2]
  own_ideas: true
  arms:
    baseline: {}
    ple: {model.ple: true}
    qk_norm: {model.qk_norm: true}
    bigram: {ideas.bigram: true}
    bigram_rows: {ideas.bigram_rows: true}
    embedding_shortcut: {ideas.embedding_shortcut: true}
    gated_attention: {ideas.gated_attention: true}
    key_offset: {ideas.key_offset: true}
    mixture_of_experts: {ideas.mixture_of_experts: true}
    relu_squared: {ideas.relu_squared: true}
    short_conv: {ideas.short_conv: true}
    softcap: {ideas.softcap: true}
    untied_head: {ideas.untied_head: true}
    value_embeddings: {ideas.value_embeddings: true}
    value_residual: {ideas.value_residual: true}
    zero_init: {ideas.zero_init: true}
hydra:
  sweeper:
    params:
      seed: 0,1,2
