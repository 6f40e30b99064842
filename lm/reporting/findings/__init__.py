"""From differences to verdicts and speed-ups."""
