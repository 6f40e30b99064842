"""The report in each form that it takes: the terminal, its files, a notebook and W&B."""
