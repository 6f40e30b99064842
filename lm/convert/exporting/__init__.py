"""`lm export`: from a model folder to another program's files."""
