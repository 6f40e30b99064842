"""From scores to differences, intervals and p-values."""
