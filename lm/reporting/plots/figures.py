"""Which figures a report has, and their images."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import matplotlib
from matplotlib.figure import Figure

from lm.reporting.plots.arms import compute_figure, costs_figure, curves_figure, tuning_figure
from lm.reporting.plots.effects import by_level_figure, effects_figure, speedups_figure
from lm.reporting.plots.style import plot_style
from lm.reporting.report import Report

FIGURES = "effects_by", "effects", "speedups", "compute", "curves", "tuning", "cost"


@dataclass(frozen=True)
class Plot:
    """A figure, drawn."""

    title: str
    caption: str
    images: dict[str, bytes]  # by format: svg, png or pdf


def draw_plots(report: Report, *formats: str) -> dict[str, Plot]:
    """Those of the figures that have something to show."""
    with plot_style():
        return {
            name: Plot(title, caption, {suffix: _image(figure, suffix) for suffix in formats})
            for name, title, caption, figure in _figures(report)
        }


def _image(figure: Figure, suffix: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=suffix, dpi=130, metadata={"CreationDate" if suffix == "pdf" else "Date": None})
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)  # laying out takes longer than drawing, and once is enough
    return image.getvalue()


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
    if any(arm.score for arm in report.speedups):
        caption = "A line is the baseline at several budgets; an arm below it saves compute. Bars span the seeds."
        yield "compute", "Score against compute", caption, compute_figure(report)
    if not report.masks_differ and any(arm.curve(run) for arm in arms for run in arm.runs):
        caption = "Lines are means, and bands span the seeds. A cross ends a run that diverged or crashed." + scope
        yield "curves", "Learning curves", caption, curves_figure(report, arms)
    if not any(arm.score for arm in arms):
        return
    if report.tuned:
        caption = "A wide, flat valley is an arm that is easy to tune. A cross at the top lacks a score." + scope
        yield "tuning", "Loss against the tuned level", caption, tuning_figure(report, arms)
    if len(arms) > 1:
        caption = "Lower is better; bars span the seeds. Hollow points leave out seeds that diverged or crashed."
        yield "cost", "Loss against cost", caption + scope, costs_figure(report, arms)
