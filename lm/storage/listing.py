"""The runs below a folder as rows and tables, and choosing one. It needs neither torch nor the statistics."""

import difflib
import glob
import itertools
import math
import operator
import os
import re
import shlex
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from lm import __version__
from lm.console import one_line, warn
from lm.errors import UserError
from lm.files import user_path
from lm.keys import as_typed, hashable, owner, within
from lm.privacy import without_credentials
from lm.schema import BUDGET_KEYS, MARKS, PATH_KEYS, Settings, settings_of
from lm.storage.folder import DAMAGE, GROUPS, RunFolder, masking, run_folders
from lm.storage.identity import acting_callbacks, arm_settings
from lm.storage.records import ARM, Failure, Result

CHOICES = *GROUPS, ARM
RESULTS = tuple(part.name for part in fields(Result) if part.type in (int, int | None, float, float | None, bool))
SCORES = "score", *(name for name in RESULTS if "bpb" in name or "loss" in name)
FACTS = "folder", "status", "score", "text", "masked", "budget", "date", "note", "release", "code_hash", "command"
FIELDS = *FACTS, *CHOICES, *RESULTS  # every row has these
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Row(dict[str, Any]):
    """A run's facts, group choices, result and settings, by key."""

    measures: Sequence[str] = ()  # the keys that are measures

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
        row |= _outcome(outcome := run.outcome())
        if isinstance(outcome, Result):
            measures = run.measures(outcome, run.metrics() if any(map(is_switch, row)) else [])
            row.measures = [name for name in measures if name not in row]
            row |= {name: measures[name].value for name in row.measures}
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


SEVERAL_TEXTS = "These runs were scored on different text, or with different masks. Scores compare only"
COLUMNS = "score", "status", "budget", "date", "folder"
USUAL_SHARE = 2 / 3  # a value that more of the runs have is said once, above the table
LONGEST_NOTE = 200


def by_text(rows: Sequence[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.scored_on].append(row)
    return list(groups.values())


def warn_of_several_texts(rows: Sequence[Row]) -> None:
    """Warn a program that gets these rows if their scores do not compare."""
    if _has_several_texts(rows):
        warn(f"{SEVERAL_TEXTS} where `text` and `masked` agree.")


def _has_several_texts(rows: Sequence[Row]) -> bool:
    return len({row.scored_on for row in rows if row["score"] is not None}) > 1


def tables(rows: Sequence[Row], asked: Sequence[str] = ()) -> str:
    """The keys that were `asked` about get columns of their own."""
    columns = [
        *dict.fromkeys(
            [
                *COLUMNS[:-1],
                *(key for row in rows for key in row.measures),
                *(key for key in asked if key != "folder"),
                "folder",
            ]
        )
    ]
    blocks = ["\n".join(map(one_line, _table(group, columns))) for group in by_text(rows)]
    if _has_several_texts(rows):
        blocks.append(f"{SEVERAL_TEXTS} within a table.")
    return "\n\n".join(blocks)


def _table(rows: Sequence[Row], columns: Sequence[str]) -> Iterator[str]:
    known = [row for row in rows if "seed" in row]
    keys = _differing(known).difference(columns)
    counts = Counter(item for row in known for item in _stated(row, keys).items())
    usual = {key: value for (key, value), count in counts.items() if count > USUAL_SHARE * len(known)}
    yield _heading(known)
    if usual:
        yield f"Unless a row says otherwise: {' '.join(_as_overrides(usual))}"

    lines = [[*columns, "settings that differ" if keys else ""]]
    for row in rows:
        own = _stated(row, keys) | {key: hashable(row[key]) for key in usual} if "seed" in row else {}
        remarks = _as_overrides({key: value for key, value in own.items() if (key, value) not in usual.items()})
        if row["note"]:
            remarks.append(f"({textwrap.shorten(row['note'], LONGEST_NOTE, placeholder=' …')})")
        lines.append([*(_cell(key, row[key], key in row.measures) for key in columns), " ".join(remarks)])
    widths = [max(cell_len(line[index]) for line in lines) for index in range(len(columns))]
    for *cells, last in lines:
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        yield "  ".join([*padded, last]).rstrip()


def _heading(rows: Sequence[Row]) -> str:
    if not rows:
        return "Runs whose settings cannot be read"
    row = rows[0]
    source = _typed(row["data.val_path"] or row["data.path"] or "the built-in speeches")
    masks = f", without the tokens of {', '.join(row['masked'])}" if row["masked"] else ""
    return f"Bits per byte on text {row['text']}, from {source}{masks}. Lower is better."


def _differing(rows: Sequence[Row]) -> set[str]:
    """The choices, and the settings that can change a result, except for those that only follow from a choice."""
    families = defaultdict(list)
    for row in rows:
        families[tuple(row[key] for key in CHOICES)].append(row)
    varying = _varying(rows)
    typed = {key for row in rows for key in re.findall(r"(?<![\w.])([\w.]+)=", row["command"])}
    own = {key for key in varying if key in typed or key == "seed" or within(key, "code")}
    own = own.union(*map(_varying, families.values()))
    settings = {key: value for row in rows for key, value in row.items() if "." in key and key not in BUDGET_KEYS}
    acting = {*arm_settings(settings), *acting_callbacks(settings), "run.extend", "seed"}
    return varying.intersection(CHOICES) | (own & acting)


def _varying(rows: Sequence[Row]) -> set[str]:
    """An idea's options and code vary only among the runs that have it."""
    first: dict[str, Any] = {}
    varying = {key for row in rows for key, value in row.items() if first.setdefault(key, value) != value}
    holders = Counter(itertools.chain(*rows))
    return varying | {key for key, count in holders.items() if count < len(rows) and is_switch(key)}


def _stated(row: Row, keys: set[str]) -> dict[str, Any]:
    return {key: hashable(value) for key, value in row.items() if key in keys and value is not None}


def _as_overrides(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={_typed(value)}" for key, value in settings.items()]


def _typed(value: Any) -> str:
    text = as_typed(value)
    return text.replace(f"{Path.cwd()}/", "") if "/" in text else text


def _cell(key: str, value: Any, is_measure: bool) -> str:
    if value is None:
        return "-"
    if key == "folder":
        return one_line(shlex.quote(value))
    if key == "date":
        return value[: -len(":00")]
    if key in SCORES or is_measure:
        return f"{value:.4f}"
    return one_line(_typed(value))


MOST_OFFERED = 10
OWN_FILES = "manifest.json", "result.json", "config.yaml", "config.json"  # of a run or a model folder


def one_run(*given: str | Path) -> Path:
    """`given` is a path, a pattern, or the paths that a shell made of one. The caller checks what the path holds."""
    matches = list(dict.fromkeys(match for word in given for match in _matches(user_path(word))))
    if len(matches) > 1:
        raise UserError(_choice_among(matches))
    [path] = matches
    if path.is_dir() and not any((path / name).exists() for name in OWN_FILES):
        rows = [row for row in rows_below(path) if row["folder"] != str(path)]
        if rows:
            raise UserError(f"{path} is a folder of runs. Choose one of the runs in it:\n\n{_offer(rows)}")
    return path


def _matches(path: Path) -> list[Path]:
    """A name that exists is no pattern, and one that matches nothing stands for itself."""
    found = [] if os.path.exists(path) else glob.glob(str(path), recursive=True)  # noqa: PTH110, PTH207
    return sorted(map(Path, found)) or [path]


def _choice_among(matches: Sequence[Path]) -> str:
    if missing := [path for path in matches if not os.path.exists(path)]:  # noqa: PTH110 - Path.exists raises on a long name
        return f"Only one run can be given, and '{missing[-1]}' is none. Leave it out, or put its flag before it."
    rows = {row["folder"]: row for path in matches for row in rows_below(_run_of(path))}
    # Checkpoints and imported models have no score of their own.
    others = [path for path in matches if not rows or path.suffix == ".ckpt" or _is_lone_model(path)]
    lines = [one_line(shlex.quote(str(path))) for path in others[:MOST_OFFERED]]
    if len(others) > MOST_OFFERED:
        lines.append(f"and {len(others) - MOST_OFFERED:,} more.")
    offers = "\n\n".join(filter(None, [_offer(list(rows.values())), "\n".join(lines)]))
    return f"That names several paths, and only one run can be used. Choose one:\n\n{offers}"


def _run_of(path: Path) -> Path:
    return path.parent if path.name in ("config.yaml", "model") and RunFolder(path.parent).exists() else path


def _is_lone_model(path: Path) -> bool:
    return _run_of(path) == path and (path / "model.safetensors").is_file()


def _offer(rows: Sequence[Row]) -> str:
    """The best few of each text."""
    in_turns = itertools.chain(*itertools.zip_longest(*by_text(in_order(rows, "score"))))
    offered = [row for row in in_turns if row][:MOST_OFFERED]
    if len(offered) == len(rows):
        return tables(offered)
    folder = os.path.relpath(os.path.commonpath([Path(row["folder"]).absolute() for row in rows]))
    more = f"There are {len(rows) - len(offered):,} more. See them with: lm runs {shlex.quote(folder)}"
    return f"{tables(offered)}\n\n{more}"
