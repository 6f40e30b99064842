"""`lm import`: from another program's files to a model folder."""
