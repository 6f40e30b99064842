# Question: which of seven candidates earn a place in swift? Every arm leaves one out, and the last leaves out all.
# Cost: 27 runs of a narrower swift, of 580,000 tokens each.
defaults:
  - override /model: swift
model:
  d_model: 64
  n_heads: 2
  d_ff: 128
  qk_norm: true
ideas:
  embedding_shortcut: true
  key_offset: true
train:
  tokens: 580000
  eval_every: 1000
run:
  jobs: auto
ablation:
  arms:
    all: {}
    no_bigram_rows: {ideas.bigram_rows: false}
    no_embedding_shortcut: {ideas.embedding_shortcut: false}
    no_key_offset: {ideas.key_offset: false}
    no_short_conv: {ideas.short_conv: false}
    no_untied_head: {ideas.untied_head: false}
    no_value_embeddings: {ideas.value_embeddings: false}
    no_qk_norm: {model.qk_norm: false}
    shape_alone: [~ideas, model.qk_norm=false]
hydra:
  sweeper:
    params:
      seed: 0,1,2
