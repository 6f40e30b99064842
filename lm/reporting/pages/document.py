"""The document that every kind of answer becomes, and how numbers, lists and commands are written in it."""

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lm.console import one_line
from lm.keys import as_typed
from lm.reporting.statistics.t_test import Estimate
from lm.reporting.statistics.verdicts import Effect

NOTHING = "-"
ON_TRAINED = " on the trained tokens"
NUMBER = re.compile(r"-$|[-+<]?\d")
UNITS = (1e18, "E"), (1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")


def signed(value: float | None) -> str:
    if value is None:
        return NOTHING
    return f"{value:+.4f}" if not 1e-12 < abs(value) < 5e-5 else f"{value:+.0e}"


def fixed(value: float | None, digits: int = 4) -> str:
    return NOTHING if value is None else f"{value:.{digits}f}"


def p_value(p: float | None) -> str:
    return "<0.001" if p is not None and p < 0.001 else fixed(p, 3)


def interval(found: Estimate) -> str:
    return NOTHING if found.low is None else f"{signed(found.low)} to {signed(found.high)}"


def with_interval(found: Estimate) -> str:
    return signed(found.difference) + ("" if found.low is None else f" ({interval(found)})")


def outcome_and_size(effect: Effect | None) -> str:
    if effect is None:
        return NOTHING
    return f"{effect.outcome}, {with_interval(effect.estimate)}" if effect.estimate.seeds else effect.outcome


def compact(value: float | None) -> str:
    if value is None:
        return NOTHING
    rounded = float(f"{value:.3g}")
    size, suffix = next((unit for unit in UNITS if rounded >= unit[0]), (1, ""))
    return f"{rounded / size:.3g}{suffix}"


def arrows(changes: Mapping[str, tuple[Any, Any]]) -> str:
    return ", ".join(f"{key} {as_typed(old)} → {as_typed(new)}" for key, (old, new) in changes.items())


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listing(names: Sequence[str], conjunction: str = "and") -> str:
    if len(names) > 4:
        names = [*names[:3], f"{len(names) - 3} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


class Command(str):
    """A command line that is safe to print and to paste. It keeps its words, so that each can be redacted."""

    words: list[str]

    def __new__(cls, words: list[str]) -> "Command":
        command = super().__new__(cls, " ".join(map(_quoted, words)))
        command.words = words
        return command


def _quoted(word: str) -> str:
    """Spell out control characters, since a terminal would act on them even inside quotes."""
    return shlex.quote(word) if one_line(word) == word else f"$'{''.join(map(_escaped, word))}'"


def _escaped(char: str) -> str:
    return char if char.isalnum() or char in "/._-=" else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))


# The order of the sections, with the most important first. A table, paragraphs and a plot of one name share a section.
SECTIONS = (
    "effects_by",
    "effects",
    "scales",
    "speedups",
    "compute",
    "next",
    "arms",
    "versions",
    "costs",
    "setup",
    "copies",
    "differences",
    "tuning",
    "curves",
    "cost",
    "ladder",
    "rates",
    "interactions",
    "changes",
    "baselines",
    "exceptions",
)
TITLES = {"next": "Next steps", "versions": "Versions"}  # of the sections that have only paragraphs


@dataclass
class Table:
    """A table of plain text. Its first column names the rows."""

    title: str
    records: Sequence[Mapping[str, str]]  # each row's cells, by the titles of their columns
    caption: str = ""
    # The columns that a terminal has no room for, with the format in which it lists their cells below the others.
    listed: Mapping[str, str] = field(default_factory=dict)
    most_listed: int | None = None  # of the rows
    not_in_latex: Collection[str] = ()

    def __post_init__(self) -> None:
        self.records = [{one_line(title): one_line(cell) for title, cell in row.items()} for row in self.records]

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        return {title: [record[title] for record in self.records] for title in self.records[0]}

    @property
    def rows(self) -> list[list[str]]:
        return [list(record.values()) for record in self.records]

    @cached_property
    def numeric(self) -> list[str]:
        """The titles of the columns that hold numbers, which are aligned to the right."""
        return [title for title in list(self.columns)[1:] if all(map(NUMBER.match, self.columns[title]))]


@dataclass(frozen=True)
class Paragraph:
    """Some sentences, and the command or the diff that they introduce."""

    text: str
    code: Sequence[str] = ()


@dataclass(frozen=True)
class Plot:
    """A figure that has been drawn."""

    title: str
    caption: str
    images: dict[str, bytes]  # by format: svg, png or pdf


@dataclass
class Document:
    """An answer of any kind, in words and in fields. Its text has no markup, so a renderer escapes all of it."""

    title: str
    answer: list[str]
    cautions: list[str]
    fields: dict[str, Any]  # of report.json, apart from the answer and the warnings
    # The keys of these three are the names of sections.
    tables: dict[str, Table]
    paragraphs: dict[str, list[Paragraph]] = field(default_factory=dict)
    plots: dict[str, Plot] = field(default_factory=dict)
    remarks: Sequence[str] = ()  # These follow the answer.
    held_equal: str = ""  # A table for a paper has this in its caption.

    def __post_init__(self) -> None:
        self.title = one_line(self.title)
        self.answer = list(map(one_line, self.answer))
        self.cautions = list(map(one_line, self.cautions))
        self.tables = {name: table for name in SECTIONS if (table := self.tables.get(name)) and table.records}

    @property
    def content(self) -> dict[str, Any]:
        """All that report.json holds."""
        return {"answer": " ".join(self.answer), "warnings": self.cautions, **self.fields}

    @property
    def headings(self) -> dict[str, str]:
        """The title of each section that has something to show, in order."""
        titles = {name: TITLES[name] for name in TITLES if self.paragraphs.get(name)}
        titles |= {name: one_line(part.title) for name, part in (self.plots | self.tables).items()}
        return {name: titles[name] for name in SECTIONS if name in titles}
