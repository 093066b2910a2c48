"""The figure of each model's score on clean test inputs against its score on corrupted ones."""

import functools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from torch_noiseinj.analysis.curves import RobustnessCharts
from torch_noiseinj.report.captions import chart_caption, series_caption
from torch_noiseinj.report.figures.charts import explain_symbols
from torch_noiseinj.report.figures.plots import MOST_CHARTS, ChartDrawer, Plot
from torch_noiseinj.report.figures.style import Style, finish_axes, literal, looks
from torch_noiseinj.report.labels import quantity_label


def _draw_robustness(charts: RobustnessCharts, axes: Axes, style: Style) -> list[Line2D]:
    """Draw the clean scores along x and the corrupted ones along y, and return the entries of the legend."""
    entries = []
    curve_looks = looks(charts.corrupted.curves, style)
    for clean, corrupted, look in zip(charts.clean.curves, charts.corrupted.curves, curve_looks, strict=True):
        x, x_se = np.transpose(clean.measured)
        y, y_se = np.transpose(corrupted.measured)
        marks: dict[str, Any] = {"color": look.colour, "marker": look.marker, "ms": 5 * style.scale, "mfc": "white"}
        # Without a predicted line, dots join the markers of one series.
        marks["ls"] = ":" if np.isnan(corrupted.predicted).all() and len(x) > 1 else ""
        axes.errorbar(x, y, y_se, x_se, capsize=2 * style.scale, lw=style.scale, **marks)
        line: dict[str, Any] = {"color": look.colour, "lw": 1.4 * style.scale, "ls": look.dashes}
        axes.plot(clean.predicted, corrupted.predicted, marker="x" if len(x) == 1 else "", **line)
        entries.append(Line2D([], [], label=literal(series_caption(corrupted.series, charts.corrupted)), **marks))
    axes.set(xlabel=f"clean {quantity_label(charts.clean)}", ylabel=f"corrupted {quantity_label(charts.corrupted)}")
    finish_axes(axes, chart_caption(charts.corrupted), style)
    return entries


def robustness_plot(chart_pairs: list[RobustnessCharts], title: str, trials: str) -> Plot:
    """Return the figure of clean against corrupted scores, with a chart for each of the first few test conditions."""
    drawers: list[ChartDrawer] = [functools.partial(_draw_robustness, charts) for charts in chart_pairs[:MOST_CHARTS]]
    symbols = explain_symbols([charts.corrupted for charts in chart_pairs], trials)
    return Plot(f"{title}\n{symbols}", drawers)
