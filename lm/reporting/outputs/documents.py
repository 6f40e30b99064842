"""The report for people: report.html, report.md, and report.tex, which needs no package."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence

import jinja2

from lm.console import one_line
from lm.reporting.pages.columns import Column, Table
from lm.reporting.pages.page import Page
from lm.reporting.pages.wording import NOTHING
from lm.reporting.plots.figures import Plot
from lm.reporting.report import Report

STAMP = "Written by lm report."
COLUMN_CHARACTERS = 58  # of a table's text that fit in one of a page's two columns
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
    "→": r"$\rightarrow$",
}
ANSWERS = "effects_by", "effects", "speedups"  # the tables that come before the commands
IN_LATEX = *ANSWERS, "arms", "costs"


def as_latex(page: Page) -> str:
    blocks = ["\n".join(latex_table(page.tables[name], page.held_equal)) for name in IN_LATEX if name in page.tables]
    return "\n\n".join([f"% {STAMP} Each report rewrites it.", *blocks]) + "\n"


def _latex(text: str) -> str:
    return "".join(ESCAPES.get(char, char) for char in text)


def _latex_cells(column: Column) -> list[str]:
    if column.words:
        return list(map(_latex, column.cells))
    return ["--" if cell == NOTHING else re.sub(r"\{-\}(?=\d)", "$-$", _latex(cell)) for cell in column.cells]


def latex_table(table: Table, held_equal: str | None, label: str | None = None) -> Iterator[str]:
    columns = [column for column in table.columns if column.in_latex]
    width = sum(max(map(len, [column.title, *column.cells])) + 2 for column in columns)
    kind = "table*" if width > COLUMN_CHARACTERS else "table"
    yield from (rf"\begin{{{kind}}}", r"\centering\footnotesize\setlength{\tabcolsep}{3.5pt}")
    yield rf"\begin{{tabular}}{{{''.join('l' if column.words else 'r' for column in columns)}}}"
    yield from (r"\hline", " & ".join(_latex(column.title) for column in columns) + r" \\", r"\hline")
    for row in zip(*map(_latex_cells, columns), strict=True):
        yield " & ".join(row) + r" \\"
    yield from (r"\hline", r"\end{tabular}")
    yield rf"\caption{{{_latex(' '.join(filter(None, [f'{table.title}.', held_equal, table.caption])))}}}"
    if label:
        yield rf"\label{{{label}}}"
    yield rf"\end{{{kind}}}"


def as_html(report: Report, page: Page, plots: Mapping[str, Plot]) -> str:
    return template("report.html").render(report=report, page=page, plots=plots)


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lm.reporting.outputs", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda image: base64.b64encode(image).decode()
    environment.filters["one_line"] = one_line
    return environment.get_template(name)


def as_markdown(report: Report, page: Page) -> str:
    return "\n\n".join(_blocks(report, page)) + "\n"


def _blocks(report: Report, page: Page) -> Iterator[str]:
    yield f"# Report on {markdown(report.name)}"
    yield f"**{markdown(' '.join(page.answer))}**"
    yield from map(markdown, filter(None, [page.held_equal, *page.worth]))
    yield f"{page.scope}. The plots are in report.html."
    if page.cautions:
        yield "\n".join(f"- {markdown(caution)}" for caution in page.cautions)
    for name, table in page.tables.items():
        if name in ANSWERS:
            yield from markdown_table(table)
    if page.next_rung_command:
        yield from ("Extend the ladder:", f"    {page.next_rung_command}")
    if page.winner:
        yield from ("## Best run", f"{markdown(page.winner)} Try it:", f"    {page.generate_command}")
    if page.confirm_command:
        yield from (f"{page.confirm_title}:", f"    {page.confirm_command}")
    if page.edits:
        yield "## Versions"
    for edit in page.edits:
        yield from filter(None, [markdown(edit.title), "\n".join(f"    {line}" for line in edit.lines)])
    for name, table in page.tables.items():
        if name not in ANSWERS:
            yield from markdown_table(table)


def markdown_table(table: Table) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(markdown, cells))} |"

    rule = line(["---" if column.words else "--:" for column in table.columns])
    yield f"## {markdown(table.title)}"
    yield "\n".join([line([column.title for column in table.columns]), rule, *map(line, table.rows)])
    if table.caption:
        yield table.caption


def markdown(text: str) -> str:
    """An underscore inside a word is no markup, and reads better left alone."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
