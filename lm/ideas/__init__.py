"""Applying ideas to a model. `examine` checks them first, and `library` has lm's own."""
