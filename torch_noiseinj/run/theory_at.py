"""The theory at a point, or at arrays of values in place of some of the point's own."""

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
    return {field: np.array([getattr(point, field) for point in points]) for field in NUMBERS}


def _arguments(point: Point, teacher: Teacher, changes: dict[str, Any]) -> dict[str, Any]:
    own = {key: getattr(point, key) for key in ("activation", "loss", *NUMBERS)}
    return own | {"teacher": teacher} | changes


def predicted_at(point: Point, teacher: Teacher, changes: dict[str, Any]) -> Prediction:
    arguments = _arguments(point, teacher, changes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", DOUBT)  # the reports name those points
        return predict(augmentation=make_augmentation(point.method, arguments.pop("level")), **arguments)


def tuned_at(point: Point, teacher: Teacher, changes: dict[str, Any]) -> Tuned:
    """Tune what the point has tuned, and hold the rest."""
    arguments = _arguments(point, teacher, changes)
    if point.level_tuned or point.method == "none":
        del arguments["level"]
    if point.ridge_tuned:
        del arguments["ridge"]
    return tune(AUGMENTATIONS.get(point.method), **arguments)
