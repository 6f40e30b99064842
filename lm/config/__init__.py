"""The one way from words to typed configs.

`command` reads the flags, `overrides` the words, `experiment` and `groups` the files. `precedence` says which setting
beats which, `expand` crosses the axes, and `compose` types each job's config.
"""

from pathlib import Path


def bundled(name: str) -> Path:
    """conf or experiments: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
