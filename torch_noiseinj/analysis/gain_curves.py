"""Charts of paired gains, which the error bars of unpaired errors would hide: over plain ridge, and head to head."""

import math
from dataclasses import replace

import numpy as np

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.curves import GAIN, NOISE_GAIN, Chart, Curve, merge_close_predictions
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.gains import Gain, candidate_gains, gain, limit_gain, predicted_gain
from torch_noiseinj.analysis.layout import NO_AXIS, Facet, Series, Term, term
from torch_noiseinj.analysis.pairs import Duel, Pair
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.store.records import PredictedCurve


def is_about_strengths(facet: Facet) -> bool:
    """Return whether the facet compares only methods and their strengths, with no other key along its x axis."""
    return facet.axis in (NO_AXIS, "level")


def _as_curve(series: Series, x: list[float] | None, gains: list[Gain]) -> Curve:
    """Return gains as a curve without a prediction, whose error bars are their 95% intervals."""
    measured = [Estimate(mean, high - mean) for mean, _, high in gains]
    return Curve(series, x, measured, predicted=[math.nan] * len(gains))


def _fine_prediction(rows: list[Row], axis: str) -> PredictedCurve | None:
    """Return the prediction on a fine grid along ``axis`` that the run stored for exactly these rows, if any."""
    positions, curves = [row.position for row in rows], required("predictions", rows[0].run.predictions).curves
    return next((curve for curve in curves if (curve.axis, curve.points) == (axis, positions)), None)


def _smooth_gain(pairs: list[Pair], axis: str) -> tuple[list[float], list[float]] | None:
    """Return x and the predicted gain on a fine grid, if both sides of the pairs have such a prediction."""
    metric, rivals = pairs[0].row.run.metric, [pair.rival for pair in pairs]
    fine, rival_fine = _fine_prediction([pair.row for pair in pairs], axis), _fine_prediction(rivals, axis)
    if fine is None or metric.quantity not in fine.finite:
        return None
    if len(set(rivals)) == 1:  # such as plain ridge, which has no place on the axis of the strength
        return fine.x, [metric.cost(rivals[0].predicted(metric.quantity) - y) for y in fine.finite[metric.quantity]]
    if rival_fine is None or metric.quantity not in rival_fine.finite:
        return None
    x = np.union1d(fine.x, rival_fine.x)  # each grid also has the places of its own peaks
    scores, rival_scores = (np.interp(x, side.x, side.finite[metric.quantity]) for side in (fine, rival_fine))
    return x.tolist(), list(map(metric.cost, (rival_scores - scores).tolist()))


def _curve_of_pairs(series: Series, x: list[float] | None, pairs: list[Pair], axis: str) -> Curve:
    """Return the measured gains of the pairs as a curve, with the predictions at finite and at infinite size."""
    measured = _as_curve(series, x, [pair.gain for pair in pairs])
    limit = replace(measured, predicted=[limit_gain(pair.row, pair.rival) for pair in pairs])
    predicted = [predicted_gain(pair.row, pair.rival) for pair in pairs]
    curve = replace(measured, predicted=predicted, smooth=_smooth_gain(pairs, axis), limit=limit)
    return curve if pairs[0].row.prediction.finite else merge_close_predictions(curve)


def _gain_curve(series: Series, rows: list[Row], axis: str) -> Curve:
    """Return the test gains of a series' ``rows`` over their baseline rows, leaving out any that has none.

    On real data, along the strength, a tuned point stands at its mean strength, and brings the cross-validated gains
    of the strengths that it tried.
    """
    pairs = [Pair(row, row.baseline, gain(row, row.baseline)) for row in rows if row.baseline is not None]
    if axis != "level" or not rows[0].run.data.own_size:
        x = None if series.x is None else [getattr(pair.row.point, axis) for pair in pairs]
        return _curve_of_pairs(series, x, pairs, axis)
    curve = _as_curve(series, [pair.row.mean_level for pair in pairs], [pair.gain for pair in pairs])
    if len(pairs) == 1 and (tried := candidate_gains(pairs[0].row, pairs[0].rival)):
        curve.validated = _as_curve(series, list(tried), list(tried.values()))
    return curve


def _charts_over_baseline(facet: Facet, rows: list[Row]) -> list[Chart]:
    """Return the charts of one facet's gains over the baseline rows.

    Along the strength each method has a chart of its own, since their strengths have different units.
    """

    def first_row(series: Series) -> Row:
        return rows[series.points[0]]

    def has_gain(row: Row) -> bool:
        return row.baseline is not None and bool(row.trials or row.prediction.finite)

    def method_with_own_chart(series: Series) -> str | None:
        row = first_row(series)
        if row.run.data.own_size:
            return series.method if is_about_strengths(facet) and row.point.level_name else None
        return series.method if facet.axis == "level" and series.method in methods_on_axis else None

    methods_on_axis = {series.method for series in facet.series if series.x is not None}
    compared = [series for series in facet.series if has_gain(first_row(series))]
    charts = []
    for method, members in group_by(compared, method_with_own_chart).items():
        if method is not None:
            terms, axis = (*facet.terms, Term("method", method)), "level"
        else:
            terms, axis = facet.terms, NO_AXIS if is_about_strengths(facet) else facet.axis
        curves = [_gain_curve(series, [rows[position] for position in series.points], axis) for series in members]
        points = [first_row(series).point for series in members]
        baseline = required("baseline", first_row(members[0]).baseline)
        charts.append(Chart(baseline.run, terms, axis, GAIN, curves, points, compared_method=baseline.point.method))
    return charts


def _duel_chart(facet: Facet, duels: list[Duel]) -> Chart:
    """Return the chart of one facet's duels: the gain of noise, with a curve for each kind of dropout."""
    axis = NO_AXIS if is_about_strengths(facet) else facet.axis
    series_of = {position: series for series in facet.series for position in series.points}

    def is_on_axis(duel: Duel) -> bool:
        return axis != NO_AXIS and duel.noise.series.x is not None

    def curve_identity(duel: Duel) -> tuple[str, str, tuple[Term, ...]]:
        row, rival = duel.pair.row.point, duel.pair.rival
        along_axis = [term(row, axis)] if is_on_axis(duel) else []
        terms = [other for other in duel.terms if other not in along_axis and other.key != "formulation"]
        strength = Term(rival.point.level_name, "best")
        rival_terms = [strength] if duel.is_best_of_several else series_of[rival.position].terms
        return rival.point.method, row.formulation, tuple(dict.fromkeys([*rival_terms, *terms]))

    curves, points = [], []
    for identity, members in group_by(duels, curve_identity).items():
        x = None
        if is_on_axis(members[0]):
            members.sort(key=lambda duel: getattr(duel.pair.row.point, axis))
            x = [getattr(duel.pair.row.point, axis) for duel in members]
        pairs = [duel.pair for duel in (members if x else members[:1])]
        curves.append(_curve_of_pairs(Series(*identity, [pair.rival.position for pair in pairs], x), x, pairs, axis))
        points.append(pairs[0].rival.point)
    noise = duels[0].pair.row
    return Chart(noise.run, facet.terms, axis, NOISE_GAIN, curves, points, compared_method=noise.point.method)


def gain_charts(facets: list[Facet], rows: list[Row], duels: list[Duel]) -> list[Chart]:
    """Return for each facet the charts of the gains over the baseline rows, and then that of noise against dropout."""
    charts = []
    for facet in facets:
        charts += _charts_over_baseline(facet, rows)
        own_duels = [duel for duel in duels if duel.facet is facet]
        if any(duel.pair.row.trials or duel.pair.row.prediction.finite for duel in own_duels):
            charts.append(_duel_chart(facet, own_duels))
    return charts
