"""The maps that the theory draws with ``maps=N``: the error over strength and ridge, and the winner over two keys."""

import math

import numpy as np

from torch_noiseinj._util.checks import Array, required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.config.points import SWEPT_KEYS, THEORY_KEYS, Point, default_value, key_of
from torch_noiseinj.config.run import Reporting
from torch_noiseinj.features import Identity
from torch_noiseinj.losses import SQUARED
from torch_noiseinj.run.theory_at import Theory, with_sizes
from torch_noiseinj.store.records import StrengthMap, WinnerMap

# A strength map spans at least these ranges, and more where that is needed to show the optimum with a margin.
_LARGEST_STRENGTH, _STRENGTH_MARGIN = 3, 1.5
_SMALLEST_RIDGE, _LARGEST_RIDGE, _RIDGE_MARGIN = 1e-4, 100, 10
_SHARE_OF_BOUND = 0.95  # a bounded strength stops short of its bound, at which nothing of a sample is left
_USUAL_AXES = ["features_per_sample", "samples_per_dim"]  # of the winner map
_USUAL_LINEAR_AXES = ["alignment", "samples_per_dim"]  # for a linear model, whose width cannot vary


def _base_points(points: list[Point], theory: Theory, axes: list[str]) -> dict[str, Point]:
    """Return, for plain ridge and each method that the theory covers, the point whose settings its maps take.

    That is the method's first covered point, with both its strength and its ridge set to be tuned. If the theory covers
    no point, the keys on the map's ``axes`` are put back to their defaults, where it may. The result is empty if there
    is no method besides plain ridge.
    """
    squared = [point.by_built_in_names() for point in points if point.loss == SQUARED.name]
    covered = [point for point in squared if not theory.why_not_covered(point)]
    if not covered:
        defaults = {axis: default_value(axis) for axis in axes if axis in THEORY_KEYS}
        moved = [point.model_copy(update=defaults) for point in squared]
        covered = [point for point in moved if not theory.why_not_covered(point)]
    groups = group_by(covered, lambda point: point.method)
    if groups.keys() <= {"none"}:
        return {}
    groups = {"none": covered} | groups  # a run without plain ridge lends it the settings of the first covered point
    all_tuned = {"level_tuned": True, "ridge_tuned": True}
    return {method: group[0].model_copy(update={"method": method} | all_tuned) for method, group in groups.items()}


def _strength_map(point: Point, theory: Theory, size: int) -> StrengthMap:
    """Predict a method's test error on a grid of ``size`` strengths by ``size`` ridges."""
    best, bound = theory.tuned(point, changes={}), AUGMENTATIONS[point.method].level_bound
    level, ridge = float(best["level"]), float(best["ridge"])
    strongest = _SHARE_OF_BOUND * bound if bound < math.inf else max(_LARGEST_STRENGTH, _STRENGTH_MARGIN * level)
    levels = np.linspace(0, strongest, size)
    ridges = np.geomspace(_SMALLEST_RIDGE, max(_LARGEST_RIDGE, _RIDGE_MARGIN * ridge), size)
    return StrengthMap(
        point=point,
        levels=levels.tolist(),
        ridges=ridges.tolist(),
        errors=theory.predicted(point, {"level": levels, "ridge": ridges[:, None]})["test_error"].tolist(),
        best_level=level,
        best_ridge=ridge,
        best_error=float(best["test_error"]),
        samples=point.samples,
    )


def _axis_values(axis: str, size: int, points: list[Point]) -> Array:
    """Return up to ``size`` values along an axis of the map: its key's usual range, widened to the ``points``."""
    span = required(axis, SWEPT_KEYS[axis].span)
    values = [getattr(point.as_asked(), axis) for point in points]
    values = [value for value in values if value is not None and value < math.inf]
    if span.low > 0:  # such an axis cannot reach 0
        values = [value for value in values if value != 0]
    low, high = min([span.low, *values]), max([span.high, *values])
    grid = np.geomspace(low, high, size) if span.is_logarithmic else np.linspace(low, high, size)
    return np.unique(grid.round()) if span.is_whole else grid


def _check_axis(axis: str, base_points: dict[str, Point]) -> None:
    """Refuse an axis of the winner map along which nothing would change.

    ``axis`` is a field of a point, and ``base_points`` has a point for each method on the map.
    """
    method = next(iter(SWEPT_KEYS[axis].only_for_methods), None)
    if base_points["none"].features == Identity.name and axis in ("features_per_sample", "num_features"):
        raise ValueError(f"map_axes cannot have {axis} with features=identity, whose features are the inputs")
    if method and method not in base_points:
        raise ValueError(f"map_axes has {key_of(axis)}, so methods must have {method}")


def _winner_map(base_points: dict[str, Point], theory: Theory, axes: dict[str, Array]) -> WinnerMap:
    """Predict each tuned method's test error on the grid that the values of two ``axes`` span.

    ``axes`` has the values along x and then along y, by the fields of a point that they replace. ``base_points`` has,
    for each method, the point that gives all other settings. A cell that the theory does not cover is ``None``.
    """
    (x_axis, x), (y_axis, y) = axes.items()
    errors = {}
    for method, point in base_points.items():
        changes = with_sizes(point, {x_axis: x, y_axis: y[:, None]})
        if "ridge" in axes:  # then only the strength is left to tune
            point = point.model_copy(update={"ridge_tuned": False})
        has_nothing_to_tune = method == "none" and "ridge" in axes
        answers = theory.predicted(point, changes) if has_nothing_to_tune else theory.tuned(point, changes)
        grid = answers["test_error"]  # (y, x)
        errors[method] = [[None if math.isnan(error) else error for error in row] for row in grid.tolist()]
    last_point = list(base_points.values())[-1]
    return WinnerMap(
        point=last_point,
        x_axis=x_axis,
        y_axis=y_axis,
        x=x.tolist(),
        y=y.tolist(),
        errors=errors,
        input_dim=last_point.input_dim,
    )


def predicted_maps(
    points: list[Point], theory: Theory, reporting: Reporting
) -> tuple[list[StrengthMap], WinnerMap | None]:
    """Return a strength map for each method and the winner map, if the keys ``maps`` or ``map_axes`` ask for them."""
    size = reporting.map_cells
    if not size:
        return [], None
    base_points = _base_points(points, theory, reporting.map_axes or [])
    if reporting.map_axes and not base_points:
        raise ValueError(
            "map_axes needs a method that the theory covers, as in 'methods=[none,noise]', and loss=squared"
        )
    if not base_points:
        return [], None
    is_linear = base_points["none"].features == Identity.name
    fields = reporting.map_axes or (_USUAL_LINEAR_AXES if is_linear else _USUAL_AXES)
    for axis in fields:
        _check_axis(axis, base_points)
    points_to_span = points if reporting.map_axes else []  # the default axes keep their usual ranges
    axes = {axis: _axis_values(axis, size, points_to_span) for axis in fields}
    strength_maps = [_strength_map(point, theory, size) for method, point in base_points.items() if method != "none"]
    return strength_maps, _winner_map(base_points, theory, axes)
