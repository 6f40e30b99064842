"""The report for people: report.html and report.md."""

import base64
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

import jinja2

from lm.reporting.analysis import Report
from lm.reporting.factors import printable
from lm.reporting.plots import Plot
from lm.reporting.tables import Page
from lm.reporting.wording import NOTHING, Table

ANSWERS = "effects_by", "effects", "speedups"  # the tables that come before the commands


def as_html(report: Report, page: Page, plots: Mapping[str, Plot]) -> str:
    return _template().render(report=report, page=page, plots=plots, nothing=NOTHING)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lm.reporting", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda image: base64.b64encode(image).decode()
    environment.filters["printable"] = printable
    return environment.get_template("report.html")


def as_markdown(report: Report, page: Page) -> str:
    return "\n\n".join(_blocks(report, page)) + "\n"


def _blocks(report: Report, page: Page) -> Iterator[str]:
    yield f"# Report on {_escape(report.name)}"
    yield f"**{_escape(' '.join(page.answer))}**"
    yield from map(_escape, filter(None, [page.held_equal, *page.worth]))
    yield f"{page.scope}. The plots are in report.html."
    if page.cautions:
        yield "\n".join(f"- {_escape(caution)}" for caution in page.cautions)
    for name, table in page.tables.items():
        if name in ANSWERS:
            yield from _table(table)
    if page.next_rung_command:
        yield from ("Extend the ladder:", _code(page.next_rung_command))
    if page.winner and page.generate_command:
        yield from ("## Best run", f"{_escape(page.winner)} Try it:", _code(page.generate_command))
    if page.confirm_command:
        yield from ("Confirm on fresh seeds:", _code(page.confirm_command))
    for name, table in page.tables.items():
        if name not in ANSWERS:
            yield from _table(table)


def _table(table: Table) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escape, cells))} |"

    rule = line(["---" if index in table.words else "--:" for index in range(len(table.columns))])
    yield f"## {_escape(table.title)}"
    yield "\n".join([line(table.columns), rule, *map(line, table.rows)])
    if table.caption:
        yield table.caption


def _code(command: str) -> str:
    return "\n".join(f"    {line}" for line in command.splitlines())


def _escape(text: str) -> str:
    """An underscore inside a word is no markup, and reads better left alone."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
