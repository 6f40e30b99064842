"""What proxy runs say about a sweep's real runs: the trend of their effects, continued to the real size."""

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from lm.errors import UserError
from lm.keys import as_typed
from lm.reporting.pages.cautions import cautions
from lm.reporting.pages.document import (
    NOTHING,
    Command,
    Document,
    Paragraph,
    Table,
    compact,
    counted,
    listing,
    outcome_and_size,
    signed,
)
from lm.reporting.pages.fields import QUESTION_FIELDS, attributes, effect_lists, question_fields
from lm.reporting.pages.headline import quoted_name
from lm.reporting.pages.sharing import Redactor
from lm.reporting.report import Report, analyse
from lm.reporting.statistics.t_test import ALPHA, Estimate, StandardDeviation
from lm.reporting.statistics.verdicts import Effect
from lm.schema import Settings
from lm.storage import metrics
from lm.storage.sweep_record import ScalesRecord, Size, read_scales_record

# `python -m benchmarks.backtest` has checked forecasts this far, and measured the rest. A test holds them to its data.
MOST_TIMES_LARGER = 4  # the real runs' parameters, over those of the largest proxy
TOO_LARGE = f"forecasts have been checked only up to {MOST_TIMES_LARGER} times the size of the largest proxy"
MOST_PASSES = 8.1
LEAST_SHARE_OF_STEPS = 0.8
ONE_PASS = 1.05  # at most, since a budget is rounded up to whole steps
# The standard deviation of the line's own error, for each doubling of the size.
LINE_ERROR = 0.003  # in bits per byte
LINE_ERROR_OF_REPEATS = 0.015  # in its place, where the text is repeated
RELATIVE_LINE_ERROR = 0.1  # as a share of the largest effect in a proxy
BACKTESTS = {
    "one pass": "it foresaw 5 of 6 effects, got 0 the wrong way round, and had the truth in 8 of 8 intervals",
    "8 passes": "it foresaw 7 of 13 effects, got 0 the wrong way round, and had the truth in 21 of 22 intervals",
}

OVERFITTING = 0.6  # a training loss under this share of the validation loss
LAST_LOSSES = 5  # that are averaged, since one batch's is noisy


@dataclass(frozen=True)
class Trend:
    """One change, at each size of proxy from the smallest up, and the difference that is expected at the real size."""

    effects: list[Effect]
    doubt: str  # why there is no call, whatever the interval is
    forecast: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def largest(self) -> Effect:
        return self.effects[-1]

    @property
    def name(self) -> str:
        return self.largest.name + self.largest.where

    @property
    def verdict(self) -> str:
        if self.doubt or self.low is None or self.high is None or self.low <= 0 <= self.high:
            return "cannot tell"
        return "likely to help" if self.high < 0 else "likely to hurt"

    @property
    def note(self) -> str:
        return self.doubt or f"the interval {'includes' if self.verdict == 'cannot tell' else 'leaves out'} zero"


def extrapolate(
    estimates: Sequence[Estimate], sizes: Sequence[int], real_size: int, passes: float
) -> tuple[float, float, float]:
    """Return the difference that is expected at the real size, and the low and high ends of its interval.

    It is a damped trend: halfway from the largest proxy's difference to a line through all of them against log size.
    The trend may also stop or go on in full, so that half adds to the errors of the seeds, the text and the line.
    """
    doublings = np.log2(real_size / np.array(sizes))
    each = np.eye(len(sizes))
    # The line's value at the real size is a weighted sum of the differences. Small proxies are noisy, and count less.
    line = np.polyfit(doublings, each, 1, w=np.sqrt(sizes))[1]
    weights = (each[-1] + line) / 2
    differences = np.array([found.difference for found in estimates])
    forecast = float(weights @ differences)

    sds, dfs = np.array([found.moderated for found in estimates]).T
    variances = (weights * sds) ** 2 / [found.seeds for found in estimates]
    df = variances.sum() ** 2 / (variances**2 / dfs).sum() if variances.any() else math.inf  # Satterthwaite's
    least = LINE_ERROR_OF_REPEATS if passes > ONE_PASS else LINE_ERROR
    errors = [
        StandardDeviation(math.sqrt(variances.sum()), df),
        estimates[-1].text_error,  # Every size is scored on the same text, so the line does not multiply this error.
        StandardDeviation(doublings[-1] * math.hypot(least, RELATIVE_LINE_ERROR * abs(differences).max())),
    ]
    half_width = math.hypot(forecast - differences[-1], *(error.half_width(ALPHA) for error in errors))
    return forecast, forecast - half_width, forecast + half_width


def beyond_the_backtest(record: ScalesRecord, arms: Sequence[Settings], passes: float) -> str:
    """Say why these proxies can give no call on arms with those settings, if they cannot."""
    if passes > ONE_PASS and record.copies[0].size.steps < LEAST_SHARE_OF_STEPS * record.real.steps:
        return "these proxies take fewer steps than the real runs, and such proxies have misled about repeated text"
    if passes > MOST_PASSES:
        return f"forecasts have been checked only up to {MOST_PASSES:.0f} passes over the text"
    if any(arm["data.weights"] or arm["optim.name"] != "muon" for arm in arms):
        return "forecasts have been checked only with optim=muon, and without data.weights"
    return TOO_LARGE if record.times_larger > MOST_TIMES_LARGER else ""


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
        by_size = [
            {(effect.factor, effect.level, effect.by, effect.at): effect for effect in effects_of(report)}
            for report in self.reports
        ]
        return [
            self._trend([found.get(question) or _unmeasured(largest) for found in by_size])
            for question, largest in by_size[-1].items()
        ]

    def _trend(self, effects: list[Effect]) -> Trend:
        for effect in reversed(effects):
            is_unsound = effect.flaw or effect.level_lost or effect.baseline_lost or effect.flips
            if is_unsound or not effect.estimate.moderated:
                return Trend(effects, f"in a proxy, {effect.note}")
        report = self.reports[-1]
        if report.score.measure:
            return Trend(effects, "forecasts have been checked only in bits per byte")
        arms = [report.arms[levels] for levels in effects[-1].arms]
        if any(arm.label in proxy.unscaled for arm in arms for proxy in self.record.copies):
            return Trend(
                effects,
                "its parameters did not shrink with the baseline's, so have any idea take its sizes from model.config",
            )
        sizes = [proxy.size.parameters for proxy in self.record.copies]
        configs = [arm.runs[0].config for arm in arms]
        passes = max(config["train.epochs"] or self.record.real.passes for config in configs)
        line = extrapolate([effect.estimate for effect in effects], sizes, self.record.real.parameters, passes)
        return Trend(effects, beyond_the_backtest(self.record, configs, passes), *line)


def read_forecast(folder: Path, **question: Any) -> Forecast:
    """`question` is as for `analyse`, and holds for each proxy sweep. Writes nothing."""
    record = read_scales_record(folder)
    names = [proxy.folder for proxy in record.copies]
    if missing := [name for name in names if not (folder / name / "sweep.json").is_file()]:
        raise UserError(f"The proxy {missing[0]} in {folder} has not begun. Repeat the command: {record.command}")
    reports = [replace(analyse(folder / name, planned_only=True, **question), out=None) for name in names]
    return Forecast(folder, record, reports, folder)


def _unmeasured(like: Effect) -> Effect:
    return replace(like, estimate=Estimate(0), verdict="cannot tell", negligible=False, flips={}, note="it has no runs")


class ForecastPage:
    """A forecast in words."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast
        self.record = forecast.record
        self.largest = forecast.reports[-1]
        self.trends = forecast.trends_by + forecast.trends
        self.sizes = [compact(proxy.size.parameters) for proxy in self.record.copies]

    def document(self) -> Document:
        fields = {
            "name": self.forecast.name,
            **question_fields(self.largest),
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
        return Document(
            f"Report on {self.forecast.name}, from proxy runs of {len(self.sizes)} sizes",
            [*self._overfitting(), *self._answer()],
            list(self._cautions()),
            fields,
            tables={"effects": self._forecasts(), "scales": self._effects(), "copies": self._sizes()},
            paragraphs={"next": list(self._next_steps())},
        )

    def _overfitting(self) -> Iterator[str]:
        runs = [run for arm in list(self.largest.arms.values())[:1] for run in arm.runs]  # the baseline's
        training = [loss for run in runs for _, loss in run.logged(metrics.TRAIN_LOSS)[-LAST_LOSSES:]]
        validation = [run.scores.loss for run in runs if run.scores]
        is_repeated = self.record.real.passes > ONE_PASS
        if is_repeated and training and validation and fmean(training) < OVERFITTING * fmean(validation):
            yield (
                "The real runs are set to overfit badly, which means that they will memorize their text. In the "
                f"largest proxy, the loss is {fmean(training):.1f} on the training text and {fmean(validation):.1f} on "
                "new text. Fix that first, with fewer passes, a smaller model, more text or more weight decay."
            )

    def _answer(self) -> Iterator[str]:
        trends = self.forecast.trends_by or self.forecast.trends
        if not (asked := [trend for trend in trends if trend.largest.factor != self.largest.by]):
            yield "There is only one arm, so there is nothing to compare."
            return
        names = defaultdict(list)
        for trend in asked:
            names[trend.verdict, trend.note].append(quoted_name(trend.largest) + trend.largest.where)
        yield f"For {compact(self.record.real.parameters)} parameters and {passes_over(self.record.real)}:"
        for (verdict, note), found in sorted(names.items(), reverse=True):  # The calls come first.
            if verdict == "cannot tell":
                yield f"The proxies cannot tell for {listing(found, 'or')}: {note}."
            else:
                yield f"{listing(found)} {'are' if len(found) > 1 else 'is'} {verdict}."

    def _next_steps(self) -> Iterator[Paragraph]:
        if any(trend.verdict == "cannot tell" and trend.doubt in ("", TOO_LARGE) for trend in self.trends):
            yield Paragraph(advice(self.record))
        typed = shlex.split(self.record.command)
        kept = [word for word in typed if not word.startswith(("ablation.minutes=", "seed="))]
        command = Command([*kept, f"seed={','.join(map(str, self.record.seeds))}", "ablation.minutes=null"])
        yield Paragraph(f"For a verdict, run the real sweep, of {compact(self.record.real.flops)} FLOPs:", [command])

    def _cautions(self) -> Iterator[str]:
        kind = "8 passes" if self.record.real.passes > ONE_PASS else "one pass"
        yield (
            f"This is a forecast. No real run was made, and one has {self.record.times_larger:,.3g} times the largest "
            f"proxy's parameters. When lm checked its forecasts against real runs of {kind}, {BACKTESTS[kind]}. "
            "Most of those runs had also shaped the method."
        )
        where = defaultdict(list)
        for size, report in zip(self.sizes, self.forecast.reports, strict=True):
            for caution in cautions(report):
                where[caution].append(size)
        yield from (f"At {listing(sizes)}: {caution}" for caution, sizes in where.items())
        if others := len(list(self.forecast.folder.glob("*/manifest.json"))):
            yield f"The folder also holds {counted(others, 'run')} of other commands, which this report leaves out."

    def _forecasts(self) -> Table:
        rows = [
            {
                "Change": trend.name,
                "In the real runs": trend.verdict,
                "Forecast": signed(trend.forecast),
                "95% interval": NOTHING if trend.low is None else f"{signed(trend.low)} to {signed(trend.high)}",
            }
            for trend in self.trends
        ]
        caption = f"The difference that is expected at the real size, in {self.largest.score.unit}."
        return Table("Forecast", rows, caption)

    def _effects(self) -> Table:
        titles = [f"{size} parameters" for size in self.sizes]
        rows = [
            {"Change": trend.name, **dict(zip(titles, map(outcome_and_size, trend.effects), strict=True))}
            for trend in self.trends
        ]
        caption = (
            f"Each proxy's verdict, its difference ({self.largest.score.gain} is better) and the 95% interval, "
            f"on {len(self.record.seeds)} seeds."
        )
        return Table("Effects in the proxies", rows, caption)

    def _sizes(self) -> Table:
        columns = {f"Proxy {number}": _described(proxy.size) for number, proxy in enumerate(self.record.copies, 1)}
        columns["Real"] = _described(self.record.real)
        rows = [
            {"What": name, **{title: column[name] for title, column in columns.items()}} for name in columns["Real"]
        ]
        caption = "The FLOPs are of all runs, and the rest is the baseline's. lm report on a proxy's folder says more."
        return Table("What was scaled", rows, caption)


def _described(size: Size) -> dict[str, str]:
    settings = {"model.n_layers": size.layers, "model.d_model": size.width} | size.settings
    return {
        "Parameters": compact(size.parameters),
        **{key: as_typed(value) for key, value in settings.items()},
        "Text tokens": compact(size.text_tokens),
        "Passes": f"{size.passes:.3g}",
        "Steps": f"{size.steps:,}",
        "FLOPs": compact(size.flops),
    }


def _trend_fields(trend: Trend) -> dict[str, Any]:
    where = ["by", "at"] if trend.largest.by else []
    question = attributes(trend.largest, *where, *QUESTION_FIELDS)
    return question | attributes(trend, "forecast", "low", "high", "verdict", "note")


def advice(record: ScalesRecord) -> str:
    """Name the larger proxy that would bring the real runs within reach, or else sharpen the forecast."""
    if not (step := record.next_step):
        return "There is no much larger proxy to try."
    return (
        f"With ablation.minutes={step.minutes}, the largest proxy would have {compact(step.parameters)} parameters, "
        f"and the real runs would be {record.real.parameters / step.parameters:.2g} times that size."
    )


def passes_over(size: Size) -> str:
    passes = f"{size.passes:.3g}"
    return f"{passes} {'pass' if passes == '1' else 'passes'} over {compact(size.text_tokens)} tokens"
