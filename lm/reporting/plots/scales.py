"""Each change's effect against the size of the copy, with the real runs' size marked."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from lm.reporting.forecast import Forecast, Trend
from lm.reporting.pages.wording import compact
from lm.reporting.plots.effects import COLOURS, DIFFERENCE, draw_zero
from lm.reporting.plots.style import MUTED, in_column, new_figure, shorten

MOST_PANELS = 18


def scales_figure(forecast: Forecast) -> Figure:
    trends = (forecast.trends_by or forecast.trends)[:MOST_PANELS]
    across = 1 if in_column() else min(3, len(trends))
    down = math.ceil(len(trends) / across)
    figure = new_figure(2 + 3 * across, (1.7 if in_column() else 2.8) * down)
    for index, trend in enumerate(trends):
        axes = figure.add_subplot(down, across, index + 1)
        _draw_trend(axes, forecast, trend)
        axes.set_ylabel(DIFFERENCE if index % across == 0 else "")
    return figure


def _draw_trend(axes: Axes, forecast: Forecast, trend: Trend) -> None:
    sizes = [copy.size.parameters for copy in forecast.record.copies]
    real = forecast.record.real.parameters
    draw_zero(axes, forecast.reports[-1].margin)
    axes.axvline(real, color=MUTED, linestyle="--", linewidth=1)
    estimates = [effect.estimate for effect in trend.effects]
    differences, lows, highs = np.array([(found.difference, found.low, found.high) for found in estimates], float).T
    colours = [COLOURS[effect.outcome] for effect in trend.effects]
    axes.plot(sizes, differences, color=MUTED)
    axes.vlines(sizes, lows, highs, colors=colours, linewidth=3, alpha=0.5)
    axes.scatter(sizes, differences, color=colours, zorder=3)
    axes.set(xscale="log", xlim=(sizes[0] / 1.5, real * 1.5), xlabel="parameters")
    axes.set_xticks([*sizes, real], [*map(compact, sizes), f"{compact(real)}\nreal"])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_title(f"{shorten(trend.name, 40)}\n{trend.outlook}", fontsize="medium", loc="left")
