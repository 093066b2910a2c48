"""On real data: each method's paired gain against its strength. The error bars of unpaired errors would hide it."""

import math

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.curves import GAIN, Chart, Curve
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.gains import Gain, candidate_gains, gain
from torch_noiseinj.analysis.layout import NO_AXIS, Facet, Series, Term
from torch_noiseinj.analysis.rows import Row


def is_about_strengths(facet: Facet) -> bool:
    """Return whether the facet compares only methods and their strengths, with no other key along its x axis."""
    return facet.axis in (NO_AXIS, "level")


def _as_curve(series: Series, x: list[float] | None, gains: list[Gain]) -> Curve:
    """Return gains as a curve without a prediction, whose error bars are their 95% intervals."""
    measured = [Estimate(mean, high - mean) for mean, _, high in gains]
    return Curve(series, x, measured, predicted=[math.nan] * len(gains))


def _gain_curve(series: Series, rows: list[Row], axis: str) -> Curve:
    """Return the test gains of a series' ``rows`` over their baseline rows.

    Along the strength, a tuned point stands at its mean strength, and brings the cross-validated gains of the
    strengths that it tried.
    """
    gains = [Gain() if row.baseline is None else gain(row, row.baseline) for row in rows]
    if axis != "level":
        return _as_curve(series, series.x, gains)
    curve = _as_curve(series, [row.mean_level for row in rows], gains)
    if len(rows) == 1 and rows[0].baseline is not None and (tried := candidate_gains(rows[0], rows[0].baseline)):
        curve.validated = _as_curve(series, list(tried), list(tried.values()))
    return curve


def _facet_gain_charts(facet: Facet, rows: list[Row]) -> list[Chart]:
    """Return the charts of one facet's gains. Strengths of different methods have different units, so each has one."""

    def first_row(series: Series) -> Row:
        return rows[series.points[0]]

    def method_with_own_chart(series: Series) -> str | None:
        return series.method if is_about_strengths(facet) and first_row(series).point.level_name else None

    compared = [series for series in facet.series if first_row(series).trials and first_row(series).baseline]
    charts = []
    for method, members in group_by(compared, method_with_own_chart).items():
        if method is not None:
            terms, axis = (*facet.terms, Term("method", method)), "level"
        else:
            terms, axis = facet.terms, NO_AXIS if is_about_strengths(facet) else facet.axis
        curves = [_gain_curve(series, [rows[position] for position in series.points], axis) for series in members]
        points = [first_row(series).point for series in members]
        baseline = required("baseline", first_row(members[0]).baseline)
        charts.append(Chart(baseline.run, terms, axis, GAIN, curves, points, baseline_method=baseline.point.method))
    return charts


def gain_charts(facets: list[Facet], rows: list[Row]) -> list[Chart]:
    """Return the charts of each method's gain over its baseline row. A run on generated data has none."""
    if not rows[0].run.data.own_size:
        return []
    return [chart for facet in facets for chart in _facet_gain_charts(facet, rows)]
