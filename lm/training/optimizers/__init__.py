"""The optimizers, and the schedule of their rate."""
