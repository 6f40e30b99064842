"""The one way from a command's overrides to its sweep. `expand` shows the order."""

from pathlib import Path


def bundled(name: str) -> Path:
    """The folder conf or experiments, which is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
