"""Which figures a report has, and their images."""

import io
import itertools
from collections.abc import Iterator

from matplotlib.figure import Figure

from lm.reporting.comparison import Comparison
from lm.reporting.findings.over_training import DifferenceCurve, difference_curve
from lm.reporting.forecast import Forecast
from lm.reporting.pages.document import Plot
from lm.reporting.plots.arms import compute_figure, costs_figure, curves_figure, tuning_figure
from lm.reporting.plots.effects import (
    by_level_figure,
    differences_figure,
    effects_figure,
    scales_figure,
    speedups_figure,
)
from lm.reporting.plots.style import plot_style
from lm.reporting.report import Report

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
    curves = (difference_curve(effect, report.arms, report.looks) for effect in effects)
    return list(itertools.islice(filter(None, curves), MOST_CURVES))


def _report_figures(report: Report) -> Iterator[NamedFigure]:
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
    if any(arm.score for arm in report.speedups):
        caption = "A line is the baseline at several budgets; an arm below it saves compute. Bars span the seeds."
        yield "compute", "Score against compute", caption, compute_figure(report)
    if not report.masks_differ and any(arm.curve(run) for arm in arms for run in arm.runs):
        caption = "Lines are means, and bands span the seeds. A cross ends a run that diverged or crashed." + scope
        yield "curves", "Learning curves", caption, curves_figure(report, arms)
    if curves := _difference_curves(report):
        caption = (
            "With the change minus without, between runs of the same seed. The blue band is each point's 95% "
            f"interval for its own seeds; luck alone takes some points off zero, so go by the verdict.{band}"
        )
        if len(curves) == MOST_CURVES:
            caption += f" At most {MOST_CURVES} changes are shown: the largest."
        yield "differences", "The difference over training", caption, differences_figure(report, curves)
    if not any(arm.score for arm in arms):
        return
    if report.tuned:
        caption = "A wide, flat valley is an arm that is easy to tune. A cross at the top lacks a score." + scope
        yield "tuning", "Loss against the tuned level", caption, tuning_figure(report, arms)
    if len(arms) > 1:
        caption = "Lower is better; bars span the seeds. Hollow points leave out seeds that diverged or crashed."
        yield "cost", "Loss against cost", caption + scope, costs_figure(report, arms)
