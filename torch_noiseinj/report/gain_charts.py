"""On real data: each method's paired gain against its strength. Unpaired errors would hide it in their bars."""

import math
from typing import Any

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.gains import Gain, candidate_gains, gain
from torch_noiseinj.analysis.layout import NO_AXIS, Facet, Series
from torch_noiseinj.analysis.rows import Estimate, Row, rounded
from torch_noiseinj.report.charts import GAIN, Chart, Curve
from torch_noiseinj.report.labels import facet_title, joined, level_label, method_label


def is_about_strengths(facet: Facet) -> bool:
    return facet.axis in (NO_AXIS, "level")


def _curve(series: Series, x: list[float] | None, gains: list[Gain]) -> Curve:
    return Curve(series, x, [Estimate(each.mean, each.high - each.mean) for each in gains], [math.nan] * len(gains))


def _gains(facet: Facet, series: Series, rows: list[Row]) -> Curve:
    x, gains = series.x, [Gain() if row.baseline is None else gain(row, row.baseline) for row in rows]
    if not (is_about_strengths(facet) and rows[0].point.level_name):
        return _curve(series, x, gains)
    curve = _curve(series, [row.mean_level for row in rows], gains)
    if len(rows) == 1 and rows[0].baseline is not None and (tried := candidate_gains(rows[0], rows[0].baseline)):
        curve.validated = _curve(series, list(tried), list(tried.values()))
    return curve


def gain_charts(facets: list[Facet], rows: list[Row]) -> list[Chart]:
    """Each method has an axis of its own, since a rate is no standard deviation."""
    charts, metric = [], rows[0].run.metric
    for facet in facets if rows[0].run.data.own_size else ():
        own = [(series, [rows[index] for index in series.points]) for series in facet.series]
        compared = [(series, each) for series, each in own if each[0].trials and each[0].baseline is not None]
        strengths = [level_label([each[0].point]) if is_about_strengths(facet) else "" for _, each in compared]
        for x_label, members in group_by(range(len(compared)), strengths.__getitem__).items():
            name = method_label(required("baseline", compared[members[0]][1][0].baseline).point.method)
            curves = [_gains(facet, *compared[index]) for index in members]
            axis = "level" if x_label else NO_AXIS if is_about_strengths(facet) else facet.axis
            y_label = f"gain over {name}\n({metric.unit})"
            title = joined([facet_title(facet), curves[0].series.method if x_label else ""], ", ")
            charts.append(Chart(title, axis, GAIN, y_label, curves, x_label))
    return charts


def gain_records(charts: list[Chart]) -> list[dict[str, Any]]:
    return [
        {"chart": chart.title, "curve": curve.label, "scored_on": part, "axis": chart.axis, "x": x}
        | {"gain": rounded(mean), "gain_low": rounded(mean - reach), "gain_high": rounded(mean + reach)}
        for chart in charts
        for curve in chart.curves
        for part, own in (("test", curve), ("cross-validation", curve.validated))
        if own is not None
        for x, (mean, reach) in zip(own.x or [math.nan], own.measured, strict=True)
    ]
