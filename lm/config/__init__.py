"""From a command line and experiment files to typed configs."""

from pathlib import Path


def bundled(name: str) -> Path:
    """conf or experiments: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def group_options(group: str) -> list[str]:
    return sorted(file.stem for file in (bundled("conf") / group).glob("*.yaml"))
