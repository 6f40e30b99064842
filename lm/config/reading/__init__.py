"""From the words of a command, and the files that they name, to settings."""
