"""The figure of a search by a sweeper such as Optuna: each job's score against each key that was searched."""

import functools
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from torch_noiseinj.analysis.layout import is_logarithmic
from torch_noiseinj.analysis.sweep import Search
from torch_noiseinj.report.captions import key_caption, value_caption
from torch_noiseinj.report.figures.plots import MOST_CHARTS, ChartDrawer, Plot
from torch_noiseinj.report.figures.style import Style, colour_of, finish_axes, literal, make_x_logarithmic


def _draw_scores(search: Search, key: str, axes: Axes, style: Style) -> list[Line2D]:
    """Draw the jobs' scores against their values of one key, and return the entries of the legend."""
    values: list[Any] = search.values[key]
    if any(isinstance(value, str) or value in (None, float("inf")) for value in values):
        values = [literal(value_caption(value)) for value in values]
        axes.margins(x=0.2)
    elif min(values) > 0 and is_logarithmic(key, sorted(set(values))):
        make_x_logarithmic(axes, min(values), max(values))
    marks: dict[str, Any] = {"ls": "", "marker": "o", "ms": 4.5 * style.scale, "mfc": "white", "mew": style.scale}
    entries = axes.plot(values, search.scores, label="a job", color=colour_of("none"), **marks)
    best = values[search.best], search.scores[search.best]
    entries += axes.plot(*best, "*", label="the best job", color="black", ms=11 * style.scale)
    axes.set(xlabel=literal(key_caption(key)), ylabel=literal(f"{search.kind} {search.metric.label}"))
    finish_axes(axes, "", style)
    return entries


def search_plot(search: Search, title: str) -> Plot:
    """Return the figure of a search, with a chart for each of its keys."""
    drawers: list[ChartDrawer] = [functools.partial(_draw_scores, search, key) for key in search.values]
    return Plot(f"{title}\nThe score that the sweeper got from each job.", drawers[:MOST_CHARTS])
