"""What proxy runs, which the manual calls scaled-down copies of a sweep, say about its real runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lm.errors import UserError
from lm.reporting.findings.effects import DEPENDS, Effect
from lm.reporting.pages.sharing import Redactor
from lm.reporting.report import Report, analyse
from lm.reporting.statistics.t_test import Estimate
from lm.storage.scales_record import ScalesRecord, read_scales_record

Outlook = Literal["likely to help", "likely to hurt", "cannot tell"]
Doubt = Literal["repeated", "unscaled", "unmeasured", "depends", "disagreement", "negligible", "undecided", "fading"]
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
    side = 1 if largest.verdict == "hurts" else -1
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
