"""The steps of training, and what happens between them."""
