"""report.tex: the main tables, for `\\input` into a paper. They need no package."""

import re
from collections.abc import Iterator, Sequence

from lm.reporting.factors import printable
from lm.reporting.tables import Page
from lm.reporting.wording import NOTHING, Table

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


def as_latex(page: Page) -> str:
    tables = [(page.tables[name], columns) for name, columns in COLUMNS.items() if name in page.tables]
    blocks = ["\n".join(_table(table, columns, page.held_equal)) for table, columns in tables]
    return "\n\n".join(["% Written by lm report. Each report rewrites it.", *blocks]) + "\n"


def escape(text: str) -> str:
    return "".join(ESCAPES.get(char, char) for char in printable(text))


def _table(table: Table, columns: Sequence[int], held_equal: str | None) -> Iterator[str]:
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
