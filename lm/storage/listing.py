"""The runs below a folder as rows and tables, and choosing one. It needs neither torch nor the statistics."""

import difflib
import itertools
import math
import operator
import os
import re
import shlex
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size

from lm import __version__
from lm.console import one_line, warn
from lm.errors import UserError
from lm.files import matching_paths, user_path
from lm.keys import as_typed, owner, within
from lm.privacy import without_credentials
from lm.schema import BUDGET_KEYS, MARKS, PATH_KEYS
from lm.storage.folder import DAMAGE, GROUPS, RunFolder, masking, run_folders
from lm.storage.identity import acting_callbacks, arm_settings
from lm.storage.records import ARM, Result
from lm.storage.runs import is_switch, read_run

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

    def scored_on(self) -> tuple[str | None, tuple[str, ...]]:
        """Scores compare only where this agrees."""
        return self["text"], tuple(self["masked"] or ())


def list_runs(folder: Path) -> list[Row]:
    """List the runs by validation text, with the best of each text first."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the runs.")
    return in_order(rows_below(folder), "score")


def rows_below(folder: Path) -> list[Row]:
    return [_read_row(RunFolder(path)) for path in run_folders(folder, also="failure.json")]


def _read_row(folder: RunFolder) -> Row:
    row = Row(dict.fromkeys(FIELDS), folder=str(folder.path))
    try:
        run = read_run(folder)
    except DAMAGE as error:
        # A job that failed before it began has nothing but its failure.
        failure = None if (folder.path / "manifest.json").exists() else folder.failure()
        row.update(status="failed" if failure else "damaged", note=without_credentials(str(failure or error)))
        return row
    manifest = run.manifest
    result = run.result
    release = manifest.packages.get("lm")
    notes: list[Any] = [
        release != __version__ and f"Made by lm {release}.",
        (result or run.failure) and run.what_happened,
        result and manifest.unknown_past and "Its starting model may have seen this text.",
    ]
    row |= {
        "status": "finished" if result else "diverged" if run.diverged else "failed" if run.failure else "unfinished",
        "score": result and result.scores().final,
        "text": manifest.val_fingerprint[:12],
        # An earlier lm scored the masked tokens too.
        "masked": [] if result and not result.masked else sorted(name for _, name in masking(run.config)),
        "budget": f"{run.budget[0].removeprefix('train.')}={as_typed(run.budget[1])}",
        "date": run.created.astimezone().strftime("%Y-%m-%d %H:%M:%S"),
        "note": " ".join(filter(None, notes)) or None,
        "release": release,
        "code_hash": manifest.code_hash,
        "command": manifest.command,
        ARM: manifest.arm,
        **manifest.choices,
        **{name: n for name in RESULTS if (n := getattr(result, name, None)) is not None and math.isfinite(n)},
        **{f"code.{name}": fingerprint for name, fingerprint in manifest.definitions.items()},
        **run.settings,
        **{owner(key): True for key in run.config if within(key, "callbacks")},
    }
    row.measures = [name for name in run.measures if name not in row]
    row |= {name: run.measures[name].value for name in row.measures}
    return row


def require_key(key: str, rows: Iterable[Row]) -> None:
    known = {*FIELDS, *MARKS}.union(*rows) - {"ideas", "callbacks", "loggers", "optim.options"}
    if key in known:
        return
    similar = sorted(name for name in known if name.endswith(f".{key}") and not within(name, "code"))
    similar = similar or difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {' or '.join(similar)}?" if similar else "`lm runs --json` shows every key."
    raise UserError(f"These runs have no key '{key}'. {hint}")


def in_order(rows: Sequence[Row], key: str, reverse: bool = False) -> list[Row]:
    """Sort the rows; those without the key come last. Scores are ranked within a text, the commonest text first."""

    def place(row: Row) -> tuple[bool, Any]:
        return (False, row[key]) if isinstance(row[key], int | float) else (True, as_typed(row[key]))

    ordered = sorted((row for row in rows if row[key] is not None), key=place, reverse=reverse)
    ordered += [row for row in rows if row[key] is None]
    if key in SCORES:
        texts = Counter(map(Row.scored_on, rows))
        ordered.sort(key=lambda row: (row["text"] is None, -texts[row.scored_on()], str(row.scored_on())))
    return ordered


def read_condition(text: str) -> tuple[str, Callable[[Row], bool]]:
    """Return the key that one --where names, and its filter."""
    if not (found := re.fullmatch(r"\s*([^!=<>\s]+)\s*(!=|<=|>=|==?|<|>)\s*(\S.*)", text)):
        raise UserError(f"--where {text} is not a condition. Write KEY=VALUE, or in quotes such as 'val_bpb<2'.")
    key, sign, wanted = found.groups()
    if key == "date" and not re.fullmatch(r"\d{4}(-\d\d(-\d\d( \d\d(:\d\d){0,2})?)?)?", wanted):
        raise UserError(f"--where {text} needs a date such as 2026-01-31, or '2026-01-31 14:00'.")
    if key != "date" and sign in ORDERS and _number(wanted) is None:
        raise UserError(f"--where {text} needs a number after {sign}.")

    def holds(row: Row) -> bool:
        value = row[key]
        if key == "date" and value:  # A day stands for all its hours.
            value = value[: len(wanted)]
            if sign in ORDERS:
                return ORDERS[sign](value, wanted)
        if sign in ORDERS:
            return isinstance(value, int | float) and ORDERS[sign](value, float(wanted))
        alternatives = [] if wanted.startswith("[") else wanted.split(",")
        return any(_is(key, value, one) for one in (wanted, *alternatives)) != (sign == "!=")

    return key, holds


def _is(key: str, value: Any, wanted: str) -> bool:
    if isinstance(value, list):
        return as_typed(value) == wanted.replace(", ", ",") or any(_is(key, item, wanted) for item in value)
    if not isinstance(value, str):
        return as_typed(value) == wanted.lower() or (value is not None and value == _number(wanted))
    is_path = key in PATH_KEYS and fnmatchcase(value, str(user_path(wanted).absolute()))
    return is_path or value == wanted or fnmatchcase(value, wanted)


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


SEVERAL_TEXTS = "These runs were scored on different text, or with different masks. Scores compare only"
COLUMNS = "score", "status", "budget", "date"
USUAL_SHARE = 2 / 3  # a value that more of the runs have is said once, above the table
LONGEST_NOTE = 200


def _grouped(rows: Sequence[Row], key: Callable[[Row], object] = Row.scored_on) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def warn_of_several_texts(rows: Sequence[Row]) -> None:
    """Warn a program that gets these rows if their scores do not compare."""
    if _have_several_texts(rows):
        warn(f"{SEVERAL_TEXTS} where `text` and `masked` agree.")


def _have_several_texts(rows: Sequence[Row]) -> bool:
    return len({row.scored_on() for row in rows if row["score"] is not None}) > 1


def tables(rows: Sequence[Row], asked: Sequence[str] = ()) -> str:
    """The keys that were `asked` about get columns of their own."""
    blocks = ["\n".join(map(one_line, _table(group, asked))) for group in _grouped(rows)]
    if _have_several_texts(rows):
        blocks.append(f"{SEVERAL_TEXTS} within a table.")
    return "\n\n".join(blocks)


def _table(rows: Sequence[Row], asked: Sequence[str]) -> Iterator[str]:
    shown = dict.fromkeys([*COLUMNS, *(key for row in rows for key in row.measures), *asked])
    columns = [*(key for key in shown if key != "folder"), "folder"]
    known = [row for row in rows if "seed" in row]
    keys = _differing(known).difference(columns)
    stated = [{key: _typed(row[key]) for key in row if key in keys and row[key] is not None} for row in rows]
    counts = Counter(item for own in stated for item in own.items())
    usual = [item for item, count in counts.items() if count > USUAL_SHARE * len(known)]
    yield _heading(known[0]) if known else "Runs whose settings cannot be read"
    if usual:
        yield f"Unless a row says otherwise: {' '.join(map('='.join, usual))}"

    lines = [[*columns, "settings that differ" if keys else ""]]
    for row, own in zip(rows, stated, strict=True):
        own |= {key: _typed(row[key]) for key, _ in usual}
        remarks = ["=".join(item) for item in own.items() if item not in usual]
        if row["note"]:
            remarks.append(f"({textwrap.shorten(row['note'], LONGEST_NOTE, placeholder=' …')})")
        lines.append([*(_cell(row, key) for key in columns), " ".join(remarks)])
    widths = [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(map(set_cell_size, line, widths)).rstrip()


def _heading(row: Row) -> str:
    source = _typed(row["data.val_path"] or row["data.path"] or "the built-in speeches")
    masks = f", without the tokens of {', '.join(row['masked'])}" if row["masked"] else ""
    return f"Bits per byte on validation text {row['text']}, from {source}{masks}. Lower is better."


def _differing(rows: Sequence[Row]) -> set[str]:
    """The choices, and the settings that can change a result, except for those that only follow from a choice."""
    varying = _varying(rows)
    typed = {key for row in rows for key in re.findall(r"(?<![\w.])([\w.]+)=", row["command"])}
    own = {key for key in varying if key in typed or key == "seed" or within(key, "code")}
    own = own.union(*map(_varying, _grouped(rows, operator.itemgetter(*CHOICES))))
    settings = {key: value for row in rows for key, value in row.items() if "." in key and key not in BUDGET_KEYS}
    acting = {*arm_settings(settings), *acting_callbacks(settings), "run.extend", "seed"}
    return varying.intersection(CHOICES) | (own & acting)


def _varying(rows: Sequence[Row]) -> set[str]:
    """An idea's options and code vary only among the runs that have it."""
    first: dict[str, Any] = {}
    varying = {key for row in rows for key, value in row.items() if first.setdefault(key, value) != value}
    holders = Counter(itertools.chain(*rows))
    return varying | {key for key, count in holders.items() if count < len(rows) and is_switch(key)}


def _typed(value: Any) -> str:
    text = as_typed(value)
    return text.replace(f"{Path.cwd()}/", "") if "/" in text else text


def _cell(row: Row, key: str) -> str:
    value = row[key]
    if value is None:
        return "-"
    if key == "folder":
        return one_line(shlex.quote(value))
    if key == "date":
        return value[: -len(":00")]
    if key in SCORES or key in row.measures:
        return f"{value:.4f}"
    return one_line(_typed(value))


MOST_OFFERED = 10
OWN_FILES = "manifest.json", "result.json", "failure.json", "config.yaml", "config.json"  # of a run or a model folder


def one_run(*given: str | Path) -> Path:
    """`given` is a path, a pattern, or the paths that a shell made of one. The caller checks what the path holds."""
    matches = list(dict.fromkeys(match for path in map(user_path, given) for match in matching_paths(path) or [path]))
    if len(matches) > 1:
        if missing := [path for path in matches if not os.path.exists(path)]:  # noqa: PTH110
            raise UserError(
                f"Only one run can be given, and '{missing[-1]}' is not a run. Leave it out, or put its flag before it."
            )
        folders = dict.fromkeys(path.parent if path.name in ("config.yaml", "model") else path for path in matches)
        rows = [row for folder in folders for row in rows_below(folder)]
        # Checkpoints and imported models are no runs, and have no row.
        offer = _offer(rows) or "\n".join(one_line(shlex.quote(str(path))) for path in matches[:MOST_OFFERED])
        raise UserError(f"That names several paths, and only one run can be used. Choose one:\n\n{offer}")
    [path] = matches
    may_hold_runs = not any(os.path.exists(path / name) for name in OWN_FILES)  # noqa: PTH110
    if may_hold_runs and (offer := _offer(rows_below(path))):
        raise UserError(f"{path} is a folder of runs. Choose one of the runs in it:\n\n{offer}")
    return path


def _offer(rows: Sequence[Row]) -> str:
    """Show the best few of each text."""
    in_turns = itertools.chain(*itertools.zip_longest(*_grouped(in_order(rows, "score"))))
    offered = [row for row in in_turns if row][:MOST_OFFERED]
    if len(offered) == len(rows):
        return tables(offered)
    folder = os.path.relpath(os.path.commonpath([Path(row["folder"]).absolute() for row in rows]))
    more = f"There are {len(rows) - len(offered):,} more. See them with: lm runs {shlex.quote(folder)}"
    return f"{tables(offered)}\n\n{more}"
