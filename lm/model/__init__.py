"""The decoder. It depends on torch alone."""
