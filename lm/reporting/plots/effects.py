"""The figures that stand beside the answer: effects, effects by level, and speed-ups."""

import math
from collections import defaultdict
from dataclasses import astuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from lm.reporting.findings.effects import DEPENDS, NEGLIGIBLE, Effect
from lm.reporting.findings.ladders import Ratio
from lm.reporting.plots.style import INK, MUTED, legend, level_axis, look, shorten
from lm.reporting.report import Report

COLOURS = {"helps": "#0b7a4b", "hurts": "#c0362c", "cannot tell": "#6b7686", NEGLIGIBLE: "#2b5f9e", DEPENDS: "#a86400"}
WIDTH = 5.2


def effects_figure(report: Report) -> Figure:
    figure = Figure(figsize=(WIDTH, 0.9 + min(0.55 * len(report.effects), 2 + 0.2 * len(report.effects))))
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
    axes.xaxis.set_major_locator(MaxNLocator(5, symmetric=True))
    axes.set_xlabel("← better  |  difference in bits per byte  |  worse →")
    return figure


def by_level_figure(report: Report) -> Figure:
    """A panel for each key, and in it a line for each change."""
    lines: dict[str, dict[str, list[Effect]]] = defaultdict(lambda: defaultdict(list))
    for part in report.parts:
        lines[part.by or ""][part.name].append(part)
    looks = {name: look(index + 1) for index, name in enumerate(dict.fromkeys(part.name for part in report.parts))}
    figure = Figure(figsize=(WIDTH, 2.6 * len(lines) + 0.22 * math.ceil(len(looks) / 2)))
    for axes, (key, changes) in zip(figure.subplots(len(lines), squeeze=False)[:, 0], lines.items(), strict=True):
        places = level_axis(axes, key, [part.at for part in next(iter(changes.values()))])
        span = max(places.values()) - min(places.values())
        axes.axhspan(-report.margin, report.margin, color=MUTED, alpha=0.1, linewidth=0)
        axes.axhline(0, color=INK, linewidth=1)
        for index, (name, parts) in enumerate(changes.items()):
            nudge = 0.08 * span * ((index + 0.5) / len(changes) - 0.5)  # so that intervals do not hide each other
            points = sorted((places[part.at] + nudge, part.estimate) for part in parts if part.estimate.seeds)
            axes.plot([x for x, _ in points], [found.difference for _, found in points], **looks[name])
            for x, found in (point for point in points if point[1].low is not None):
                axes.plot([x, x], [found.low, found.high], color=looks[name]["color"], linewidth=3, alpha=0.5)
        axes.set(ylabel="bits per byte\n← better  |  worse →", xmargin=0.08)
    legend(figure, list(looks.values()), [shorten(name, 32) for name in looks], 2)
    return figure


def speedups_figure(report: Report) -> Figure:
    """The ranking, in FLOPs and beside it in seconds."""
    rivals = {arm: found for arm, found in report.speedups.items() if found.flops and found.place != "baseline"}
    columns = {"FLOPs": [found.flops for found in rivals.values()]}
    if any(found.seconds for found in rivals.values()):
        columns["seconds"] = [found.seconds for found in rivals.values()]
    ends = [end for ratios in columns.values() for ratio in ratios if ratio for end in astuple(ratio) if end]
    span = min([0.9, *ends]) / 1.1, max([1.1, *ends]) * 1.1
    figure = Figure(figsize=(2 + 4 * len(columns), 1 + 0.26 * len(rivals)))
    panels = figure.subplots(1, len(columns), squeeze=False)[0]
    for axes, (unit, ratios) in zip(panels, columns.items(), strict=True):
        axes.axvline(1, color=INK, linewidth=1)
        for row, ratio in enumerate(ratios):
            if ratio:
                _draw_ratio(axes, row, ratio, span)
        axes.set(xscale="log", xlim=span, ylim=(len(rivals) - 0.5, -0.5), yticks=[])
        axes.set_xlabel(f"← costs more  |  speed-up in {unit}  |  saves →")
        axes.xaxis.set_major_locator(LogLocator(2, (1, 1.25, 1.5) if span[1] / span[0] < 10 else (1,)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
        axes.xaxis.set_minor_locator(NullLocator())
    panels[0].set_yticks(range(len(rivals)), [shorten(arm.label, 36) for arm in rivals], color=INK)
    return figure


def _draw_ratio(axes: Axes, row: int, ratio: Ratio, span: tuple[float, float]) -> None:
    """An open end runs to the edge, and an arm that is off the ladder is an arrow at its bound."""
    low, high = ratio.low or span[0], ratio.high or span[1]
    colour = look(1)["color"]  # not a verdict's: these intervals do not allow for the number of arms
    axes.plot([low, high], [row, row], color=colour, linewidth=3, alpha=0.55, solid_capstyle="butt")
    if ratio.value:
        axes.plot(ratio.value, row, "o", color=colour, markersize=6)
    elif bound := ratio.low or ratio.high:
        axes.plot(bound, row, ">" if ratio.low else "<", color=colour, markersize=6)
