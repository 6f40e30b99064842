"""What only a trial can settle: the time of a step, the best rate, and how long a plan would take."""
