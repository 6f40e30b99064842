# Writes in the run's folder, unless save_dir is set.
csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  name: csv
