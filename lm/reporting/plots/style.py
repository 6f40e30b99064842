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
from rich.cells import cell_len

from lm.console import one_line
from lm.keys import as_typed
from lm.reporting.collecting.factors import is_number
from lm.reporting.pages.document import compact
from lm.reporting.pages.sharing import Redactor
from lm.reporting.report import Report

INK = "#1c2430"
MUTED = "#5d6878"
ARM_COLOURS = ("#4a5568", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b52c7")
MARKERS = "osD^v"
DASHES = ("-", "--", ":", "-.")
CJK_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "Yu Gothic", "IPAexGothic")
WIDTH = 11  # inches, of a row of panels on a screen
COLUMN_WIDTH = 3.3  # of a paper with two columns
COLUMN_PANEL = 1.7  # the height of a panel there
LONGEST_LABEL = 48
LONGEST_IN_COLUMN = 42


def in_column() -> bool:
    """Whether `plot_style` was asked for a paper's column."""
    return matplotlib.rcParams["figure.figsize"][0] == COLUMN_WIDTH


def new_figure(width: float, height: float) -> Figure:
    """`width` is the one on a screen."""
    return Figure(figsize=(COLUMN_WIDTH if in_column() else width, height))


def score_label(report: Report) -> str:
    if report.score.measure:
        return shorten(report.score.measure, 32, report.redact)
    if report.score.masks_differ:
        lines = "bits per byte, tokens", "that all arms train on"
    else:
        lines = ("bits per byte,", "trained tokens") if report.score.trained else ("validation", "bits per byte")
    return ("\n" if in_column() else " ").join(lines)


def level_axis(axes: Axes, key: str, levels: Sequence[Any], redact: Redactor) -> dict[Any, float]:
    """Label the x axis with a key's levels, and return their places: on a log scale where that is possible."""
    logarithmic = all(is_number(level) and 0 < level < np.inf for level in levels)
    levels = sorted(levels) if all(map(is_number, levels)) else levels
    places = {level: float(np.log(level)) if logarithmic else place for place, level in enumerate(levels)}
    axes.set_xticks(list(places.values()), [shorten(as_typed(level), 16, redact) for level in levels])
    if in_column() and sum(len(label.get_text()) + 2 for label in axes.get_xticklabels()) > 40:
        axes.tick_params("x", labelrotation=90)
    axes.set_xlabel(one_line(key))
    return places


def panels_in_a_row(figure: Figure, count: int, **sharing: Any) -> list[Axes]:
    """They stand side by side, or in a paper's column one below the other."""
    return list(figure.subplots(*((count, 1) if in_column() else (1, count)), squeeze=False, **sharing).flat)


def score_panels(count: int, names: Sequence[str], report: Report, **sharing: Any) -> tuple[Figure, list[Axes]]:
    """Panels of the arms' scores, above a legend of their names."""
    figure = new_figure(min(WIDTH, 2 + 3 * count), COLUMN_PANEL * count if in_column() else 3.5)
    legend(figure, names, report.redact)
    panels = panels_in_a_row(figure, count, **sharing)
    for axes in panels if in_column() else panels[:1]:
        axes.set_ylabel(score_label(report))
    return figure, panels


def legend(figure: Figure, names: Sequence[str], redact: Redactor, first_style: int = 0) -> None:
    """In as many columns as fit. The figure grows by its height."""
    handles = [Line2D([], [], **line_style(first_style + index)) for index in range(len(names))]
    longest = LONGEST_IN_COLUMN if in_column() else LONGEST_LABEL
    labels = [f" {shorten(name, longest, redact)}" for name in names]  # one that began with "_" would be left out
    em = matplotlib.rcParams["font.size"] / 72  # in inches
    widest = (4.5 + 0.55 * max(map(cell_len, labels))) * em
    columns = max(1, min(len(labels), int(figure.get_figwidth() / widest)))
    figure.set_figheight(figure.get_figheight() + 1.6 * em * math.ceil(len(labels) / columns))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)


def line_style(index: int) -> dict[str, Any]:
    lap, colour = divmod(index, len(ARM_COLOURS))
    return {"color": ARM_COLOURS[colour], "marker": MARKERS[index % 5], "linestyle": DASHES[lap % len(DASHES)]}


def compact_x(axes: Axes, name: str) -> None:
    axes.set_xlabel(name)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: compact(value)))


def shorten(text: str, length: int, redact: Redactor) -> str:
    """Every name that a figure shows passes through here, since an image cannot be redacted later."""
    text = one_line(redact(text))
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


@contextmanager
def plot_style(column: bool) -> Iterator[None]:
    installed = {font.name for font in fontManager.ttflist}
    style: Any = {
        "svg.fonttype": "none",  # the browser draws the text, in any script
        "pdf.fonttype": 42,  # journals refuse Type 3 fonts
        "svg.hashsalt": "lm",
        "text.parse_math": False,
        "text.usetex": False,
        "font.family": ["sans-serif", *(name for name in CJK_FONTS if name in installed)],
        "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
        "figure.figsize": (COLUMN_WIDTH if column else WIDTH, 3),
        "lines.markersize": 4 if column else 6,
        "font.size": 8 if column else 10,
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
