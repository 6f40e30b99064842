# Confirms the report beside this file, with the settings of the runs below. Each report rewrites it.
run:
  name: searched_confirm
ablation:
  ladder:
  - 2.0
  score: confidence
  runs:
  - run: qk_norm_false-seed0-805dbd6beb14
    levels:
      model.qk_norm: false
    plugins:
    - measure.py
  - run: qk_norm_true-seed0-468186a4565f
    levels:
      model.qk_norm: true
    plugins:
    - measure.py
hydra:
  sweeper:
    params:
      seed: range(2,5)
