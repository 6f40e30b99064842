"""The report's figures."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm.reporting.collecting.arms import Arm
from lm.reporting.collecting.factors import label
from lm.reporting.plots.effects import by_level_figure, compute_figure, effects_figure, speedups_figure
from lm.reporting.plots.style import compact_x, level_axis, look, panel_row, plot_style
from lm.reporting.report import Report

COSTS = {
    "parameters": "parameters",
    "flops_per_token": "training FLOPs per token",
    "seconds": "training seconds",
    "decode_tokens_per_second": "CPU decoding tokens/s",
}
FIGURES = "effects_by", "effects", "speedups", "compute", "curves", "tuning", "cost"
TRAINING_POINTS = 40  # the training loss is averaged over this many stretches, since one batch's is noisy

Format = Literal["svg", "png", "pdf"]


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    image: bytes


def draw_plots(report: Report, image_format: Format) -> dict[str, Plot]:
    """Those of the figures that have something to show."""
    return draw_in_formats(report, [image_format])[image_format]


def draw_in_formats(report: Report, formats: Sequence[Format]) -> dict[Format, dict[str, Plot]]:
    plots: dict[Format, dict[str, Plot]] = {image_format: {} for image_format in formats}
    with plot_style():
        for name, title, caption, figure in _figures(report):
            for image_format in formats:
                image, undated = io.BytesIO(), {"CreationDate" if image_format == "pdf" else "Date": None}
                figure.savefig(image, format=image_format, dpi=130, metadata=undated)
                with matplotlib.rc_context({"figure.constrained_layout.use": False}):
                    figure.set_layout_engine(None)  # laying out takes longer than drawing, and once is enough
                plots[image_format][name] = Plot(title, caption, image.getvalue())
    return plots


def _figures(report: Report) -> Iterator[tuple[str, str, str, Figure]]:
    arms = [arm for arm in report.arms.values() if arm.text == report.texts[0]]
    scope = " Arms scored on text 1 only." if len(report.texts) > 1 else ""
    band = " The grey band is too small to matter." if report.margin else ""
    if any(part.estimate.seeds for part in report.parts):
        yield "effects_by", "Effects by level", f"Bars are 95% intervals.{band}", by_level_figure(report)
    if any(effect.estimate.seeds for effect in report.effects):
        yield "effects", "Effects", f"Bars are 95% intervals.{band}", effects_figure(report)
    if sum(found.flops is not None and found.place != "baseline" for found in report.speedups.values()) > 1:
        caption = "Bars are 95% intervals. An arrow is a bound: that arm is off the ladder."
        yield "speedups", "Speed-ups", caption, speedups_figure(report)
    if any(report.arms[cell].score for cell in report.ladders):
        caption = "A line is the baseline at several budgets; an arm below it saves compute. Bars span the seeds."
        yield "compute", "Score against compute", caption, compute_figure(report)
    if not report.masks_differ and any(arm.curve(run) for arm in arms for run in arm.runs):
        caption = "Lines are means, and bands span the seeds. A cross ends a run that diverged or crashed." + scope
        yield "curves", "Learning curves", caption, _curves(report, arms)
    if not any(arm.score for arm in arms):
        return
    if report.tuned:
        caption = "A wide, flat valley is an arm that is easy to tune. A cross at the top lacks a score." + scope
        yield "tuning", "Loss against the tuned level", caption, _tuning(report, arms)
    if len(arms) > 1:
        caption = (
            "Lower is better; bars span the seeds. Hollow points leave out seeds that diverged or crashed." + scope
        )
        yield "cost", "Loss against cost", caption, _costs(report, arms)


def _curves(report: Report, arms: Sequence[Arm]) -> Figure:
    panels = 3 + any(run.curves.training for arm in arms for run in arm.runs)
    figure, (by_tokens, by_time, closing, *training) = panel_row(panels, [arm.label for arm in arms], report)
    for axes in training:
        _training_loss(axes, arms)
    for index, arm in enumerate(arms):
        line = {"color": look(index)["color"], "linestyle": look(index)["linestyle"]}
        curves = [(run, np.array(arm.curve(run))) for run in arm.runs if arm.curve(run)]
        for curve in (curve for run, curve in curves if run.lost):
            for axes, column in (by_tokens, 0), (by_time, 1):
                axes.plot(curve[:, column], curve[:, 2], marker="x", markevery=[-1], linewidth=0.8, **line)
        if not (finished := [curve for run, curve in curves if not run.lost]):
            continue
        # Seeds need not have been validated at the same steps.
        tokens = max(finished, key=len)[:, 0]
        seconds, scores = (np.array([np.interp(tokens, c[:, 0], c[:, column]) for c in finished]) for column in (1, 2))
        everything, late = slice(None), tokens >= min(tokens[-2:][0], 0.6 * tokens[-1])
        views = (by_tokens, tokens, everything), (by_time, seconds.mean(0), everything), (closing, tokens, late)
        for axes, x, part in views:
            axes.plot(x[part], scores.mean(0)[part], marker=look(index)["marker"], markersize=3, **line)
            band = scores.min(0)[part], scores.max(0)[part]
            axes.fill_between(x[part], *band, color=line["color"], alpha=0.18, linewidth=0)
    for axes, name in (by_tokens, "tokens"), (by_time, "training seconds"), (closing, "tokens (the end, enlarged)"):
        compact_x(axes, name)
    _clip_blow_ups(arms, [by_tokens, by_time])
    return figure


def _training_loss(axes: Axes, arms: Sequence[Arm]) -> None:
    for index, arm in enumerate(arms):
        if points := sorted(point for run in arm.runs if run.result for point in run.curves.training):
            stretches = np.array_split(np.array(points), min(TRAINING_POINTS, len({point[0] for point in points})))
            tokens, losses = np.array([stretch.mean(0) for stretch in stretches]).T
            axes.plot(tokens, losses, color=look(index)["color"], linestyle=look(index)["linestyle"], linewidth=1.2)
    axes.set_ylabel("training loss, nats per token")
    compact_x(axes, "tokens")


def _clip_blow_ups(arms: Sequence[Arm], panels: Sequence[Axes]) -> None:
    """One diverging curve would otherwise flatten all the others."""
    scores = [point[2] for arm in arms for run in arm.runs if run.result for point in arm.curve(run)]
    for axes in panels:
        if scores and axes.get_ylim()[1] > 1.5 * max(scores):
            axes.set_ylim(0.95 * min(scores), 1.5 * max(scores))


def _tuning(report: Report, arms: Sequence[Arm]) -> Figure:
    figure, panels = panel_row(len(report.tuned), [label(arm.levels) or "all runs" for arm in arms], report)
    for axes, key in zip(panels, report.tuned, strict=True):
        levels = list(dict.fromkeys(trial.tuned[key] for arm in arms for trial in report.trials[arm.cell]))
        places = level_axis(axes, key, levels)
        for index, arm in enumerate(arms):
            # Any other tuned key stays at its best level.
            tried = [trial for trial in report.trials[arm.cell] if trial.tuned | {key: arm.tuned[key]} == arm.tuned]
            tried.sort(key=lambda trial: places[trial.tuned[key]])
            x = np.array([places[trial.tuned[key]] for trial in tried])
            scores = [[np.nan] if trial.lost or not trial.finished else trial.finished for trial in tried]
            means, colour = np.array([np.mean(seeds) for seeds in scores]), look(index)["color"]
            axes.plot(x, means, **look(index))
            axes.fill_between(x, list(map(min, scores)), list(map(max, scores)), color=colour, alpha=0.18, linewidth=0)
            lost = x[np.isnan(means)]
            top = np.full(len(lost), 0.96 - 0.05 * (index % 8))
            axes.plot(
                lost, top, "x", color=colour, markersize=8, markeredgewidth=2, transform=axes.get_xaxis_transform()
            )
        axes.set(ymargin=0.15)
    return figure


def _costs(report: Report, arms: Sequence[Arm]) -> Figure:
    figure, panels = panel_row(len(COSTS), [arm.label for arm in arms], report, sharey=True)
    for axes, (measure, name) in zip(panels, COSTS.items(), strict=True):
        for index, arm in enumerate(arms):
            cost = arm.seconds if measure == "seconds" else arm.mean(measure)
            if cost is not None and arm.score is not None:
                scores = arm.finished
                axes.plot([cost, cost], [min(scores), max(scores)], color=look(index)["color"], linewidth=1)
                axes.plot(cost, arm.score, **look(index), markerfacecolor="white" if arm.lost else None)
        # From zero, so that a cost of 1% does not look like a doubling.
        axes.set_xlim(0, 1.08 * axes.get_xlim()[1])
        compact_x(axes, name)
    return figure
