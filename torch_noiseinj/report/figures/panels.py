"""Arranging charts for a figure: two keys as its rows and its columns, and the x axis in the user's own unit."""

from collections.abc import Iterable
from dataclasses import replace

from torch_noiseinj.analysis.curves import Chart, Curve
from torch_noiseinj.analysis.layout import Term
from torch_noiseinj.config.points import field_of

_MOST_COLUMNS = 4


def _term_for(curve: Curve, key: str) -> Term | None:
    """Return the term in a curve's name that a swept key sets, such as ``std`` for ``noise.std``, if it has one."""
    method, _, name = key.rpartition(".")
    names = {key, field_of(key), name} if method == curve.series.method else {key, field_of(key)}
    return next((term for term in curve.series.terms if term.key in names), None)


def _split_by(chart: Chart, key: str) -> list[Chart]:
    """Return a chart for each value of ``key`` among a chart's curves. A curve without a value is in all of them."""
    terms = dict.fromkeys(term for curve in chart.curves if (term := _term_for(curve, key)) is not None)
    if len(terms) < 2:
        return [chart]
    parts = []
    for term in terms:
        curves = [curve.renamed(remove=term) for curve in chart.curves if _term_for(curve, key) in (None, term)]
        parts.append(replace(chart, terms=(*chart.terms, Term(key, term.value)), curves=curves))
    return parts


def split_by_swept_keys(charts: list[Chart], keys: Iterable[str]) -> list[Chart]:
    """Split each chart whose curves differ in one of these swept keys into a chart for each value of the key."""
    for key in keys:
        charts = [part for chart in charts for part in _split_by(chart, key)]
    return charts


def as_grid(charts: list[Chart]) -> tuple[list[Chart], int] | None:
    """Return the charts in the order of a grid, line by line, and the grid's number of columns.

    Return ``None`` unless the charts differ in exactly two keys, and cover all combinations of their values. The charts
    of one combination, such as its test and its training error, stay next to each other.
    """
    settings = [dict(chart.data_terms + chart.terms) for chart in charts]
    values = {key: list(dict.fromkeys(setting.get(key) for setting in settings)) for key in settings[0]}  # distinct
    varying = sorted((key for key in values if len(values[key]) > 1), key=lambda key: len(values[key]))
    if len(varying) != 2:
        return None
    row_key, column_key = varying  # the key with more values makes the columns, unless those would be too many
    if len(values[column_key]) > _MOST_COLUMNS:
        row_key, column_key = column_key, row_key
    rows, columns = values[row_key], values[column_key]
    places = [(rows.index(setting.get(row_key)), columns.index(setting.get(column_key))) for setting in settings]
    if len(columns) > _MOST_COLUMNS or len(set(places)) != len(rows) * len(columns):
        return None
    order = sorted(range(len(charts)), key=lambda index: places[index])
    return [charts[index] for index in order], len(columns)


def _stretched(curve: Curve, factor: float) -> Curve:
    """Return the curve with all its places on the x axis multiplied by ``factor``."""
    x = curve.x and [round(factor * place, 6) for place in curve.x]
    smooth = curve.smooth and ([factor * place for place in curve.smooth[0]], curve.smooth[1])
    return replace(curve, x=x, smooth=smooth, limit=curve.limit and _stretched(curve.limit, factor))


def along_widths(chart: Chart) -> Chart:
    """Return the chart with the number of features k on its x axis in place of k/n, if the user set ``num_features``.

    Any other chart is returned as it is, and so is one whose points differ in their number of samples n.
    """
    points = chart.run.points
    samples = {point.samples for point in points}
    if chart.axis != "features_per_sample" or len(samples) > 1 or not all(point.fixed_width for point in points):
        return chart
    curves = [_stretched(curve, points[0].samples) for curve in chart.curves]
    bounds = [_stretched(curve, points[0].samples) for curve in chart.best_possible]
    return replace(chart, axis="num_features", curves=curves, best_possible=bounds)
