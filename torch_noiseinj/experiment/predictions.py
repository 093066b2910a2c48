"""The theory at a point, or at arrays of values in place of some of the point's own."""

from typing import Any

from torch_noiseinj.augment import AUGMENTATIONS, make_augmentation
from torch_noiseinj.experiment.records import Point
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.prediction import Prediction, predict
from torch_noiseinj.theory.tuning import Tuned, tune

NUMBERS = ("samples_per_dim", "features_per_sample", "copies", "level", "ridge")


def _arguments(point: Point, teacher: Teacher, changes: dict[str, Any]) -> dict[str, Any]:
    return (
        {"activation": point.activation, "teacher": teacher} | {key: getattr(point, key) for key in NUMBERS} | changes
    )


def predicted_at(point: Point, teacher: Teacher, changes: dict[str, Any]) -> Prediction:
    arguments = _arguments(point, teacher, changes)
    return predict(augmentation=make_augmentation(point.method, arguments.pop("level")), **arguments)


def tuned_at(point: Point, teacher: Teacher, changes: dict[str, Any]) -> Tuned:
    """Tune what the point has tuned, and hold the rest."""
    arguments = _arguments(point, teacher, changes)
    if point.level_tuned or point.method == "none":
        del arguments["level"]
    if point.ridge_tuned:
        del arguments["ridge"]
    return tune(AUGMENTATIONS.get(point.method), **arguments)
