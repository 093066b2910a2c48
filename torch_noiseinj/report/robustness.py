"""The trade between each model's score on clean test inputs and on corrupted ones."""

import functools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from torch_noiseinj.analysis.layout import Facet
from torch_noiseinj.analysis.rows import Row, rounded
from torch_noiseinj.config.quantities import on_clean
from torch_noiseinj.report.charts import Chart, result_charts
from torch_noiseinj.report.plots import MOST_CHARTS, Panel, Plot
from torch_noiseinj.report.style import Style, literal, looks, tidy

Pair = tuple[Chart, Chart]  # the same models, on clean inputs and on corrupted ones


def trade_charts(facets: list[Facet], rows: list[Row]) -> list[Pair]:
    corrupted = [facet for facet in facets if rows[facet.series[0].points[0]].point.condition.is_corrupted]
    run = rows[0].run
    clean, own = (
        result_charts(corrupted, rows, [name]) for name in (on_clean(run.metric.quantity), run.metric.quantity)
    )
    return list(zip(clean, own, strict=True))


def trade_records(pairs: list[Pair]) -> list[dict[str, Any]]:
    return [
        {
            "chart": chart.title,
            "curve": curve.label,
            "axis": chart.axis,
            "x": None if curve.x is None else curve.x[index],
            **{
                f"{name}{suffix}": rounded(value)
                for name, each in (("clean", clean), ("corrupted", curve))
                for suffix, value in zip(
                    ("", "_se", "_theory"), (*each.measured[index], (each.limit or each).predicted[index]), strict=True
                )
            },
        }
        for before, chart in pairs
        for clean, curve in zip(before.curves, chart.curves, strict=True)
        for index in range(len(curve.measured))
    ]


def _draw(pair: Pair, axes: Axes, style: Style) -> list[Line2D]:
    (before, chart), handles = pair, []
    for clean, curve, look in zip(before.curves, chart.curves, looks(chart.curves, style), strict=True):
        (x, x_se), (y, y_se) = np.transpose(clean.measured), np.transpose(curve.measured)
        colour, marker, dashes = look
        marks: dict[str, Any] = {"color": colour, "marker": marker, "ms": 5 * style.scale, "mfc": "white"}
        marks["ls"] = ":" if np.isnan(curve.predicted).all() and len(x) > 1 else ""
        axes.errorbar(x, y, y_se, x_se, capsize=2 * style.scale, lw=style.scale, **marks)
        line: dict[str, Any] = {"color": colour, "lw": 1.4 * style.scale, "ls": dashes}
        axes.plot(clean.predicted, curve.predicted, marker="x" if len(x) == 1 else "", **line)
        handles.append(Line2D([], [], label=literal(curve.label), **marks))
    axes.set(xlabel=f"clean {before.y_label}", ylabel=f"corrupted {chart.y_label}")
    tidy(axes, chart.title, style)
    return handles


def trade_plot(pairs: list[Pair], title: str) -> Plot:
    panels: list[Panel] = [functools.partial(_draw, pair) for pair in pairs[:MOST_CHARTS]]
    return Plot(title, panels)
