"""The report's figures."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lm.reporting.analysis import Report
from lm.reporting.arms import Arm
from lm.reporting.factors import is_number, label, show
from lm.reporting.tables import compact

INK, MUTED, RULE = "#1c2430", "#5d6878", "#e3e7ec"
VERDICT_COLOURS = {"helps": "#0b7a4b", "hurts": "#c0362c", "cannot tell": "#6b7686"}
ARM_COLOURS = ("#4a5568", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b52c7")
MARKERS, DASHES = "osD^v", ("-", "--", ":", "-.")
CJK_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "Yu Gothic", "IPAexGothic")
COSTS = {
    "parameters": "parameters",
    "flops_per_token": "training FLOPs per token",
    "train_seconds": "training seconds",
    "decode_tokens_per_second": "CPU decoding tokens/s",
}
WIDTH = 11
LONGEST_LABEL = 48
Y_LABEL = "validation bits per byte"

Format = Literal["svg", "png"]


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    image: bytes


def draw_plots(report: Report, image_format: Format) -> dict[str, Plot]:
    """Those of the figures that have something to show."""
    plots = {}
    with _style():
        for name, title, caption, figure in _figures(report):
            image = io.BytesIO()
            figure.savefig(image, format=image_format, dpi=130, metadata={"Date": None})
            plots[name] = Plot(title, caption, image.getvalue())
    return plots


def _figures(report: Report) -> Iterator[tuple[str, str, str, Figure]]:
    arms = [arm for arm in report.arms.values() if arm.text == report.texts[0]]
    scope = " Arms scored on text 1 only." if len(report.texts) > 1 else ""
    if any(effect.estimate.seeds for effect in report.effects):
        yield "effects", "Effects", "Each change against its baseline, with its 95% interval.", _effects(report)
    if any(run.curves.validation for arm in arms for run in arm.runs):
        caption = "Lines are means, and bands span the seeds. A cross ends a run that diverged." + scope
        yield "curves", "Learning curves", caption, _curves(report, arms)
    if not any(arm.score for arm in arms):
        return
    if report.tuned:
        caption = (
            "A wide, flat valley is an arm that is easy to tune. Crosses at the top diverged on some seed." + scope
        )
        yield "tuning", "Loss against the tuned level", caption, _tuning(report, arms)
    if len(arms) > 1:
        caption = "Lower is better; bars span the seeds. Hollow points leave out seeds that diverged." + scope
        yield "cost", "Loss against cost", caption, _costs(arms)


def _effects(report: Report) -> Figure:
    figure = Figure(figsize=(5.2, 0.9 + 0.55 * len(report.effects)))
    axes = figure.subplots()
    axes.axvline(0, color=INK, linewidth=1)
    for row, effect in enumerate(report.effects):
        found, colour = effect.estimate, VERDICT_COLOURS[effect.verdict]
        if found.low is not None and found.high is not None:
            axes.plot([found.low, found.high], [row, row], color=colour, linewidth=3, alpha=0.55, solid_capstyle="butt")
        if found.difference is not None:
            axes.plot(found.difference, row, "o", color=colour, markersize=6)
        elif effect.level_diverged or effect.baseline_diverged:
            worse = bool(effect.level_diverged)
            words, side = ("diverged", "left") if worse else ("baseline diverged", "right")
            axes.annotate(words, (0, row), (8 if worse else -8, -3), textcoords="offset points", color=colour, ha=side)
    reach = max(map(abs, axes.get_xlim()))
    axes.set(xlim=(-reach, reach), ylim=(len(report.effects) - 0.5, -0.5))
    axes.set_yticks(range(len(report.effects)), [_short(effect.name, 28) for effect in report.effects], color=INK)
    axes.xaxis.set_major_locator(MaxNLocator(5, symmetric=True))
    axes.set_xlabel("← better  |  difference in bits per byte  |  worse →")
    return figure


def _curves(report: Report, arms: Sequence[Arm]) -> Figure:
    figure, (by_tokens, by_time, closing) = _panels(3, [arm.label for arm in arms])
    for index, arm in enumerate(arms):
        line = {"color": _look(index)["color"], "linestyle": _look(index)["linestyle"]}
        curves = [(run, np.array(run.curves.validation)) for run in arm.runs if run.curves.validation]
        for curve in (curve for run, curve in curves if run.diverged):
            for axes, column in (by_tokens, 0), (by_time, 1):
                axes.plot(curve[:, column], curve[:, 2], marker="x", markevery=[-1], linewidth=0.8, **line)
        if not (finished := [curve for run, curve in curves if not run.diverged]):
            continue
        # Seeds need not have been validated at the same steps.
        tokens = max(finished, key=len)[:, 0]
        seconds, scores = (np.array([np.interp(tokens, c[:, 0], c[:, column]) for c in finished]) for column in (1, 2))
        everything, late = slice(None), tokens >= min(tokens[-2:][0], 0.6 * tokens[-1])
        views = (by_tokens, tokens, everything), (by_time, seconds.mean(0), everything), (closing, tokens, late)
        for axes, x, part in views:
            axes.plot(x[part], scores.mean(0)[part], marker=_look(index)["marker"], markersize=3, **line)
            band = scores.min(0)[part], scores.max(0)[part]
            axes.fill_between(x[part], *band, color=line["color"], alpha=0.18, linewidth=0)
    for axes, name in (by_tokens, "tokens"), (by_time, "training seconds"), (closing, "tokens (the end, enlarged)"):
        _compact_x(axes, name)
    _clip_blow_ups(report, arms, [by_tokens, by_time])
    return figure


def _clip_blow_ups(report: Report, arms: Sequence[Arm], panels: Sequence[Axes]) -> None:
    """One diverging curve would otherwise flatten all the others."""
    scores = [point[2] for arm in arms for run in arm.runs if run.result for point in run.curves.validation or []]
    for axes in panels:
        if scores and axes.get_ylim()[1] > 1.5 * max(scores):
            axes.set_ylim(0.95 * min(scores), 1.5 * max(scores))


def _tuning(report: Report, arms: Sequence[Arm]) -> Figure:
    figure, panels = _panels(len(report.tuned), [label(arm.levels) or "all runs" for arm in arms])
    for axes, key in zip(panels, report.tuned, strict=True):
        levels = list(dict.fromkeys(trial.tuned[key] for arm in arms for trial in report.trials[arm.cell]))
        logarithmic = all(is_number(level) and 0 < level < np.inf for level in levels)
        levels = sorted(levels) if all(map(is_number, levels)) else levels
        places = {level: np.log(level) if logarithmic else place for place, level in enumerate(levels)}
        for index, arm in enumerate(arms):
            # Any other tuned key stays at its best level.
            tried = [trial for trial in report.trials[arm.cell] if trial.tuned | {key: arm.tuned[key]} == arm.tuned]
            tried.sort(key=lambda trial: places[trial.tuned[key]])
            x = np.array([places[trial.tuned[key]] for trial in tried])
            scores = [[np.nan] if trial.diverged else trial.finished for trial in tried]
            means, colour = np.array([np.mean(seeds) for seeds in scores]), _look(index)["color"]
            axes.plot(x, means, **_look(index))
            axes.fill_between(x, list(map(min, scores)), list(map(max, scores)), color=colour, alpha=0.18, linewidth=0)
            lost = x[np.isnan(means)]
            top = np.full(len(lost), 0.96 - 0.05 * (index % 8))
            axes.plot(
                lost, top, "x", color=colour, markersize=8, markeredgewidth=2, transform=axes.get_xaxis_transform()
            )
        axes.set_xticks(list(places.values()), [_short(show(level), 16) for level in levels])
        axes.set(xlabel=key, ymargin=0.15)
    return figure


def _costs(arms: Sequence[Arm]) -> Figure:
    figure, panels = _panels(len(COSTS), [arm.label for arm in arms], sharey=True)
    for axes, (measure, name) in zip(panels, COSTS.items(), strict=True):
        for index, arm in enumerate(arms):
            if (cost := arm.mean(measure)) is not None and arm.score is not None:
                scores = arm.finished
                axes.plot([cost, cost], [min(scores), max(scores)], color=_look(index)["color"], linewidth=1)
                axes.plot(cost, arm.score, **_look(index), markerfacecolor="white" if arm.diverged else None)
        # From zero, so that a cost of 1% does not look like a doubling.
        axes.set_xlim(0, 1.08 * axes.get_xlim()[1])
        _compact_x(axes, name)
    return figure


def _panels(count: int, names: Sequence[str], **sharing: Any) -> tuple[Figure, list[Axes]]:
    """A row of panels above a legend of the arms."""
    names = [_short(name, LONGEST_LABEL) for name in names]
    columns = min(len(names), max(1, 130 // (8 + max(map(len, names)))))
    figure = Figure(figsize=(WIDTH, 3.5 + 0.22 * -(-len(names) // columns)))
    panels = list(figure.subplots(1, count, squeeze=False, **sharing)[0])
    panels[0].set_ylabel(Y_LABEL)
    handles = [Line2D([], [], **_look(index)) for index in range(len(names))]
    # A legend leaves out labels that begin with an underscore.
    figure.legend(handles, [f" {name}" for name in names], loc="outside lower center", ncols=columns, frameon=False)
    return figure, panels


def _look(index: int) -> dict[str, Any]:
    lap, colour = divmod(index, len(ARM_COLOURS))
    return {"color": ARM_COLOURS[colour], "marker": MARKERS[index % 5], "linestyle": DASHES[lap % len(DASHES)]}


def _compact_x(axes: Axes, name: str) -> None:
    axes.set_xlabel(name)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: compact(value)))


def _short(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


@contextmanager
def _style() -> Iterator[None]:
    installed = {font.name for font in fontManager.ttflist}
    style: Any = {
        "svg.fonttype": "none",  # the browser draws the text, in any script
        "svg.hashsalt": "lm",
        "text.parse_math": False,
        "text.usetex": False,
        "font.family": ["sans-serif", *(name for name in CJK_FONTS if name in installed)],
        "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
        "font.size": 10,
        "figure.constrained_layout.use": True,
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.formatter.useoffset": False,
        **dict.fromkeys(["axes.spines.top", "axes.spines.right", "axes.spines.left"], False),
        **dict.fromkeys(["xtick.major.size", "ytick.major.size"], 0),
        **dict.fromkeys(["axes.labelcolor", "xtick.color", "ytick.color"], MUTED),
        **dict.fromkeys(["grid.color", "axes.edgecolor"], RULE),
        "text.color": INK,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield
