"""What proxy runs, which the manual calls scaled-down copies, say about a sweep's real runs."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lm.console import one_line
from lm.errors import UserError
from lm.reporting.pages.cautions import cautions
from lm.reporting.pages.document import BasePage, Table, compact, counted, listing, outcome_and_size
from lm.reporting.pages.fields import QUESTION_FIELDS, attributes, effect_lists, question_fields
from lm.reporting.pages.headline import quoted_name
from lm.reporting.pages.sharing import Redactor
from lm.reporting.report import Report, analyse
from lm.reporting.statistics.t_test import Estimate
from lm.reporting.statistics.verdicts import DEPENDS, Effect
from lm.storage.sweep_record import ScalesRecord, Size, read_scales_record

Outlook = Literal["likely to help", "likely to hurt", "cannot tell"]
Doubt = Literal[
    "repeated", "weighted", "unscaled", "unmeasured", "depends", "disagreement", "negligible", "undecided", "fading"
]
OUTLOOKS: dict[str, Outlook] = {"helps": "likely to help", "hurts": "likely to hurt"}
ONE_PASS = 1.05  # at most, since a budget is rounded up to whole steps


@dataclass(frozen=True)
class Trend:
    """One change, at each size of proxy from the smallest up."""

    effects: list[Effect]
    doubt: Doubt | None  # why the proxy runs cannot say

    @property
    def largest(self) -> Effect:
        return self.effects[-1]

    @property
    def name(self) -> str:
        return self.largest.name + self.largest.where

    @property
    def outlook(self) -> Outlook:
        return "cannot tell" if self.doubt else OUTLOOKS[self.largest.verdict]


@dataclass(frozen=True)
class Forecast:
    """The reports on a sweep's proxy runs at several sizes, and the trend of each effect across them."""

    folder: Path
    record: ScalesRecord
    reports: list[Report]  # of the proxy sweeps
    out: Path | None  # where its files go

    @cached_property
    def redact(self) -> Redactor:
        return Redactor(self.reports, [report.folder for report in self.reports])

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @cached_property
    def trends(self) -> list[Trend]:
        return self._trends(lambda report: report.effects)

    @cached_property
    def trends_by(self) -> list[Trend]:
        return self._trends(lambda report: report.effects_by)

    def _trends(self, effects_of: Callable[[Report], list[Effect]]) -> list[Trend]:
        by_size = [{_question(effect): effect for effect in effects_of(report)} for report in self.reports]
        sizes = [proxy.size.parameters for proxy in self.record.copies]
        trends = []
        for question, largest in by_size[-1].items():
            effects = [found.get(question) or _unmeasured(largest) for found in by_size]
            why_not = self._unlike_the_real_runs(largest) or doubt(effects, sizes, self.record.real.parameters)
            trends.append(Trend(effects, why_not))
        return trends

    def _unlike_the_real_runs(self, effect: Effect) -> Doubt | None:
        """A proxy run has few steps, so at the same passes it memorizes less of its text than the real run does."""
        arms = [self.reports[-1].arms[levels] for levels in effect.arms]
        usual = self.record.real.passes
        if max((arm.runs[0].config["train.epochs"] or usual for arm in arms), default=usual) > ONE_PASS:
            return "repeated"
        if any(arm.runs[0].config["data.weights"] for arm in arms):
            return "weighted"
        is_unscaled = any(arm.label in proxy.unscaled for arm in arms for proxy in self.record.copies)
        return "unscaled" if is_unscaled else None


def read_forecast(folder: Path, **question: Any) -> Forecast:
    """`question` is as for `analyse`, and holds for each proxy sweep. Writes nothing."""
    record = read_scales_record(folder)
    names = [proxy.folder for proxy in record.copies]
    if missing := [name for name in names if not (folder / name / "sweep.json").is_file()]:
        raise UserError(f"The copy {missing[0]} in {folder} has not begun. Repeat the command: {record.command}")
    reports = [replace(analyse(folder / name, planned_only=True, **question), out=None) for name in names]
    return Forecast(folder, record, reports, folder)


def doubt(effects: Sequence[Effect], sizes: Sequence[int], real_size: int) -> Doubt | None:
    """Why there is no forecast, if there is none.

    There is one where the largest proxy has a verdict, the others agree in sign, and the sign holds when the effect is
    extrapolated from each of them, linearly in the log of the parameters, to the real size.
    """
    largest = effects[-1]
    differences = [effect.estimate.difference for effect in effects]
    if None in differences or any(effect.level_lost or effect.baseline_lost for effect in effects):
        return "unmeasured"
    if any(effect.outcome == DEPENDS for effect in effects):
        return "depends"
    if {"helps", "hurts"} <= {effect.verdict for effect in effects}:
        return "disagreement"
    if largest.negligible:
        return "negligible"
    if largest.verdict == "cannot tell":
        return "undecided"
    side = largest.sign if largest.verdict == "hurts" else -largest.sign
    *before, last = (side * (difference or 0) for difference in differences)
    if min(before) <= 0:
        return "disagreement"
    for size, earlier in zip(sizes, before, strict=False):
        slope = (last - earlier) / math.log(sizes[-1] / size)
        if last + slope * math.log(real_size / sizes[-1]) <= 0:
            return "fading"
    return None


def _question(effect: Effect) -> tuple[Any, ...]:
    return effect.factor, effect.level, effect.by, effect.at


def _unmeasured(like: Effect) -> Effect:
    return replace(like, estimate=Estimate(0), verdict="cannot tell", negligible=False, flips={}, note="it has no runs")


REPEATED = "the real runs repeat their text, and there small copies have pointed the wrong way"
REASONS = {
    None: "the copies agree, and the trend holds",
    "repeated": REPEATED,
    "weighted": "with data.weights the real runs may repeat a source, and there small copies cannot be trusted",
    "unscaled": "its parameters did not shrink in step with the baseline's",
    "disagreement": "the copies point different ways",
    "fading": "the effect shrinks as the copies grow, and may turn round before the real size",
    "negligible": "in the largest copy it is too small to matter",
    "undecided": "the largest copy gives no verdict",
}


class ForecastPage(BasePage):
    """A forecast in words."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast
        self.record = forecast.record
        self.trends = forecast.trends_by + forecast.trends
        self.sizes = [compact(proxy.size.parameters) for proxy in self.record.copies]
        self.title = f"Report on {forecast.name}, from {len(self.sizes)} scaled-down copies"
        self.answer = list(map(one_line, self._answer()))
        self.cautions = list(map(one_line, self._cautions()))
        self.tables = {"effects": self._outlooks(), "scales": self._effects(), "copies": self._sizes()}

    def fields(self) -> dict[str, Any]:
        return {
            "name": self.forecast.name,
            **question_fields(self.forecast.reports[-1]),
            "effects": list(map(_trend_fields, self.forecast.trends)),
            "effects_by": list(map(_trend_fields, self.forecast.trends_by)),
            "real": asdict(self.record.real),
            "scales": [
                {"folder": proxy.folder, **asdict(proxy.size), **effect_lists(report)}
                for proxy, report in zip(self.record.copies, self.forecast.reports, strict=True)
            ],
            "seeds": self.record.seeds,
            "next_step": self.record.next_step and asdict(self.record.next_step),
        }

    def _answer(self) -> Iterator[str]:
        by = self.forecast.reports[-1].by
        asked = [trend for trend in self.forecast.trends_by or self.forecast.trends if trend.largest.factor != by]
        if not asked:
            yield "There is only one arm, so there is nothing to compare."
            return
        names = defaultdict(list)
        for trend in asked:
            kind = "repeated" if trend.doubt == "repeated" else trend.outlook
            names[kind].append(quoted_name(trend.largest) + trend.largest.where)
        real = self.record.real
        yield f"For {compact(real.parameters)} parameters and {passes_over(real)}:"
        for outlook in "likely to help", "likely to hurt":
            if found := names[outlook]:
                yield f"{listing(found)} {'are' if len(found) > 1 else 'is'} {outlook}."
        if found := names["repeated"]:
            yield f"There is no forecast for {listing(found, 'or')}: {REPEATED}."
            yield "The effects shown hold for the copies alone. For a verdict, leave out ablation.minutes."
        if found := names["cannot tell"]:
            yield f"The copies cannot tell for {listing(found, 'or')}."
            if step := self.record.next_step:
                yield f"With ablation.minutes={step.minutes}, the largest would have {compact(step.parameters)}."
            else:
                yield "There is no much larger copy, so the next step is the real sweep: leave out ablation.minutes."

    def _cautions(self) -> Iterator[str]:
        times = self.record.real.parameters / self.record.copies[-1].size.parameters
        yield f"This is a forecast. No real run was made, and one has {times:,.3g} times the largest copy's parameters."
        if unscaled := list(dict.fromkeys(arm for proxy in self.record.copies for arm in proxy.unscaled)):
            yield (
                f"The parameters of {listing(unscaled)} did not shrink in step with the baseline's, so there is no "
                "forecast there. An idea's options are not scaled: have it take its sizes from model.config."
            )
        where = defaultdict(list)
        for size, report in zip(self.sizes, self.forecast.reports, strict=True):
            for caution in cautions(report):
                where[caution].append(size)
        yield from (f"At {listing(sizes)}: {caution}" for caution, sizes in where.items())
        if others := len(list(self.forecast.folder.glob("*/manifest.json"))):
            yield f"The folder also holds {counted(others, 'run')} of other commands, which this report leaves out."

    def _outlooks(self) -> Table:
        rows = [{"Change": trend.name, "In the real runs": trend.outlook, "Why": _note(trend)} for trend in self.trends]
        return Table("Forecast", rows, text=["In the real runs", "Why"])

    def _effects(self) -> Table:
        titles = [f"{size} parameters" for size in self.sizes]
        rows = [
            {"Change": trend.name, **dict(zip(titles, map(outcome_and_size, trend.effects), strict=True))}
            for trend in self.trends
        ]
        score = self.forecast.reports[-1].score
        caption = (
            f"Each copy's verdict, its difference in {score.unit} ({score.gain} is better) and the "
            f"95% interval, on {len(self.record.seeds)} seeds."
        )
        return Table("Effects in the copies", rows, caption, text=titles)

    def _sizes(self) -> Table:
        sizes = {proxy.folder: proxy.size for proxy in self.record.copies} | {"(the real runs)": self.record.real}
        rows = [
            {
                "Folder": folder,
                "Parameters": compact(size.parameters),
                "Layers": str(size.layers),
                "Width": str(size.width),
                "Text tokens": compact(size.text_tokens),
                "Passes": f"{size.passes:.3g}",
                "Steps": f"{size.steps:,}",
                "FLOPs": compact(size.flops),
            }
            for folder, size in sizes.items()
        ]
        caption = "The FLOPs are of all runs, and the rest is the baseline's. lm report on a copy's folder says more."
        return Table("The copies", rows, caption)


def _trend_fields(trend: Trend) -> dict[str, Any]:
    where = ["by", "at"] if trend.largest.by else []
    return attributes(trend.largest, *where, *QUESTION_FIELDS) | {"verdict": trend.outlook, "note": _note(trend)}


def _note(trend: Trend) -> str:
    if trend.doubt in REASONS:
        return REASONS[trend.doubt]
    unsound = (effect for effect in reversed(trend.effects) if effect.note and not _is_plain(effect))
    return f"in a copy, {next(unsound, trend.largest).note}"


def _is_plain(effect: Effect) -> bool:
    return effect.estimate.seeds > 0 and not (effect.flips or effect.level_lost or effect.baseline_lost)


def passes_over(size: Size) -> str:
    passes = f"{size.passes:.3g}"
    return f"{passes} {'pass' if passes == '1' else 'passes'} over {compact(size.text_tokens)} tokens"
