"""The figures of effects (on average, by level, over training and by size) and of speed-ups."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from lm.reporting.collecting.arms import Arm
from lm.reporting.forecast import Forecast
from lm.reporting.pages.document import compact
from lm.reporting.plots.style import (
    COLUMN_PANEL,
    INK,
    MUTED,
    compact_x,
    in_column,
    legend,
    level_axis,
    line_style,
    new_figure,
    panels_in_a_row,
    shorten,
)
from lm.reporting.report import Report
from lm.reporting.statistics.t_test import Estimate, estimate
from lm.reporting.statistics.verdicts import DEPENDS, NEGLIGIBLE, Effect
from lm.storage.records import ArmId


@dataclass(frozen=True)
class DifferenceCurve:
    """The paired difference at each validation, with pointwise t intervals."""

    effect: Effect
    shares: list[float]  # of each run's own tokens
    estimates: list[Estimate]
    tokens: float | None  # of a whole run; None where the runs differ in that


def difference_curve(effect: Effect, arms: Mapping[ArmId, Arm], analyses: int) -> DifferenceCurve | None:
    """None unless every pair that counts has a curve on both sides."""
    by_seed = defaultdict(list)
    for pair in effect.pairs:
        base, changed = (_curves(arms[levels]) for levels in pair)
        for seed in base.keys() & changed.keys():
            by_seed[seed].append((base[seed], changed[seed]))
    seeds = sorted(by_seed)[: effect.estimate.seeds]  # seed=auto may have settled this question on its first seeds
    curves = [curve for seed in seeds for pair in by_seed[seed] for curve in pair]
    if not curves or min(map(len, curves)) < 2:
        return None

    # At the validations of the run that has fewest, since a line between those would lie far from its true curve.
    shares = _shares(min(curves, key=len))
    shares = shares[shares >= max(_shares(curve)[0] for curve in curves)]
    differences = [
        np.mean([_at(shares, changed) - _at(shares, base) for base, changed in by_seed[seed]], axis=0) for seed in seeds
    ]
    estimates = [
        estimate(point, effect.estimate.timing_error, analyses) for point in np.transpose(differences).tolist()
    ]
    lengths = {curve[-1, 0] for curve in curves}
    return DifferenceCurve(effect, shares.tolist(), estimates, lengths.pop() if len(lengths) == 1 else None)


def _curves(arm: Arm) -> dict[int, np.ndarray]:
    """By seed, of the runs that have a score. One that lacks its end is empty."""
    return {run.seed: np.array([] if run.lacks_its_curve else run.curve) for run in arm.runs if run.score}


def _shares(curve: np.ndarray) -> np.ndarray:
    return curve[:, 0] / curve[-1, 0]


def _at(shares: np.ndarray, curve: np.ndarray) -> np.ndarray:
    return np.interp(shares, _shares(curve), curve[:, 1])


COLOURS = {"helps": "#0b7a4b", "hurts": "#c0362c", "cannot tell": "#6b7686", NEGLIGIBLE: "#2b5f9e", DEPENDS: "#a86400"}
NO_VERDICT = line_style(1)["color"]  # for intervals that do not allow for the number of questions
WIDTH = 5.2
MOST_PANELS = 18


def _difference_label(report: Report) -> tuple[str, str, str]:
    """What lies below zero, the unit, and what lies above."""
    below, above = ("better", "worse")[:: report.score.sign]
    return below, shorten(report.score.measure or "bits per byte", 32, report.redact), above


def effects_figure(report: Report) -> Figure:
    rows = len(report.effects)
    figure = new_figure(WIDTH, 0.6 + 0.25 * rows if in_column() else 0.9 + min(0.55 * rows, 2 + 0.2 * rows))
    axes = figure.subplots()
    axes.axvspan(-report.margin, report.margin, color=MUTED, alpha=0.1, linewidth=0)
    axes.axvline(0, color=INK, linewidth=1)
    for row, effect in enumerate(report.effects):
        found = effect.estimate
        colour = COLOURS[effect.outcome]
        if found.difference is not None:
            _draw_interval(axes, row, [found.low, found.high], found.difference, colour)
        elif effect.level_lost:
            axes.annotate(effect.level_losses[0].ending, (0, row), (8, -3), textcoords="offset points", color=colour)
        elif effect.baseline_lost:
            words = f"baseline {effect.baseline_losses[0].ending}"
            axes.annotate(words, (0, row), (-8, -3), textcoords="offset points", color=colour, ha="right")
    extent = max(map(abs, axes.get_xlim()))
    axes.set(xlim=(-extent, extent), ylim=(len(report.effects) - 0.5, -0.5))
    axes.set_yticks(
        range(len(report.effects)), [shorten(effect.name, 28, report.redact) for effect in report.effects], color=INK
    )
    axes.xaxis.set_major_locator(MaxNLocator(3 if in_column() else 5, symmetric=True))
    below, unit, above = _difference_label(report)
    _two_ended_label(axes, below, f"difference in {unit}", above)
    return figure


def by_level_figure(report: Report) -> Figure:
    """A panel for each key, and in it a line for each change."""
    lines: dict[str, dict[str, list[Effect]]] = defaultdict(lambda: defaultdict(list))
    for part in report.parts:
        lines[part.by or ""][part.name].append(part)
    names = list(dict.fromkeys(part.name for part in report.parts))
    figure = new_figure(WIDTH, (COLUMN_PANEL if in_column() else 2.6) * len(lines))
    for axes, (key, changes) in zip(figure.subplots(len(lines), squeeze=False)[:, 0], lines.items(), strict=True):
        places = level_axis(axes, key, [part.at for part in next(iter(changes.values()))], report.redact)
        span = max(places.values()) - min(places.values())
        _draw_zero(axes, report)
        for index, (name, parts) in enumerate(changes.items()):
            line = line_style(1 + names.index(name))
            nudge = 0.08 * span * ((index + 0.5) / len(changes) - 0.5)  # so that intervals do not hide each other
            points = sorted((places[part.at] + nudge, part.estimate) for part in parts if part.estimate.seeds)
            axes.plot([x for x, _ in points], [found.difference for _, found in points], **line)
            for x, found in (point for point in points if point[1].low is not None):
                axes.plot([x, x], [found.low, found.high], color=line["color"], linewidth=3, alpha=0.5)
        axes.set(xmargin=0.08)
    legend(figure, names, report.redact, first_style=1)
    return figure


def speedups_figure(report: Report) -> Figure:
    """The ranking, in FLOPs and beside it in seconds."""
    rivals = {arm: found for arm, found in report.speedups.items() if found.flops and found.place != "baseline"}
    columns = {"FLOPs": [found.flops for found in rivals.values()]}
    if any(found.seconds for found in rivals.values()):
        columns["seconds"] = [found.seconds for found in rivals.values()]
    ends = [end for ratios in columns.values() for ratio in ratios if ratio for end in astuple(ratio) if end]
    span = min([0.9, *ends]) / 1.1, max([1.1, *ends]) * 1.1
    height = (0.6 + 0.18 * len(rivals)) * len(columns) if in_column() else 1 + 0.26 * len(rivals)
    figure = new_figure(2 + 4 * len(columns), height)
    panels = panels_in_a_row(figure, len(columns))
    is_close = span[1] / span[0] < (4 if in_column() else 10)
    for axes, (unit, ratios) in zip(panels, columns.items(), strict=True):
        axes.axvline(1, color=INK, linewidth=1)
        for row, ratio in enumerate(ratios):
            if ratio:  # an open end runs to the edge, and an arm that is off the ladder is an arrow at its bound
                marker = "o" if ratio.value else ">" if ratio.low else "<"
                bar = [ratio.low or span[0], ratio.high or span[1]]
                _draw_interval(axes, row, bar, ratio.value or ratio.low or ratio.high, NO_VERDICT, marker)
        axes.set(xscale="log", xlim=span, ylim=(len(rivals) - 0.5, -0.5), yticks=[])
        _two_ended_label(axes, "costs more", f"speed-up in {unit}", "saves")
        axes.xaxis.set_major_locator(LogLocator(2, (1, 1.25, 1.5) if is_close else (1,)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
        axes.xaxis.set_minor_locator(NullLocator())
    names = [shorten(arm.label, 26 if in_column() else 36, report.redact) for arm in rivals]
    for axes in panels if in_column() else panels[:1]:
        axes.set_yticks(range(len(rivals)), names, color=INK)
    return figure


def differences_figure(report: Report, curves: Sequence[DifferenceCurve]) -> Figure:
    """A panel for each change."""
    figure, panels = _difference_panels(len(curves), report)
    for axes, curve in zip(panels, curves, strict=True):
        x = [share * (curve.tokens or 100) for share in curve.shares]
        differences, lows, highs = _as_arrays(curve.estimates)
        axes.plot(x, differences, color=NO_VERDICT, marker="o", markersize=3)
        axes.fill_between(x, lows, highs, color=NO_VERDICT, alpha=0.2, linewidth=0)
        axes.set_title(
            shorten(curve.effect.name + curve.effect.where, 46, report.redact), fontsize="medium", loc="left"
        )
        compact_x(axes, "tokens" if curve.tokens else "% of each run's training")
    return figure


def scales_figure(forecast: Forecast) -> Figure:
    """Each change's effect against the size of the proxy runs, with the real runs' size marked."""
    trends = (forecast.trends_by or forecast.trends)[:MOST_PANELS]
    sizes = [proxy.size.parameters for proxy in forecast.record.copies]
    real = forecast.record.real.parameters
    figure, panels = _difference_panels(len(trends), forecast.reports[-1])
    for axes, trend in zip(panels, trends, strict=True):
        differences, lows, highs = _as_arrays([effect.estimate for effect in trend.effects])
        colours = [COLOURS[effect.outcome] for effect in trend.effects]
        axes.axvline(real, color=MUTED, linestyle="--", linewidth=1)
        axes.plot(sizes, differences, color=MUTED)
        axes.vlines(sizes, lows, highs, colors=colours, linewidth=3, alpha=0.5)
        axes.scatter(sizes, differences, color=colours, zorder=3)
        axes.set(xscale="log", xlim=(sizes[0] / 1.5, real * 1.5), xlabel="parameters")
        axes.set_xticks([*sizes, real], [*map(compact, sizes), f"{compact(real)}\nreal"])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_title(f"{shorten(trend.name, 40, forecast.redact)}\n{trend.outlook}", fontsize="medium", loc="left")
    return figure


def _difference_panels(count: int, report: Report) -> tuple[Figure, list[Axes]]:
    across = 1 if in_column() else min(3, count)
    down = math.ceil(count / across)
    figure = new_figure(2 + 3 * across, 0.3 + 1.35 * down if in_column() else 3 * down)
    for index in range(count):
        axes = figure.add_subplot(down, across, index + 1)
        _draw_zero(axes, report)
        axes.yaxis.label.set_visible(index % across == 0)
    return figure, figure.axes


def _as_arrays(estimates: Sequence[Estimate]) -> np.ndarray:
    """The differences, the low ends and the high ends. What is missing is NaN, which is not drawn."""
    return np.array([(found.difference, found.low, found.high) for found in estimates], float).T


def _draw_zero(axes: Axes, report: Report) -> None:
    axes.set_ylabel("{1}\n← {0}  |  {2} →".format(*_difference_label(report)))
    axes.axhspan(-report.margin, report.margin, color=MUTED, alpha=0.1, linewidth=0)
    axes.axhline(0, color=INK, linewidth=1)


def _two_ended_label(axes: Axes, left: str, name: str, right: str) -> None:
    axes.set_xlabel(f"{name}\n← {left}  |  {right} →" if in_column() else f"← {left}  |  {name}  |  {right} →")


def _draw_interval(
    axes: Axes, row: int, ends: Sequence[float | None], point: float | None, colour: str, marker: str = "o"
) -> None:
    axes.plot(np.array(ends, float), [row, row], color=colour, linewidth=3, alpha=0.55, solid_capstyle="butt")
    axes.plot(np.array(point, float), row, marker, color=colour, markersize=6)
