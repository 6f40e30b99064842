# @package _global_
# mini with per-layer embeddings, and nothing else changed.
defaults:
  - mini
  - _self_
model:
  ple: true
