"""Listed runs as lines of text: a table for each validation text, with the settings that tell its runs apart."""

import itertools
import re
import shlex
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from lm.console import one_line, warn
from lm.keys import as_typed, hashable, within
from lm.schema import BUDGET_KEYS
from lm.storage.identity import acting_callbacks, arm_settings
from lm.storage.listing import CHOICES, SCORES, Row, is_switch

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
    columns = [*dict.fromkeys([*COLUMNS[:-1], *(key for key in asked if key != "folder"), "folder"])]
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
        lines.append([*(_cell(key, row[key]) for key in columns), " ".join(remarks)])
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


def _cell(key: str, value: Any) -> str:
    if value is None:
        return "-"
    if key == "folder":
        return one_line(shlex.quote(value))
    if key == "date":
        return value[: -len(":00")]
    if key in SCORES:
        return f"{value:.4f}"
    return one_line(_typed(value))
