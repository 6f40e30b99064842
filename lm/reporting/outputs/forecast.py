"""A forecast for a script or a notebook."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm.console import one_line
from lm.reporting.forecast import Forecast, Trend
from lm.reporting.outputs.brief import brief_html
from lm.reporting.outputs.json_and_csv import effect_fields, plain_json
from lm.reporting.outputs.notebook import Results, frame, framed
from lm.reporting.pages.forecast import ForecastPage
from lm.reporting.plots.figures import draw_scales

if TYPE_CHECKING:
    from pandas import DataFrame

QUESTION_FIELDS = "factor", "baseline", "level"


def forecast_json(page: ForecastPage) -> dict[str, Any]:
    forecast = page.forecast
    record = forecast.record
    largest = forecast.reports[-1]
    scales = [
        {
            "folder": copy.folder,
            **asdict(copy.size),
            "effects": list(map(effect_fields, report.effects)),
            "effects_by": list(map(effect_fields, report.effects_by)),
        }
        for copy, report in zip(record.copies, forecast.reports, strict=True)
    ]
    content = {
        "name": forecast.name,
        "answer": " ".join(page.answer),
        "metric": largest.metric,
        "score": largest.score_name,
        "margin": largest.margin,
        "by": largest.by,
        "effects": [_trend_fields(page, trend) for trend in forecast.trends],
        "effects_by": [_trend_fields(page, trend) for trend in forecast.trends_by],
        "real": asdict(record.real),
        "scales": scales,
        "seeds": record.seeds,
        "next_step": record.next_step and asdict(record.next_step),
        "warnings": page.cautions,
    }
    return plain_json(content)


def _trend_fields(page: ForecastPage, trend: Trend) -> dict[str, Any]:
    fields = effect_fields(trend.largest)
    question = {name: fields[name] for name in ("by", "at", *QUESTION_FIELDS) if name in fields}
    return question | {"verdict": trend.outlook, "note": page.note(trend)}


class ForecastResults:
    """What `lm.sweep` and `lm.report` give for scaled-down copies."""

    def __init__(self, forecast: Forecast) -> None:
        self._page = ForecastPage(forecast)
        self.folder: Path = forecast.folder
        self.answer: str = " ".join(self._page.answer)
        self.warnings: list[str] = self._page.cautions
        self.copies: list[Results] = list(map(Results, forecast.reports))

    @cached_property
    def effects(self) -> "DataFrame":
        """A row for each change, with what is likely in the real runs."""
        return frame(forecast_json(self._page)["effects"], (*QUESTION_FIELDS, "verdict", "note"))

    @cached_property
    def effects_by(self) -> "DataFrame":
        return frame(forecast_json(self._page)["effects_by"], ("by", "at", *QUESTION_FIELDS, "verdict", "note"))

    def __repr__(self) -> str:
        return f"<Results of {one_line(str(self.folder))}: {self.answer}>"

    def _repr_html_(self) -> str:
        return framed(brief_html(self._page, draw_scales(self._page.forecast, "svg")))
