"""One renderer of a document for each format: the terminal, Markdown, HTML, and LaTeX that needs no package."""

import base64
import itertools
import re
import textwrap
from collections.abc import Iterable
from typing import Any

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
    """Print the least important section first, so that the answer and the next steps stay on the screen."""
    console.print(f"\n{document.title}", style="bold")
    for name, title in reversed(document.headings.items()):
        if name != "next":
            console.print(f"\n{title}", style="bold")
            if name in document.tables:
                _print_table(document.tables[name])
            _print_paragraphs(document.paragraphs.get(name, ()))
    if document.cautions:
        console.print("\nWarnings", style="bold")
    for caution in document.cautions:
        _print_wrapped(caution, bullet="- ")
    console.print()
    _print_wrapped(" ".join(document.answer), style="bold")
    _print_paragraphs([*map(Paragraph, document.remarks), *document.paragraphs.get("next", ())])


def _print_paragraphs(paragraphs: Iterable[Paragraph]) -> None:
    for paragraph in paragraphs:
        _print_wrapped(paragraph.text)
        for line in paragraph.code:
            console.print(f"  {line}", style=DIFF_STYLES.get(line[0]))


def _print_table(table: Table) -> None:
    first, *others = (title for title in table.columns if title not in table.listed)
    widths = {title: max(map(cell_len, [*title.split(), *cells])) for title, cells in table.columns.items()}
    widths[first] = min(widths[first], console.width // 2)  # Longer names wrap.
    while others:  # The columns that do not fit go on in another table.
        ends = itertools.accumulate(GAP + widths[title] for title in others)
        count = max(1, sum(widths[first] + end <= console.width for end in ends))
        titles, others = [first, *others[:count]], others[count:]
        drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for title in titles:
            justify: Any = "right" if title in table.numeric else "left"
            drawn.add_column(Text(title), justify=justify, overflow="fold", width=widths[title])
        for record in table.records:
            drawn.add_row(*(Text(record[title], VERDICT_STYLES.get(record[title], "")) for title in titles))
        console.print(drawn, soft_wrap=False)
        if others:
            console.print()
    shown = table.records[: table.most_listed]
    for record in shown:
        cells = [form.format(record[title]) for title, form in table.listed.items() if record[title].strip(NOTHING)]
        if cells:
            _print_wrapped(f"{record[first]}: {'; '.join(cells)}", bullet="- ")
    if left := len(table.records) - len(shown):
        console.print(f"  and {left} more, listed in runs.csv")
    _print_wrapped(table.caption, style="dim")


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
    for name, title in document.headings.items():
        blocks.append(markdown_table(document.tables[name]) if name in document.tables else f"## {_markdown(title)}")
        for paragraph in document.paragraphs.get(name, ()):
            blocks += _markdown(paragraph.text), "\n".join(f"    {line}" for line in paragraph.code)
        if plot := document.plots.get(name):
            blocks += f"![{plot.title}]({FIGURE_FOLDER}/{name}.svg)", _markdown(plot.caption)
    return "\n\n".join(filter(None, blocks)) + "\n"


def markdown_table(table: Table) -> str:
    header, *rows = (list(map(_markdown, row)) for row in (table.columns, *table.rows))
    rule = ["--:" if title in table.numeric else "---" for title in table.columns]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    return f"## {_markdown(table.title)}\n\n{grid}\n\n{_markdown(table.caption)}".rstrip()


def _markdown(text: str) -> str:
    """Escape all markup. An underscore inside a word is not markup, and reads better if it is left alone."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))


def as_html(document: Document) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lm.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("report.html")
    return template.render(document=document, verdicts=VERDICT_STYLES, base64=base64)


def as_latex(document: Document) -> str:
    tables = [latex_table(table, document.held_equal) for name, table in document.tables.items() if name in IN_LATEX]
    return "\n\n".join([f"% {STAMP} Each report rewrites it.", *tables]) + "\n"


def latex_table(table: Table, held_equal: str, label: str | None = None) -> str:
    columns = {title: cells for title, cells in table.columns.items() if title not in table.not_in_latex}
    width = sum(max(map(len, [title, *cells])) + 2 for title, cells in columns.items())
    kind = "table*" if width > COLUMN_CHARACTERS else "table"
    escaped = [map(_latex_number if title in table.numeric else _latex, cells) for title, cells in columns.items()]
    header, *rows = (" & ".join(row) + r" \\" for row in (map(_latex, columns), *zip(*escaped, strict=True)))
    alignment = "".join("r" if title in table.numeric else "l" for title in columns)
    caption = " ".join(filter(None, [f"{table.title}.", held_equal, table.caption]))
    lines = [
        rf"\begin{{{kind}}}",
        r"\centering\footnotesize\setlength{\tabcolsep}{3.5pt}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\hline", header, r"\hline", *rows, r"\hline"),
        r"\end{tabular}",
        rf"\caption{{{_latex(caption)}}}",
        label and rf"\label{{{label}}}",
        rf"\end{{{kind}}}",
    ]
    return "\n".join(filter(None, lines))


def _latex(text: str) -> str:
    return "".join(LATEX_ESCAPES.get(char, char) for char in one_line(text))


def _latex_number(cell: str) -> str:
    return "--" if cell == NOTHING else re.sub(r"(?<!\d)\{-\}(?=\d)", "$-$", _latex(cell))
