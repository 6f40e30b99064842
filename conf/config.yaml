# Each group's default option. Every key and its default is in the schema (lm/schema.py), and the files here
# hold only differences.
defaults:
  - model: micro
  - model/arch: null  # the preset's own
  - data: sotu
  - optim: muon
  - hardware: auto
  - callbacks: null
  - loggers: null
