"""From the settings of one run to its typed config."""
