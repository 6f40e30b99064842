"""The figures that stand beside the answer: effects, effects by level and over training, and speed-ups."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from lm.reporting.findings.effects import DEPENDS, NEGLIGIBLE, Effect
from lm.reporting.findings.ladders import Ratio
from lm.reporting.findings.over_training import DifferenceCurve
from lm.reporting.plots.style import (
    COLUMN_PANEL,
    INK,
    MUTED,
    compact_x,
    in_column,
    legend,
    level_axis,
    look,
    new_figure,
    shorten,
)
from lm.reporting.report import Report

COLOURS = {"helps": "#0b7a4b", "hurts": "#c0362c", "cannot tell": "#6b7686", NEGLIGIBLE: "#2b5f9e", DEPENDS: "#a86400"}
WIDTH = 5.2
DIFFERENCE = "bits per byte\n← better  |  worse →"


def effects_figure(report: Report) -> Figure:
    rows = len(report.effects)
    figure = new_figure(WIDTH, 0.6 + 0.25 * rows if in_column() else 0.9 + min(0.55 * rows, 2 + 0.2 * rows))
    axes = figure.subplots()
    axes.axvspan(-report.margin, report.margin, color=MUTED, alpha=0.1, linewidth=0)
    axes.axvline(0, color=INK, linewidth=1)
    for row, effect in enumerate(report.effects):
        found = effect.estimate
        colour = COLOURS[effect.outcome]
        if found.low is not None and found.high is not None:
            axes.plot([found.low, found.high], [row, row], color=colour, linewidth=3, alpha=0.55, solid_capstyle="butt")
        if found.difference is not None:
            axes.plot(found.difference, row, "o", color=colour, markersize=6)
        elif effect.level_lost:
            axes.annotate(effect.level_losses[0].ending, (0, row), (8, -3), textcoords="offset points", color=colour)
        elif effect.baseline_lost:
            words = f"baseline {effect.baseline_losses[0].ending}"
            axes.annotate(words, (0, row), (-8, -3), textcoords="offset points", color=colour, ha="right")
    reach = max(map(abs, axes.get_xlim()))
    axes.set(xlim=(-reach, reach), ylim=(len(report.effects) - 0.5, -0.5))
    axes.set_yticks(range(len(report.effects)), [shorten(effect.name, 28) for effect in report.effects], color=INK)
    axes.xaxis.set_major_locator(MaxNLocator(3 if in_column() else 5, symmetric=True))
    _two_ended_label(axes, "better", "difference in bits per byte", "worse")
    return figure


def by_level_figure(report: Report) -> Figure:
    """A panel for each key, and in it a line for each change."""
    lines: dict[str, dict[str, list[Effect]]] = defaultdict(lambda: defaultdict(list))
    for part in report.parts:
        lines[part.by or ""][part.name].append(part)
    looks = {name: look(index + 1) for index, name in enumerate(dict.fromkeys(part.name for part in report.parts))}
    figure = new_figure(WIDTH, (COLUMN_PANEL if in_column() else 2.6) * len(lines))
    for axes, (key, changes) in zip(figure.subplots(len(lines), squeeze=False)[:, 0], lines.items(), strict=True):
        places = level_axis(axes, key, [part.at for part in next(iter(changes.values()))])
        span = max(places.values()) - min(places.values())
        draw_zero(axes, report.margin)
        for index, (name, parts) in enumerate(changes.items()):
            nudge = 0.08 * span * ((index + 0.5) / len(changes) - 0.5)  # so that intervals do not hide each other
            points = sorted((places[part.at] + nudge, part.estimate) for part in parts if part.estimate.seeds)
            axes.plot([x for x, _ in points], [found.difference for _, found in points], **looks[name])
            for x, found in (point for point in points if point[1].low is not None):
                axes.plot([x, x], [found.low, found.high], color=looks[name]["color"], linewidth=3, alpha=0.5)
        axes.set(ylabel=DIFFERENCE, xmargin=0.08)
    legend(figure, list(looks.values()), list(looks))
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
    panels = figure.subplots(*((len(columns), 1) if in_column() else (1, len(columns))), squeeze=False).ravel()
    is_close = span[1] / span[0] < (4 if in_column() else 10)
    for axes, (unit, ratios) in zip(panels, columns.items(), strict=True):
        axes.axvline(1, color=INK, linewidth=1)
        for row, ratio in enumerate(ratios):
            if ratio:
                _draw_ratio(axes, row, ratio, span)
        axes.set(xscale="log", xlim=span, ylim=(len(rivals) - 0.5, -0.5), yticks=[])
        _two_ended_label(axes, "costs more", f"speed-up in {unit}", "saves")
        axes.xaxis.set_major_locator(LogLocator(2, (1, 1.25, 1.5) if is_close else (1,)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
        axes.xaxis.set_minor_locator(NullLocator())
    names = [shorten(arm.label, 26 if in_column() else 36) for arm in rivals]
    for axes in panels if in_column() else panels[:1]:
        axes.set_yticks(range(len(rivals)), names, color=INK)
    return figure


def differences_figure(report: Report, curves: Sequence[DifferenceCurve]) -> Figure:
    """A panel for each change."""
    across = 1 if in_column() else min(3, len(curves))
    down = math.ceil(len(curves) / across)
    height = 0.3 + 1.35 * down if in_column() else 3 * down
    figure = new_figure(2 + 3 * across, height)
    for index, curve in enumerate(curves):
        axes = figure.add_subplot(down, across, index + 1)
        effect = curve.effect
        colour = look(1)["color"]  # not a verdict's, which is about the end alone
        x = [share * (curve.tokens or 100) for share in curve.shares]
        draw_zero(axes, report.margin)
        axes.plot(x, np.array([point.difference for point in curve.estimates]), color=colour, marker="o", markersize=3)
        if effect.estimate.seeds > 1:
            low, high = np.array([(point.low, point.high) for point in curve.estimates]).T
            axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        axes.set_title(shorten(effect.name + effect.where, 46), fontsize="medium", loc="left")
        axes.set_ylabel(DIFFERENCE if index % across == 0 else "")
        compact_x(axes, "tokens" if curve.tokens else "% of each run's training")
    return figure


def draw_zero(axes: Axes, margin: float) -> None:
    axes.axhspan(-margin, margin, color=MUTED, alpha=0.1, linewidth=0)
    axes.axhline(0, color=INK, linewidth=1)


def _two_ended_label(axes: Axes, left: str, name: str, right: str) -> None:
    axes.set_xlabel(f"{name}\n← {left}  |  {right} →" if in_column() else f"← {left}  |  {name}  |  {right} →")


def _draw_ratio(axes: Axes, row: int, ratio: Ratio, span: tuple[float, float]) -> None:
    """An open end runs to the edge, and an arm that is off the ladder is an arrow at its bound."""
    low, high = ratio.low or span[0], ratio.high or span[1]
    colour = look(1)["color"]  # not a verdict's: these intervals do not allow for the number of arms
    axes.plot([low, high], [row, row], color=colour, linewidth=3, alpha=0.55, solid_capstyle="butt")
    if ratio.value:
        axes.plot(ratio.value, row, "o", color=colour, markersize=6)
    elif bound := ratio.low or ratio.high:
        axes.plot(bound, row, ">" if ratio.low else "<", color=colour, markersize=6)
