"""Standard tasks, through lm-evaluation-harness."""
