# Every key and its default is in the schema (lm/config/schema.py). The files here hold only differences.
defaults:
  - schema
  - model: micro
  - model/arch: null  # the preset's own
  - data: sotu
  - optim: muon
  - hardware: auto
  - _self_
