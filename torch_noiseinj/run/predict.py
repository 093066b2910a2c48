"""Everything that the theory says of a run. It is stored with the run, so that the reports only draw it."""

import math
from typing import Any

import numpy as np

from torch_noiseinj._util.checks import Array, required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.layout import Series, is_logarithmic, make_facets
from torch_noiseinj.augment import AUGMENTATIONS, check_augmentation, make_augmentation
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.quantities import PREDICTED, TEST_ERROR, on_clean
from torch_noiseinj.config.run import Reporting
from torch_noiseinj.diagnostics.equivalence import sampling_distance
from torch_noiseinj.losses import SQUARED
from torch_noiseinj.run.theory_at import LIMIT, columns_of, predicted_at, tuned_at
from torch_noiseinj.run.trial import EQUIVALENCE_SAMPLES
from torch_noiseinj.store.coverage import why_no_theory
from torch_noiseinj.store.records import PredictedCurve, Prediction, Predictions, RunRecord, StrengthMap, WinnerMap
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.convergence import copies_needed
from torch_noiseinj.theory.logistic import LEAST_RIDGE

CURVE_POINTS = 300
SLOW_CURVE_POINTS = 30  # where each needs a search, or moments of its own


def _why_not(point: Point) -> str | None:
    reason = why_no_theory(point.setup)
    if reason is None and None in (point.level, point.ridge):
        return "each trial tunes by cross-validation"
    if reason is None and point.loss != SQUARED.name and (point.ridge or 0) < LEAST_RIDGE:
        return f"the theory for loss={point.loss} needs a ridge of {LEAST_RIDGE:g} or more"
    return reason


def _copies_needed(point: Point, teacher: Teacher, margin: float | None) -> float | None:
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


def _scores(group: list[Point], teacher: Teacher, changes: dict[str, Any]) -> list[tuple[dict[str, float], bool]]:
    """Each point's scores, and whether they are doubtful."""
    columns, found = columns_of(group) | changes, []
    errors = predicted_at(group[0], teacher, columns)
    is_noisy = any(point.test_std for point in group)
    clean = predicted_at(group[0], teacher, columns | {"test_std": 0.0}) if is_noisy else errors
    for index, point in enumerate(group):
        scores = {quantity: float(getattr(errors, quantity)[index]) for quantity in PREDICTED}
        if point.test_std:
            scores[on_clean(TEST_ERROR)] = float(clean.test_error[index])
        found.append((scores, bool(errors.doubtful[index])))
    return found


def _at_points(points: list[Point], teacher: Teacher, reporting: Reporting) -> list[Prediction]:
    found: dict[Point, Prediction] = {}
    for (reason, *_), group in group_by(points, lambda p: (_why_not(p), p.activation, p.method, p.loss)).items():
        if reason:
            found |= dict.fromkeys(group, Prediction(note=f"no prediction, because {reason}"))
            continue
        both = zip(group, _scores(group, teacher, LIMIT), _scores(group, teacher, {}), strict=True)
        for point, (limit, _), (finite, doubtful) in both:
            needed = _copies_needed(point, teacher, reporting.copies_margin) if reporting.verdict else None
            found[point] = Prediction(scores=limit, finite=finite, doubtful=doubtful, copies_needed=needed)
    return [found[point] for point in points]


def _fine_grid(point: Point, axis: str, x: Array, logarithmic: bool) -> Array:
    count = SLOW_CURVE_POINTS if point.tuned or axis == "level" or point.loss != SQUARED.name else CURVE_POINTS
    grid = np.geomspace(x[x > 0][0], x[-1], count) if logarithmic and x[-1] > 0 else np.linspace(x[0], x[-1], count)
    peaks = [peak for peak in (1, point.copies) if axis == "features_per_sample" and x[0] < peak < x[-1]]
    return np.unique(np.concatenate([grid.round() if axis == "copies" else grid, x, peaks]))


def _curve(series: Series, point: Point, axis: str, logarithmic: bool, teacher: Teacher) -> PredictedCurve:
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
    curves = []
    for facet in make_facets(run):
        logarithmic = is_logarithmic(facet.axis, sorted({x for series in facet.series for x in series.x or ()}))
        for series in facet.series:
            point = run.points[series.points[0]]
            if point.tuned and point.loss != SQUARED.name:  # a search at each point of a fine grid takes too long
                continue
            most = CURVE_POINTS if point.loss == SQUARED.name else SLOW_CURVE_POINTS
            if 1 < len(series.x or ()) < most and not any(_why_not(run.points[i]) for i in series.points):
                curves.append(_curve(series, point, facet.axis, logarithmic, teacher))
    return curves


def _map_centres(points: list[Point]) -> dict[str, Point]:
    """The first point of each method, and plain ridge, to be tuned in both strength and ridge."""
    covered = [point for point in points if point.loss == SQUARED.name and not why_no_theory(point.setup)]
    groups = group_by(covered, lambda point: point.method)
    if groups.keys() <= {"none"}:
        return {}
    return {
        method: group[0].model_copy(update={"method": method, "level_tuned": True, "ridge_tuned": True})
        for method, group in ({"none": covered} | groups).items()
    }


def _strength_map(point: Point, teacher: Teacher, size: int) -> StrengthMap:
    best, bound = tuned_at(point, teacher, {}), AUGMENTATIONS[point.method].level_bound
    levels = np.linspace(0, 0.95 * bound if bound < math.inf else max(3, 1.5 * best.level), size)
    ridges = np.geomspace(1e-4, max(100, 10 * best.ridge), size)
    errors = predicted_at(point, teacher, {"level": levels, "ridge": ridges[:, None]}).test_error
    return StrengthMap(
        point=point,
        levels=levels.tolist(),
        ridges=ridges.tolist(),
        errors=errors.tolist(),
        best_level=best.level,
        best_ridge=best.ridge,
        best_error=best.test_error,
        samples=point.samples,
    )


def _winner_map(centres: dict[str, Point], teacher: Teacher, size: int) -> WinnerMap:
    widths, samples = np.geomspace(0.1, 10, size), np.geomspace(0.25, 16, size)
    centre = list(centres.values())[-1]
    counts = np.maximum(samples * centre.input_dim, 1).round()
    grid = {"features_per_sample": widths, "samples_per_dim": samples[:, None], "samples": counts[:, None]}
    return WinnerMap(
        point=centre,
        input_dim=centre.input_dim,
        features_per_sample=widths.tolist(),
        samples_per_dim=samples.tolist(),
        errors={method: tuned_at(point, teacher, grid).test_error.tolist() for method, point in centres.items()},
    )


def predict(run: RunRecord, teacher: Teacher | None, reporting: Reporting) -> Predictions:
    floor = sampling_distance(EQUIVALENCE_SAMPLES)
    if teacher is None:
        nothing = [Prediction()] * len(run.points)
        return Predictions(points=nothing, curves=[], strength_maps=[], winner_map=None, sampling_distance=floor)
    centres = _map_centres(run.points) if reporting.maps else {}
    return Predictions(
        points=_at_points(run.points, teacher, reporting),
        curves=_curves(run, teacher),
        strength_maps=[_strength_map(p, teacher, reporting.maps) for p in centres.values() if p.method != "none"],
        winner_map=_winner_map(centres, teacher, reporting.maps) if centres else None,
        sampling_distance=floor,
    )
