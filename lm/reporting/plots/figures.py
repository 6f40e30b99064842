"""The figures, and which of them an answer has."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import NamedTuple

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
    draw_interval,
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
TIMED = "seconds, timed in turns"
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
        caption = "Bars are 95% intervals, and the dashed line is the size of the real runs."
        yield "scales", "Effects against size", caption, _scales(report)
    if not isinstance(report, Report):
        return
    arms = [arm for arm in report.arms.values() if arm.text == report.texts[0]]
    bars = "Bars are 95% intervals." + (" The grey band is too small to matter." if report.margin else "")
    bands = f"{report.score.better.title()} is better, and bands span the seeds."
    seeds = bands + (" Only the arms that were scored on text 1 are shown." if len(report.texts) > 1 else "")
    if any(part.estimate.seeds for part in report.parts):
        yield "effects_by", "Effects by level", bars, _effects_by_level(report)
    if any(effect.estimate.seeds for effect in report.effects):
        yield "effects", "Effects", bars, _effects(report)
    if len(rivals := [arm for arm, found in report.speedups.items() if found.flops and found.place != "baseline"]) > 1:
        caption = "Bars are 95% intervals. An arrow is a bound: that arm is off the ladder."
        yield "speedups", "Speed-ups", caption, _speedups(report, rivals)
    if any(arm.finished for arm in report.speedups):
        caption = f"A line is the baseline at several budgets, and an arm that beats it saves compute. {bands}"
        yield "compute", "Score against compute", caption, _compute(report)
    if not report.score.masks_differ and any(run.curve for arm in arms for run in arm.runs):
        caption = f"{seeds} A cross ends a run that diverged or crashed."
        yield "curves", "Learning curves", caption, _curves(report, arms)
    if curves := _difference_curves(report):
        caption = (
            f"With the change minus without, between runs of the same seed, for the {MOST_CURVES} largest changes at "
            f"most. {bars} Chance alone takes some points off zero, so go by the verdict."
        )
        yield "differences", "The difference over training", caption, _differences(report, curves)
    if report.record.rates:
        caption = "Each point is a trial, in which the other keys vary too. The best is filled, and a cross diverged."
        yield "rates", "Searches", caption, _searches(report)
    if report.tuned and any(arm.finished for arm in arms):
        caption = f"{seeds} An arm whose best is wide and flat is easy to tune. A cross lacks a score."
        yield "tuning", "Score against the tuned level", caption, _tuning(report, arms)
    if len(arms) > 1 and any(arm.finished for arm in arms):
        caption = f"{seeds} Hollow points leave out seeds that diverged or crashed."
        yield "cost", "Score against cost", caption, _costs(report, arms)


def _forest(report: Report, names: Sequence[str], count: int = 1) -> Canvas:
    """Make panels with a row for each name."""
    canvas = Canvas(report, count, height=1.3 + 0.3 * len(names), sharex=True, sharey=True)
    canvas.panels[0].set_ylim(len(names) - 0.5, -0.5)
    canvas.panels[0].set_yticks(
        range(len(names)), [canvas.name(name, 26 if canvas.in_column else 36) for name in names]
    )
    return canvas


def _effects(report: Report) -> Canvas:
    canvas = _forest(report, [effect.name for effect in report.effects])
    [axes] = canvas.panels
    axes.axvspan(-report.margin, report.margin, color=MUTED, alpha=0.1, linewidth=0)
    axes.axvline(0, color=INK, linewidth=1)
    for row, effect in enumerate(report.effects):
        found = effect.estimate
        colour = COLOURS[effect.outcome]
        draw_interval(axes, row, [found.difference, found.low, found.high], colour)
        for loss in [loss for loss in effect.losses if not (found.seeds or loss.shared)][:1]:
            axes.text(0, row, f"  {loss.side} {loss.ending}".replace("level ", ""), color=colour, va="center")
    extent = max(map(abs, axes.get_xlim()))
    axes.set(xlim=(-extent, extent), xlabel=f"difference in {canvas.unit}\n{canvas.directions}")
    axes.locator_params("x", nbins=4, symmetric=True)
    return canvas


def _speedups(report: Report, rivals: Sequence[Arm]) -> Canvas:
    """Draw the ranking in FLOPs, and beside it in seconds."""
    columns = {"FLOPs": [report.speedups[arm].flops for arm in rivals]}
    if any(seconds := [report.speedups[arm].seconds for arm in rivals]):
        columns["seconds"] = seconds
    ends = [end for ratios in columns.values() for ratio in ratios if ratio for end in astuple(ratio) if end]
    left, right = min([0.9, *ends]) / 1.1, max([1.1, *ends]) * 1.1
    canvas = _forest(report, [arm.label for arm in rivals], len(columns))
    for axes, (unit, ratios) in zip(canvas.panels, columns.items(), strict=True):
        axes.axvline(1, color=INK, linewidth=1)
        for row, ratio in enumerate(ratios):
            if ratio:  # An open end runs to the edge, and an arm that is off the ladder is an arrow at its bound.
                values = ratio.value or ratio.low or ratio.high, ratio.low or left, ratio.high or right
                draw_interval(axes, row, values, COLOURS[NEGLIGIBLE], "o" if ratio.value else ">" if ratio.low else "<")
        axes.set_xlim(left, right)
        log_x(axes, f"speed-up in {unit}\n← costs more  |  saves →", through_one=True)
    return canvas


def _effects_by_level(report: Report) -> Canvas:
    """Draw a panel for each key, and in it a line for each change."""
    lines: dict[str, dict[str, list[Effect]]] = defaultdict(lambda: defaultdict(list))
    for part in report.parts:
        lines[part.by or ""][part.name].append(part)
    names = list(dict.fromkeys(part.name for part in report.parts))
    canvas = Canvas(report, len(lines), across=1, height=3)
    canvas.legend(names, first_style=1)
    for axes, (key, changes) in zip(canvas.for_differences(), lines.items(), strict=True):
        for index, (name, parts) in enumerate(changes.items()):
            places = canvas.level_axis(axes, key, [part.at for part in parts])
            estimates = {part.at: part.estimate for part in parts}
            x = np.array(list(places.values()))
            nudge = 0.08 * np.ptp(x) * ((index + 0.5) / len(changes) - 0.5)  # so that intervals do not hide each other
            draw_differences(axes, x + nudge, [estimates[level] for level in places], 1 + names.index(name))
    return canvas


def _scales(forecast: Forecast) -> Canvas:
    """Draw each change's effect against the size of the proxy runs, and mark the size of the real runs."""
    trends = (forecast.trends_by or forecast.trends)[:MOST_PANELS]
    sizes = [proxy.size.parameters for proxy in forecast.record.copies]
    real = forecast.record.real.parameters
    canvas = Canvas(forecast.reports[-1], len(trends), across=3, height=2.8)
    for axes, trend in zip(canvas.for_differences(), trends, strict=True):
        draw_differences(axes, sizes, [effect.estimate for effect in trend.effects])
        axes.axvline(real, color=MUTED, linestyle="--", linewidth=1)
        axes.set(xscale="log", xlabel="parameters", title=f"{canvas.name(trend.name)}\n{trend.outlook}")
        axes.set_xticks([*sizes, real], [*map(compact, sizes), f"{compact(real)}\nreal"])
        axes.minorticks_off()
    return canvas


class DifferenceCurve(NamedTuple):
    """The paired difference at each validation, with pointwise t intervals."""

    effect: Effect
    shares: np.ndarray  # of each run's own tokens
    estimates: list[Estimate]
    tokens: float | None  # of a whole run; None where the runs differ in that


def difference_curve(report: Report, effect: Effect) -> DifferenceCurve | None:
    """Return None unless every pair that counts has a curve on both sides."""
    pairs = [pair for pair in report.paired_runs(effect) if all(run.score for run in pair)]
    # seed=auto may have settled this question on its first seeds.
    seeds = sorted({base.seed for base, _ in pairs})[: effect.estimate.seeds]
    runs = [run for pair in pairs for run in pair if run.seed in seeds]
    if not runs or any(run.lacks_its_curve or len(run.curve) < 2 for run in runs):
        return None
    curves = {run: (np.array(run.curve) / (run.curve[-1][0], 1)).T for run in runs}  # the shares, and the scores
    # These are the validations of the run that has fewest, since a line between those would lie far from its curve.
    shares = min((own for own, _ in curves.values()), key=len)
    shares = shares[shares >= max(own[0] for own, _ in curves.values())]
    scores = {run: np.interp(shares, *curve) for run, curve in curves.items()}
    by_seed = [np.mean([scores[new] - scores[old] for old, new in pairs if old.seed == seed], 0) for seed in seeds]
    estimates = [estimate(at, effect.estimate.timing_error, report.analyses) for at in np.transpose(by_seed).tolist()]
    lengths = {run.curve[-1][0] for run in runs}
    return DifferenceCurve(effect, shares, estimates, lengths.pop() if len(lengths) == 1 else None)


def _difference_curves(report: Report) -> list[DifferenceCurve]:
    """An average over levels gives way to the effects at each. The largest come first."""
    effects = [effect for effect in report.effects if not (report.by or effect.flips)] + report.parts
    effects.sort(key=lambda effect: -abs(effect.estimate.difference or 0))
    return [curve for effect in effects[:MOST_CURVES] if (curve := difference_curve(report, effect))]


def _differences(report: Report, curves: Sequence[DifferenceCurve]) -> Canvas:
    canvas = Canvas(report, len(curves), across=3, height=2.6)
    for axes, (effect, shares, estimates, tokens) in zip(canvas.for_differences(), curves, strict=True):
        draw_differences(axes, shares * (tokens or 100), estimates)
        axes.set_title(canvas.name(effect.name + effect.where))
        compact_x(axes, "tokens" if tokens else "% of each run's training")
    return canvas


def _curves(report: Report, arms: Sequence[Arm]) -> Canvas:
    names = ["tokens", *([TIMED] if report.timed_in_turns else []), "tokens (the end, enlarged)", "tokens"]
    canvas = Canvas(report, len(names))
    *whole, closing, training = canvas.for_scores([arm.label for arm in arms])
    for index, arm in enumerate(arms):
        if losses := sorted(point for run in arm.runs if run.result for point in run.logged(metrics.TRAIN_LOSS)):
            stretches = np.array_split(losses, min(TRAINING_POINTS, len(dict(losses))))
            training.plot(*np.transpose([each.mean(0) for each in stretches]), markersize=0, **line_style(index))
        for run in (run for run in arm.runs if run.lost and run.curve):
            whole[0].plot(*np.transpose(run.curve), "x-", markevery=[-1], lw=0.8, color=line_style(index)["color"])
        if finished := [run.curve for run in arm.runs if run.result and run.curve]:
            tokens = np.array(max(finished, key=len))[:, 0]  # Seeds need not have been validated at the same steps.
            scores = np.transpose([np.interp(tokens, *np.transpose(curve)) for curve in finished])
            late = tokens >= min(tokens[-2:][0], 0.6 * tokens[-1])
            draw_scores(closing, tokens[late], scores[late], index, markersize=3)
            for axes, unit in zip(whole, [1, arm.timed_speed or np.nan], strict=False):
                draw_scores(axes, tokens / unit, scores, index, markersize=3)
    for axes, name in zip(canvas.panels, names, strict=True):
        compact_x(axes, name)
    training.set_ylabel("training loss,\nnats per token")
    sound = [score for arm in arms for run in arm.runs if run.result for _, score in run.curve]
    if sound and not report.score.measure and whole[0].get_ylim()[1] > 1.5 * max(sound):
        whole[0].set_ylim(0.95 * min(sound), 1.5 * max(sound))  # A diverging curve would flatten all the others.
    if (result := report.ngram_result) and (score := result.ngram_baseline):
        whole[0].axhline(score, color="grey", linestyle=":", linewidth=1)
        whole[0].text(
            0.02, score, "counting alone", color="grey", va="bottom", transform=whole[0].get_yaxis_transform()
        )
    return canvas


def _tuning(report: Report, arms: Sequence[Arm]) -> Canvas:
    canvas = Canvas(report, len(report.tuned))
    for axes, key in zip(canvas.for_scores([arm.levels.label for arm in arms]), report.tuned, strict=True):
        levels = dict.fromkeys(trial.tuned[key] for arm in arms for trial in report.trials[arm.levels])
        places = canvas.level_axis(axes, key, list(levels))
        for index, arm in enumerate(arms):
            # Any other tuned key stays at its best level.
            tried = [each for each in report.trials[arm.levels] if each.tuned.without(key) == arm.tuned.without(key)]
            points = sorted((places[each.tuned[key]], [] if each.lost else each.finished) for each in tried)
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
        axes.set(xlabel=canvas.name(key), xscale="log" if interval.log else "linear")
        for index, search in enumerate(searches):
            if key in search.space:
                place = list(search.space).index(key)
                for trial in search.trials:
                    fill = "full" if trial == search.best_trial else "none"
                    draw_scores(axes, [trial[place]], [list(filter(None, trial[-1:]))], index, fillstyle=fill)
        if interval.log:
            log_x(axes, canvas.name(key))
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


def _compute(report: Report) -> Canvas:
    """Draw each ladder as a line, and each arm as a point. A text has its own row, since two do not compare."""
    arms = list(report.ladder_of)
    texts = list(dict.fromkeys(arm.text for arm in arms))
    units = ["training FLOPs", TIMED] if timed_in_turns(arms) else ["training FLOPs"]
    canvas = Canvas(report, len(texts) * len(units), across=len(units), sharey="row")
    panels = iter(canvas.for_scores([arm.label for arm in arms]))
    rows = {text: [next(panels) for _ in units] for text in texts}
    for index, arm in enumerate(arms):
        ladder = report.ladder_of[arm]
        if points := [each for each in (ladder.rungs.values() if arm is ladder.baseline else [arm]) if each.finished]:
            flops = [each.mean("flops") for each in points]
            seconds = [
                (each.mean("steps") or 0) * step.seconds for each in points if (step := each.timing or arm.timing)
            ]
            for axes, x in zip(rows[arm.text], [flops, seconds], strict=False):
                draw_scores(axes, x, [each.finished for each in points], index)
    for text, row in rows.items():
        for axes, name in zip(row, units, strict=True):
            axes.set_title(f"text {report.texts.index(text) + 1}" if len(report.texts) > 1 else "")
            log_x(axes, f"{name} (log scale)")
    return canvas
