"""Applying ideas to a model. `checks` tries them first, and `library` has lm's own."""
