"""The figures of the arms' own scores, and the list of all the figures that an answer has."""

import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from lm.console import one_line
from lm.reporting.collecting.arms import Arm, timed_in_turns
from lm.reporting.comparison import Comparison
from lm.reporting.forecast import Forecast
from lm.reporting.pages.document import Plot
from lm.reporting.plots.effects import (
    DifferenceCurve,
    by_level_figure,
    difference_curve,
    differences_figure,
    effects_figure,
    scales_figure,
    speedups_figure,
)
from lm.reporting.plots.style import (
    COLUMN_PANEL,
    compact_x,
    in_column,
    legend,
    level_axis,
    line_style,
    new_figure,
    plot_style,
    score_label,
    score_panels,
)
from lm.reporting.report import Report
from lm.storage import metrics

COSTS = {"parameters": "parameters", "flops_per_token": "training FLOPs per token"}
TIMED = "seconds, timed in turns"
TRAINING_POINTS = 40  # the training loss is averaged over this many stretches, since one batch's is noisy


def curves_figure(report: Report, arms: Sequence[Arm]) -> Figure:
    names = ["tokens", *([TIMED] if report.timed_in_turns else []), "tokens (the end, enlarged)"]
    has_training = any(run.logged(metrics.TRAIN_LOSS) for arm in arms for run in arm.runs)
    figure, panels = score_panels(len(names) + has_training, [arm.label for arm in arms], report)
    *whole, closing = panels[: len(names)]
    if has_training:
        panels[-1].set_ylabel("training loss,\nnats per token")
    for index, arm in enumerate(arms):
        line = line_style(index)
        crossed: dict[str, Any] = line | {"marker": "x"}
        _training_loss(panels[-1], arm, line)
        # Each panel that shows whole runs, and the tokens in one unit of its x.
        units = [(axes, unit) for axes, unit in zip(whole, [1, arm.timed_speed], strict=False) if unit]
        curves = [(run, np.array(run.curve)) for run in arm.runs if run.curve]
        for curve in (curve for run, curve in curves if run.lost):
            for axes, unit in units:
                axes.plot(curve[:, 0] / unit, curve[:, 1], markevery=[-1], linewidth=0.8, **crossed)
        if not (finished := [curve for run, curve in curves if not run.lost]):
            continue
        # Seeds need not have been validated at the same steps.
        tokens = max(finished, key=len)[:, 0]
        scores = np.array([np.interp(tokens, curve[:, 0], curve[:, 1]) for curve in finished])
        late = tokens >= min(tokens[-2:][0], 0.6 * tokens[-1])
        views = [*((axes, tokens / unit, scores) for axes, unit in units), (closing, tokens[late], scores[:, late])]
        for axes, x, shown in views:
            axes.plot(x, shown.mean(0), markersize=3, **line)
            axes.fill_between(x, shown.min(0), shown.max(0), color=line["color"], alpha=0.18, linewidth=0)
    for axes, name in zip(panels, [*names, "tokens"], strict=False):
        compact_x(axes, name)
    sound = [point[1] for arm in arms for run in arm.runs if run.result for point in run.curve]
    for axes in whole:
        if (
            sound and not report.score.measure and axes.get_ylim()[1] > 1.5 * max(sound)
        ):  # a diverging curve would flatten all the others
            axes.set_ylim(0.95 * min(sound), 1.5 * max(sound))
        _ngram_baseline(axes, report)
    return figure


def _ngram_baseline(axes: Axes, report: Report) -> None:
    if (result := report.measured_by_counts) and (score := result.ngram_baseline):
        axes.axhline(score, color="grey", linestyle=":", linewidth=1)
        left = axes.get_yaxis_transform()
        axes.annotate("counting alone", (0, score), (3, 2), xycoords=left, textcoords="offset points", color="grey")


def _training_loss(axes: Axes, arm: Arm, line: dict[str, Any]) -> None:
    if points := sorted(point for run in arm.runs if run.result for point in run.logged(metrics.TRAIN_LOSS)):
        stretches = np.array_split(np.array(points), min(TRAINING_POINTS, len({point[0] for point in points})))
        tokens, losses = np.array([stretch.mean(0) for stretch in stretches]).T
        axes.plot(tokens, losses, linewidth=1.2, markersize=0, **line)


def tuning_figure(report: Report, arms: Sequence[Arm]) -> Figure:
    figure, panels = score_panels(len(report.tuned), [arm.levels.label or "all runs" for arm in arms], report)
    for axes, key in zip(panels, report.tuned, strict=True):
        levels = list(dict.fromkeys(trial.tuned[key] for arm in arms for trial in report.trials[arm.levels]))
        places = level_axis(axes, key, levels, report.redact)
        for index, arm in enumerate(arms):
            # Any other tuned key stays at its best level.
            tried = [trial for trial in report.trials[arm.levels] if trial.tuned | {key: arm.tuned[key]} == arm.tuned]
            tried.sort(key=lambda trial: places[trial.tuned[key]])
            x = np.array([places[trial.tuned[key]] for trial in tried])
            scores = [[np.nan] if trial.lost or not trial.finished else trial.finished for trial in tried]
            means = np.array([np.mean(seeds) for seeds in scores])
            colour = line_style(index)["color"]
            axes.plot(x, means, **line_style(index))
            axes.fill_between(x, list(map(min, scores)), list(map(max, scores)), color=colour, alpha=0.18, linewidth=0)
            lost = x[np.isnan(means)]
            top = np.full(len(lost), 0.96 - 0.05 * (index % 8))
            at_the_top = axes.get_xaxis_transform()
            axes.plot(lost, top, "x", color=colour, markersize=8, markeredgewidth=2, transform=at_the_top)
        axes.set(ymargin=0.15)
    return figure


def searches_figure(report: Report) -> Figure:
    searches = report.record.rates
    space = {key: interval for search in searches for key, interval in search.space.items()}
    figure, panels = score_panels(
        len(space), [search.levels.label or "all runs" for search in searches], report, sharey=True
    )
    for axes, (key, interval) in zip(panels, space.items(), strict=True):
        axes.set(xlabel=one_line(key), xscale="log" if interval.log else "linear", ylabel="")
        for index, search in enumerate(searches):
            if key in search.space:
                x, scores = np.array(search.trials, float).T[[list(search.space).index(key), -1]]
                style = line_style(index) | {"linestyle": ""}
                axes.plot(x, scores, **style, markerfacecolor="none")
                axes.plot(search.best[key], search.best_trial[-1], **style, markersize=9)
                lost = x[np.isnan(scores)]
                axes.plot(lost, [0.97] * len(lost), "x", color=style["color"], transform=axes.get_xaxis_transform())
    panels[0].set_ylabel("bits per byte of the trial")
    return figure


def costs_figure(report: Report, arms: Sequence[Arm]) -> Figure:
    costs = COSTS | {"seconds": TIMED} if report.timed_in_turns else COSTS
    figure, panels = score_panels(len(costs), [arm.label for arm in arms], report, sharey=True)
    for axes, (measure, name) in zip(panels, costs.items(), strict=True):
        for index, arm in enumerate(arms):
            cost = arm.seconds if measure == "seconds" else arm.mean(measure)
            if cost is not None and arm.score is not None:
                scores = arm.finished
                axes.plot([cost, cost], [min(scores), max(scores)], color=line_style(index)["color"], linewidth=1)
                axes.plot(cost, arm.score, **line_style(index), markerfacecolor="white" if arm.lost else None)
        # From zero, so that a cost of 1% does not look like a doubling.
        axes.set_xlim(0, 1.08 * axes.get_xlim()[1])
        compact_x(axes, name)
    return figure


def compute_figure(report: Report) -> Figure:
    """Each ladder as a line, and each arm as a point. A text has its own row, since scores on two do not compare."""
    arms = [report.arms[levels] for levels in report.ladder_of]
    texts = list(dict.fromkeys(arm.text for arm in arms))
    units = ["training FLOPs", TIMED] if timed_in_turns(arms) else ["training FLOPs"]
    height = COLUMN_PANEL * len(units) if in_column() else 3.4
    figure = new_figure(5 + 3 * len(units), height * len(texts))
    legend(figure, [arm.label for arm in arms], report.redact)
    grid = (len(texts) * len(units), 1) if in_column() else (len(texts), len(units))
    panels = figure.subplots(*grid, squeeze=False, sharey="row").reshape(len(texts), len(units))
    for index, arm in enumerate(arms):
        ladder = report.ladder_of[arm.levels]
        points = [each for each in (ladder.rungs.values() if arm is ladder.baseline else [arm]) if each.finished]
        flops = [point.mean("flops") or 0 for point in points]
        seconds = [(each.mean("steps") or 0) * step.seconds for each in points if (step := each.timing or arm.timing)]
        for axes, x in zip(panels[texts.index(arm.text)], [flops, seconds], strict=False):
            axes.plot(x, [point.score for point in points], **line_style(index))
            seeds = [min(point.finished) for point in points], [max(point.finished) for point in points]
            axes.vlines(x, *seeds, color=line_style(index)["color"], linewidth=1)
    for text, row in zip(texts, panels, strict=True):
        which = f", text {report.texts.index(text) + 1}" if len(report.texts) > 1 else ""
        for axes in row if in_column() else row[:1]:
            axes.set_ylabel(score_label(report) + which)
        for axes, name in zip(row, units, strict=True):
            axes.set_xscale("log", base=2)
            compact_x(axes, f"{name} (log scale)")
            low, high = axes.get_xlim()
            axes.set_xticks([float(f"{low * (high / low) ** share:.2g}") for share in (0.1, 0.37, 0.63, 0.9)])
            axes.xaxis.set_minor_locator(NullLocator())
    return figure


MOST_CURVES = 6

NamedFigure = tuple[str, str, str, Figure]  # its name, title and caption come first


def draw_plots(answer: Report | Forecast | Comparison, *formats: str) -> dict[str, Plot]:
    """Draws the figures that have something to show. A PDF is for a paper, and as wide as one of its columns."""
    plots: dict[str, Plot] = {}
    for suffix in formats:
        with plot_style(column=suffix == "pdf"):
            for name, title, caption, figure in _figures(answer):
                image = io.BytesIO()
                no_date = {"CreationDate" if suffix == "pdf" else "Date": None}
                figure.savefig(image, format=suffix, dpi=130, metadata=no_date)
                plots.setdefault(name, Plot(title, caption, {})).images[suffix] = image.getvalue()
    return plots


def _figures(answer: Report | Forecast | Comparison) -> Iterator[NamedFigure]:
    if isinstance(answer, Report):
        yield from _report_figures(answer)
    elif isinstance(answer, Forecast) and answer.trends:
        caption = "Bars are 95% intervals, and the dashed line is the size of the real runs."
        yield "scales", "Effects against size", caption, scales_figure(answer)


def _difference_curves(report: Report) -> list[DifferenceCurve]:
    """An average over levels gives way to the effects at each. Of too many, the largest come first."""
    effects = [*([] if report.by else (effect for effect in report.effects if not effect.flips)), *report.parts]
    if len(effects) > MOST_CURVES:
        effects.sort(key=lambda effect: -abs(effect.estimate.difference or 0))
    curves = (difference_curve(effect, report.arms, report.analyses) for effect in effects)
    return list(itertools.islice(filter(None, curves), MOST_CURVES))


def _report_figures(report: Report) -> Iterator[NamedFigure]:
    arms = [arm for arm in report.arms.values() if arm.text == report.texts[0]]
    scope = " Arms scored on text 1 only." if len(report.texts) > 1 else ""
    better = report.score.better
    band = " The grey band is too small to matter." if report.margin else ""
    if any(part.estimate.seeds for part in report.parts):
        yield "effects_by", "Effects by level", f"Bars are 95% intervals.{band}", by_level_figure(report)
    if any(effect.estimate.seeds for effect in report.effects):
        yield "effects", "Effects", f"Bars are 95% intervals.{band}", effects_figure(report)
    if sum(found.flops is not None and found.place != "baseline" for found in report.speedups.values()) > 1:
        caption = "Bars are 95% intervals. An arrow is a bound: that arm is off the ladder."
        yield "speedups", "Speed-ups", caption, speedups_figure(report)
    if any(arm.finished for arm in report.speedups):
        caption = (
            f"A line is the baseline at several budgets; an arm that is {better} saves compute. Bars span the seeds."
        )
        yield "compute", "Score against compute", caption, compute_figure(report)
    if not report.score.masks_differ and any(run.curve for arm in arms for run in arm.runs):
        caption = "Lines are means, and bands span the seeds. A cross ends a run that diverged or crashed." + scope
        yield "curves", "Learning curves", caption, curves_figure(report, arms)
    if curves := _difference_curves(report):
        caption = (
            "With the change minus without, between runs of the same seed. The blue band is each point's 95% "
            f"interval for its own seeds; chance alone takes some points off zero, so go by the verdict.{band}"
        )
        if len(curves) == MOST_CURVES:
            caption += f" At most {MOST_CURVES} changes are shown: the largest."
        yield "differences", "The difference over training", caption, differences_figure(report, curves)
    if not any(arm.finished for arm in arms):
        return
    if report.tuned:
        caption = "An arm whose best is wide and flat is easy to tune. A cross at the top lacks a score." + scope
        yield "tuning", "Score against the tuned level", caption, tuning_figure(report, arms)
    if report.record.rates:
        caption = "Each point is a trial, in which the other keys vary too. The best is filled, and a cross diverged."
        yield "rates", "Searches", caption, searches_figure(report)
    if len(arms) > 1:
        caption = f"{better.title()} is better; bars span the seeds. Hollow points leave out seeds that were lost."
        yield "cost", "Score against cost", caption + scope, costs_figure(report, arms)
