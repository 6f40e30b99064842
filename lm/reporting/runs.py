"""Finding the run folders below a folder, and reading each into memory."""

import math
import os
from collections.abc import Hashable, Iterator
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.runs import metrics
from lm.runs.folder import Failure, Manifest, Result, RunFolder, flatten
from lm.runs.identity import INCIDENTAL

DAMAGE = (OSError, ValueError, TypeError, KeyError, AttributeError)


@dataclass(frozen=True, eq=False)
class Run:
    name: str  # its path, relative to the report's folder
    path: Path
    config: dict[str, Any]  # by dotted key
    manifest: Manifest
    created: datetime
    result: Result | None
    failure: Failure | None

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def diverged(self) -> bool:
        return self.result is None and self.failure is not None and self.failure.diverged

    @property
    def scored(self) -> bool:
        return self.result is not None or self.diverged

    @property
    def score(self) -> float:
        """Final bits per byte. Divergence is infinitely bad."""
        return self.result.val_bpb if self.result else math.inf

    @property
    def text(self) -> str:
        return self.manifest.val_fingerprint

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that make it the arm it is."""
        return {key: value for key, value in self.config.items() if key != "seed" and not key.startswith(INCIDENTAL)}

    def curve(self) -> list[tuple[float, float, float]]:
        """Tokens, seconds and bits per byte at each validation."""
        columns = metrics.TOKENS, metrics.SECONDS, metrics.VAL_BPB
        rows = [row for row in RunFolder(self.path).metrics() if all(row.get(name) is not None for name in columns)]
        points = [(float(row[columns[0]]), float(row[columns[1]]), float(row[columns[2]])) for row in rows]
        return [point for point in points if all(map(math.isfinite, point))]


def read_runs(folder: Path) -> tuple[list[Run], dict[str, str]]:
    """The runs, oldest first, and what is wrong with each folder that cannot be read."""
    runs, damaged = [], {}
    for path in _run_folders(folder):
        name = path.relative_to(folder).as_posix()
        try:
            runs.append(_read_run(name, RunFolder(path)))
        except DAMAGE as error:
            damaged[name] = " ".join(str(error).split())
    return sorted(runs, key=lambda run: (run.created, run.name)), damaged


def hashable(value: Any) -> Hashable:
    """A config value in a form that can be a level."""
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    return value if isinstance(value, bool | int | float | str | None) else str(value)


def _run_folders(folder: Path) -> Iterator[Path]:
    visited = set()
    for parent, children, files in os.walk(folder, followlinks=True):
        path = Path(parent)
        children[:] = sorted(child for child in children if not child.startswith("."))
        if path.resolve() in visited:
            children.clear()
        elif "manifest.json" in files or "result.json" in files:
            children.clear()
            yield path
        visited.add(path.resolve())


def _read_run(name: str, folder: RunFolder) -> Run:
    config = {key: hashable(value) for key, value in flatten(folder.config()).items()}
    if not isinstance(config.get("seed"), int):
        raise UserError(f"{folder.path / 'config.yaml'} has no seed. Restore it, or train again.")
    manifest = folder.manifest()
    texts = manifest.created, manifest.val_fingerprint, manifest.arm or ""
    tables = manifest.choices, manifest.hardware
    if not all(isinstance(text, str) for text in texts) or not all(isinstance(table, dict) for table in tables):
        raise UserError(f"{folder.path / 'manifest.json'} is damaged. Restore it, or train again.")
    created = datetime.fromisoformat(manifest.created)

    result = folder.result() if folder.status() == "finished" else None
    failure = None if result else folder.failure()
    if result and not all(isinstance(value, int | float) for value in astuple(result)):
        raise UserError(f"{folder.path / 'result.json'} holds something other than numbers. Train again.")
    if result and not math.isfinite(result.val_bpb):
        failure = Failure(diverged=True, step=result.steps, message="The final loss is not finite.")
        result = None
    return Run(name, folder.path, config, manifest, created.replace(tzinfo=created.tzinfo or UTC), result, failure)
