"""An answer as `lm.report()` and `lm.sweep()` hand it to a script or a notebook."""

import html
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lm.console import one_line
from lm.reporting.comparison import Comparison
from lm.reporting.forecast import Forecast
from lm.reporting.outputs.renderers import as_html
from lm.reporting.outputs.writing import Answer, for_sharing, page_of
from lm.reporting.pages.fields import EFFECT_FIELDS, QUESTION_FIELDS, run_fields
from lm.reporting.report import Report

if TYPE_CHECKING:
    from pandas import DataFrame


class AnyResults:
    """What the results of every kind have."""

    _subject: str
    _columns: tuple[str, ...] = EFFECT_FIELDS

    def __init__(self, source: Answer) -> None:
        self._source = source
        self._content = page_of(source).as_json()
        self.answer: str = self._content["answer"]
        self.warnings: list[str] = self._content["warnings"]

    @cached_property
    def effects(self) -> "DataFrame":
        """A row for each change against its baseline, averaged over the other factors."""
        return _frame(self._content["effects"], *self._columns)

    def __repr__(self) -> str:
        return f"<Results of {self._subject}: {self.answer}>"

    def _repr_html_(self) -> str:
        """The page is redacted, since a notebook gets passed on. A frame keeps its style from the notebook's."""
        page = html.escape(as_html(for_sharing(self._source, "svg").document))
        return f'<iframe title="lm report" sandbox style="width:100%;height:800px;border:0" srcdoc="{page}"></iframe>'


class FolderResults(AnyResults):
    """What the results of one folder have."""

    def __init__(self, source: Report | Forecast) -> None:
        super().__init__(source)
        self.folder = source.folder
        self._subject = one_line(str(source.folder))
        self.metric: str = self._content["metric"]
        self.score: str = self._content["score"]

    @cached_property
    def effects_by(self) -> "DataFrame":
        """A row for each change at each level of `by`."""
        return _frame(self._content["effects_by"], "by", "at", *self._columns)


class Results(FolderResults):
    """The results of a sweep. Its effects are on the scores that `metric` and `score` name, as the answer is."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._report = report
        self.winner = report.winner.path if report.winner else None  # for `lm.load`

    @cached_property
    def arms(self) -> "DataFrame":
        """A row for each arm, with a column for each factor."""
        rows = []
        for fields in self._content["arms"]:
            row = {"label": fields["label"], **fields["levels"], **fields}
            del row["levels"]
            for name in "speedup_flops", "speedup_seconds":
                ratio = row[name] or {}
                row |= {name: ratio.get("value"), f"{name}_low": ratio.get("low"), f"{name}_high": ratio.get("high")}
            rows.append(row)
        return _frame(rows, *(rows[0] if rows else ["label"]))

    @cached_property
    def runs(self) -> "DataFrame":
        """A row for each run, counted or not. `folder` can be passed to `lm.load`."""
        rows = [
            run_fields(self._report, run_status) | {"folder": run_status.name and self.folder / run_status.name}
            for run_status in self._report.statuses
        ]
        return _frame(rows, *(rows[0] if rows else ["folder"]))


class ForecastResults(FolderResults):
    """The results of proxy runs. Its effects say what is likely in the real runs."""

    _columns = *QUESTION_FIELDS, "verdict", "note"

    def __init__(self, forecast: Forecast) -> None:
        super().__init__(forecast)
        self.copies = list(map(Results, forecast.reports))


class ComparisonResults(AnyResults):
    """The results of several folders. Effects of the same `change` have the same settings and code."""

    _columns = "change", "sweep", "by", "at", *EFFECT_FIELDS

    def __init__(self, comparison: Comparison) -> None:
        super().__init__(comparison)
        self.sweeps = list(map(Results, comparison.reports))
        self._subject = f"{len(self.sweeps)} sweeps"


def _frame(rows: list[dict[str, Any]], *columns: str) -> "DataFrame":
    import pandas

    return pandas.DataFrame(rows, columns=list(columns))
