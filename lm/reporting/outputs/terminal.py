"""The report in a terminal or a log."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rich import box
from rich.cells import cell_len
from rich.table import Table as RichTable
from rich.text import Text

from lm.console import console
from lm.reporting.collecting.factors import printable, shell_line
from lm.reporting.findings.effects import DEPENDS, NEGLIGIBLE
from lm.reporting.pages.sharing import typed_path
from lm.reporting.pages.tables import build_page
from lm.reporting.pages.wording import NOTHING, Table
from lm.reporting.report import Report

STYLES = {
    "helps": "bold green",
    "hurts": "bold red",
    "cannot tell": "yellow",
    NEGLIGIBLE: "blue",
    DEPENDS: "bold yellow",
}
GAP = 2
MOST_LISTED = 8  # of each status


def print_report(report: Report) -> None:
    """The details come first, so that the answer is what stays on the screen."""
    page = build_page(report)
    _heading(f"Report on {printable(report.name)}: {page.scope}")
    if table := page.tables.get("setup"):
        for what, value in (row for row in table.rows if row[0] != "Command"):
            _paragraph(value, bullet=f"{what}: ", style="dim")
    for name in "arms", "costs", "ladder", "tuning", "interactions":
        if table := page.tables.get(name):
            _heading(table.title)
            _print_columns(table, range(len(table.columns)))
            _paragraph(table.caption, style="dim")
    if table := page.tables.get("exceptions"):
        _print_exceptions(table)
    if table := page.tables.get("rates"):
        _heading(table.title)
        for arm, rate, trials in table.rows:
            _paragraph(f"{arm}: {rate}. Tried {trials}", bullet="- ")
    for name, columns in ("effects", (0, 1, 2, 3, 4)), ("effects_by", (0, 2, 3, 4)):
        if table := page.tables.get(name):
            _print_effects(table, columns)
    if table := page.tables.get("speedups"):
        _heading(table.title)
        rivals = [row for row in table.rows if row[1] != "1"]  # a baseline is worth 1 by definition
        _print_columns(replace(table, rows=rivals), range(3))
        for arm, in_flops, _, note in table.rows:
            if in_flops == NOTHING:
                _paragraph(f"{arm}: {note}", bullet="- ")
        _paragraph(table.caption, style="dim")
    if page.cautions:
        _heading("Take care")
        for caution in page.cautions:
            _paragraph(caution, bullet="- ")

    console.print()
    _paragraph(" ".join(page.answer), style="bold")
    for sentence in filter(None, [page.held_equal, *page.worth]):
        _paragraph(sentence)
    if page.next_rung_command:
        console.print(f"Extend the ladder:\n  {page.next_rung_command}")
    if page.winner:
        _paragraph(f"{page.winner} Try it:")
        console.print(f"  {page.generate_command}")
    if page.confirm_command:
        console.print(f"Confirm on fresh seeds:\n  {page.confirm_command}")
    if report.out:
        console.print("The full report, with its tables and figures as files beside it:")
        console.print(f"  {shell_line([str(typed_path(report, report.out) / 'report.html')])}")


def _print_effects(table: Table, columns: Sequence[int]) -> None:
    _heading(table.title)
    _print_columns(table, columns)
    for name, *_, p, seeds, price, note in table.rows:
        evidence = f"{seeds} seeds, p {p}" if p != NOTHING else ""
        _paragraph(f"{name}: {'; '.join(filter(None, [evidence, note, price]))}", bullet="- ")
    _paragraph(table.caption, style="dim")


def _print_exceptions(table: Table) -> None:
    _heading(table.title)
    by_status = defaultdict(list)
    for run, status, why, folder in table.rows:
        by_status[status].append(f"{folder if status == 'superseded' else run}: {why}")
    for status, lines in by_status.items():
        console.print(f"{status.capitalize()} ({len(lines)})")
        for line in lines[:MOST_LISTED]:
            console.print(f"  {line}")
        if len(lines) > MOST_LISTED:
            console.print(f"  and {len(lines) - MOST_LISTED} more, listed in runs.csv")


def _print_columns(table: Table, columns: Sequence[int]) -> None:
    """As many columns as fit; the rest follow in another table, under the same first column."""
    widths = [
        max(map(cell_len, [*table.columns[index].split(), *(row[index] for row in table.rows)])) for index in columns
    ]
    widths[0] = min(widths[0], console.width // 2)  # longer names wrap
    fitting = sum(sum(widths[: end + 1]) + GAP * end <= console.width for end in range(len(widths)))
    if fitting < len(columns):
        fitting = max(2, min(fitting, len(columns) // 2))

    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, width in zip(columns[:fitting], widths, strict=False):
        title, words = Text(table.columns[index]), index in table.words
        drawn.add_column(title, justify="left" if words else "right", overflow="fold", width=width if index else None)
    for row in table.rows:
        drawn.add_row(*(Text(row[index], STYLES.get(row[index], "")) for index in columns[:fitting]))
    console.print(drawn, soft_wrap=False)
    if fitting < len(columns):
        console.print()
        _print_columns(table, [columns[0], *columns[fitting:]])


def _heading(text: str) -> None:
    console.print(f"\n{text}", style="bold")


def _paragraph(text: str, bullet: str = "", style: str = "") -> None:
    width, indent = min(console.width, 100), " " * len(bullet)
    for line in textwrap.wrap(bullet + text, width, subsequent_indent=indent, break_on_hyphens=False):
        console.print(line, style=style)
