"""A page that stands above several reports, such as a comparison or a forecast: in the terminal and in files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from lm.console import console
from lm.files import make_output_folder, write_json, write_text
from lm.reporting.outputs.documents import markdown, markdown_table, template
from lm.reporting.outputs.json_and_csv import FORMAT_VERSION
from lm.reporting.outputs.terminal import print_cautions, print_paragraph, print_table
from lm.reporting.pages.columns import Table
from lm.reporting.pages.wording import shell_line
from lm.reporting.plots.figures import Plot


class Brief(Protocol):
    title: str
    answer: list[str]
    cautions: list[str]
    tables: dict[str, Table]  # the one that matters most first


def print_brief(page: Brief, out: Path | None) -> None:
    console.print(page.title, style="bold")
    for table in reversed(page.tables.values()):
        print_table(table)
    print_cautions(page.cautions)
    console.print()
    print_paragraph(" ".join(page.answer), style="bold")
    if out:
        console.print(f"The full report:\n  {shell_line([str(out / 'report.html')])}")
    else:
        console.print("To keep this as files, add --out DIR.")


def write_brief(page: Brief, content: Mapping[str, Any], plots: Mapping[str, Plot], out: Path) -> None:
    if not out.exists():
        make_output_folder(out)
    write_json(out / "report.json", content, FORMAT_VERSION)
    write_text(out / "report.md", "\n\n".join(_blocks(page)) + "\n")
    write_text(out / "report.html", brief_html(page, plots))


def brief_html(page: Brief, plots: Mapping[str, Plot]) -> str:
    return template("brief.html").render(page=page, plots=plots)


def _blocks(page: Brief) -> Iterator[str]:
    yield f"# {markdown(page.title)}"
    yield f"**{markdown(' '.join(page.answer))}**"
    if page.cautions:
        yield "\n".join(f"- {markdown(caution)}" for caution in page.cautions)
    for table in page.tables.values():
        yield from markdown_table(table)
