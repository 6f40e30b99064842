"""Several sweeps side by side, for a script or a notebook."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from lm.reporting.comparison import Comparison
from lm.reporting.outputs.brief import brief_html
from lm.reporting.outputs.json_and_csv import EFFECT_FIELDS, as_json, effect_fields, plain_json
from lm.reporting.outputs.notebook import Results, frame, framed
from lm.reporting.pages.comparison import ComparisonPage

if TYPE_CHECKING:
    from pandas import DataFrame


def comparison_json(page: ComparisonPage) -> dict[str, Any]:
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
        return framed(brief_html(self._page, {}))
