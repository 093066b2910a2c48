"""Asking the theory about a point: for its errors, or for its best strength and ridge.

Some of the point's values can be replaced by arrays, so that one call answers for a whole grid.
"""

import math
import warnings
from typing import Any

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj.augment import AUGMENTATIONS, make_augmentation
from torch_noiseinj.config.points import Point
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.prediction import DOUBT, Prediction, predict
from torch_noiseinj.theory.tuning import Tuned, tune

# The fields of a point that are numeric arguments of the theory.
NUMBERS = ("samples_per_dim", "features_per_sample", "copies", "level", "ridge", "test_std", "samples")
LIMIT = {"samples": math.inf}  # the change that gives the paper's limit


def columns_of(points: list[Point]) -> dict[str, Array]:
    """Return each numeric argument of the theory as an array, with one entry for each point."""
    return {field: np.array([getattr(point, field) for point in points]) for field in NUMBERS}


def _arguments(point: Point, teacher: Teacher, changes: dict[str, Any]) -> dict[str, Any]:
    """Return the theory's keyword arguments for a point, with ``changes`` in place of its own values."""
    arguments = {key: getattr(point, key) for key in ("activation", "loss", *NUMBERS)}
    return arguments | {"teacher": teacher} | changes


def predicted_at(point: Point, teacher: Teacher, changes: dict[str, Any]) -> Prediction:
    """Predict the errors at a point, with ``changes`` in place of its own values."""
    arguments = _arguments(point, teacher, changes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", DOUBT)  # the reports name those points
        return predict(augmentation=make_augmentation(point.method, arguments.pop("level")), **arguments)


def tuned_at(point: Point, teacher: Teacher, changes: dict[str, Any]) -> Tuned:
    """Find the best values of a point's strength and ridge, as far as they are set to ``tuned``. The rest is held."""
    arguments = _arguments(point, teacher, changes)
    if point.level_tuned or point.method == "none":
        del arguments["level"]
    if point.ridge_tuned:
        del arguments["ridge"]
    return tune(AUGMENTATIONS.get(point.method), **arguments)


def with_best_values(points: list[Point], teacher: Teacher) -> list[Point]:
    """Return the points with the strengths and ridges that the theory finds best, each for its own size.

    The points must share their method, their model, and which of the two is tuned.
    """
    best = tuned_at(points[0], teacher, columns_of(points))
    return [_filled_in(point, best.level[i], best.ridge[i], str(best.note[i])) for i, point in enumerate(points)]


def _filled_in(point: Point, level: float, ridge: float, note: str) -> Point:
    """Return a copy of the point in which a ``tuned`` strength or ridge is replaced by the given optimum.

    The values are rounded to four digits, which costs nothing at an optimum, and can be typed into another command.
    """
    update = {"level": float(f"{level:.4g}")} if point.level_tuned else {}
    update |= {"ridge": float(f"{ridge:.4g}")} if point.ridge_tuned else {}
    return point.model_copy(update={**update, "note": note})
