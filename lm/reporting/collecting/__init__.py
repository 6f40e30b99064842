"""From run folders to arms."""
