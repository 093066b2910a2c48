"""The numbers behind the charts: curves of measurements beside predictions. Figures, events and CSV files show them.

There are charts of scores, of the traces that trials record, and of paired gains, which the error bars of unpaired
scores would hide.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from torch_noiseinj._util.checks import Array, required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.contrasts import Contrast, Duel, Gain, baseline_contrasts
from torch_noiseinj.analysis.estimates import Estimate, mean_without_rounding
from torch_noiseinj.analysis.forecast import Expected
from torch_noiseinj.analysis.layout import ALL_ROWS, NO_AXIS, Facet, Series, Term, term
from torch_noiseinj.analysis.rows import Row, best_row, by_facet, by_method, by_series, in_chart_order
from torch_noiseinj.config.points import Condition, Point
from torch_noiseinj.config.quantities import PREDICTED, TEST_ERROR, TRAINING_CURVES
from torch_noiseinj.store.records import PredictedCurve, RunRecord

# The quantities of charts that are no stored scores.
GAIN = "gain"  # of each curve's method over one other
NOISE_GAIN = "gain_of_noise"  # over each curve's method, which is a kind of dropout
GAINS = (GAIN, NOISE_GAIN)  # their error bars are 95% intervals, not standard errors
DENSITY = "density"
SQUARED_ERROR = "squared_error"  # of a learning curve

BEST_POSSIBLE = "best possible"  # in place of a method's name, for the lowest error that any method can reach

# Two predictions that are this close, relatively and absolutely, are drawn as one.
_SAME_SHARE, _SAME_DISTANCE = 0.01, 1e-4


@dataclass
class Curve:
    """The measured and the predicted values of one series along a chart's x axis."""

    series: Series
    x: list[float] | None  # None for a single value that holds along the whole axis
    measured: list[Estimate]
    predicted: list[float]
    smooth: tuple[list[float], list[float]] | None = None  # x and the prediction, on a finer grid
    limit: "Curve | None" = None  # the prediction for an infinite size, if ``predicted`` is for the finite one
    validated: "Curve | None" = None  # of a gain: that of each candidate strength, by cross-validation
    forecast: Sequence[Expected] = ()  # of a learning curve: its continuation to more samples than there are
    closed_form: float | None = None  # of an SGD curve: the error of the exact minimum
    distance: float | None = None  # of a density: its Kolmogorov distance from the prediction
    trials: int | None = None  # how many trials measured it, if not every trial may have
    stands_in_for: Series | None = None  # the series of real copies with the same setting

    @property
    def family(self) -> Hashable:
        """A key that is equal for the curves of one setting in its different formulations."""
        return (self.stands_in_for or self.series).identity

    def renamed(self, add: tuple[Term, ...] = (), remove: Term | None = None) -> "Curve":
        """Return the curve with further terms in its name, or without one."""

        def rename(series: Series) -> Series:
            return series._replace(terms=tuple(term for term in (*series.terms, *add) if term != remove))

        stands_in_for = self.stands_in_for and rename(self.stands_in_for)
        return replace(self, series=rename(self.series), stands_in_for=stands_in_for)


@dataclass
class Chart:
    """The curves of one quantity along one axis."""

    run: RunRecord
    terms: tuple[Term, ...]  # what sets it apart from the run's other charts of this quantity
    axis: str
    quantity: str
    curves: list[Curve]
    points: list[Point]  # one of each curve
    place: Term | None = None  # of a density: where its one point lies on the x axis of its facet
    compared_method: str = ""  # of gains: the method with which each curve's own is compared
    best_possible: list[Curve] = field(default_factory=list)  # of test errors: one for each training size, if known
    follows_training: bool = False  # whether its curves were measured along the steps in which the features train
    names_on_axis: tuple[str, ...] = ()  # of the places 0, 1, 2, ..., if the x axis is not one of numbers
    data_terms: tuple[Term, ...] = ()  # in a sweep over several data sets: which one this is of

    @property
    def x(self) -> list[float]:
        """All places on the x axis at which a curve has a value, in ascending order."""
        forecast = {expected.samples for curve in self.curves for expected in curve.forecast}
        return sorted({x for curve in self.curves for x in curve.x or ()} | forecast)


def _series_of_real_copies(series: Series, facet: Facet) -> Series | None:
    """Find the curve in the same chart that trains on augmented samples, where ``series`` trains on a stand-in."""
    real = [other for other in facet.series if other.formulation == "augmented" and other.method == series.method]
    matches = [other for other in real if set(series.terms) <= set(other.terms)]
    return matches[0] if len(matches) == 1 else None


def merge_close_predictions(curve: Curve) -> Curve:
    """Keep only the prediction for an infinite size, if that for the finite size hardly differs from it."""
    limit = curve.limit
    if limit and np.allclose(curve.predicted, limit.predicted, rtol=_SAME_SHARE, atol=_SAME_DISTANCE, equal_nan=True):
        return replace(curve, predicted=limit.predicted, smooth=limit.smooth, limit=None)
    return curve


def _fine_prediction(rows: list[Row], axis: str) -> PredictedCurve | None:
    """Return the prediction on a fine grid along ``axis`` that the run stored for exactly these rows, if any."""
    positions, curves = [row.position for row in rows], required("predictions", rows[0].run.predictions).curves
    return next((curve for curve in curves if curve.points == positions and curve.axis == axis), None)


def _score_curve(rows: list[Row], quantity: str) -> Curve:
    """Return the curve of one score along the rows of a series.

    The curve holds the measurements and the predictions for the points' own, finite size. Its ``limit`` is a second
    curve with the predictions for an infinite size. Both get a smooth line if the run stored one.
    """
    series, facet = rows[0].series, rows[0].facet
    measured = [row.measured(quantity) for row in rows]
    limits = [row.limit(quantity) for row in rows]
    limit = Curve(series, series.x, measured, limits, stands_in_for=_series_of_real_copies(series, facet))
    finite = replace(limit, predicted=[row.predicted(quantity) for row in rows], limit=limit)
    if (fine := _fine_prediction(rows, facet.axis)) is not None:  # its ``scores`` are those for an infinite size
        limit.smooth = (fine.x, fine.scores[quantity]) if quantity in fine.scores else None
        finite.smooth = (fine.x, fine.finite[quantity]) if quantity in fine.finite else None
    return finite


def _best_possible_curves(facet_rows: list[Row]) -> list[Curve]:
    """Return the curves of the lowest test error that any method could reach, along the x axis of one facet.

    That error depends on the training size but not on the method. So each training size gets one curve, from the first
    series for which the theory gives the error at every point.
    """
    facet = facet_rows[0].facet
    has_curve_for_each_size = "samples_per_dim" in facet.varying and facet.axis != "samples_per_dim"
    curves: dict[tuple[Term, ...], Curve] = {}
    for rows in by_series(facet_rows):
        errors = [row.prediction.best_possible for row in rows if row.prediction.best_possible is not None]
        terms = (term(rows[0].point, "samples_per_dim"),) if has_curve_for_each_size else ()
        if len(errors) < len(rows) or terms in curves:  # some are unknown, or this size already has its curve
            continue
        x = rows[0].series.x
        if np.ptp(errors) <= _SAME_DISTANCE:  # one value holds along the whole axis
            x, errors = None, errors[:1]
        fine = _fine_prediction(rows, facet.axis)
        smooth = (fine.x, fine.best_possible) if x and fine and fine.best_possible else None
        not_measured = [Estimate(math.nan, math.nan)] * len(errors)
        series = Series(method=BEST_POSSIBLE, formulation="augmented", terms=terms, points=[], x=x)
        curves[terms] = Curve(series, x, measured=not_measured, predicted=errors, smooth=smooth)
    return list(curves.values())


def score_charts(rows: list[Row], quantities: Sequence[str]) -> list[Chart]:
    """Return a chart for each facet and score, whose curves all have predictions for finite and for infinite size."""
    charts = []
    for facet_rows, quantity in itertools.product(by_facet(rows), quantities):
        run, facet, all_series = facet_rows[0].run, facet_rows[0].facet, by_series(facet_rows)
        curves = [_score_curve(series, quantity) for series in all_series]
        points = [series[0].point for series in all_series]
        best = _best_possible_curves(facet_rows) if quantity == TEST_ERROR else []
        charts.append(Chart(run, facet.terms, facet.axis, quantity, curves, points, best_possible=best))
    return charts


def _rows_with_trace(rows: list[Row], name: str) -> list[Row]:
    """Return the rows at which any trial recorded the trace ``name``, such as a learning curve."""
    return in_chart_order(row for row in rows if any(name in trial.traces for trial in row.trials.values()))


def _mean_trace(row: Row, name: str) -> Curve:
    """Return the mean over a row's trials of the trace ``name``, a curve that each trial recorded.

    The trials of SGD may stop after different numbers of steps. A shorter trace is then continued with its last value.
    """
    traces = [trial.traces[name] for trial in row.trials.values() if name in trial.traces]
    x = max((trace.x for trace in traces), key=len)

    def padded(values: list[float]) -> Array:
        return np.pad(values, (0, len(x) - len(values)), "edge")

    measured = np.array([padded(trace.measured) for trace in traces])  # (trials, len(x))
    predicted = [padded(trace.predicted + [math.nan] * (len(trace.x) - len(trace.predicted))) for trace in traces]
    closed_forms = np.array([trace.closed_form for trace in traces if trace.closed_form is not None])
    return Curve(
        row.series,
        x,
        measured=[row.averaged(measured[:, [index]]) for index in range(len(x))],
        predicted=np.ma.masked_invalid(predicted).mean(0).filled(math.nan).tolist(),
        closed_form=mean_without_rounding(closed_forms) if len(closed_forms) else None,
        trials=len(traces),
    )


def _trace_chart(rows: list[Row], name: str, terms: tuple[Term, ...], axis: str, quantity: str) -> Chart:
    """Return a chart with one curve for each row: its trace ``name``, averaged over the trials."""
    curves = [_mean_trace(row, name) for row in rows]
    return Chart(rows[0].run, terms, axis, quantity, curves, [row.point for row in rows])


def _step_charts(rows: list[Row], prefix: str, quantities: Sequence[str]) -> list[Chart]:
    """Return charts of some quantities against the training step, from the traces named ``prefix + quantity``.

    The step takes the place of a facet's own x axis. So each facet and each value of its x gets a chart of each
    quantity, with a curve for each row there.
    """

    def chart_terms(row: Row) -> tuple[Term, ...]:
        return row.facet.terms if row.place is None else (*row.facet.terms, row.place)

    # The rows of each chart: by its quantity, and then by the terms of its title.
    rows_of = {quantity: group_by(_rows_with_trace(rows, prefix + quantity), chart_terms) for quantity in quantities}
    charts = []
    for terms, quantity in itertools.product(rows_of[quantities[0]], quantities):
        if terms in rows_of[quantity]:
            charts.append(_trace_chart(rows_of[quantity][terms], prefix + quantity, terms, "step", quantity))
    return charts


def _density_chart(row: Row) -> Chart:
    """Return the measured and the predicted density of a point at which Gaussian equivalence was checked."""
    curve = replace(_mean_trace(row, DENSITY), distance=row.distance)
    return Chart(row.run, row.facet.terms, "nu", DENSITY, [curve], [row.point], place=row.place)


def condition_terms(condition: Condition, run: RunRecord) -> tuple[Term, ...]:
    """Return the terms that tell a condition from the run's others: its test inputs, label noise and training size."""
    conditions = {point.condition for point in run.points}
    terms = []
    if len({(other.test_std, other.corruption) for other in conditions}) > 1:
        key = "corruption" if condition.corruption else "test_std"
        terms.append(Term(key, getattr(condition, key)))
    if len({other.label_noise for other in conditions}) > 1:
        terms.append(Term("label_noise", condition.label_noise))
    if len({other.train_samples for other in conditions}) > 1:
        key = "shots" if condition.shots else "train_samples"
        terms.append(Term(key, getattr(condition, key) or ALL_ROWS))
    return tuple(terms)


def _learning_charts(rows: list[Row], forecasts: dict[Row, list[Expected]]) -> list[Chart]:
    """Return the learning curves of each test condition: the errors against the numbers of samples and of copies.

    A chart has one curve for each method, from its point with a forecast, or else from its best point.
    """
    charts = []
    for condition, group in group_by(rows, lambda row: row.point.condition).items():
        for axis, quantity in itertools.product(("samples", "copies"), (rows[0].metric.quantity, SQUARED_ERROR)):
            # The trace of the squared error is stored under the bare name of its axis.
            name = axis if quantity == SQUARED_ERROR else f"{axis}_{quantity}"
            methods = by_method(_rows_with_trace(group, name)).values()
            if shown := [best_row([row for row in traced if row in forecasts] or traced) for traced in methods]:
                charts.append(_trace_chart(shown, name, condition_terms(condition, rows[0].run), axis, quantity))
                if axis == "samples" and quantity != SQUARED_ERROR:
                    for row, curve in zip(shown, charts[-1].curves, strict=True):
                        curve.forecast = forecasts.get(row, ())
    return charts


def trace_charts(rows: list[Row], forecasts: dict[Row, list[Expected]]) -> dict[str, list[Chart]]:
    """Return the charts of the curves that the trials recorded, by the names of their figures."""
    training = _step_charts(rows, "training_", TRAINING_CURVES)
    return {
        "sgd": _step_charts(rows, "sgd_", PREDICTED),
        "training": [replace(chart, follows_training=True) for chart in training],
        "equivalence": list(map(_density_chart, _rows_with_trace(rows, DENSITY))),
        "learning_curves": _learning_charts(rows, forecasts),
    }


def _as_curve(series: Series, x: list[float] | None, gains: list[Gain]) -> Curve:
    """Return gains as a curve without a prediction, whose error bars are their 95% intervals."""
    measured = [Estimate(mean, high - mean) for mean, _, high in gains]
    return Curve(series, x, measured, predicted=[math.nan] * len(gains))


def _smooth_gain(contrasts: list[Contrast], axis: str) -> tuple[list[float], list[float]] | None:
    """Return a fine grid of x and the predicted gain on it; ``None`` if a side has no prediction on such a grid.

    The gain is the rival's predicted score minus the row's. ``metric.cost`` flips its sign if higher scores are better.
    """
    metric = contrasts[0].row.metric
    fine = _fine_prediction([contrast.row for contrast in contrasts], axis)
    if fine is None or metric.quantity not in fine.finite:
        return None
    rivals = [contrast.rival for contrast in contrasts]
    if len(set(rivals)) == 1:  # one rival for all x, such as plain ridge along the strength
        return fine.x, [metric.cost(rivals[0].predicted(metric.quantity) - y) for y in fine.finite[metric.quantity]]
    rival_fine = _fine_prediction(rivals, axis)
    if rival_fine is None or metric.quantity not in rival_fine.finite:
        return None
    x = np.union1d(fine.x, rival_fine.x)  # the two grids differ, since each also has the places of its own peaks
    scores, rival_scores = (np.interp(x, side.x, side.finite[metric.quantity]) for side in (fine, rival_fine))
    return x.tolist(), list(map(metric.cost, (rival_scores - scores).tolist()))


def _contrast_curve(series: Series, x: list[float] | None, contrasts: list[Contrast], axis: str) -> Curve:
    """Return the measured gains of the contrasts as a curve, with the predictions at finite and at infinite size."""
    measured = _as_curve(series, x, [contrast.gain() for contrast in contrasts])
    limit = replace(measured, predicted=[contrast.limit_gain() for contrast in contrasts])
    predicted = [contrast.predicted_gain() for contrast in contrasts]
    curve = replace(measured, predicted=predicted, smooth=_smooth_gain(contrasts, axis), limit=limit)
    # If the theory predicts nothing for these rows, merging drops the empty second prediction.
    return curve if contrasts[0].row.prediction.finite else merge_close_predictions(curve)


def _gain_curve(rows: list[Row], axis: str) -> Curve:
    """Return the curve of the test gains of a series' ``rows`` over their baseline rows. Rows without one are left out.

    A chart along the strength on real data is a special case. There a tuned point is drawn at the mean of the strengths
    that its trials chose. Its curve also gets the cross-validated gain at each strength that the tuning tried.
    """
    series, contrasts = rows[0].series, baseline_contrasts(rows)
    is_along_real_strengths = axis == "level" and rows[0].run.data.is_real
    if not is_along_real_strengths:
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
    if rows[0].run.data.is_real:  # there even a single or a tuned strength has a place
        return {row.point.method for row in rows if facet.is_about_strengths and row.point.level_name}
    return {row.point.method for row in rows if facet.axis == "level" and row.place is not None}


def _charts_over_baseline(rows: list[Row]) -> list[Chart]:
    """Return the charts of the gains of one facet's rows over their baseline rows, with a curve for each series.

    The strengths of different methods have different scales. So a method that is drawn along its strength gets a chart
    of its own, and all other methods share one.
    """
    facet, along_strength = rows[0].facet, _methods_along_strength(rows)

    def terms_and_axis(series: list[Row]) -> tuple[tuple[Term, ...], str]:
        """Return the title's terms and the x axis of the chart to which a series belongs."""
        if series[0].point.method in along_strength:
            return (*facet.terms, Term("method", series[0].point.method)), "level"
        return facet.terms, _shared_axis(facet)

    compared = [series for series in by_series(rows) if series[0].baseline is not None and series[0].has_score]
    charts = []
    for (terms, axis), all_series in group_by(compared, terms_and_axis).items():
        curves = [_gain_curve(series, axis) for series in all_series]
        points = [series[0].point for series in all_series]
        baseline = required("baseline", all_series[0][0].baseline)
        charts.append(Chart(baseline.run, terms, axis, GAIN, curves, points, compared_method=baseline.point.method))
    return charts


def _charts_along_layers(rows: list[Row]) -> list[Chart]:
    """Return the chart of one facet's gains against the layer, if that is what varies; and else an empty list.

    A method that does not act at a layer has one gain, which holds along the whole axis.
    """
    facet, contrasts = rows[0].facet, baseline_contrasts(rows)
    layers = tuple(dict.fromkeys(point.layer for point in rows[0].run.points if point.layer is not None))
    if len(layers) < 2 or not facet.is_about_strengths or not contrasts:
        return []

    def identity_of_curve(contrast: Contrast) -> tuple[str, str, tuple[Term, ...]]:
        row = contrast.row
        terms = (term for term in (*row.series.terms, row.place) if term and term.key != "layer")
        return row.point.method, row.point.formulation, tuple(terms)

    curves, points = [], []
    for identity, members in group_by(contrasts, identity_of_curve).items():
        x = [float(layers.index(row.point.layer)) for row, _ in members if row.point.layer is not None] or None
        series = Series(*identity, [row.position for row, _ in members], x)
        curves.append(_as_curve(series, x, [contrast.gain() for contrast in members]))
        points.append(members[0].row.point)
    plain = contrasts[0].rival.point.method
    return [Chart(rows[0].run, facet.terms, "layer", GAIN, curves, points, compared_method=plain, names_on_axis=layers)]


def _duel_series(duel: Duel, axis: str) -> tuple[str, str, tuple[Term, ...]]:
    """Return the method, the formulation and the terms of the curve on which a comparison of noise and dropout lies.

    The curve is named after the dropout, with its strength or else with the word ``best``. The duel's own terms follow,
    except for its place on the x ``axis``, which varies along the curve.
    """
    noise, dropout = duel.contrast
    place = None if axis == NO_AXIS else noise.place
    duel_terms = [other for other in duel.terms if other != place and other.key != "formulation"]
    dropout_terms = [Term(dropout.point.level_name, "best")] if duel.is_best_of_several else dropout.series.terms
    return dropout.point.method, noise.point.formulation, tuple(dict.fromkeys([*dropout_terms, *duel_terms]))


def _duel_chart(duels: list[Duel]) -> Chart:
    """Return the chart of the gain of noise over dropout in one facet, with a curve for each kind of dropout.

    In each duel's contrast, the row is the noise and the rival is the dropout.
    """
    noise = duels[0].contrast.row
    axis = _shared_axis(noise.facet)
    curves, points = [], []
    for (method, formulation, terms), members in group_by(duels, lambda duel: _duel_series(duel, axis)).items():
        if axis == NO_AXIS or members[0].contrast.row.place is None:  # the curve is a single value
            contrasts, x = [members[0].contrast], None
        else:
            contrasts = sorted((duel.contrast for duel in members), key=lambda each: getattr(each.row.point, axis))
            x = [getattr(contrast.row.point, axis) for contrast in contrasts]
        series = Series(method, formulation, terms, [contrast.rival.position for contrast in contrasts], x)
        curves.append(_contrast_curve(series, x, contrasts, axis))
        points.append(contrasts[0].rival.point)
    return Chart(noise.run, noise.facet.terms, axis, NOISE_GAIN, curves, points, compared_method=noise.point.method)


def gain_charts(rows: list[Row], duels: list[Duel]) -> list[Chart]:
    """Return for each facet the charts of the gains over the baseline rows, and then that of noise against dropout."""
    charts = []
    for facet_rows in by_facet(rows):
        charts += _charts_along_layers(facet_rows) or _charts_over_baseline(facet_rows)
        own_duels = [duel for duel in duels if duel.contrast.row.facet is facet_rows[0].facet]
        if any(duel.contrast.row.has_score for duel in own_duels):
            charts.append(_duel_chart(own_duels))
    return charts
