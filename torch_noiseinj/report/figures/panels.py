"""Arranging charts for a figure: two keys as its rows and its columns, and the x axis in the user's own unit."""

from collections.abc import Iterable
from dataclasses import replace

from torch_noiseinj.analysis.curves import Chart, Curve
from torch_noiseinj.analysis.layout import Series, Term
from torch_noiseinj.config.points import field_of

_MOST_COLUMNS = 4


def _panel_terms(chart: Chart) -> dict[str, float | str]:
    return dict((*chart.data_terms, *chart.terms))


def _without(curve: Curve, term: Term) -> Curve:
    """Return the curve without that term in its name, since its chart's title has the term."""

    def renamed(series: Series) -> Series:
        return series._replace(terms=tuple(other for other in series.terms if other != term))

    return replace(
        curve, series=renamed(curve.series), stands_in_for=curve.stands_in_for and renamed(curve.stands_in_for)
    )


def _term_for(curve: Curve, key: str) -> Term | None:
    """Return the term in a curve's name that a swept key sets, such as ``std`` for ``noise.std``, if it has one."""
    method, _, name = key.rpartition(".")
    names = {key, field_of(key), *([name] if method == curve.series.method else [])}
    return next((term for term in curve.series.terms if term.key in names), None)


def _split_by(chart: Chart, key: str) -> list[Chart]:
    """Return a chart for each value of ``key`` among a chart's curves. A curve without a value is in all of them."""
    terms = [_term_for(curve, key) for curve in chart.curves]
    values = dict.fromkeys(term for term in terms if term is not None)
    if len(values) < 2:
        return [chart]
    return [
        replace(
            chart,
            terms=(*chart.terms, Term(key, value.value)),
            curves=[
                _without(curve, value) for curve, own in zip(chart.curves, terms, strict=True) if own in (None, value)
            ],
        )
        for value in values
    ]


def split_by_swept_keys(charts: list[Chart], keys: Iterable[str]) -> list[Chart]:
    """Split each chart whose curves differ in one of these swept keys into a chart for each value of the key."""
    for key in keys:
        charts = [part for chart in charts for part in _split_by(chart, key)]
    return charts


def as_grid(charts: list[Chart]) -> tuple[list[Chart], int] | None:
    """If the charts are for all combinations of two keys, order them row by row, and give the number of columns too.

    The charts of one combination, such as its test and its training error, stay next to each other.
    """
    terms = list(map(_panel_terms, charts))
    values = {key: list(dict.fromkeys(of_chart.get(key) for of_chart in terms)) for key in terms[0]}
    keys = sorted((key for key in values if len(values[key]) > 1), key=lambda key: len(values[key]))
    if len(keys) != 2 or len(values[keys[0]]) > _MOST_COLUMNS:
        return None
    if len(values[keys[1]]) > _MOST_COLUMNS:
        keys.reverse()
    places = [tuple(values[key].index(of_chart.get(key)) for key in keys) for of_chart in terms]
    rows, columns = (len(values[key]) for key in keys)
    if len(set(places)) != rows * columns:
        return None
    order = sorted(range(len(charts)), key=places.__getitem__)
    return [charts[index] for index in order], columns


def _stretched(curve: Curve, factor: float) -> Curve:
    """Return the curve with all its places on the x axis multiplied by ``factor``."""
    x = curve.x and [round(factor * place, 6) for place in curve.x]
    smooth = curve.smooth and ([factor * place for place in curve.smooth[0]], curve.smooth[1])
    return replace(curve, x=x, smooth=smooth, limit=curve.limit and _stretched(curve.limit, factor))


def along_widths(chart: Chart) -> Chart:
    """Return a chart along the features per sample as one along their number, if that is what the user has set."""
    points = chart.run.points
    samples = {point.samples for point in points}
    if chart.axis != "features_per_sample" or len(samples) > 1 or not all(point.fixed_width for point in points):
        return chart
    curves, bounds = (
        [_stretched(curve, min(samples)) for curve in part] for part in (chart.curves, chart.best_possible)
    )
    return replace(chart, axis="num_features", curves=curves, best_possible=bounds)
