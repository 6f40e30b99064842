# Writes in the run's folder, unless save_dir is set.
tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  name: tensorboard
