"""What the figures share: the layout of panels, their labels, and the ways to draw scores and intervals."""

import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lm.console import one_line
from lm.keys import as_typed
from lm.reporting.collecting.factors import is_number
from lm.reporting.pages.document import compact
from lm.reporting.report import Report
from lm.reporting.statistics.t_test import Estimate

INK = "#1c2430"
MUTED = "#5d6878"
ARM_COLOURS = ("#4a5568", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b52c7")
MARKERS = "osD^v"
DASHES = ("-", "--", ":", "-.")
CJK_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "Yu Gothic", "IPAexGothic")
WIDTH = 11  # inches, of a row of panels on a screen
COLUMN_WIDTH = 3.3  # of a paper with two columns
LEGEND_WIDTH = 3.6  # of one entry with the longest name
LEGEND_HEIGHT = 0.2


class Canvas:
    """One figure. Its panels stand in rows on a screen, and one below the other in a paper's column."""

    def __init__(self, report: Report, count: int = 1, across: int = 4, height: float = 3.3, **sharing: Any) -> None:
        self.report = report
        self.in_column = matplotlib.rcParams["figure.figsize"][0] == COLUMN_WIDTH
        across = 1 if self.in_column else min(count, across)
        down = math.ceil(count / across)
        size = (COLUMN_WIDTH, 0.55 * height * down) if self.in_column else (min(WIDTH, 3 + 3 * across), height * down)
        self.figure = Figure(size)
        grid = self.figure.subplots(down, across, squeeze=False, **sharing)
        for unused in grid.flat[count:]:
            unused.remove()
        self.panels: list[Axes] = list(grid.flat[:count])
        self.leftmost: list[Axes] = list(grid[:, 0])

    def name(self, text: str, length: int = 42) -> str:
        """Every name that a figure shows passes through here, since an image cannot be redacted later."""
        text = one_line(self.report.redact(text))
        return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"

    @property
    def unit(self) -> str:
        return self.name(self.report.score.measure or "bits per byte", 32)

    def legend(self, names: Sequence[str], first_style: int = 0) -> None:
        """Add a legend in as many columns as fit. The figure grows to make room for it."""
        figure = self.figure
        handles = [Line2D([], [], **line_style(first_style + index)) for index in range(len(names))]
        labels = [f" {self.name(name)}" for name in names]  # One that began with "_" would be left out.
        columns = 1 if self.in_column else int(figure.get_figwidth() / LEGEND_WIDTH)
        figure.set_figheight(figure.get_figheight() + LEGEND_HEIGHT * math.ceil(len(labels) / columns))
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)

    def for_scores(self, names: Sequence[str]) -> list[Axes]:
        """Prepare the panels for the scores of these arms, and return them."""
        score = self.report.score
        self.legend([name or "all runs" for name in names])
        for axes in self.leftmost:
            axes.set_ylabel(self.unit if score.measure else f"{self.unit}\n{score.tokens}".strip())
        return self.panels

    def for_differences(self) -> list[Axes]:
        """Prepare the panels for differences, by marking zero and the margin, and return them."""
        for axes in self.panels:
            axes.axhspan(-self.report.margin, self.report.margin, color=MUTED, alpha=0.1, linewidth=0)
            axes.axhline(0, color=INK, linewidth=1)
        for axes in self.leftmost:
            axes.set_ylabel(f"{self.unit}\n{self.directions}")
        return self.panels

    @property
    def directions(self) -> str:
        return "← better  |  worse →" if self.report.score.sign > 0 else "← worse  |  better →"

    def level_axis(self, axes: Axes, key: str, given: Collection[Any]) -> list[Any]:
        """Label the x axis with a key's levels, which stand at 0, 1, 2 and so on, and return them in that order."""
        levels = sorted(given) if all(map(is_number, given)) else list(given)
        labels = [self.name(as_typed(level), 16) for level in levels]
        axes.set_xticks(range(len(levels)), labels, rotation=90 * (self.in_column and len("  ".join(labels)) > 40))
        axes.set_xlabel(one_line(key))
        return levels


def line_style(index: int) -> dict[str, Any]:
    lap, colour = divmod(index, len(ARM_COLOURS))
    return {"color": ARM_COLOURS[colour], "marker": MARKERS[index % 5], "linestyle": DASHES[lap % len(DASHES)]}


def draw_scores(axes: Axes, x: Any, by_seed: Any, index: int, sign: int = 1, **style: Any) -> None:
    """Draw the mean of the seeds at each x, in a band that spans them. A cross marks an x with no score."""
    line = line_style(index)
    seeds = [each if len(each) else [math.nan] for each in by_seed]
    means, lows, highs = np.transpose([(np.mean(each), min(each), max(each)) for each in seeds])
    axes.plot(x, means, **line, **style)
    axes.fill_between(x, lows, highs, color=line["color"], alpha=0.2, linewidth=0 if len(x) > 1 else 4)
    lost = np.array(x)[np.isnan(means)]
    edge = np.full(len(lost), 0.5 + sign * (0.46 - 0.05 * (index % 8)))
    axes.plot(lost, edge, "x", color=line["color"], markeredgewidth=2, transform=axes.get_xaxis_transform())


def draw_differences(axes: Axes, x: Any, estimates: Sequence[Estimate], index: int = 1) -> None:
    """Draw a line with a bar for each interval. What is missing becomes NaN, which is not drawn."""
    line = line_style(index)
    differences, lows, highs = np.array([(found.difference, found.low, found.high) for found in estimates], float).T
    axes.plot(x, differences, **line)
    axes.vlines(x, lows, highs, line["color"], linewidth=3, alpha=0.5)


def compact_x(axes: Axes, name: str) -> None:
    axes.set_xlabel(name)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: compact(value))


def log_x(axes: Axes, name: str) -> None:
    """Make the x axis logarithmic, with four ticks however narrow its range is."""
    axes.set(xscale="log", xlabel=name)
    ticks = [float(f"{tick:.2g}") for tick in np.geomspace(*axes.get_xlim(), 9)[1::2]]
    axes.set_xticks(ticks, list(map(compact, ticks)))
    axes.minorticks_off()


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
        "axes.titlesize": "medium",
        "axes.titlelocation": "left",
        "axes.formatter.useoffset": False,
    }
    with matplotlib.style.context(["seaborn-v0_8-whitegrid", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield
