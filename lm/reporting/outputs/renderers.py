"""One renderer of a document for each format: the terminal, Markdown, HTML, and LaTeX that needs no package."""

import base64
import re
import textwrap
from collections.abc import Iterable, Iterator

import jinja2
from rich import box
from rich.cells import cell_len
from rich.table import Table as RichTable
from rich.text import Text

from lm.console import console, one_line
from lm.reporting.pages.document import NOTHING, Document, Paragraph, Table
from lm.reporting.statistics.verdicts import DEPENDS, NEGLIGIBLE

VERDICT_STYLES = {
    "helps": "bold green",
    "hurts": "bold red",
    "cannot tell": "yellow",
    NEGLIGIBLE: "blue",
    DEPENDS: "bold yellow",
}
DIFF_STYLES = {"+": "green", "-": "red"}
GAP = 2  # between two columns in the terminal
FIGURE_FOLDER = "report-figures"
STAMP = "Written by lm report."
COLUMN_CHARACTERS = 58  # of a table's text that fit in one of a page's two columns
LATEX_ESCAPES = {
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
IN_LATEX = "effects_by", "effects", "speedups", "arms", "costs"


def print_document(document: Document) -> None:
    """The least important section comes first, so that the answer and the next steps stay on the screen."""
    console.print(f"\n{document.title}", style="bold")
    next_steps: list[Paragraph] = []
    for section in reversed(document.sections):
        if section.name == "next":
            next_steps += section.paragraphs
            continue
        console.print(f"\n{section.title}", style="bold")
        if section.table:
            _print_table(section.table)
        _print_paragraphs(section.paragraphs)
    if document.cautions:
        console.print("\nTake care", style="bold")
    for caution in document.cautions:
        _print_wrapped(caution, bullet="- ")
    console.print()
    _print_wrapped(" ".join(document.answer), style="bold")
    _print_paragraphs([*map(Paragraph, document.remarks), *next_steps])


def _print_paragraphs(paragraphs: Iterable[Paragraph]) -> None:
    for paragraph in paragraphs:
        _print_wrapped(paragraph.text)
        for line in paragraph.code:
            console.print(f"  {line}", style=DIFF_STYLES.get(line[0]))


def _print_table(table: Table) -> None:
    first, *others = (title for title in table.columns if title not in table.listed)
    while others:
        others = _print_columns(table, [first, *others])
    shown = table.records[: table.most_listed]
    for record in shown:
        cells = [form.format(record[title]) for title, form in table.listed.items() if record[title].strip(NOTHING)]
        if cells:
            _print_wrapped(one_line(f"{record[first]}: {'; '.join(cells)}"), bullet="- ")
    if left := len(table.records) - len(shown):
        console.print(f"  and {left} more, listed in runs.csv")
    _print_wrapped(table.caption, style="dim")


def _print_columns(table: Table, titles: list[str]) -> list[str]:
    """Prints as many of these columns as fit, and returns the rest."""
    columns = table.columns
    widths = [max(map(cell_len, [*one_line(title).split(), *columns[title]])) for title in titles]
    widths[0] = min(widths[0], console.width // 2)  # longer names wrap
    fitting = sum(sum(widths[: end + 1]) + GAP * end <= console.width for end in range(len(widths)))
    if fitting < len(titles):
        fitting = max(2, min(fitting, len(titles) // 2))

    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, title in enumerate(titles[:fitting]):
        width = widths[index] if index else None
        drawn.add_column(
            Text(one_line(title)), justify="left" if table.is_text(title) else "right", overflow="fold", width=width
        )
    for row in zip(*(columns[title] for title in titles[:fitting]), strict=True):
        drawn.add_row(*(Text(cell, VERDICT_STYLES.get(cell, "")) for cell in row))
    console.print(drawn, soft_wrap=False)
    if fitting < len(titles):
        console.print()
    return titles[fitting:]


def _print_wrapped(text: str, bullet: str = "", style: str = "") -> None:
    width = min(console.width, 100)
    for line in textwrap.wrap(bullet + text, width, subsequent_indent=" " * len(bullet), break_on_hyphens=False):
        console.print(line, style=style)


def as_markdown(document: Document) -> str:
    blocks = [
        f"# {_markdown(document.title)}",
        f"**{_markdown(' '.join(document.answer))}**",
        *map(_markdown, document.remarks),
        "\n".join(f"- {_markdown(caution)}" for caution in document.cautions),
    ]
    for section in document.sections:
        blocks.append(markdown_table(section.table) if section.table else f"## {_markdown(section.title)}")
        for paragraph in section.paragraphs:
            blocks += _markdown(paragraph.text), "\n".join(f"    {line}" for line in paragraph.code)
        if plot := section.plot:
            blocks += f"![{plot.title}]({FIGURE_FOLDER}/{section.name}.svg)", _markdown(plot.caption)
    return "\n\n".join(filter(None, blocks)) + "\n"


def markdown_table(table: Table) -> str:
    header, *rows = (list(map(_markdown, row)) for row in (table.columns, *table.rows))
    rule = ["---" if table.is_text(title) else "--:" for title in table.columns]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    return f"## {_markdown(table.title)}\n\n{grid}\n\n{_markdown(table.caption)}".rstrip()


def _markdown(text: str) -> str:
    """An underscore inside a word is no markup, and reads better left alone."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))


def as_html(document: Document) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lm.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda image: base64.b64encode(image).decode()
    environment.filters["one_line"] = one_line
    return environment.get_template("report.html").render(document=document, verdicts=VERDICT_STYLES)


def as_latex(document: Document, held_equal: str | None) -> str:
    tables = ["\n".join(latex_table(table, held_equal)) for name, table in document.tables.items() if name in IN_LATEX]
    return "\n\n".join([f"% {STAMP} Each report rewrites it.", *tables]) + "\n"


def latex_table(table: Table, held_equal: str | None, label: str | None = None) -> Iterator[str]:
    columns = {title: cells for title, cells in table.columns.items() if title not in table.not_in_latex}
    width = sum(max(map(len, [title, *cells])) + 2 for title, cells in columns.items())
    kind = "table*" if width > COLUMN_CHARACTERS else "table"
    escaped = [map(_latex if table.is_text(title) else _latex_number, cells) for title, cells in columns.items()]
    yield from (rf"\begin{{{kind}}}", r"\centering\footnotesize\setlength{\tabcolsep}{3.5pt}")
    yield rf"\begin{{tabular}}{{{''.join('l' if table.is_text(title) else 'r' for title in columns)}}}"
    yield from (r"\hline", " & ".join(map(_latex, columns)) + r" \\", r"\hline")
    for row in zip(*escaped, strict=True):
        yield " & ".join(row) + r" \\"
    yield from (r"\hline", r"\end{tabular}")
    yield rf"\caption{{{_latex(' '.join(filter(None, [f'{table.title}.', held_equal, table.caption])))}}}"
    if label:
        yield rf"\label{{{label}}}"
    yield rf"\end{{{kind}}}"


def _latex(text: str) -> str:
    return "".join(LATEX_ESCAPES.get(char, char) for char in one_line(text))


def _latex_number(cell: str) -> str:
    return "--" if cell == NOTHING else re.sub(r"\{-\}(?=\d)", "$-$", _latex(cell))
