"""Predicting the points on generated data that have no closed form, from pools of samples of their own.

Each trial draws its own problem and its own features. So a prediction is the mean over several *replicates*, each of
which draws those anew, with a pool and test samples that no trial sees.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.devices import full_precision
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj._util.printing import say
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj._util.threads import side_by_side, workers_for
from torch_noiseinj.augment import check_augmentation
from torch_noiseinj.config.points import DATA_KEYS, Condition, Point
from torch_noiseinj.config.quantities import BIAS, ERROR, TEST_ERROR, TRAIN_ERROR, VARIANCE, on_clean
from torch_noiseinj.data import Source
from torch_noiseinj.data.generated import Generated
from torch_noiseinj.diagnostics.population import Population
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.averaging.held_out import HeldOutInputs
from torch_noiseinj.fit.memory import FLOAT64_BYTES
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.ridge_scale import ridge_unit
from torch_noiseinj.losses import SQUARED
from torch_noiseinj.metrics import METRICS
from torch_noiseinj.run.procedure import Procedure, feature_map_of

# A pool has so many times the training samples. Its own randomness raises the error of the mean readout, but lowers
# the residuals by about as much, and leaves a bias of 1 to 2%.
_POOL_FACTOR, _LEAST_POOL = 10, 2000
_TEST_SAMPLES = 12_000
# Few features differ more from one draw to the next, and cost less. So the replicates together have about so many.
_FEATURES_OF_REPLICATES, _LEAST_REPLICATES, _MOST_REPLICATES = 900, 3, 8
_POOL_ARRAYS, _SQUARE_MATRICES = 3, 12  # that a replicate holds: of its samples' inputs and features, and of width²
_PATIENCE = 2  # the candidates that must be worse than the best before tuning stops

Answer = TypeVar("Answer")
Errors = dict[str, float]  # by quantity


def _pool_size(point: Point) -> int:
    return max(_POOL_FACTOR * point.samples, _LEAST_POOL)


def _replicates(point: Point) -> int:
    return min(max(round(_FEATURES_OF_REPLICATES / point.num_features), _LEAST_REPLICATES), _MOST_REPLICATES)


def _bytes_of_replicate(point: Point) -> float:
    rows, width = _pool_size(point) + _TEST_SAMPLES, point.num_features
    return FLOAT64_BYTES * (_POOL_ARRAYS * rows * (point.input_dim + width) + _SQUARE_MATRICES * width**2)


class _Replicate:
    """One draw of the problem and of the feature map that some points share, of which ``widest`` has most features."""

    def __init__(self, source: Generated, procedure: Procedure, widest: Point, number: int) -> None:
        self.procedure, self.source = procedure, source.at(widest.data_settings)
        seed, inputs = derive_seed(procedure.config.schedule.seed, Stream.POOL, number), widest.input_dim
        x, self.y = self.source.draw(seed, (Stream.TRAIN,), _pool_size(widest), inputs)
        self.x_test, self.y_test = self.source.draw(seed, (Stream.TEST,), _TEST_SAMPLES, inputs)
        self.x_test, self.y, self.y_test = (each.to(procedure.device) for each in (self.x_test, self.y, self.y_test))
        self.design = procedure.design(widest, x, seed)
        # Neighbouring points mostly differ in their width or their ridge alone, and then share these two.
        self._population = functools.lru_cache(1)(self._new_population)
        self._test_features = functools.lru_cache(2)(self._new_test_features)

    def _design_of(self, point: Point) -> Design:
        """Return the design of the pool under the point's augmentation, which also serves narrower points if it can."""
        assert point.level is not None
        augmentation = check_augmentation(self.procedure.augmentation(point, point.level))
        design = replace(self.design, augmentation=augmentation)
        return design if design.serves_narrower_widths else design.narrowed(point.num_features)

    def _sharing(self, point: Point) -> Point:
        """Return the point without what makes no difference to its pool and its test features."""
        changes = {"ridge": None, "num_features": self._design_of(point).width, "features_per_sample": 1.0}
        return point.model_copy(update=changes)

    def _new_population(self, point: Point) -> Population:
        targets = Targets(self.y, intercept=self.procedure.intercept)
        return Population(self._design_of(point), targets, point.copies)

    def _new_test_features(self, condition: Condition, averaged: Point | None) -> Tensor:
        """Return the features of the corrupted test samples, as the point ``averaged`` averages them, if any does."""
        design = self.design if averaged is None else self._design_of(averaged)
        x = self.procedure.corrupted(design, self.x_test, condition, Stream.TEST)
        inputs = HeldOutInputs(x, 0 if averaged is None else averaged.test_copies)
        return inputs.features(design, (Stream.TEST,)).all().float()

    def errors(self, point: Point) -> Errors:
        """Predict a point's errors. They are NaN if the equations have no solution."""
        assert point.ridge is not None
        shared, y, metric = self._sharing(point), self.y_test, METRICS[self.source.task][ERROR]
        try:
            fits = self._population(shared).fits(point.num_features, point.samples, point.ridge)
        except NumericalError:
            return dict.fromkeys((TEST_ERROR, TRAIN_ERROR), math.nan)
        errors = {TRAIN_ERROR: fits.train_error}
        conditions = {on_clean(TEST_ERROR): Condition()} if point.condition.is_corrupted else {}
        for quantity, condition in (conditions | {TEST_ERROR: point.condition}).items():
            outputs = fits.outputs(self._test_features(condition, shared if point.averages_predictions else None))
            errors[quantity] = float(torch.as_tensor(metric.function(outputs, y.float(), y.new_ones(len(y)))).mean())
        if self.procedure.config.diagnostics.bias_variance:
            errors[BIAS] = float((outputs.mean(0) - y).square().mean()) - self.source.label_variance
            errors[VARIANCE] = float(outputs.var(0, correction=0).mean())
        return errors

    def tuned(self, point: Point) -> Point:
        """Return the point with the listed strength and ridge that have the lowest predicted error."""
        ridges = sorted(self.procedure.ridges(point, ridge_unit(self.design)), reverse=True)
        best: dict[float, tuple[float, float]] = {}  # for each strength that was tried: its error, and its ridge

        def at_best_ridge(level: float) -> float:
            last_ridge = next(reversed(best.values()))[1] if best else ridges[len(ridges) // 2]
            at_level = point.model_copy(update={"level": level})

            def error_at(ridge: float) -> float:
                return self.errors(at_level.model_copy(update={"ridge": ridge}))[TEST_ERROR]

            best[level] = _lowest(error_at, ridges, ridges.index(last_ridge), _PATIENCE)
            return best[level][0]

        levels = self.procedure.levels(point)
        _, level = _lowest(at_best_ridge, levels, 0, _PATIENCE if self.procedure.may_end_early(point) else len(levels))
        return point.model_copy(update={"level": level, "ridge": best[level][1]})


def _lowest(
    error_at: Callable[[float], float], values: Sequence[float], start: int, patience: int
) -> tuple[float, float]:
    """Walk both ways from the position ``start``, until so many values were worse. Return the best error and value."""
    best, best_position = math.inf, start
    for positions in (range(start, len(values)), range(start - 1, -1, -1)):
        for position in positions:
            if abs(position - best_position) > patience and best < math.inf:
                break
            if (error := error_at(values[position])) < best:
                best, best_position = error, position
    return best, values[best_position]


class SampledTheory:
    """The sampled theory for the points of one run on generated data."""

    def __init__(self, source: Generated, procedure: Procedure) -> None:
        self.source, self.procedure = source, procedure

    def why_not_covered(self, point: Point) -> str | None:
        """Return why not even this theory can predict a point, or ``None`` if it can."""
        if point.train_features:
            return "the theory is for frozen features"
        if point.loss != SQUARED.name:
            return f"loss={point.loss} has a theory only for one random layer and the built-in methods on a teacher"
        return "the copies of class noise depend on the training labels" if self.procedure.needs_labels(point) else None

    def _in_replicates(
        self, points: list[Point], count: Callable[[Point], int], ask: Callable[[_Replicate, Point], Answer]
    ) -> dict[Point, list[Answer]]:
        """Return for each point what ``ask`` answers in each of its first ``count`` replicates."""
        largest = max(points, key=_bytes_of_replicate)
        device, needed_bytes = self.procedure.device, _bytes_of_replicate(largest)
        advice = (
            f"the theory needs a pool of {_pool_size(largest):,} samples with {largest.num_features:,} features; lower "
            "samples_per_dim, or the number of inputs or of features"
        )
        check_memory(needed_bytes, device, advice)
        say(f"Sampling the theory for {len(points)} of the points")
        groups = group_by(
            points, lambda point: (feature_map_of(point), point.values(("input_dim", "samples", *DATA_KEYS)))
        )
        tasks = [(number, group) for group in groups.values() for number in range(max(map(count, group)))]

        @torch.no_grad()
        def answers_of(task: tuple[int, list[Point]]) -> list[tuple[int, Point, Answer]]:
            number, group = task
            group = [point for point in group if number < count(point)]
            replicate = _Replicate(
                self.source, self.procedure, max(group, key=lambda point: point.num_features), number
            )
            return [(number, point, ask(replicate, point)) for point in group]

        workers = workers_for(device, self.procedure.has_user_code, needed_bytes, len(tasks))
        with full_precision(device):
            answers = sorted(itertools.chain(*side_by_side(answers_of, tasks, workers)), key=lambda answer: answer[0])
        return {point: [answer for *_, answer in own] for point, own in group_by(answers, lambda each: each[1]).items()}

    def predicted(self, points: list[Point]) -> dict[Point, Errors]:
        """Predict the errors at each of the points, whose strengths and ridges must be numbers."""
        by_point = self._in_replicates(points, _replicates, _Replicate.errors)
        return {
            point: {
                quantity: float(np.mean([each.get(quantity, math.nan) for each in errors])) for quantity in errors[0]
            }
            for point, errors in by_point.items()
        }

    def with_best_values(self, points: list[Point]) -> dict[Point, Point]:
        """Return for each point that one with its ``tuned`` strength and ridge chosen from their lists."""
        return {point: tuned for point, (tuned,) in self._in_replicates(points, lambda _: 1, _Replicate.tuned).items()}


def sampled_theory(source: Source, procedure: Procedure) -> SampledTheory | None:
    """Return the sampled theory for a source, or ``None`` if its samples were given."""
    return SampledTheory(source, procedure) if isinstance(source, Generated) else None
