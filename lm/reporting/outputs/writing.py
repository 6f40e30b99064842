"""The files of an answer. All but confirm.yaml are redacted, since they are made to be shared."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.files import atomic, make_output_folder, write_json, write_text
from lm.reporting.comparison import Comparison, ComparisonPage
from lm.reporting.forecast import Forecast, ForecastPage
from lm.reporting.outputs.confirm import write_confirmation
from lm.reporting.outputs.renderers import (
    FIGURE_FOLDER,
    STAMP,
    as_html,
    as_latex,
    as_markdown,
    latex_table,
    markdown_table,
)
from lm.reporting.pages.document import SECTIONS, BasePage, Document
from lm.reporting.pages.fields import as_csv
from lm.reporting.pages.page import Page
from lm.reporting.plots.figures import draw_plots
from lm.reporting.report import Report

FORMAT_VERSION = 2  # of report.json
FIGURE_FORMATS = ["svg", "pdf"]
STAMPS = {".tex": f"% {STAMP}", ".md": f"<!-- {STAMP} -->"}

Answer = Report | Forecast | Comparison


def page_of(answer: Answer) -> BasePage:
    if isinstance(answer, Report):
        return Page(answer)
    return ForecastPage(answer) if isinstance(answer, Forecast) else ComparisonPage(answer)


@dataclass(frozen=True)
class Shared:
    """An answer as others may see it."""

    document: Document
    content: dict[str, Any]  # of report.json
    held_equal: str | None


def for_sharing(answer: Answer, *figure_formats: str) -> Shared:
    page = page_of(answer)
    document = answer.redact(page.document(draw_plots(answer, *figure_formats)))
    # JSON has no infinity, but a level can be one.
    content = json.loads(json.dumps(answer.redact(page.as_json())), parse_constant=lambda name: str(float(name)))
    return Shared(document, content, answer.redact(page.held_equal))


def write_files(answer: Answer, out: Path) -> None:
    if not out.exists():  # one that is there may hold the user's text, which the mark would hide
        make_output_folder(out)
    shared = for_sharing(answer, *FIGURE_FORMATS)
    write_json(out / "report.json", shared.content, FORMAT_VERSION)
    write_text(out / "report.md", as_markdown(shared.document))
    write_text(out / "report.html", as_html(shared.document))
    if isinstance(answer, Report):
        write_confirmation(answer, out)
        write_text(out / "runs.csv", as_csv(answer))
        write_text(out / "report.tex", as_latex(shared.document, shared.held_equal))

    for name in SECTIONS:
        for suffix in FIGURE_FORMATS:  # an earlier report's figure would pass for this one's
            (out / FIGURE_FOLDER / f"{name}.{suffix}").unlink(missing_ok=True)
    for name, plot in shared.document.plots.items():
        make_output_folder(out / FIGURE_FOLDER)
        for suffix, image in plot.images.items():
            with atomic(out / FIGURE_FOLDER / f"{name}.{suffix}") as draft:
                draft.write_bytes(image)


@dataclass(frozen=True)
class TableFile:
    """One table in a file of its own, for a paper."""

    name: str
    path: Path
    label: str | None

    def __post_init__(self) -> None:
        if self.path.suffix not in STAMPS:
            raise UserError(f"--to {self.path} names no format. Give a file that ends in .tex or .md.")
        if self.label is not None and self.path.suffix != ".tex":
            raise UserError(f"--label is for LaTeX, and {self.path} is Markdown. Leave it out, or write a .tex file.")
        if self.label is not None and not re.fullmatch(r"[\w:.+/-]+", self.label, re.ASCII):
            raise UserError(f"--label '{self.label}' is not valid. Use letters, digits and :.-_, as in tab:ple.")
        if self.path.exists() and STAMP.encode() not in self.path.read_bytes().partition(b"\n")[0]:
            raise UserError(f"lm did not write {self.path}, and would replace all of it. Give --to a new file.")

    def write(self, answer: Answer) -> None:
        shared = for_sharing(answer)
        tables = shared.document.tables
        if not (table := tables.get(self.name)):
            raise UserError(f"This report has no table '{self.name}'. Give --table one of {', '.join(tables)}.")
        if self.path.suffix == ".tex":
            text = "\n".join(latex_table(table, shared.held_equal, self.label or f"tab:{self.name}"))
        else:
            text = markdown_table(table)
        write_text(self.path, f"{STAMPS[self.path.suffix]}\n{text}\n")
