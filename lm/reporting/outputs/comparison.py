"""Several sweeps side by side: in the terminal, in files, and for a script or a notebook."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm.console import console, say_json
from lm.files import make_output_folder, write_json, write_text
from lm.reporting.comparison import Comparison
from lm.reporting.outputs.documents import markdown, markdown_table, template
from lm.reporting.outputs.json_and_csv import EFFECT_FIELDS, FORMAT_VERSION, as_json, effect_fields, plain_json
from lm.reporting.outputs.notebook import Results, frame, framed
from lm.reporting.outputs.terminal import print_cautions, print_paragraph, print_table
from lm.reporting.pages.comparison import ComparisonPage
from lm.reporting.pages.wording import shell_line

if TYPE_CHECKING:
    from pandas import DataFrame


def print_comparison(comparison: Comparison) -> None:
    page = ComparisonPage(comparison)
    console.print(page.title, style="bold")
    for table in reversed(page.tables.values()):
        print_table(table)
    print_cautions(page.cautions)
    console.print()
    print_paragraph(" ".join(page.answer), style="bold")
    if comparison.out:
        console.print(f"The full report:\n  {shell_line([str(comparison.out / 'report.html')])}")
    else:
        console.print("To keep this as files, add --out DIR.")


def print_comparison_json(comparison: Comparison) -> None:
    say_json({"format_version": FORMAT_VERSION, **_as_json(ComparisonPage(comparison))})


def write_comparison(comparison: Comparison, out: Path) -> None:
    page = ComparisonPage(comparison)
    if not out.exists():
        make_output_folder(out)
    write_json(out / "report.json", _as_json(page), FORMAT_VERSION)
    write_text(out / "report.md", "\n\n".join(_blocks(page)) + "\n")
    write_text(out / "report.html", _as_html(page))


def _as_html(page: ComparisonPage) -> str:
    return template("comparison.html").render(page=page)


def _blocks(page: ComparisonPage) -> Iterator[str]:
    yield f"# {markdown(page.title)}"
    yield f"**{markdown(' '.join(page.answer))}**"
    if page.cautions:
        yield "\n".join(f"- {markdown(caution)}" for caution in page.cautions)
    for table in page.tables.values():
        yield from markdown_table(table)


def _as_json(page: ComparisonPage) -> dict[str, Any]:
    content = {
        "answer": " ".join(page.answer),
        "warnings": page.cautions,
        "effects": _effects(page),
        "sweeps": [
            as_json(report, own) | {"name": name}
            for name, report, own in zip(page.sweeps, page.reports, page.pages, strict=True)
        ],
    }
    return plain_json(content)


def _effects(page: ComparisonPage) -> list[dict[str, Any]]:
    """A row for each change in each sweep that measured it."""
    rows = []
    for label, change in zip(page.labels, page.comparison.changes, strict=True):
        for index, effect in enumerate(change.effects):
            if effect:  # its shared twin is at the same place
                own, twins = (
                    each[index].effects + each[index].effects_by for each in (page.comparison.reports, page.reports)
                )
                shared = twins[own.index(effect)]
                rows.append({"change": label, "sweep": page.sweeps[index], **effect_fields(shared)})
    return rows


class ComparisonResults:
    """What `lm.report` gives for several folders."""

    def __init__(self, comparison: Comparison) -> None:
        self._page = ComparisonPage(comparison)
        self.answer: str = " ".join(self._page.answer)
        self.warnings: list[str] = self._page.cautions
        self.sweeps: list[Results] = list(map(Results, comparison.reports))

    @cached_property
    def effects(self) -> "DataFrame":
        """A row for each change in each sweep. Rows of the same `change` have the same settings and code."""
        return frame(_effects(self._page), ("change", "sweep", "by", "at", *EFFECT_FIELDS))

    def __repr__(self) -> str:
        return f"<Results of {len(self.sweeps)} sweeps: {self.answer}>"

    def _repr_html_(self) -> str:
        return framed(_as_html(self._page))
