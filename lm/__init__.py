"""Train small language models, find out which design choices help, and use the winner."""

__version__ = "0.1.0"
