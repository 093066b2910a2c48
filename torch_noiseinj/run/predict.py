"""Everything that the theory says of a run. It is stored with the run, so that the reports only draw it.

``changes`` are numbers or arrays that replace fields of a point when the theory is asked. ``LIMIT`` is the change to
infinitely many samples, which is the paper's limit.
"""

import math

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.layout import Series, is_logarithmic, make_facets
from torch_noiseinj.analysis.rows import problem_of
from torch_noiseinj.augment import check_augmentation, make_augmentation
from torch_noiseinj.config.points import SWEPT_KEYS, Point
from torch_noiseinj.config.quantities import BIAS, PREDICTED, TEST_ERROR, VARIANCE, on_clean
from torch_noiseinj.diagnostics.equivalence import sampling_distance
from torch_noiseinj.losses import SQUARED
from torch_noiseinj.run.maps import predicted_maps
from torch_noiseinj.run.sampled_theory import SampledTheory
from torch_noiseinj.run.theory_at import LIMIT, Answers, Changes, Theory, array_fields_of, batching_key, with_sizes
from torch_noiseinj.run.traces import EQUIVALENCE_SAMPLES
from torch_noiseinj.store.coverage import theory_tunes
from torch_noiseinj.store.records import PointPrediction, PredictedCurve, Predictions, RunRecord, TunedPrediction
from torch_noiseinj.theory.convergence import copies_needed
from torch_noiseinj.theory.logistic import LEAST_RIDGE

CURVE_POINTS = 300  # at which a predicted curve is evaluated
SLOW_CURVE_POINTS = 30  # the same, where each needs a search or Gaussian moments of its own
_TUNED_IN_TRIALS = "each trial tunes by cross-validation"
_QUICK_AXES = ("features_per_sample", "samples_per_dim", "copies", "ridge", "alignment")


def _why_no_prediction(point: Point, theory: Theory) -> str | None:
    """Return why the theory has no prediction for a point on Gaussian data, or ``None`` if it has one."""
    if reason := theory.why_not_covered(point):
        return reason
    if point.level is None or point.ridge is None:
        return _TUNED_IN_TRIALS
    if point.loss != SQUARED.name and point.ridge < LEAST_RIDGE:
        return f"the theory for loss={point.loss} needs a ridge of {LEAST_RIDGE:g} or more"
    return None


def _quantities(run: RunRecord, point: Point) -> tuple[str, ...]:
    """Return the names of what is predicted at a point: its errors, and its bias and variance if they are wanted."""
    has_parts = run.config.diagnostics.bias_variance and point.loss == SQUARED.name
    return (*PREDICTED, BIAS, VARIANCE) if has_parts else PREDICTED


def _copies_needed(point: Point, theory: Theory, margin: float | None) -> float | None:
    """Predict how many copies bring a point's error close to that of infinitely many.

    ``margin`` is the key ``copies_margin``, which says how close. With a margin, the errors are those in the paper's
    limit, and otherwise those at the point's own size. Return ``None`` for plain ridge, and for losses other than the
    squared one.
    """
    point = point.by_built_in_names()
    augmentation = check_augmentation(make_augmentation(point.method, point.level, **point.method_settings))
    if augmentation is None or point.loss != SQUARED.name:
        return None
    arguments = theory.arguments(point, {} if margin is None else LIMIT)
    arguments = {name: value for name, value in arguments.items() if name not in ("level", "copies", "loss")}
    return copies_needed(augmentation=augmentation, margin=margin, **arguments)


def _predicted_errors(group: list[Point], theory: Theory, changes: Changes) -> Answers:
    """Predict the errors of a ``group`` of points in one call, as arrays with an entry for each point.

    The points must have the same ``batching_key``. If their test inputs are noisy, the error on clean ones is added.
    """
    arrays = {**array_fields_of(group), **changes}
    errors = theory.predicted(group[0], arrays)
    if group[0].condition.is_corrupted:
        errors[on_clean(TEST_ERROR)] = theory.predicted(group[0], arrays | {"test_std": 0.0})[TEST_ERROR]
    return errors


def _at_points(run: RunRecord, theory: Theory) -> list[PointPrediction]:
    """Return the prediction for each point, in the paper's limit and at its own size, or why it has none."""
    by_point: dict[Point, PointPrediction] = {}
    reporting = run.config.reporting
    groups = group_by(run.points, lambda point: (_why_no_prediction(point, theory), batching_key(point)))
    for (reason, _), group in groups.items():
        if reason:
            by_point |= dict.fromkeys(group, PointPrediction(note=f"no prediction, because {reason}"))
            continue
        in_limit, at_own_size = _predicted_errors(group, theory, LIMIT), _predicted_errors(group, theory, {})
        lowest_errors = theory.best_possible(group[0], array_fields_of(group))
        for index, point in enumerate(group):
            quantities = [*_quantities(run, point), *([on_clean(TEST_ERROR)] if point.condition.is_corrupted else [])]
            by_point[point] = PointPrediction(
                scores={quantity: float(in_limit[quantity][index]) for quantity in quantities},
                finite={quantity: float(at_own_size[quantity][index]) for quantity in quantities},
                doubtful=bool(at_own_size["doubtful"][index]),
                copies_needed=_copies_needed(point, theory, reporting.copies_margin) if reporting.verdict else None,
                best_possible=None if lowest_errors is None else lowest_errors[index],
            )
    return [by_point[point] for point in run.points]


def _fine_grid(point: Point, axis: str, x: Array, logarithmic: bool) -> Array:
    """Return the values along an axis at which to draw a predicted curve through the measured ones, ``x``.

    ``x`` is in ascending order, and the result includes it. Along ``features_per_sample`` the result also includes the
    interpolation peaks, at 1 and at the number of copies. A curve that is slow to predict gets fewer values.
    """
    is_quick = axis in _QUICK_AXES and not point.tuned and point.loss == SQUARED.name
    count = CURVE_POINTS if is_quick else SLOW_CURVE_POINTS
    positive = x[x > 0]
    grid = np.geomspace(positive[0], x[-1], count) if logarithmic and len(positive) else np.linspace(x[0], x[-1], count)
    if axis in SWEPT_KEYS and (span := SWEPT_KEYS[axis].span) and span.is_whole:
        grid = grid.round()
    peaks = [peak for peak in (1, point.copies) if axis == "features_per_sample" and x[0] < peak < x[-1]]
    return np.unique(np.concatenate([grid, x, peaks]))


def _curve(run: RunRecord, series: Series, axis: str, logarithmic: bool, theory: Theory) -> PredictedCurve:
    """Predict the errors along one line of a chart, on a fine grid. Its first point gives all other settings."""
    point = run.points[series.points[0]]
    grid = _fine_grid(point, axis, np.array(series.x), logarithmic)
    changes = with_sizes(point, {axis: grid})
    if point.tuned:
        best = theory.tuned(point, changes)
        changes |= {"level": best["level"], "ridge": best["ridge"]}
    in_limit, at_own_size = theory.predicted(point, changes | LIMIT), theory.predicted(point, changes)
    lowest_errors = theory.best_possible(point, changes)
    return PredictedCurve(
        points=series.points,
        axis=axis,
        x=grid.tolist(),
        scores={quantity: in_limit[quantity].tolist() for quantity in _quantities(run, point)},
        finite={quantity: at_own_size[quantity].tolist() for quantity in _quantities(run, point)},
        best_possible=[] if lowest_errors is None else lowest_errors.tolist(),
    )


def _curves(run: RunRecord, theory: Theory) -> list[PredictedCurve]:
    """Predict a smooth curve for each line in the run's charts that the theory covers, and that has few points."""
    curves = []
    for facet in make_facets(run):
        all_x = {x for series in facet.series for x in series.x or ()}
        logarithmic = is_logarithmic(facet.axis, sorted(all_x))
        for series in facet.series:
            point = run.points[series.points[0]]
            if point.tuned and point.loss != SQUARED.name:  # a search at each point of a fine grid takes too long
                continue
            if point.level_tuned and point.has_custom_method:  # it chooses from a list, so its curve is not smooth
                continue
            grid_size = CURVE_POINTS if point.loss == SQUARED.name else SLOW_CURVE_POINTS
            is_covered = not any(_why_no_prediction(run.points[position], theory) for position in series.points)
            if 1 < len(series.x or ()) < grid_size and is_covered:  # with more points it is smooth already
                curves.append(_curve(run, series, facet.axis, logarithmic, theory))
    return curves


def _rivals_on_best_problem(run: RunRecord, predictions: list[PointPrediction]) -> dict[str, Point]:
    """Return each method's best point on the problem where some augmentation has the lowest predicted error.

    Only points that the theory can tune quickly count, which leaves out the logistic loss. The result is empty if no
    augmented point counts. Points with as many copies as the overall best one are preferred.
    """
    errors = {
        point: prediction.finite[TEST_ERROR]
        for point, prediction in zip(run.points, predictions, strict=True)
        if prediction.finite and point.loss == SQUARED.name and point.formulation == "augmented"
    }
    tunable = [point for point in errors if theory_tunes(run.config, point.setup)]
    best_first = sorted(tunable, key=lambda point: errors[point])
    best = next((point for point in best_first if point.method != "none"), None)
    if best is None:
        return {}
    rivals = [point for point in best_first if problem_of(point) == problem_of(best)]
    # Those that have the same numbers of copies as the best point come first.
    rivals.sort(key=lambda point: (point.copies, point.test_copies) != (best.copies, best.test_copies))
    return {method: points[0] for method, points in group_by(rivals, lambda point: point.method).items()}


def _once_tuned(run: RunRecord, predictions: list[PointPrediction], theory: Theory) -> list[TunedPrediction]:
    """For a run at a fixed ridge, predict each method's test error on one problem with its strength and ridge tuned.

    The result is empty if the run has a verdict or tuned ridges of its own, if its metric is not the error, or if it
    has no plain ridge to compare with.
    """
    if run.config.reporting.verdict or run.metric.quantity != TEST_ERROR or any(p.ridge_tuned for p in run.points):
        return []
    rivals = _rivals_on_best_problem(run, predictions)
    if "none" not in rivals:
        return []
    tuned = []
    for method in run.config.grid.all_values("methods"):
        if method in rivals:
            all_tuned = {"level_tuned": method != "none", "ridge_tuned": True}
            point = rivals[method].by_built_in_names().model_copy(update=all_tuned)
            (point,) = theory.with_best_values([point])
            tuned.append(TunedPrediction(point=point, test_error=float(theory.predicted(point, {})[TEST_ERROR])))
    return tuned


def _with_sampled(run: RunRecord, exact: list[PointPrediction], sampled: SampledTheory) -> list[PointPrediction]:
    """Return the ``exact`` predictions, with the sampled theory's at the points that have none."""
    by_point = dict(zip(run.points, exact, strict=True))
    reasons = {point: sampled.why_not_covered(point) for point in run.points if not by_point[point].finite}
    for point, reason in reasons.items():
        if reason is None and None in (point.level, point.ridge):
            reasons[point] = reason = _TUNED_IN_TRIALS
        if reason and not by_point[point].note:
            by_point[point] = PointPrediction(note=f"no prediction, because {reason}")
    covered = [point for point, reason in reasons.items() if reason is None]
    for point, errors in (sampled.predicted(covered) if covered else {}).items():
        by_point[point] = PointPrediction(scores=errors, finite=errors, is_sampled=True)
        if math.isnan(errors[TEST_ERROR]):
            by_point[point] = PointPrediction(note="no prediction, because the ridge is too small for the theory")
    return [by_point[point] for point in run.points]


def predict(run: RunRecord, theory: Theory | None, sampled: SampledTheory | None = None) -> Predictions:
    """Return all that the closed form, ``theory``, and the ``sampled`` theory say. Given data has neither."""
    exact = [PointPrediction()] * len(run.points) if theory is None else _at_points(run, theory)
    maps = ([], None) if theory is None else predicted_maps(run.points, theory, run.config.reporting)
    return Predictions(
        points=exact if sampled is None else _with_sampled(run, exact, sampled),
        tuned=[] if theory is None else _once_tuned(run, exact, theory),
        curves=[] if theory is None else _curves(run, theory),
        strength_maps=maps[0],
        winner_map=maps[1],
        sampling_distance=sampling_distance(EQUIVALENCE_SAMPLES),  # what equivalence=true finds for Gaussian outputs
    )
