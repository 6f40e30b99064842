"""Reading a run's config.yaml as it was meant, whatever has changed since: lm's defaults, or the project's place."""

import copy
import functools
import glob
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from lm.keys import Kind, flatten
from lm.privacy import without_credentials
from lm.schema import PATH_KEYS, keys_of


@functools.cache
def defaults_by_version() -> dict[int, dict[str, Any]]:
    return yaml.safe_load(Path(__file__).with_name("stored_defaults.yaml").read_bytes())


def was_written_by_lm(config: Mapping[str, Any]) -> bool:
    """No one writes every key by hand."""
    return flatten(config).keys() >= defaults_by_version()[1].keys()


def as_stored(config: Mapping[str, Any]) -> dict[str, Any]:
    """Add every key that it lacks, and hide any credential that an earlier lm wrote into it."""
    filled = copy.deepcopy(dict(config))
    for defaults in defaults_by_version().values():
        for key, value in defaults.items():
            section, _, name = key.rpartition(".")
            table = filled.setdefault(section, {}) if section else filled
            if isinstance(table, dict):
                table.setdefault(name, copy.copy(value))
    return _changed(filled, keys_of(Kind.SECRET), without_credentials)


def following_its_run(config: dict[str, Any], first_place: Callable[[], str | None], place: Path) -> dict[str, Any]:
    """A file that is gone may have moved along with the run."""

    def located(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(located, path))
        if not (isinstance(path, str) and path.startswith("/")) or _exists(path) or not (origin := first_place()):
            return path
        moved = os.path.normpath(place.absolute() / os.path.relpath(path, origin))
        return moved if _exists(moved) else path

    return _changed(config, (*PATH_KEYS, "plugins", "run.root"), located)


def _changed(config: dict[str, Any], keys: tuple[str, ...], change: Callable[[Any], Any]) -> dict[str, Any]:
    for key in keys:
        section, _, name = key.rpartition(".")
        table = config.get(section) if section else config
        if isinstance(table, dict) and name in table:
            table[name] = change(table[name])
    return config


def _exists(path: str) -> bool:
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH110, PTH207
