# @package _global_
# micro with per-layer embeddings, and nothing else changed.
defaults:
  - micro
  - _self_
model:
  ple: true
