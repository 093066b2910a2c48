"""Charts of paired gains, which the error bars of unpaired errors would hide: over plain ridge, and head to head."""

import math
from dataclasses import replace

import numpy as np

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.contrasts import Contrast, Gain, baseline_contrasts
from torch_noiseinj.analysis.curves import GAIN, NOISE_GAIN, Chart, Curve, fine_prediction, merge_close_predictions
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.layout import NO_AXIS, Facet, Series, Term
from torch_noiseinj.analysis.pairs import Duel
from torch_noiseinj.analysis.rows import Row, by_facet, by_series


def _as_curve(series: Series, x: list[float] | None, gains: list[Gain]) -> Curve:
    """Return gains as a curve without a prediction, whose error bars are their 95% intervals."""
    measured = [Estimate(mean, high - mean) for mean, _, high in gains]
    return Curve(series, x, measured, predicted=[math.nan] * len(gains))


def _smooth_gain(contrasts: list[Contrast], axis: str) -> tuple[list[float], list[float]] | None:
    """Return x and the predicted gain on a fine grid, if both sides of the contrasts have such a prediction."""
    rows, rivals = [contrast.row for contrast in contrasts], [contrast.rival for contrast in contrasts]
    metric, fine, rival_fine = rows[0].metric, fine_prediction(rows, axis), fine_prediction(rivals, axis)
    if fine is None or metric.quantity not in fine.finite:
        return None
    if len(set(rivals)) == 1:  # such as plain ridge, which has no place on the axis of the strength
        return fine.x, [metric.cost(rivals[0].predicted(metric.quantity) - y) for y in fine.finite[metric.quantity]]
    if rival_fine is None or metric.quantity not in rival_fine.finite:
        return None
    x = np.union1d(fine.x, rival_fine.x)  # each grid also has the places of its own peaks
    scores, rival_scores = (np.interp(x, side.x, side.finite[metric.quantity]) for side in (fine, rival_fine))
    return x.tolist(), list(map(metric.cost, (rival_scores - scores).tolist()))


def _contrast_curve(series: Series, x: list[float] | None, contrasts: list[Contrast], axis: str) -> Curve:
    """Return the measured gains of the contrasts as a curve, with the predictions at finite and at infinite size."""
    measured = _as_curve(series, x, [contrast.gain() for contrast in contrasts])
    limit = replace(measured, predicted=[contrast.limit_gain() for contrast in contrasts])
    predicted = [contrast.predicted_gain() for contrast in contrasts]
    curve = replace(measured, predicted=predicted, smooth=_smooth_gain(contrasts, axis), limit=limit)
    return curve if contrasts[0].row.prediction.finite else merge_close_predictions(curve)


def _gain_curve(rows: list[Row], axis: str) -> Curve:
    """Return the test gains of a series' ``rows`` over their baseline rows, leaving out any that has none.

    On real data, along the strength, a tuned point stands at its mean strength, and brings the cross-validated gains
    of the strengths that it tried.
    """
    series, contrasts = rows[0].series, baseline_contrasts(rows)
    if axis != "level" or not rows[0].run.data.own_size:
        x = None if series.x is None else [getattr(row.point, axis) for row, _ in contrasts]
        return _contrast_curve(series, x, contrasts, axis)
    curve = _as_curve(series, [row.mean_level for row, _ in contrasts], [contrast.gain() for contrast in contrasts])
    if len(contrasts) == 1 and (tried := contrasts[0].candidate_gains()):
        curve.validated = _as_curve(series, list(tried), list(tried.values()))
    return curve


def _shared_axis(facet: Facet) -> str:
    """Return the x axis of a chart of several methods' gains. It is never the strength, whose units differ."""
    return NO_AXIS if facet.is_about_strengths else facet.axis


def _methods_along_strength(rows: list[Row]) -> set[str]:
    """Return the methods of one facet whose gains are drawn along the strength, each in a chart of its own."""
    facet = rows[0].facet
    if rows[0].run.data.own_size:  # there even a single or a tuned strength has a place
        return {row.point.method for row in rows if facet.is_about_strengths and row.point.level_name}
    return {row.point.method for row in rows if facet.axis == "level" and row.place is not None}


def _charts_over_baseline(rows: list[Row]) -> list[Chart]:
    """Return the charts of the gains of one facet's rows over their baseline rows."""
    facet, along_strength = rows[0].facet, _methods_along_strength(rows)

    def terms_and_axis(series: list[Row]) -> tuple[tuple[Term, ...], str]:
        if series[0].point.method in along_strength:
            return (*facet.terms, Term("method", series[0].point.method)), "level"
        return facet.terms, _shared_axis(facet)

    compared = [series for series in by_series(rows) if series[0].baseline is not None and series[0].has_score]
    charts = []
    for (terms, axis), members in group_by(compared, terms_and_axis).items():
        curves, points = [_gain_curve(series, axis) for series in members], [series[0].point for series in members]
        baseline = required("baseline", members[0][0].baseline)
        charts.append(Chart(baseline.run, terms, axis, GAIN, curves, points, compared_method=baseline.point.method))
    return charts


def _duel_chart(duels: list[Duel]) -> Chart:
    """Return the chart of one facet's duels: the gain of noise, with a curve for each kind of dropout."""
    noise = duels[0].contrast.row
    axis = _shared_axis(noise.facet)

    def place_of(row: Row) -> Term | None:
        return None if axis == NO_AXIS else row.place

    def curve_identity(duel: Duel) -> tuple[str, str, tuple[Term, ...]]:
        row, rival = duel.contrast
        terms = [other for other in duel.terms if other != place_of(row) and other.key != "formulation"]
        rival_terms = [Term(rival.point.level_name, "best")] if duel.is_best_of_several else rival.series.terms
        return rival.point.method, row.point.formulation, tuple(dict.fromkeys([*rival_terms, *terms]))

    curves, points = [], []
    for identity, members in group_by(duels, curve_identity).items():
        contrasts, x = [members[0].contrast], None
        if place_of(members[0].contrast.row) is not None:
            contrasts = sorted((duel.contrast for duel in members), key=lambda each: getattr(each.row.point, axis))
            x = [getattr(row.point, axis) for row, _ in contrasts]
        series = Series(*identity, [rival.position for _, rival in contrasts], x)
        curves.append(_contrast_curve(series, x, contrasts, axis))
        points.append(contrasts[0].rival.point)
    return Chart(noise.run, noise.facet.terms, axis, NOISE_GAIN, curves, points, compared_method=noise.point.method)


def gain_charts(rows: list[Row], duels: list[Duel]) -> list[Chart]:
    """Return for each facet the charts of the gains over the baseline rows, and then that of noise against dropout."""
    charts = []
    for facet_rows in by_facet(rows):
        charts += _charts_over_baseline(facet_rows)
        own_duels = [duel for duel in duels if duel.contrast.row.facet is facet_rows[0].facet]
        if any(duel.contrast.row.has_score for duel in own_duels):
            charts.append(_duel_chart(own_duels))
    return charts
