"""From a sweep of runs to a verdict."""
