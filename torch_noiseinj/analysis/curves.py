"""The numbers behind the charts: curves of measurements beside predictions. Figures, events and CSV files show them."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array, required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.estimates import Estimate, estimate
from torch_noiseinj.analysis.layout import ALL_ROWS, Facet, Series, Term, is_logarithmic, place_on_axis, term
from torch_noiseinj.analysis.rows import PlacedRow, Row, placed_rows
from torch_noiseinj.config.points import Condition, Point
from torch_noiseinj.config.quantities import PREDICTED, TEST_ERROR, TRAINING_CURVES, on_clean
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
    closed_form: float | None = None  # of an SGD curve: the error of the exact minimum
    distance: float | None = None  # of a density: its Kolmogorov distance from the prediction
    tails: float = 0.0  # of a learning curve: the share of the outputs' variance that 1% of the samples carry
    trials: int | None = None  # how many trials measured it, if not every trial may have
    stands_in_for: Series | None = None  # the series of real copies with the same setting

    @property
    def family(self) -> Hashable:
        """A key that is equal for the curves of one setting in its different formulations."""
        return (self.stands_in_for or self.series).identity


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
    data_terms: tuple[Term, ...] = ()  # in a sweep over several data sets: which one this is of

    @property
    def x(self) -> list[float]:
        """All places on the x axis at which a curve has a value, in ascending order."""
        return sorted({x for curve in self.curves for x in curve.x or ()})

    @property
    def logarithmic(self) -> bool:
        return is_logarithmic(self.axis, self.x)


class RobustnessCharts(NamedTuple):
    """The scores of the same models on clean test inputs and on corrupted ones."""

    clean: Chart
    corrupted: Chart


def _series_of_real_copies(series: Series, facet: Facet) -> Series | None:
    """Find the curve in the same chart that trains on augmented samples, where ``series`` trains on a stand-in."""
    matches = [
        other
        for other in facet.series
        if other.formulation == "augmented" and other.method == series.method and set(series.terms) <= set(other.terms)
    ]
    return matches[0] if len(matches) == 1 else None


def merge_close_predictions(curve: Curve) -> Curve:
    """Keep only the prediction for an infinite size, if that for the finite size hardly differs from it."""
    limit = curve.limit
    if limit and np.allclose(curve.predicted, limit.predicted, rtol=_SAME_SHARE, atol=_SAME_DISTANCE, equal_nan=True):
        return replace(curve, predicted=limit.predicted, smooth=limit.smooth, limit=None)
    return curve


def _score_curve(facet: Facet, series: Series, rows: list[Row], quantity: str, fine: PredictedCurve | None) -> Curve:
    """Return the curve of one score along the ``rows`` of a series, with the predictions at finite and infinite size.

    ``fine`` is the series' prediction on a finer grid, if the run stored one.
    """
    measured = [row.measured(quantity) for row in rows]
    real_copies = _series_of_real_copies(series, facet)
    limit = Curve(series, series.x, measured, [row.limit(quantity) for row in rows], stands_in_for=real_copies)
    finite = replace(limit, predicted=[row.predicted(quantity) for row in rows], limit=limit)
    if fine is not None:
        limit.smooth = (fine.x, fine.scores[quantity]) if quantity in fine.scores else None
        finite.smooth = (fine.x, fine.finite[quantity]) if quantity in fine.finite else None
    return finite


def _best_possible_curves(facet: Facet, rows: list[Row], fine: list[PredictedCurve | None]) -> list[Curve]:
    """Return the lowest test error of any method along a facet's axis, where it is known, for each training size.

    ``fine`` has the prediction on a finer grid for each of the facet's series.
    """
    names_size = "samples_per_dim" in facet.varying and facet.axis != "samples_per_dim"
    curves: dict[tuple[Term, ...], Curve] = {}
    for series, stored in zip(facet.series, fine, strict=True):
        errors = [rows[position].prediction.best_possible for position in series.points]
        known = [error for error in errors if error is not None]
        terms = (term(rows[series.points[0]].point, "samples_per_dim"),) if names_size else ()
        if len(known) == len(errors) and terms not in curves:
            x, known = (series.x, known) if np.ptp(known) > _SAME_DISTANCE else (None, known[:1])
            smooth = (stored.x, stored.best_possible) if x and stored and stored.best_possible else None
            not_measured = [Estimate(math.nan, math.nan)] * len(known)
            curves[terms] = Curve(Series(BEST_POSSIBLE, "augmented", terms, [], x), x, not_measured, known, smooth)
    return list(curves.values())


def charts_with_both_predictions(facets: list[Facet], rows: list[Row], quantities: Sequence[str]) -> list[Chart]:
    """Return a chart for each facet and score, whose curves all have predictions for finite and for infinite size."""
    run = rows[0].run
    fine_curves = {(curve.axis, *curve.points): curve for curve in required("predictions", run.predictions).curves}
    charts = []
    for facet, quantity in itertools.product(facets, quantities):
        fine = [fine_curves.get((facet.axis, *series.points)) for series in facet.series]
        curves = [
            _score_curve(facet, series, [rows[position] for position in series.points], quantity, stored)
            for series, stored in zip(facet.series, fine, strict=True)
        ]
        points = [run.points[series.points[0]] for series in facet.series]
        best = _best_possible_curves(facet, rows, fine) if quantity == TEST_ERROR else []
        charts.append(Chart(run, facet.terms, facet.axis, quantity, curves, points, best_possible=best))
    return charts


def score_charts(facets: list[Facet], rows: list[Row], quantities: Sequence[str]) -> list[Chart]:
    """Return a chart for each facet and score. A curve has two predictions only where they visibly differ."""
    charts = charts_with_both_predictions(facets, rows, quantities)
    return [replace(chart, curves=list(map(merge_close_predictions, chart.curves))) for chart in charts]


def robustness_charts(facets: list[Facet], rows: list[Row]) -> list[RobustnessCharts]:
    """Return the run's metric on clean and on corrupted test inputs, for each facet whose inputs are corrupted."""
    corrupted_facets = [facet for facet in facets if rows[facet.series[0].points[0]].point.condition.is_corrupted]
    quantity = rows[0].run.metric.quantity
    clean = score_charts(corrupted_facets, rows, [on_clean(quantity)])
    corrupted = score_charts(corrupted_facets, rows, [quantity])
    return list(map(RobustnessCharts, clean, corrupted))


def _rows_with_trace(facets: list[Facet], rows: list[Row], name: str) -> list[PlacedRow]:
    """Return the rows at which any trial recorded the trace ``name``, such as a learning curve."""
    traced = {row for row in rows if any(name in trial.traces for trial in row.trials.values())}
    return [placed for placed in placed_rows(facets, rows) if placed.row in traced] if traced else []


def _mean_trace(placed: PlacedRow, name: str) -> Curve:
    """Average a row's trace ``name`` over its trials. An SGD run that stopped before others keeps its last value."""
    traces = [trial.traces[name] for trial in placed.row.trials.values() if name in trial.traces]
    x = max((trace.x for trace in traces), key=len)

    def padded(lines: list[list[float]]) -> Array:
        return np.array([np.pad(line, (0, len(x) - len(line)), "edge") for line in lines])

    closed_forms = [trace.closed_form for trace in traces if trace.closed_form is not None]
    return Curve(
        placed.series,
        x,
        measured=[placed.row.averaged(at_x) for at_x in padded([trace.measured for trace in traces]).T],
        predicted=padded([trace.predicted or [math.nan] for trace in traces]).mean(0).tolist(),
        closed_form=estimate(closed_forms).mean if closed_forms else None,
        tails=float(np.mean([trace.tails or 0 for trace in traces])),
        trials=len(traces),
    )


def _trace_chart(members: list[PlacedRow], name: str, terms: tuple[Term, ...], axis: str, quantity: str) -> Chart:
    """Return a chart with one curve for each member: its trace ``name``, averaged over the trials."""
    curves = [_mean_trace(placed, name) for placed in members]
    return Chart(members[0].row.run, terms, axis, quantity, curves, [placed.row.point for placed in members])


def _step_charts(facets: list[Facet], rows: list[Row], prefix: str, quantities: Sequence[str]) -> list[Chart]:
    """Return the traces named ``prefix`` and each quantity against the step, for each place on each facet's x axis."""

    def chart_terms(placed: PlacedRow) -> tuple[Term, ...]:
        place = place_on_axis(placed.facet, placed.series, placed.row.point)
        return placed.facet.terms if place is None else (*placed.facet.terms, place)

    traced = {
        quantity: group_by(_rows_with_trace(facets, rows, prefix + quantity), chart_terms) for quantity in quantities
    }
    return [
        _trace_chart(traced[quantity][terms], prefix + quantity, terms, "step", quantity)
        for terms in traced[quantities[0]]
        for quantity in quantities
        if terms in traced[quantity]
    ]


def sgd_charts(facets: list[Facet], rows: list[Row]) -> list[Chart]:
    """Return the test and the training error against the step of SGD, measured and predicted."""
    return _step_charts(facets, rows, "sgd_", PREDICTED)


def training_charts(facets: list[Facet], rows: list[Row]) -> list[Chart]:
    """Return the training and validation curves of the candidates that were chosen where the features train."""
    return _step_charts(facets, rows, "training_", TRAINING_CURVES)


def density_charts(facets: list[Facet], rows: list[Row]) -> list[Chart]:
    """Return the measured and the predicted density of each point at which Gaussian equivalence was checked."""
    charts = []
    for placed in _rows_with_trace(facets, rows, DENSITY):
        chart = _trace_chart([placed], DENSITY, placed.facet.terms, "nu", DENSITY)
        chart.place = place_on_axis(placed.facet, placed.series, placed.row.point)
        chart.curves[0].distance = placed.row.distance
        charts.append(chart)
    return charts


def condition_terms(condition: Condition, run: RunRecord) -> tuple[Term, ...]:
    """Return the terms that tell a condition from the run's others: its test inputs, label noise and training size."""
    conditions, terms = {point.condition for point in run.points}, []
    if len({(other.test_std, other.corruption) for other in conditions}) > 1:
        is_corruption = bool(condition.corruption)
        terms.append(
            Term("corruption", condition.corruption) if is_corruption else Term("test_std", condition.test_std)
        )
    for name in ("label_noise", "train_samples"):
        if len({getattr(other, name) for other in conditions}) > 1:
            terms.append(Term(name, ALL_ROWS if getattr(condition, name) is None else getattr(condition, name)))
    return tuple(terms)


def learning_charts(facets: list[Facet], rows: list[Row]) -> list[Chart]:
    """Return the error against the number of samples and against the number of copies, in each test condition.

    A chart has the curve of each method's last point. A run that has grown also stores the curves of points that were
    last before, and those are left out.
    """
    conditions = dict.fromkeys(row.point.condition for row in rows)
    charts = []
    for condition, axis, quantity in itertools.product(conditions, ("samples", "copies"), (TEST_ERROR, SQUARED_ERROR)):
        name = f"{axis}_{quantity}" if quantity == TEST_ERROR else axis
        traced = [placed for placed in _rows_with_trace(facets, rows, name) if placed.row.point.condition == condition]
        by_method = group_by(traced, lambda placed: placed.series.method)
        if last_points := [max(group, key=lambda placed: placed.row.position) for group in by_method.values()]:
            terms = condition_terms(condition, rows[0].run)
            charts.append(_trace_chart(last_points, name, terms, axis, quantity))
    return charts
