"""Asking the theory about a point: for its errors, or for its best strength and ridge.

Any of the point's numbers can be replaced by arrays, so that one call answers for a whole grid.
"""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_noiseinj import theory
from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.activations import Activation
from torch_noiseinj.augment import AUGMENTATIONS, make_augmentation
from torch_noiseinj.config.points import Point
from torch_noiseinj.data.synthetic import with_label_noise
from torch_noiseinj.features import Identity
from torch_noiseinj.store.coverage import why_no_theory
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.prediction import DOUBT

# The numeric fields of a point that the theory takes as arrays, and those of which it takes one value at a time.
_ARRAY_FIELDS = ("samples_per_dim", "features_per_sample", "samples", "alignment", "copies", "level", "ridge")
_SINGLE_FIELDS = ("input_dim", "spread", "power", "flip_prob", "noise_std", "dropout_rate", "test_copies", "test_std")
LIMIT = {"samples": math.inf}  # the change that gives the paper's limit

Changes = Mapping[str, Any]  # numbers or arrays, by the field of a point that they replace
Answers = dict[str, np.ndarray]  # the fields of one of the theory's results, in the broadcast shape of the changes


def batching_key(point: Point) -> tuple[Any, ...]:
    """Return a key that is equal for those points about which the theory can be asked in one call."""
    return point.setup, point.activation, *point.by_built_in_names().values(_SINGLE_FIELDS)


def array_fields_of(points: list[Point]) -> dict[str, Array]:
    """Return the fields that the theory takes as arrays, such as the ridge, with an entry for each of the points."""
    points = [point.by_built_in_names() for point in points]
    return {name: np.array([getattr(point, name) for point in points]) for name in _ARRAY_FIELDS}


def with_sizes(point: Point, changes: Changes) -> dict[str, Any]:
    """Complete the ``changes`` of a point with the sizes that follow from them, such as the number of samples.

    The theory knows the width only as features per sample. So that ratio changes with the number of features, and also
    with the number of samples if the point has a fixed number of features.
    """
    changes = dict(changes)
    samples = changes.get("samples_per_dim", point.samples_per_dim) * point.input_dim
    if "samples_per_dim" in changes:
        changes["samples"] = np.maximum(samples, 1).round()
    has_fixed_width = point.fixed_width and "samples_per_dim" in changes and "features_per_sample" not in changes
    if "num_features" in changes or has_fixed_width:
        changes["features_per_sample"] = changes.pop("num_features", point.num_features) / samples
    return changes


def _variances(point: Point) -> Array | None:
    """Return the variances of a point's inputs, or ``None`` if they are all 1."""
    if (point.spread, point.power) == (1, 0):
        return None
    return theory.input_variances(point.input_dim, point.spread, point.power)


@dataclass(frozen=True)
class Theory:
    """The theory for the points of one run, with the functions that they name."""

    teacher: Teacher  # without the label noise, which each point has
    activations: Mapping[str, Activation] = field(default_factory=dict)  # the user's own, by their names

    def why_not_covered(self, point: Point) -> str | None:
        """Return why the theory cannot predict a point, or ``None`` if it can."""
        return why_no_theory(point.setup) or theory.why_no_theory_for_teacher(self.teacher, point.loss)

    def arguments(self, point: Point, changes: Changes) -> dict[str, Any]:
        """Return the theory's keyword arguments for a point, with ``changes`` to those that can be arrays."""
        arguments = {name: getattr(point, name) for name in ("loss", "test_copies", "test_std", *_ARRAY_FIELDS)}
        arguments |= changes
        arguments["teacher"] = with_label_noise(self.teacher, point.flip_prob, point.noise_std)
        arguments["variances"] = _variances(point)
        if point.features == Identity.name:
            del arguments["features_per_sample"]
            return arguments | {"features": "identity"}
        return arguments | {"activation": self.activations.get(point.activation or "", point.activation)}

    def predicted(self, point: Point, changes: Changes) -> Answers:
        """Predict the errors at a point, with ``changes`` in place of its own values."""

        def predict(point: Point, changes: Changes) -> dict[str, Any]:
            arguments = self.arguments(point, changes)
            augmentation = make_augmentation(point.method, arguments.pop("level"), **point.method_settings)
            return vars(theory.predict(augmentation=augmentation, **arguments))

        return self._on_grid(predict, point, changes)

    def tuned(self, point: Point, changes: Changes) -> Answers:
        """Find the best strength and ridge of a point, as far as they are set to ``tuned``. The rest is held.

        ``theory.tune`` searches for whichever of the two is missing from its arguments.
        """

        def tune(point: Point, changes: Changes) -> dict[str, Any]:
            arguments = self.arguments(point, changes)
            if point.level_tuned or point.method == "none":
                del arguments["level"]
            if point.ridge_tuned:
                del arguments["ridge"]
            return vars(theory.tune(_method_to_tune(point.method, **point.method_settings), **arguments))

        return self._on_grid(tune, point, changes)

    def best_possible(self, point: Point, changes: Changes) -> Array | None:
        """Return the lowest test error that any method can reach on a point's data, or ``None`` if it is unknown."""
        test_std = changes.get("test_std", point.by_built_in_names().test_std)
        if not theory.has_best_possible(self.teacher) or np.any(test_std):
            return None

        def lowest_error(point: Point, changes: Changes) -> dict[str, Any]:
            arguments = self.arguments(point, changes)
            of_the_data = {name: arguments[name] for name in ("teacher", "samples_per_dim", "variances", "alignment")}
            return {"test_error": theory.best_possible(**of_the_data)}

        return self._on_grid(lowest_error, point, changes).get("test_error")

    def _on_grid(self, ask: Callable[[Point, Changes], dict[str, Any]], point: Point, changes: Changes) -> Answers:
        """Call ``ask`` for every cell of the grid that the ``changes`` span, and gather its answers.

        There is one call for each combination of those fields that the theory cannot take as arrays. A cell that the
        theory does not cover is NaN; if it covers none, the result is empty.
        """
        point, shape = point.by_built_in_names(), np.broadcast_shapes(*map(np.shape, changes.values()))
        cell_count = math.prod(shape)
        # Each changed field gets a flat array with a value for every cell. Those in ``singles`` go one at a time.
        arrays = {name: np.broadcast_to(values, shape).ravel() for name, values in changes.items()}
        singles = {name: arrays.pop(name).tolist() for name in _SINGLE_FIELDS if name in arrays}
        cells_by_values = group_by(range(cell_count), lambda cell: tuple(field[cell] for field in singles.values()))
        answers: Answers = {}
        for single_values, cells in cells_by_values.items():
            varied = point.model_copy(update=dict(zip(singles, single_values, strict=True)))
            if self.why_not_covered(varied):
                continue
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", DOUBT)  # the reports name the points whose prediction is doubtful
                answer = ask(varied, {name: array[cells] for name, array in arrays.items()})
            for name, value in answer.items():
                if name not in answers:
                    answers[name] = np.full(cell_count, math.nan, dtype=object if name == "note" else float)
                answers[name][cells] = value
        return {name: values.reshape(shape) for name, values in answers.items()}

    def with_best_values(self, points: list[Point]) -> list[Point]:
        """Return the points with the strengths and ridges that the theory finds best, each for its own size.

        The points must be of one ``batching_key``, and agree in which of the two is tuned.
        """
        best = self.tuned(points[0], array_fields_of(points))
        return list(map(_filled_in, points, best["level"], best["ridge"], best["note"]))

    def with_best_of(self, point: Point, levels: list[float]) -> Point:
        """Return the point with that one of the listed strengths that the theory finds best, and any tuned ridge."""
        listed = [point.model_copy(update={"level": level, "level_tuned": False}) for level in levels]
        if point.ridge_tuned:
            listed = self.with_best_values(listed)
        best = int(np.argmin(self.predicted(listed[0], array_fields_of(listed))["test_error"]))
        return listed[best].model_copy(update={"level_tuned": True})


@functools.cache
def _method_to_tune(method: str, **settings: Any) -> Any:
    """Return what ``theory.tune`` takes as a method. It is always the same object, so that the theory's caches work."""
    kind = AUGMENTATIONS.get(method)
    return functools.partial(kind, **settings) if kind is not None and settings else kind


def _filled_in(point: Point, level: float, ridge: float, note: str) -> Point:
    """Return a copy of the point in which a ``tuned`` strength or ridge is replaced by the given optimum.

    The values are rounded to four digits, which costs nothing at an optimum, and can be typed into another command.
    """
    update = {"level": float(f"{level:.4g}")} if point.level_tuned else {}
    update |= {"ridge": float(f"{ridge:.4g}")} if point.ridge_tuned else {}
    return point.model_copy(update={**update, "note": str(note)})
