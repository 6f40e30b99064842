"""Which folder a sweep belongs in."""
