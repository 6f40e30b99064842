"""The report in a terminal or a log."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from rich import box
from rich.cells import cell_len
from rich.table import Table as RichTable
from rich.text import Text

from lm.console import console, one_line
from lm.reporting.findings.effects import DEPENDS, NEGLIGIBLE, Effect
from lm.reporting.findings.ladders import Speedup
from lm.reporting.pages.columns import Column, Table
from lm.reporting.pages.page import Page
from lm.reporting.pages.sharing import typed_path
from lm.reporting.pages.wording import shell_line
from lm.reporting.report import Report

STYLES = {
    "helps": "bold green",
    "hurts": "bold red",
    "cannot tell": "yellow",
    NEGLIGIBLE: "blue",
    DEPENDS: "bold yellow",
}
DIFF_STYLES = {"+": "green", "-": "red"}
GAP = 2
MOST_LISTED = 8  # of each status


def print_report(report: Report) -> None:
    """The details come first, so that the answer is what stays on the screen."""
    page = Page(report)
    _heading(f"Report on {one_line(report.name)}: {page.scope}")
    if table := page.tables.get("setup"):
        for what, value in table.rows[:-1]:  # without the command
            print_paragraph(value, bullet=f"{what}: ", style="dim")
    for name in "arms", "costs", "ladder", "tuning", "interactions":
        if table := page.tables.get(name):
            print_table(table)
    if page.edits:
        _heading("Versions")
    for edit in page.edits:
        print_paragraph(edit.title)
        for line in edit.lines:
            console.print(Text(f"  {line}", DIFF_STYLES.get(line[0], "dim")))
    if table := page.tables.get("exceptions"):
        _print_exceptions(table)
    if table := page.tables.get("rates"):
        _heading(table.title)
        for arm, rate, trials in table.rows:
            print_paragraph(f"{arm}: {rate}. Tried {trials}", bullet="- ")
    for name, effects in ("effects", report.effects), ("effects_by", report.parts):
        if effects:
            _print_effects(page.tables[name], effects)
    if report.speedups:
        _print_speedups(page.tables["speedups"], list(report.speedups.values()))
    print_cautions(page.cautions)

    console.print()
    print_paragraph(" ".join(page.answer), style="bold")
    for sentence in filter(None, [page.held_equal, *page.worth]):
        print_paragraph(sentence)
    if page.next_rung_command:
        console.print(f"Extend the ladder:\n  {page.next_rung_command}")
    if page.winner:
        print_paragraph(f"{page.winner} Try it:")
        console.print(f"  {page.generate_command}")
    if page.confirm_command:
        console.print(f"{page.confirm_title}:\n  {page.confirm_command}")
    if report.out:
        console.print("The full report, with its tables and figures as files beside it:")
        console.print(f"  {shell_line([str(typed_path(report, report.out) / 'report.html')])}")


def print_table(table: Table) -> None:
    _heading(table.title)
    _print_columns(table.columns)
    print_paragraph(table.caption, style="dim")


def print_cautions(cautions: Sequence[str]) -> None:
    if cautions:
        _heading("Take care")
    for caution in cautions:
        print_paragraph(caution, bullet="- ")


def _print_effects(table: Table, effects: Sequence[Effect]) -> None:
    _heading(table.title)
    _print_columns(table.columns)
    for index, effect in enumerate(effects):
        row = table.row(index)
        evidence = "" if effect.p_adjusted is None else f"{row['Seeds']} seeds, p {row['p']}"
        print_paragraph(
            f"{row['Change']}: {'; '.join(filter(None, [evidence, row['Note'], row['Price']]))}", bullet="- "
        )
    print_paragraph(table.caption, style="dim")


def _print_speedups(table: Table, speedups: Sequence[Speedup]) -> None:
    _heading(table.title)
    is_rival = [found.place != "baseline" for found in speedups]  # a baseline is worth 1 by definition
    _print_columns([replace(column, cells=list(compress(column.cells, is_rival))) for column in table.columns])
    for row in (table.row(index) for index, found in enumerate(speedups) if not found.flops):
        print_paragraph(f"{row['Arm']}: {row['Note']}", bullet="- ")
    print_paragraph(table.caption, style="dim")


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


def _print_columns(columns: Sequence[Column]) -> None:
    """As many columns as fit; the rest follow in another table, under the same first column."""
    columns = [column for column in columns if column.in_terminal]
    widths = [max(map(cell_len, [*column.title.split(), *column.cells])) for column in columns]
    widths[0] = min(widths[0], console.width // 2)  # longer names wrap
    fitting = sum(sum(widths[: end + 1]) + GAP * end <= console.width for end in range(len(widths)))
    if fitting < len(columns):
        fitting = max(2, min(fitting, len(columns) // 2))

    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, column in enumerate(columns[:fitting]):
        width = widths[index] if index else None
        drawn.add_column(Text(column.title), justify="left" if column.words else "right", overflow="fold", width=width)
    for row in zip(*(column.cells for column in columns[:fitting]), strict=True):
        drawn.add_row(*(Text(cell, STYLES.get(cell, "")) for cell in row))
    console.print(drawn, soft_wrap=False)
    if fitting < len(columns):
        console.print()
        _print_columns([columns[0], *columns[fitting:]])


def _heading(text: str) -> None:
    console.print(f"\n{text}", style="bold")


def print_paragraph(text: str, bullet: str = "", style: str = "") -> None:
    width = min(console.width, 100)
    for line in textwrap.wrap(bullet + text, width, subsequent_indent=" " * len(bullet), break_on_hyphens=False):
        console.print(line, style=style)
