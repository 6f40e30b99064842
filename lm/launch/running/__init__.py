"""Carrying out jobs: processes, launchers, signals and progress."""
