"""From a sweep to finished runs: planning, processes, signals and progress, for one job or for many."""
