"""The maps that the theory draws with ``maps=N``: the error over strength and ridge, and the winner over sizes."""

import math

import numpy as np

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.config.points import Point
from torch_noiseinj.losses import SQUARED
from torch_noiseinj.run.theory_at import predicted_at, tuned_at
from torch_noiseinj.store.coverage import why_no_theory
from torch_noiseinj.store.records import StrengthMap, WinnerMap
from torch_noiseinj.teacher import Teacher

# A strength map spans at least these ranges, and more where that is needed to show the optimum with a margin.
_LARGEST_STRENGTH, _STRENGTH_MARGIN = 3, 1.5
_SMALLEST_RIDGE, _LARGEST_RIDGE, _RIDGE_MARGIN = 1e-4, 100, 10
_SHARE_OF_BOUND = 0.95  # a bounded strength stops short of its bound, at which nothing of a sample is left
# The ranges of the winner map.
_FEATURES_PER_SAMPLE, _SAMPLES_PER_DIM = (0.1, 10), (0.25, 16)


def map_centres(points: list[Point]) -> dict[str, Point]:
    """Return, for plain ridge and each method that the theory covers, the point whose settings its maps take.

    That is the method's first point, with both its strength and its ridge set to be tuned.
    """
    covered = [point for point in points if point.loss == SQUARED.name and not why_no_theory(point.setup)]
    groups = group_by(covered, lambda point: point.method)
    if groups.keys() <= {"none"}:
        return {}
    return {
        method: group[0].model_copy(update={"method": method, "level_tuned": True, "ridge_tuned": True})
        for method, group in ({"none": covered} | groups).items()
    }


def strength_map(point: Point, teacher: Teacher, size: int) -> StrengthMap:
    """Predict a method's test error on a grid of ``size`` strengths by ``size`` ridges."""
    best, bound = tuned_at(point, teacher, {}), AUGMENTATIONS[point.method].level_bound
    strongest = _SHARE_OF_BOUND * bound if bound < math.inf else max(_LARGEST_STRENGTH, _STRENGTH_MARGIN * best.level)
    levels = np.linspace(0, strongest, size)
    ridges = np.geomspace(_SMALLEST_RIDGE, max(_LARGEST_RIDGE, _RIDGE_MARGIN * best.ridge), size)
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


def winner_map(centres: dict[str, Point], teacher: Teacher, size: int) -> WinnerMap:
    """Predict each tuned method's test error on a grid of ``size`` model sizes by ``size`` training sizes."""
    widths, samples = np.geomspace(*_FEATURES_PER_SAMPLE, size), np.geomspace(*_SAMPLES_PER_DIM, size)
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
