"""What the figures share: colours, fonts, panels and legends."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lm.console import one_line
from lm.keys import as_typed
from lm.reporting.collecting.factors import is_number
from lm.reporting.pages.wording import compact
from lm.reporting.report import Report

INK = "#1c2430"
MUTED = "#5d6878"
ARM_COLOURS = ("#4a5568", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b52c7")
MARKERS = "osD^v"
DASHES = ("-", "--", ":", "-.")
CJK_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "Yu Gothic", "IPAexGothic")
WIDTH = 11
LONGEST_LABEL = 48


def score_label(report: Report) -> str:
    if report.masks_differ:
        return "bits per byte, tokens that all arms train on"
    return "bits per byte, trained tokens" if report.trained else "validation bits per byte"


def level_axis(axes: Axes, key: str, levels: Sequence[Any]) -> dict[Any, float]:
    """Label the x axis with a key's levels, and return their places: on a log scale where that is possible."""
    logarithmic = all(is_number(level) and 0 < level < np.inf for level in levels)
    levels = sorted(levels) if all(map(is_number, levels)) else levels
    places = {level: float(np.log(level)) if logarithmic else place for place, level in enumerate(levels)}
    axes.set_xticks(list(places.values()), [shorten(as_typed(level), 16) for level in levels])
    axes.set_xlabel(one_line(key))
    return places


def panel_row(count: int, names: Sequence[str], report: Report, **sharing: Any) -> tuple[Figure, list[Axes]]:
    """A row of panels above a legend of the arms."""
    figure = arms_figure(WIDTH, 3.5, names)
    panels = list(figure.subplots(1, count, squeeze=False, **sharing)[0])
    panels[0].set_ylabel(score_label(report))
    return figure, panels


def arms_figure(width: float, height: float, names: Sequence[str]) -> Figure:
    """With a legend of the arms, below that height."""
    columns = min(len(names), 130 // (8 + max(len(shorten(name, LONGEST_LABEL)) for name in names)))
    figure = Figure(figsize=(width, height + 0.22 * math.ceil(len(names) / columns)))
    legend(figure, [look(index) for index in range(len(names))], names, columns)
    return figure


def legend(figure: Figure, looks: Sequence[dict[str, Any]], names: Sequence[str], columns: int) -> None:
    handles = [Line2D([], [], **line) for line in looks]
    labels = [f" {shorten(name, LONGEST_LABEL)}" for name in names]  # one that began with "_" would be left out
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)


def look(index: int) -> dict[str, Any]:
    lap, colour = divmod(index, len(ARM_COLOURS))
    return {"color": ARM_COLOURS[colour], "marker": MARKERS[index % 5], "linestyle": DASHES[lap % len(DASHES)]}


def compact_x(axes: Axes, name: str) -> None:
    axes.set_xlabel(name)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: compact(value)))


def shorten(text: str, length: int) -> str:
    text = one_line(text)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


@contextmanager
def plot_style() -> Iterator[None]:
    installed = {font.name for font in fontManager.ttflist}
    style: Any = {
        "svg.fonttype": "none",  # the browser draws the text, in any script
        "pdf.fonttype": 42,  # journals refuse Type 3 fonts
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
        **dict.fromkeys(["grid.color", "axes.edgecolor"], "#e3e7ec"),
        "text.color": INK,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield
