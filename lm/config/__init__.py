"""Turning a command's overrides into a sweep. Start reading at `expand`."""

from pathlib import Path


def bundled(name: str) -> Path:
    """Find lm's conf or experiments folder. It is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
