"""Which text is for training, and which for validation."""
