"""From a sweep to finished runs. `single_run` and `sweep` show the order."""
