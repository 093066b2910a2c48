"""Everything that the theory says of a run. It is stored with the run, so that the reports only draw it."""

import math
from typing import Any

import numpy as np

from torch_noiseinj._util.checks import Array, required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.layout import Series, is_logarithmic, make_facets
from torch_noiseinj.augment import check_augmentation, make_augmentation
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.quantities import PREDICTED, TEST_ERROR, on_clean
from torch_noiseinj.config.run import Reporting
from torch_noiseinj.diagnostics.equivalence import sampling_distance
from torch_noiseinj.losses import SQUARED
from torch_noiseinj.run.maps import map_centres, strength_map, winner_map
from torch_noiseinj.run.theory_at import LIMIT, columns_of, predicted_at, tuned_at
from torch_noiseinj.run.traces import EQUIVALENCE_SAMPLES
from torch_noiseinj.store.coverage import why_no_theory
from torch_noiseinj.store.records import PointPrediction, PredictedCurve, Predictions, RunRecord
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.convergence import copies_needed
from torch_noiseinj.theory.logistic import LEAST_RIDGE

CURVE_POINTS = 300  # at which a predicted curve is evaluated
SLOW_CURVE_POINTS = 30  # the same, where each needs a search or Gaussian moments of its own


def _why_no_prediction(point: Point) -> str | None:
    """Return why the theory has no prediction for a point on Gaussian data, or ``None`` if it has one."""
    reason = why_no_theory(point.setup)
    if reason is None and None in (point.level, point.ridge):
        return "each trial tunes by cross-validation"
    if reason is None and point.loss != SQUARED.name and (point.ridge or 0) < LEAST_RIDGE:
        return f"the theory for loss={point.loss} needs a ridge of {LEAST_RIDGE:g} or more"
    return reason


def _copies_needed(point: Point, teacher: Teacher, margin: float | None) -> float | None:
    """Predict how many copies bring a point's error close to that of infinitely many.

    Return ``None`` for plain ridge, and for losses other than the squared one.
    """
    augmentation = check_augmentation(make_augmentation(point.method, point.level))
    if augmentation is None or point.loss != SQUARED.name:
        return None
    return copies_needed(
        augmentation=augmentation,
        activation=required("activation", point.activation),
        teacher=teacher,
        samples_per_dim=point.samples_per_dim,
        features_per_sample=point.features_per_sample,
        ridge=required("ridge", point.ridge),
        margin=margin,
        test_std=point.test_std,
        samples=point.samples if margin is None else math.inf,  # a margin is one around the paper's limit
    )


def _predicted_scores(
    group: list[Point], teacher: Teacher, changes: dict[str, Any]
) -> list[tuple[dict[str, float], bool]]:
    """Return each point's predicted errors, and whether they are doubtful. The points share a method and a model."""
    columns, predictions = columns_of(group) | changes, []
    errors = predicted_at(group[0], teacher, columns)
    is_noisy = any(point.test_std for point in group)
    clean = predicted_at(group[0], teacher, columns | {"test_std": 0.0}) if is_noisy else errors
    for index, point in enumerate(group):
        scores = {quantity: float(getattr(errors, quantity)[index]) for quantity in PREDICTED}
        if point.test_std:
            scores[on_clean(TEST_ERROR)] = float(clean.test_error[index])
        predictions.append((scores, bool(errors.doubtful[index])))
    return predictions


def _at_points(points: list[Point], teacher: Teacher, reporting: Reporting) -> list[PointPrediction]:
    """Return the prediction for each point, in the paper's limit and at its own size, or why it has none."""
    by_point: dict[Point, PointPrediction] = {}
    groups = group_by(points, lambda point: (_why_no_prediction(point), point.activation, point.method, point.loss))
    for (reason, *_), group in groups.items():
        if reason:
            by_point |= dict.fromkeys(group, PointPrediction(note=f"no prediction, because {reason}"))
            continue
        in_limit, at_own_size = _predicted_scores(group, teacher, LIMIT), _predicted_scores(group, teacher, {})
        for point, (limit, _), (finite, doubtful) in zip(group, in_limit, at_own_size, strict=True):
            needed = _copies_needed(point, teacher, reporting.copies_margin) if reporting.verdict else None
            by_point[point] = PointPrediction(scores=limit, finite=finite, doubtful=doubtful, copies_needed=needed)
    return [by_point[point] for point in points]


def _fine_grid(point: Point, axis: str, x: Array, logarithmic: bool) -> Array:
    """Return the values along an axis at which to draw a predicted curve through the measured ones, ``x``.

    They include ``x`` itself, and the places where the error peaks: one feature for each sample, and for each copy.
    """
    count = SLOW_CURVE_POINTS if point.tuned or axis == "level" or point.loss != SQUARED.name else CURVE_POINTS
    grid = np.geomspace(x[x > 0][0], x[-1], count) if logarithmic and x[-1] > 0 else np.linspace(x[0], x[-1], count)
    peaks = [peak for peak in (1, point.copies) if axis == "features_per_sample" and x[0] < peak < x[-1]]
    return np.unique(np.concatenate([grid.round() if axis == "copies" else grid, x, peaks]))


def _curve(series: Series, point: Point, axis: str, logarithmic: bool, teacher: Teacher) -> PredictedCurve:
    """Predict the errors along one line of a chart, on a fine grid. ``point`` gives all settings but the axis."""
    grid = _fine_grid(point, axis, np.array(series.x), logarithmic)
    changes = {axis: grid}
    if axis == "samples_per_dim":
        changes["samples"] = np.maximum(grid * point.input_dim, 1).round()
        if point.fixed_width:
            changes["features_per_sample"] = point.num_features / (grid * point.input_dim)
    if point.tuned:
        best = tuned_at(point, teacher, changes)
        changes |= {"level": best.level, "ridge": best.ridge}
    limit, finite = (
        {quantity: getattr(errors, quantity).tolist() for quantity in PREDICTED}
        for errors in (predicted_at(point, teacher, changes | LIMIT), predicted_at(point, teacher, changes))
    )
    return PredictedCurve(points=series.points, axis=axis, x=grid.tolist(), scores=limit, finite=finite)


def _curves(run: RunRecord, teacher: Teacher) -> list[PredictedCurve]:
    """Predict a smooth curve for each line in the run's charts that the theory covers, and that has few points."""
    curves = []
    for facet in make_facets(run):
        logarithmic = is_logarithmic(facet.axis, sorted({x for series in facet.series for x in series.x or ()}))
        for series in facet.series:
            point = run.points[series.points[0]]
            if point.tuned and point.loss != SQUARED.name:  # a search at each point of a fine grid takes too long
                continue
            most = CURVE_POINTS if point.loss == SQUARED.name else SLOW_CURVE_POINTS
            if 1 < len(series.x or ()) < most and not any(_why_no_prediction(run.points[i]) for i in series.points):
                curves.append(_curve(series, point, facet.axis, logarithmic, teacher))
    return curves


def predict(run: RunRecord, teacher: Teacher | None, reporting: Reporting) -> Predictions:
    """Return all that the theory says about a run. Without a ``teacher`` the data is real, and it says nothing."""
    floor = sampling_distance(EQUIVALENCE_SAMPLES)
    if teacher is None:
        nothing = [PointPrediction()] * len(run.points)
        return Predictions(points=nothing, curves=[], strength_maps=[], winner_map=None, sampling_distance=floor)
    centres = map_centres(run.points) if reporting.maps else {}
    return Predictions(
        points=_at_points(run.points, teacher, reporting),
        curves=_curves(run, teacher),
        strength_maps=[
            strength_map(centres[method], teacher, reporting.maps) for method in centres if method != "none"
        ],
        winner_map=winner_map(centres, teacher, reporting.maps) if centres else None,
        sampling_distance=floor,
    )
