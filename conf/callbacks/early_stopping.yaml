# Stop when three validations in a row bring no better score.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: val/score
  mode: min
  patience: 3
