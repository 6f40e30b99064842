"""The document that a report, a comparison or a forecast becomes: plain text in paragraphs and tables, and figures."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lm.console import one_line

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


@dataclass(frozen=True)
class Table:
    """A table of plain text. Its first column names the rows."""

    title: str
    records: Sequence[Mapping[str, str]]  # each row's cells, by the titles of their columns
    caption: str = ""
    text: Collection[str] = ()  # the later columns that hold words, and not numbers
    # The columns that a terminal has no room for, with the format in which it lists their cells below the others.
    listed: Mapping[str, str] = field(default_factory=dict)
    most_listed: int | None = None  # of the rows
    not_in_latex: Collection[str] = ()
    best_row: int | None = None

    @property
    def columns(self) -> dict[str, list[str]]:
        return {title: [one_line(record[title]) for record in self.records] for title in self.records[0]}

    @property
    def rows(self) -> list[list[str]]:
        return [list(map(one_line, record.values())) for record in self.records]

    def is_text(self, title: str) -> bool:
        return title == next(iter(self.records[0])) or title in self.text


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


@dataclass(frozen=True)
class Section:
    """What stands under one heading."""

    name: str
    title: str
    table: Table | None
    paragraphs: Sequence[Paragraph]
    plot: Plot | None


@dataclass(frozen=True)
class Document:
    """All that a renderer needs. Its text has no markup, so the renderer escapes all of it."""

    title: str
    answer: Sequence[str]
    remarks: Sequence[str]  # these follow the answer
    cautions: Sequence[str]
    sections: Sequence[Section]

    @property
    def tables(self) -> dict[str, Table]:
        return {section.name: section.table for section in self.sections if section.table}

    @property
    def plots(self) -> dict[str, Plot]:
        return {section.name: section.plot for section in self.sections if section.plot}


class BasePage(ABC):
    """One kind of answer, in words for people and in fields for programs. Neither is redacted yet."""

    title: str
    answer: list[str]
    cautions: list[str]
    tables: dict[str, Table]
    remarks: Sequence[str] = ()
    paragraphs: Mapping[str, list[Paragraph]] = {}
    held_equal: str | None = None  # a table for a paper has this in its caption

    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """The fields of report.json, apart from the answer and the warnings."""

    def as_json(self) -> dict[str, Any]:
        return {"answer": " ".join(self.answer), "warnings": self.cautions, **self.fields()}

    def document(self, plots: Mapping[str, Plot] = {}) -> Document:
        tables = {name: table for name, table in self.tables.items() if table.records}
        sections = []
        for name in sorted({*tables, *self.paragraphs, *plots}, key=SECTIONS.index):
            table = tables.get(name)
            plot = plots.get(name)
            paragraphs = self.paragraphs.get(name, [])
            if titled := table or plot:
                sections.append(Section(name, one_line(titled.title), table, paragraphs, plot))
            elif paragraphs and name in TITLES:
                sections.append(Section(name, TITLES[name], None, paragraphs, None))
        return Document(one_line(self.title), self.answer, self.remarks, self.cautions, sections)
