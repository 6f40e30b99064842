"""What a model gives away of its training text."""
