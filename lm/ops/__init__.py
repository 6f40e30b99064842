"""Fast paths, each tested against its plain formula."""

IGNORE = -1  # a target that the loss leaves out; here, so that batches can be made without importing torch
