"""An answer as `lm.report()` and `lm.sweep()` hand it to a script or a notebook."""

import html
from functools import cached_property
from typing import Any

from pandas import DataFrame

from lm.console import one_line
from lm.reporting.answers import Answer, document_of, for_sharing
from lm.reporting.comparison import Comparison
from lm.reporting.forecast import Forecast
from lm.reporting.outputs.renderers import as_html
from lm.reporting.pages.fields import EFFECT_FIELDS, run_fields


class Results:
    """The results of a sweep, of its proxy runs or of several sweeps. The effects are on `score` and `metric`."""

    def __init__(self, source: Answer) -> None:
        self._source: Any = source
        self._content = document_of(source).content
        self.answer: str = self._content["answer"]
        self.warnings: list[str] = self._content["warnings"]
        self.effects = _frame(self._content["effects"], *EFFECT_FIELDS)  # averaged over the other factors
        if isinstance(source, Comparison):
            self.sweeps = list(map(Results, source.reports))
            return
        self.folder = source.folder
        self.metric: str = self._content["metric"]
        self.score: str = self._content["score"]
        self.effects_by = _frame(self._content["effects_by"], "by", "at", *EFFECT_FIELDS)
        if isinstance(source, Forecast):
            self.copies = list(map(Results, source.reports))
        else:
            self.winner = source.winner and source.winner.path  # for `lm.load`

    @cached_property
    def arms(self) -> DataFrame:
        """A row for each arm, with a column for each factor."""
        rows = []
        for fields in self._content["arms"]:
            row = {"label": fields["label"], **fields["levels"], **fields}
            del row["levels"]
            for name in "speedup_flops", "speedup_seconds":
                ratio = row[name] or {}
                row |= {name: ratio.get("value"), f"{name}_low": ratio.get("low"), f"{name}_high": ratio.get("high")}
            rows.append(row)
        return _frame(rows, "label")

    @cached_property
    def runs(self) -> DataFrame:
        """A row for each run, counted or not. `folder` can be passed to `lm.load`."""
        rows = [run_fields(self._source, entry) for entry in self._source.statuses]
        return _frame([row | {"folder": row["folder"] and self.folder / row["folder"]} for row in rows], "folder")

    def __repr__(self) -> str:
        return f"<Results of {one_line(str(getattr(self, 'folder', 'several sweeps')))}: {self.answer}>"

    def _repr_html_(self) -> str:
        """Show the page redacted, since notebooks are shared, and in a frame, so that its style does not spread."""
        page = html.escape(as_html(for_sharing(self._source, "svg")))
        return f'<iframe title="lm report" sandbox style="width:100%;height:800px;border:0" srcdoc="{page}"></iframe>'


def _frame(rows: list[dict[str, Any]], *if_empty: str) -> DataFrame:
    return DataFrame(rows, columns=None if rows else list(if_empty))
