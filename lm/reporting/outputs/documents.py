"""The report for people: report.html, report.md, and report.tex, which needs no package."""

import base64
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

import jinja2

from lm.reporting.collecting.factors import printable
from lm.reporting.pages.tables import Page
from lm.reporting.pages.wording import NOTHING, Table
from lm.reporting.plots.curves import Plot
from lm.reporting.report import Report

# The columns that fit a page. Prices and notes do not.
COLUMNS = {
    "effects_by": (0, 2, 3, 4, 5, 6),
    "effects": (0, 1, 2, 3, 4, 5, 6),
    "speedups": (0, 1, 2),
    "arms": (0, 1, 2, 3, 4, 5),
    "costs": (0, 1, 2, 3, 4),
}
ESCAPES = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    # After a line's end, [ and * would be read as its options; the rest would join their neighbours.
    **{char: f"{{{char}}}" for char in "[]*-'"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
}
ANSWERS = "effects_by", "effects", "speedups"  # the tables that come before the commands


def as_latex(page: Page) -> str:
    tables = [(page.tables[name], columns) for name, columns in COLUMNS.items() if name in page.tables]
    blocks = ["\n".join(_latex_table(table, columns, page.held_equal)) for table, columns in tables]
    return "\n\n".join(["% Written by lm report. Each report rewrites it.", *blocks]) + "\n"


def escape(text: str) -> str:
    return "".join(ESCAPES.get(char, char) for char in printable(text))


def _latex_table(table: Table, columns: Sequence[int], held_equal: str | None) -> Iterator[str]:
    def cell(row: Sequence[str], index: int) -> str:
        if index in table.words:
            return escape(row[index])
        return "--" if row[index] == NOTHING else re.sub(r"\{-\}(?=\d)", "$-$", escape(row[index]))

    yield from (r"\begin{table}", r"\centering\footnotesize\setlength{\tabcolsep}{3.5pt}")
    yield rf"\begin{{tabular}}{{{''.join('l' if index in table.words else 'r' for index in columns)}}}"
    yield from (r"\hline", " & ".join(escape(table.columns[index]) for index in columns) + r" \\", r"\hline")
    for row in table.rows:
        yield " & ".join(cell(row, index) for index in columns) + r" \\"
    yield from (r"\hline", r"\end{tabular}")
    yield rf"\caption{{{escape(' '.join(filter(None, [f'{table.title}.', held_equal, table.caption])))}}}"
    yield r"\end{table}"


def as_html(report: Report, page: Page, plots: Mapping[str, Plot]) -> str:
    return _template().render(report=report, page=page, plots=plots, nothing=NOTHING)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lm.reporting.outputs", "templates"),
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
