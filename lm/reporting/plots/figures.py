"""The figures, and which of them an answer has."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lm.reporting.collecting.arms import Arm, timed_in_turns
from lm.reporting.forecast import Forecast
from lm.reporting.pages.document import Plot, compact
from lm.reporting.plots.canvas import (
    INK,
    MUTED,
    Canvas,
    compact_x,
    draw_differences,
    draw_scores,
    line_style,
    log_x,
    plot_style,
)
from lm.reporting.report import Report
from lm.reporting.statistics.t_test import Estimate, estimate
from lm.reporting.statistics.verdicts import DEPENDS, NEGLIGIBLE, Effect
from lm.storage import metrics

COLOURS = {"helps": "#0b7a4b", "hurts": "#c0362c", "cannot tell": "#6b7686", NEGLIGIBLE: "#2b5f9e", DEPENDS: "#a86400"}
TIMED = "training seconds"
TRAINING_POINTS = 40  # The training loss is averaged over this many stretches, since one batch's is noisy.
MOST_CURVES = 6
MOST_PANELS = 18


def draw_plots(answer: object, *formats: str) -> dict[str, Plot]:
    """Draw the figures that have something to show. A PDF is for a paper, and as wide as one of its columns."""
    plots: dict[str, Plot] = {}
    for suffix in formats:
        with plot_style(column=suffix == "pdf"):
            for name, title, caption, canvas in _figures(answer):
                image = io.BytesIO()
                no_date = {"CreationDate" if suffix == "pdf" else "Date": None}
                canvas.figure.savefig(image, format=suffix, dpi=130, metadata=no_date)
                plots.setdefault(name, Plot(title, caption, {})).images[suffix] = image.getvalue()
    return plots


def _figures(report: object) -> Iterator[tuple[str, str, str, Canvas]]:
    """Yield each figure after the name of its section, its title and its caption."""
    if isinstance(report, Forecast) and report.trends:
        caption = "Bars are 95% intervals, and the dashed line leads to the forecast for the real runs."
        yield "scales", "Effects against size", caption, _scales(report)
    if not isinstance(report, Report):
        return
    arms = [arm for arm in report.arms.values() if arm.text == report.texts[0]]
    bars = "Bars are 95% confidence intervals."
    if report.margin:
        bars += " A difference within the grey band is too small to matter."
    seeds = f"{report.score.better.title()} is better. A band runs from the best seed to the worst."
    if len(report.texts) > 1:
        seeds += " Only the arms that were scored on text 1 are shown."
    if any(part.estimate.seeds for part in report.parts):
        yield "effects_by", "Effects at each value", bars, _effects_by_level(report)
    if any(effect.estimate.seeds for effect in report.effects):
        yield "effects", "Effects", bars, _effects(report)
    if on_ladders := [arm for arm in arms if arm.finished and arm in report.ladder_of]:
        caption = f"A line is the baseline at several budgets, and an arm that beats it saves compute. {seeds}"
        yield "compute", "Score against compute", caption, _compute(report, on_ladders)
    if not report.score.masks_differ and any(run.result and run.curve for arm in arms for run in arm.runs):
        caption = f"{seeds} Runs that diverged or crashed are left out."
        yield "curves", "Learning curves", caption, _curves(report, arms)
    if curves := _difference_curves(report):
        caption = (
            f"Each point is the score with the change minus the score without it, for up to {MOST_CURVES} changes. "
            f"{bars} Some bars miss zero by chance alone, so rely on the verdict."
        )
        yield "differences", "The difference over training", caption, _differences(report, curves)
    if report.record.rates:
        caption = "Each point is a trial. The best one is filled, and a cross marks one that diverged."
        yield "rates", "Hyperparameter searches", caption, _searches(report)
    if report.tuned and any(arm.finished for arm in arms):
        caption = f"{seeds} An arm with a flat curve is easy to tune. A cross marks a setting that has no score."
        yield "tuning", "Score against the tuned setting", caption, _tuning(report, arms)
    if len(arms) > 1 and any(arm.finished for arm in arms):
        caption = f"{seeds} Hollow points leave out seeds that diverged or crashed."
        yield "cost", "Score against cost", caption, _costs(report, arms)


def _effects(report: Report) -> Canvas:
    """Draw a forest plot, which has a row for each change."""
    count = len(report.effects)
    canvas = Canvas(report, height=1.3 + 0.3 * count)
    [axes] = canvas.panels
    axes.axvspan(-report.margin, report.margin, color=MUTED, alpha=0.1, linewidth=0)
    axes.axvline(0, color=INK, linewidth=1)
    for row, effect in enumerate(report.effects):
        found: Any = effect.estimate  # What it lacks is None, which is not drawn.
        colour = COLOURS[effect.outcome]
        axes.plot([found.low, found.high], [row, row], color=colour, linewidth=3, alpha=0.55, solid_capstyle="butt")
        axes.plot([found.difference], row, "o", color=colour)
    axes.set_yticks(
        range(count), [canvas.name(effect.name, 26 if canvas.in_column else 36) for effect in report.effects]
    )
    extent = max(map(abs, axes.get_xlim()))
    axes.set(
        xlim=(-extent, extent), ylim=(count - 0.5, -0.5), xlabel=f"difference in {canvas.unit}\n{canvas.directions}"
    )
    axes.locator_params("x", nbins=4, symmetric=True)
    return canvas


def _effects_by_level(report: Report) -> Canvas:
    """Draw a panel for each key, and in it a line for each change."""
    lines: dict[Any, dict[str, dict[Any, Estimate]]] = defaultdict(lambda: defaultdict(dict))
    for part in report.parts:
        lines[part.by][part.name][part.at] = part.estimate
    names = list(dict.fromkeys(part.name for part in report.parts))
    canvas = Canvas(report, len(lines), across=1, height=3)
    canvas.legend(names, first_style=1)
    for axes, (key, changes) in zip(canvas.for_differences(), lines.items(), strict=True):
        for index, (name, estimates) in enumerate(changes.items()):
            levels = canvas.level_axis(axes, key, estimates)
            x = np.arange(len(levels)) + 0.15 * ((index + 0.5) / len(changes) - 0.5)  # This keeps the bars apart.
            draw_differences(axes, x, [estimates[level] for level in levels], 1 + names.index(name))
    return canvas


def _scales(forecast: Forecast) -> Canvas:
    """Draw each change's effect against the size of the proxy runs, and its forecast at the real size."""
    trends = (forecast.trends_by or forecast.trends)[:MOST_PANELS]
    sizes = [proxy.size.parameters for proxy in forecast.record.copies]
    real = forecast.record.real.parameters
    canvas = Canvas(forecast.reports[-1], len(trends), across=3, height=2.8)
    for axes, trend in zip(canvas.for_differences(), trends, strict=True):
        draw_differences(axes, sizes, [effect.estimate for effect in trend.effects])
        values = np.array([trend.largest.estimate.difference, trend.forecast, trend.low, trend.high], float)
        axes.plot([sizes[-1], real], values[:2], "--", color=MUTED)
        axes.plot([real, real], values[2:], color=MUTED, marker="_", markersize=10)
        axes.set(xscale="log", xlabel="parameters", title=f"{canvas.name(trend.name)}\n{trend.verdict}")
        axes.set_xticks([*sizes, real], [*map(compact, sizes), f"{compact(real)}\nreal"])
        axes.minorticks_off()
    return canvas


DifferenceCurve = dict[float, Estimate]  # by the percentage of each run's training that is done


def difference_curve(report: Report, effect: Effect) -> DifferenceCurve:
    """Return the paired difference at each validation. It is empty unless each run that counts has a curve."""
    pairs = [pair for pair in report.paired_runs(effect) if all(run.score for run in pair)]
    # seed=auto may have settled this question on its first seeds.
    seeds = sorted({base.seed for base, _ in pairs})[: effect.estimate.seeds]
    runs = [run for pair in pairs for run in pair if run.seed in seeds]
    if not runs or any(run.lacks_its_curve or len(run.curve) < 2 for run in runs):
        return {}
    curves = {run: (np.array(run.curve) / (run.curve[-1][0], 1)).T for run in runs}  # the shares, and the scores
    # These are the validations of the run that has fewest, since a line between those would lie far from its curve.
    shares = min((own for own, _ in curves.values()), key=len)
    shares = shares[shares >= max(own[0] for own, _ in curves.values())]
    scores = {run: np.interp(shares, *curve) for run, curve in curves.items()}
    by_seed = [np.mean([scores[new] - scores[old] for old, new in pairs if old.seed == seed], 0) for seed in seeds]
    points = zip(100 * shares, np.transpose(by_seed).tolist(), strict=True)
    return {done: estimate(differences, effect.estimate.timing_error, report.analyses) for done, differences in points}


def _difference_curves(report: Report) -> list[tuple[str, DifferenceCurve]]:
    """Return the curves of the largest effects. An average is left out if the report has the effects at each level."""
    effects = [effect for effect in report.effects if not (report.by or effect.flips)] + report.parts
    effects.sort(key=lambda effect: -abs(effect.estimate.difference or 0))
    return [
        (each.name + each.where, curve) for each in effects[:MOST_CURVES] if (curve := difference_curve(report, each))
    ]


def _differences(report: Report, curves: Sequence[tuple[str, DifferenceCurve]]) -> Canvas:
    canvas = Canvas(report, len(curves), across=3, height=2.6)
    for axes, (name, curve) in zip(canvas.for_differences(), curves, strict=True):
        draw_differences(axes, list(curve), list(curve.values()))
        axes.set(title=canvas.name(name), xlabel="% of training")
    return canvas


def _curves(report: Report, arms: Sequence[Arm]) -> Canvas:
    names = ["tokens", *([TIMED] if report.timed_in_turns else []), "tokens (the end, enlarged)", "tokens"]
    canvas = Canvas(report, len(names))
    whole, *timed, closing, training = canvas.for_scores([arm.label for arm in arms])
    for index, arm in enumerate(arms):
        runs = [run for run in arm.runs if run.result]
        if losses := sorted(point for run in runs for point in run.logged(metrics.TRAIN_LOSS)):
            stretches = np.array_split(losses, min(TRAINING_POINTS, len(dict(losses))))
            training.plot(*np.transpose([each.mean(0) for each in stretches]), markersize=0, **line_style(index))
        if curves := [run.curve for run in runs if run.curve]:
            tokens = np.array(max(curves, key=len))[:, 0]  # Seeds need not have been validated at the same steps.
            scores = np.transpose([np.interp(tokens, *np.transpose(curve)) for curve in curves])
            late = tokens >= min(tokens[-2:][0], 0.6 * tokens[-1])
            draw_scores(whole, tokens, scores, index, markersize=3)
            draw_scores(closing, tokens[late], scores[late], index, markersize=3)
            for axes in timed:
                draw_scores(axes, tokens / arm.timed_speed, scores, index, markersize=3)
    for axes, name in zip(canvas.panels, names, strict=True):
        compact_x(axes, name)
    training.set_ylabel("training loss,\nnats per token")
    if (result := report.ngram_result) and (score := result.ngram_baseline):
        whole.axhline(score, color=MUTED, linestyle=":", linewidth=1)
        whole.text(0.02, score, "n-gram baseline", color=MUTED, va="bottom", transform=whole.get_yaxis_transform())
    return canvas


def _tuning(report: Report, arms: Sequence[Arm]) -> Canvas:
    canvas = Canvas(report, len(report.tuned))
    for axes, key in zip(canvas.for_scores([arm.levels.label for arm in arms]), report.tuned, strict=True):
        found = dict.fromkeys(trial.tuned[key] for arm in arms for trial in report.trials[arm.levels])
        levels = canvas.level_axis(axes, key, found)
        for index, arm in enumerate(arms):
            # Any other tuned key stays at its best level.
            tried = [each for each in report.trials[arm.levels] if each.tuned.without(key) == arm.tuned.without(key)]
            points = sorted((levels.index(each.tuned[key]), [] if each.lost else each.finished) for each in tried)
            x, by_seed = zip(*points, strict=True)
            draw_scores(axes, x, by_seed, index, report.score.sign)
        axes.set_ymargin(0.15)
    return canvas


def _searches(report: Report) -> Canvas:
    searches = report.record.rates
    space = {key: interval for search in searches for key, interval in search.space.items()}
    canvas = Canvas(report, len(space), sharey=True)
    canvas.legend([search.levels.label or "all runs" for search in searches])
    for axes, (key, interval) in zip(canvas.panels, space.items(), strict=True):
        axes.set_xlabel(canvas.name(key))
        for index, search in enumerate(searches):
            if key in search.space:
                place = list(search.space).index(key)
                for trial in search.trials:
                    fill = "full" if trial == search.best_trial else "none"
                    draw_scores(axes, [trial[place]], [list(filter(None, trial[-1:]))], index, fillstyle=fill)
        if interval.log:
            log_x(axes, axes.get_xlabel())
    canvas.panels[0].set_ylabel("bits per byte of the trial")
    return canvas


def _costs(report: Report, arms: Sequence[Arm]) -> Canvas:
    names = ["parameters", "training FLOPs per token", *([TIMED] if report.timed_in_turns else [])]
    canvas = Canvas(report, len(names), sharey=True)
    panels = canvas.for_scores([arm.label for arm in arms])
    for index, arm in enumerate(arms):
        costs = [arm.mean("parameters"), arm.mean("flops_per_token"), arm.seconds] if arm.finished else []
        for axes, cost in zip(panels, costs, strict=False):
            draw_scores(axes, [cost], [arm.finished], index, fillstyle="none" if arm.lost else "full")
    for axes, name in zip(panels, names, strict=True):
        axes.set_xlim(0, 1.08 * axes.get_xlim()[1])  # It starts at 0, so that 1% does not look like a doubling.
        compact_x(axes, name)
    return canvas


def _compute(report: Report, arms: Sequence[Arm]) -> Canvas:
    """Draw each ladder as a line, and each other arm as a point."""
    names = ["training FLOPs", TIMED] if timed_in_turns(arms) else ["training FLOPs"]
    canvas = Canvas(report, len(names), sharey=True)
    panels = canvas.for_scores([arm.label for arm in arms])
    for index, arm in enumerate(arms):
        ladder = report.ladder_of[arm]
        points = [each for each in (ladder.rungs.values() if arm is ladder.baseline else [arm]) if each.finished]
        flops: Any = np.array([each.mean("flops") for each in points])
        seconds = flops * arm.seconds / arm.mean("flops")  # A step takes the same time at every budget.
        for axes, costs in zip(panels, [flops, seconds], strict=False):
            draw_scores(axes, costs, [each.finished for each in points], index)
    for axes, name in zip(panels, names, strict=True):
        log_x(axes, f"{name} (log scale)")
    return canvas
