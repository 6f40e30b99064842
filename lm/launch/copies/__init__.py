"""ablation.minutes: answering from scaled-down copies of a sweep that would take too long."""
