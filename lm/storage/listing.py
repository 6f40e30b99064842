"""Every run below a folder as one flat row, to filter and to sort. Needs neither torch nor the statistics."""

import difflib
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from lm import __version__
from lm.errors import UserError
from lm.files import user_path
from lm.keys import as_typed, owner, within
from lm.privacy import without_credentials
from lm.schema import BUDGET_KEYS, MARKS, PATH_KEYS, Settings, settings_of
from lm.storage.arm_id import ARM
from lm.storage.folder import DAMAGE, GROUPS, RunFolder, masking, run_folders
from lm.storage.records import Failure, Result

CHOICES = *GROUPS, ARM
RESULTS = tuple(part.name for part in fields(Result) if part.type in (int, int | None, float, float | None, bool))
SCORES = "score", *(name for name in RESULTS if "bpb" in name or "loss" in name)
FACTS = "folder", "status", "score", "text", "masked", "budget", "date", "note", "release", "code_hash", "command"
FIELDS = *FACTS, *CHOICES, *RESULTS  # every row has these
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Row(dict[str, Any]):
    """A run's facts, group choices, result and settings, by key."""

    def __missing__(self, key: str) -> Any:
        return False if is_switch(key) else None

    @property
    def scored_on(self) -> tuple[str | None, tuple[str, ...]]:
        """Scores compare only where this agrees."""
        return self["text"], tuple(self["masked"] or ())


def is_switch(key: str) -> bool:
    return within(key, "ideas", "callbacks") and key == owner(key)


def list_runs(folder: Path) -> list[Row]:
    """List the runs by validation text, with the best of each text first."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the runs.")
    return in_order(rows_below(folder), "score")


def rows_below(folder: Path) -> list[Row]:
    return [_read_row(RunFolder(path)) for path in run_folders(folder, also="failure.json")]


def _read_row(run: RunFolder) -> Row:
    """Read as much of a run as is undamaged."""
    row = Row(dict.fromkeys(FIELDS), folder=str(run.path))
    notes = []
    try:
        if not (run.path / "manifest.json").exists() and (failure := run.failure()):  # It failed before it began.
            row |= _outcome(failure)
            return row
        manifest = run.manifest()
        row |= {
            "text": manifest.val_fingerprint[:12],
            "date": datetime.fromisoformat(manifest.created).astimezone().strftime("%Y-%m-%d %H:%M:%S"),
            "release": manifest.packages.get("lm"),
            "code_hash": manifest.code_hash,
            "command": manifest.command,
            ARM: manifest.arm,
            **manifest.choices,
            **{f"code.{name}": fingerprint for name, fingerprint in manifest.definitions.items()},
        }
        row |= _settings(settings_of(run.config()))
        row |= _outcome(run.outcome())
        if manifest.unknown_past and row["status"] == "finished":
            notes.append("Its starting model may have seen this text.")
    except DAMAGE as error:
        row |= {"status": "damaged", "note": without_credentials(str(error))}
    if row["note"]:
        notes.insert(0, row["note"])
    if row["release"] not in (None, __version__):
        notes.insert(0, f"Made by lm {row['release']}.")
    row["note"] = " ".join(notes) or None
    return row


def _settings(settings: Settings) -> dict[str, Any]:
    budgets = [f"{key.removeprefix('train.')}={as_typed(settings[key])}" for key in BUDGET_KEYS if settings[key]]
    callbacks = {owner(key): True for key in settings if within(key, "callbacks")}
    masked = sorted(name for _, name in masking(settings))
    return settings | callbacks | {"budget": " ".join(budgets), "masked": masked}


def _outcome(outcome: Result | Failure | None) -> dict[str, Any]:
    if outcome is None:
        return {"status": "unfinished"}
    if isinstance(outcome, Failure):
        return {"status": "diverged" if outcome.diverged else "failed", "note": outcome.message}
    numbers = {name: getattr(outcome, name) for name in RESULTS} | {"score": outcome.scores().final}
    finite = {name: number for name, number in numbers.items() if number is None or math.isfinite(number)}
    row = finite | {"status": "finished" if "score" in finite else "diverged"}
    if outcome.stopped_early:
        row["note"] = f"Stopped early, at step {outcome.steps:,}."
    if not outcome.masked:  # an earlier lm scored the masked tokens too
        row["masked"] = []
    return row


def require_key(key: str, flag: str, rows: Iterable[Row]) -> None:
    known = {*FIELDS, *MARKS}.union(*rows) - {"ideas", "callbacks", "loggers", "optim.options"}
    if key in known:
        return
    similar = sorted(name for name in known if name.endswith(f".{key}") and not within(name, "code"))
    similar = similar or difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {' or '.join(similar)}?" if similar else "`lm runs --json` shows every key."
    raise UserError(f"These runs have no key '{key}', which {flag} names. {hint}")


def in_order(rows: Sequence[Row], key: str, reverse: bool = False) -> list[Row]:
    """Sort the rows; those without the key come last. Scores are ranked within a text, the commonest text first."""

    def place(row: Row) -> tuple[bool, Any]:
        return (False, row[key]) if isinstance(row[key], int | float) else (True, as_typed(row[key]))

    ordered = sorted((row for row in rows if row[key] is not None), key=place, reverse=reverse)
    ordered += [row for row in rows if row[key] is None]
    if key in SCORES:
        texts = Counter(row.scored_on for row in rows)
        ordered.sort(key=lambda row: (row["text"] is None, -texts[row.scored_on], str(row.scored_on)))
    return ordered


@dataclass(frozen=True)
class Condition:
    """The filter that one --where gives."""

    key: str
    sign: str
    wanted: str

    @classmethod
    def read(cls, text: str) -> "Condition":
        if not (found := re.fullmatch(r"\s*([^!=<>\s]+)\s*(!=|<=|>=|==?|<|>)\s*(\S.*)", text)):
            raise UserError(f"--where {text} is no condition. Write KEY=VALUE, or in quotes such as 'val_bpb<2'.")
        key, sign, wanted = found.groups()
        if key == "date" and not re.fullmatch(r"\d{4}(-\d\d(-\d\d( \d\d(:\d\d){0,2})?)?)?", wanted):
            raise UserError(f"--where {text} needs a date such as 2026-01-31, or '2026-01-31 14:00'.")
        if key != "date" and sign in ORDERS and _number(wanted) is None:
            raise UserError(f"--where {text} needs a number after {sign}.")
        return cls(key, sign, wanted)

    def holds(self, row: Row) -> bool:
        value = row[self.key]
        if self.key == "date" and value:
            value = value[: len(self.wanted)]  # a day stands for all its hours
        if self.sign not in ORDERS:
            alternatives = [] if self.wanted.startswith("[") else self.wanted.split(",")
            matches = any(self._is(value, one) for one in (self.wanted, *alternatives))
            return not matches if self.sign == "!=" else matches
        if self.key == "date":
            return bool(value) and ORDERS[self.sign](value, self.wanted)
        return isinstance(value, int | float) and ORDERS[self.sign](value, float(self.wanted))

    def _is(self, value: Any, wanted: str) -> bool:
        if isinstance(value, bool | None):
            return as_typed(value) == wanted.lower()
        if isinstance(value, int | float):
            return value == _number(wanted) or as_typed(value) == wanted
        if isinstance(value, list):
            return as_typed(value) == wanted.replace(", ", ",") or any(self._is(item, wanted) for item in value)
        if self.key in PATH_KEYS and fnmatchcase(str(value), str(user_path(wanted).absolute())):
            return True
        return str(value) == wanted or fnmatchcase(str(value), wanted)


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
