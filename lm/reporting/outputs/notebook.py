"""A report as `lm.report()` and `lm.sweep()` hand it to a script or a notebook."""

import html
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm.console import one_line
from lm.reporting.outputs import json_and_csv as exports
from lm.reporting.outputs.documents import as_html
from lm.reporting.pages.page import Page
from lm.reporting.pages.sharing import for_sharing
from lm.reporting.plots.figures import draw_plots
from lm.reporting.report import Report

if TYPE_CHECKING:
    from pandas import DataFrame


class Results:
    """The effects are on the scores that `metric` and `score` name, as the answer is."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self.folder: Path = report.folder
        self.metric: str = report.metric
        self.score: str = report.score_name

    @property
    def answer(self) -> str:
        return " ".join(self._page.answer)

    @property
    def warnings(self) -> list[str]:
        return self._page.cautions

    @property
    def winner(self) -> Path | None:
        """The best weights of the best arm, for `lm.load`."""
        return self._report.winner.path if self._report.winner else None

    @cached_property
    def effects(self) -> "DataFrame":
        """A row for each change against its baseline, averaged over the other factors."""
        return frame([exports.effect_fields(effect) for effect in self._report.effects], exports.EFFECT_FIELDS)

    @cached_property
    def effects_by(self) -> "DataFrame":
        """A row for each change at each level of `by`."""
        rows = [exports.effect_fields(effect) for effect in self._report.effects_by]
        return frame(rows, ("by", "at", *exports.EFFECT_FIELDS))

    @cached_property
    def arms(self) -> "DataFrame":
        """A row for each arm, with a column for each factor."""
        rows = []
        for arm in self._report.arms.values():
            fields = exports.arm_fields(self._report, arm)
            row = {"label": fields.pop("label"), **fields.pop("levels"), **fields}
            for name in "speedup_flops", "speedup_seconds":
                ratio = row[name] or {}
                row |= {name: ratio.get("value"), f"{name}_low": ratio.get("low"), f"{name}_high": ratio.get("high")}
            rows.append(row)
        return frame(rows, rows[0] if rows else ["label"])

    @cached_property
    def runs(self) -> "DataFrame":
        """A row for each run, counted or not. `folder` can be passed to `lm.load`."""
        rows = [exports.run_fields(self._report, fate) for fate in self._report.fates]
        rows = [row | {"folder": row["folder"] and self.folder / row["folder"]} for row in rows]
        return frame(rows, rows[0] if rows else ["folder"])

    @cached_property
    def _page(self) -> Page:
        return Page(self._report)

    def __repr__(self) -> str:
        return f"<Results of {one_line(str(self.folder))}: {self.answer}>"

    def _repr_html_(self) -> str:
        shared = for_sharing(self._report)  # a notebook gets passed on with its output
        return framed(as_html(shared, Page(shared), draw_plots(shared, "svg")))


def framed(document: str) -> str:
    """In a frame of its own, where the report's style cannot reach the notebook's page."""
    page = html.escape(document)
    return f'<iframe title="lm report" sandbox style="width:100%;height:800px;border:0" srcdoc="{page}"></iframe>'


def frame(rows: list[dict[str, Any]], columns: Iterable[str]) -> "DataFrame":
    import pandas

    return pandas.DataFrame(rows, columns=list(columns))
