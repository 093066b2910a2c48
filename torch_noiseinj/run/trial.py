"""One trial: split → features of copies → select → fit → score. Its points share the split and the features."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.streams import Stream
from torch_noiseinj._util.tensors import as_tensor, check_finite
from torch_noiseinj.augment import check_augmentation
from torch_noiseinj.config.points import MODEL_KEYS, Condition, Point
from torch_noiseinj.config.quantities import CONSTANT, ERROR, PREDICTED, TRAIN_ERROR, on_clean, quantity_of
from torch_noiseinj.config.run import Diagnostics
from torch_noiseinj.data import Size, Source, Split
from torch_noiseinj.diagnostics import equivalence
from torch_noiseinj.diagnostics.baselines import BASELINES, BaselineData, logits_of
from torch_noiseinj.diagnostics.learning_curves import learning_curves
from torch_noiseinj.diagnostics.sgd_curves import sgd_curves
from torch_noiseinj.diagnostics.trace import Trace
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.features import FEATURE_MAPS
from torch_noiseinj.fit import Design, Fit, HeldOut, SGDSolver, is_approximate
from torch_noiseinj.losses import LOSSES, SQUARED
from torch_noiseinj.metrics import METRICS
from torch_noiseinj.run.procedure import Procedure, width_of
from torch_noiseinj.run.scorer import Scorer, defined
from torch_noiseinj.samples.sparse import take
from torch_noiseinj.store.records import APPROXIMATE, Candidate, Measurement

EQUIVALENCE_SAMPLES = 20_000
_Curves = dict[Hashable, dict[str, Trace]]


def _feature_map_of(point: Point) -> tuple[Any, ...]:
    """Points with the same value can share one feature map."""
    kind = FEATURE_MAPS[point.features]
    return point.features, *point.values(kind.settings), None if kind.nests() else point.num_features


def _on_device(split: Split, device: torch.device) -> Split:
    """Inputs in float32 stay so, since images are large."""

    def moved(name: str) -> Tensor:
        values = getattr(split, name)
        if getattr(values, "is_sparse", False):
            return values.to(device)
        is_single = name.startswith("x") and getattr(values, "dtype", None) == torch.float32
        return check_finite(name, values.to(device)) if is_single else as_tensor(name, values, device)

    x, y, x_test, y_test = map(moved, Split._fields[:4])
    if not (x.ndim == 2 and x.shape[1:] == x_test.shape[1:] and len(x) == len(y) and len(x_test) == len(y_test)):
        shapes = ", ".join(str(tuple(part.shape)) for part in (x, y, x_test, y_test))
        raise ValueError(
            f"a split needs inputs as (samples, inputs) and a target for each, but has the shapes {shapes}"
        )
    direction = None if split.direction is None else split.direction.to(device)
    y, y_test = y.reshape(len(x), -1), y_test.reshape(len(x_test), -1)
    return split._replace(x=x, y=y, x_test=x_test, y_test=y_test, direction=direction)


@dataclass(frozen=True)
class Trials:
    """Measures any of a run's points in any of its trials. A result does not depend on which others are asked for."""

    source: Source
    procedure: Procedure
    sizes: dict[int, Size]  # the largest for each input_dim; smaller ones take its leading samples
    with_curves: frozenset[Point]
    curve_trials: int | None  # how many of the first trials have curves; None: all
    equivalence: bool
    with_baselines: dict[Condition, Point]  # with a point that has the condition

    @classmethod
    def of(cls, source: Source, procedure: Procedure, diagnostics: Diagnostics, points: list[Point]) -> "Trials":
        sizes = sorted(Size(point.input_dim, point.samples, point.samples_per_dim) for point in points)
        last = {(point.method, point.condition): point for point in points if point.loss == SQUARED.name}
        wanted = diagnostics.learning_curves and "learning_curves" in source.keys and not source.is_wide
        with_curves = frozenset(last.values() if wanted else ())
        has_baselines = diagnostics.baselines and "baselines" in source.keys
        baselines = {point.condition: point for point in points if has_baselines}
        largest = {size.inputs: size for size in sizes}
        return cls(
            source, procedure, largest, with_curves, diagnostics.curve_trials, diagnostics.equivalence, baselines
        )

    def numbered(self, index: int) -> "Trials":
        """As they are for the trial of that number."""
        has_curves = self.curve_trials is None or index < self.curve_trials
        return self if has_curves else replace(self, with_curves=frozenset())

    def is_done(self, point: Point, measurement: Measurement | None) -> bool:
        if measurement is None or quantity_of(self.procedure.metric.name) not in measurement.scores:
            return False
        return point not in self.with_curves or "samples" in measurement.traces

    def measure(self, points: list[Point], seed: int) -> dict[Point, Measurement]:
        found: dict[Point, Measurement] = {}
        for inputs, sharing in group_by(points, lambda point: point.input_dim).items():
            split = _on_device(self.source.split(seed, self.sizes[inputs]), self.procedure.device)
            for group in group_by(sharing, _feature_map_of).values():
                found |= self._measure_features(group, split, seed)
        return found

    def baselines(self, seed: int) -> dict[str, dict[str, float]]:
        """Fitted once, on clean inputs, and scored under each condition. Text, words and IDs get the constant."""
        split = _on_device(self.source.split(seed, max(self.sizes.values())), CPU)
        if self.source.is_wide:
            split = split._replace(x=split.y * 0, x_test=split.y_test * 0)
        x, y, weights = split.x.numpy(), split.y.numpy(), self.procedure.weights(split.y)
        given = np.ones(len(y)) if weights is None else weights.numpy()
        designs = {
            condition: self.procedure.design(point, split.x[:1], seed)
            for condition, point in self.with_baselines.items()
        }
        tests = [self._test(design, split, condition).x.cpu() for condition, design in designs.items()]
        problem = BaselineData(x, y, given, torch.cat(tests).numpy(), self.source.task, seed, split.units)
        has_numbers = all(design.form is None or design.form.is_continuous for design in designs.values())
        found, scorer = {}, Scorer(split, self.source.task)
        for name in BASELINES if has_numbers and not self.source.is_wide else [CONSTANT]:
            outputs = torch.from_numpy(BASELINES[name](problem)).double().chunk(len(tests))
            for condition, own in zip(designs, outputs, strict=True):
                found[condition.key(name)] = scorer.scores(own, logits_of(name, own))
        return found

    def _test(self, design: Design, split: Split, condition: Condition) -> HeldOut:
        x = split.x_test.to(design.x.device)
        return HeldOut(self.procedure.corrupted(design, x, condition, Stream.TEST), split.y_test)

    def _training_rows(self, point: Point) -> slice:
        """The largest size takes all rows, whose number varies with the groups that a trial draws."""
        return slice(None if point.samples == self.sizes[point.input_dim].samples else point.samples)

    def _measure_features(self, points: list[Point], split: Split, seed: int) -> dict[Point, Measurement]:
        """The points that share a feature map. All are scored in one pass over the test part."""
        design = self.procedure.design(max(points, key=lambda point: point.num_features), split.x, seed)
        fits: dict[Point, Fit] = {}
        for group in group_by(points, lambda p: (p.samples, p.formulation, *p.values(MODEL_KEYS))).values():
            rows = self._training_rows(group[0])
            units = None if split.units is None else split.units.select(rows)
            trained = self.procedure.train(replace(design, x=take(design.x, rows)), split.y[rows], group, units)
            fits.update(zip(group, trained, strict=True))

        scored = (
            design.in_float64() if isinstance(self.procedure.solver, SGDSolver) else design
        )  # like the curves of SGD
        scorer = Scorer(split, self.source.task)

        def scores_on(test: HeldOut, points: list[Point]) -> dict[Point, dict[str, float]]:
            solutions = [fits[point].solution for point in points]
            outputs = test.outputs(scored, [each.weights for each in solutions])
            found = {}
            for point, solution, own in zip(points, solutions, outputs, strict=True):
                own = LOSSES[point.loss].comparable(own + solution.intercept)
                found[point] = scorer.scores(own, own if LOSSES[point.loss].classifies else None)
            return found

        clean, found = scores_on(HeldOut(split.x_test, split.y_test), list(fits)), {}
        curves: _Curves = {}
        for condition, group in group_by(fits, lambda point: point.condition).items():
            test = self._test(design, split, condition)
            own = scores_on(test, group) if condition.is_corrupted else clean
            for point in group:
                fit = fits[point]
                scores = defined({TRAIN_ERROR: fit.solution.train_error}) | own[point]
                if condition.is_corrupted:
                    scores |= {on_clean(quantity): score for quantity, score in clean[point].items()}
                if lacking := {*PREDICTED, quantity_of(self.procedure.metric.name)} - scores.keys():
                    raise NumericalError(f"{min(lacking)} is undefined or overflows for {point.method} on this data")
                fields = self._selection_fields(point, fit) | self._diagnose(point, fit, design, split, test, curves)
                found[point] = Measurement(scores=scores, solver=self._solver(point, fit), **fields)
        return {point: found[point] for point in fits}

    def _solver(self, point: Point, fit: Fit) -> str:
        is_limit = point.copies == math.inf and not self.procedure.solver.draws_copies
        is_rough = is_limit and is_approximate(LOSSES[point.loss], check_augmentation(fit.augmentation))
        return APPROXIMATE if is_rough else fit.solution.solver

    def _selection_fields(self, point: Point, fit: Fit) -> dict[str, Any]:
        if (chosen := fit.selection) is None:
            return {}
        levels = self.procedure.levels(point)
        tried = [
            Candidate(level=levels[row], estimate=score, estimate_blocks=blocks)
            for row, (score, blocks) in chosen.nested_by_row.items()
            if all(map(math.isfinite, (score, *blocks)))
        ]
        score, blocks = chosen.nested
        if not math.isfinite(score):
            metric = self.procedure.metric.name
            raise NumericalError(f"metric={metric} is undefined or overflows in the cross-validation of {point.method}")
        estimates = {"estimate": score, "estimate_blocks": blocks, "scheme": chosen.scheme}
        estimates["candidates"] = tried if len(levels) > 1 else []
        return {"level": self.procedure.level_of(point, fit), "ridge": fit.ridge} | estimates

    def _diagnose(
        self, point: Point, fit: Fit, design: Design, split: Split, test: HeldOut, curves: _Curves
    ) -> dict[str, Any]:
        """``curves`` keeps those of plain ridge, which every method that was tuned to strength 0 has too."""
        solver = self.procedure.solver  # SGD's curves are predicted for the squared loss
        descent = solver.options if isinstance(solver, SGDSolver) and point.loss == SQUARED.name else None
        if descent is None and point not in self.with_curves and not self.equivalence:
            return {}
        rows = self._training_rows(point)
        design = replace(design, x=design.x[rows], augmentation=check_augmentation(fit.augmentation))
        design, y = design.narrowed(width_of(point, design)), split.y[rows]
        distance = None
        traces: dict[str, Trace] = {}
        if descent is not None:
            traces |= sgd_curves(design, y, point.copies, fit, descent, test, METRICS[self.source.task][ERROR])
        if point in self.with_curves:
            counts_classes = self.source.task == "classification"
            key = point.condition, len(y), design.width, fit.ridge, design.random and point
            if key not in curves:
                copies = point.copies if design.random else 1
                curves[key] = learning_curves(design, y, test, copies, fit.ridge, counts_classes)
            traces |= curves[key]
        if self.equivalence and split.direction is not None:
            check = equivalence.compare(
                design, fit.solution.weights[:, 0].double(), split.direction, EQUIVALENCE_SAMPLES
            )
            traces["density"] = Trace(
                x=list(check.centres), measured=list(check.density), predicted=list(check.gaussian_density)
            )
            distance = check.distance
        return {"traces": traces, "distance": distance}
