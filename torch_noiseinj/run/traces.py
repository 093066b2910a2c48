"""The curves that a trial records beside a point's scores: of training, of learning, and of the outputs' density."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch_noiseinj.config.points import Point
from torch_noiseinj.config.quantities import ERROR, TRAINING_CURVES
from torch_noiseinj.config.run import Diagnostics
from torch_noiseinj.data import Source, Split
from torch_noiseinj.diagnostics import equivalence
from torch_noiseinj.diagnostics.learning_curves import LearningCurves
from torch_noiseinj.diagnostics.sgd_curves import sgd_curves
from torch_noiseinj.diagnostics.trace import Trace
from torch_noiseinj.fit.averaging.held_out import HeldOut
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.sgd import SGDSolver
from torch_noiseinj.fit.solution import TrainingHistory
from torch_noiseinj.fit.solver import Fit
from torch_noiseinj.losses import LOSSES, SQUARED
from torch_noiseinj.metrics import METRICS
from torch_noiseinj.run.procedure import Procedure, width_of

EQUIVALENCE_SAMPLES = 20_000  # fresh inputs on which the density of a model's outputs is measured
_MOST_PREDICTED_WIDTH = 1000  # the most features for which a learning curve has the theory's values


def has_learning_curves(point: Point, source: Source, diagnostics: Diagnostics) -> bool:
    """Whether a point gets learning curves. Trained features would need a search at every size, and get none."""
    return diagnostics.learning_curves and "learning_curves" in source.keys and not point.train_features


def _has_predicted_curves(point: Point, design: Design) -> bool:
    """Whether the theory can follow a point's fit, along the steps of SGD or with fewer samples."""
    return point.loss == SQUARED.name and not point.averages_predictions and not design.needs_labels


def _training_curves(history: TrainingHistory) -> dict[str, Trace]:
    """Return the curves of a candidate whose features trained, as far as they are finite. They have no prediction."""
    curves = history.train_errors, history.validation_losses, history.validation_scores
    return {
        f"training_{quantity}": Trace(x=list(history.steps), measured=values, predicted=[])
        for quantity, values in zip(TRAINING_CURVES, curves, strict=True)
        if all(map(math.isfinite, values))
    }


@dataclass(frozen=True)
class Tracer:
    """Records the curves of those points of one trial that share a feature map."""

    design: Design
    split: Split
    procedure: Procedure
    with_learning_curves: frozenset[Point]
    predicts_learning: bool
    checks_equivalence: bool
    _learning_curves: dict[Hashable, dict[str, Trace]] = field(default_factory=dict)

    def fields(self, point: Point, fit: Fit, training_rows: slice, test: HeldOut) -> dict[str, Any]:
        """Return the fields ``traces`` and ``distance`` of a fitted point's measurement, or nothing if none are wanted.

        The traces are curves by their names: of trained features, or else of SGD, of learning and of the outputs'
        density. ``distance`` is the Kolmogorov distance of the outputs from Gaussian ones, for ``equivalence=true``.
        ``training_rows`` selects the samples that the point was fitted on.
        """
        if fit.history is not None:
            return {"traces": _training_curves(fit.history)}
        solver = self.procedure.solver_of(point)
        sgd_options = solver.options if isinstance(solver, SGDSolver) else None
        if sgd_options is None and point not in self.with_learning_curves and not self.checks_equivalence:
            return {}
        design = fit.design_from(self.design.subset(training_rows))
        design = design.narrowed(width_of(point, design))
        y = self.split.y[training_rows]
        distance = None
        traces: dict[str, Trace] = {}
        if sgd_options is not None and _has_predicted_curves(point, design):
            error = METRICS[self.procedure.metric.task][ERROR]
            traces |= sgd_curves(design, y, point.copies, fit, sgd_options, test, error)
        if point in self.with_learning_curves:
            traces |= self._learning_curves_of(point, fit, design, training_rows, test)
        if self.checks_equivalence and self.split.direction is not None:  # the teacher's direction
            weights = fit.solution.weights[:, 0].double()
            check = equivalence.compare(design, weights, self.split.direction, EQUIVALENCE_SAMPLES)
            traces["density"] = Trace(
                x=list(check.centres), measured=list(check.density), predicted=list(check.gaussian_density)
            )
            distance = check.distance
        return {"traces": traces, "distance": distance}

    def _learning_curves_of(
        self, point: Point, fit: Fit, design: Design, rows: slice, test: HeldOut
    ) -> dict[str, Trace]:
        """Return a point's learning curves. Methods that were tuned to strength 0 share those of plain ridge."""
        augmented_point = point if design.is_augmented else None  # so all points without augmentation share a key
        y, units = self.split.y[rows], None if self.split.units is None else self.split.units.select(rows)
        key = point.condition, len(y), design.width, fit.ridge, point.loss, point.tuned, augmented_point
        if key not in self._learning_curves:
            procedure, loss = self.procedure, LOSSES[point.loss]
            curves = LearningCurves(
                design, y, units, fit, loss, procedure.metric, test, procedure.weights, point.ridge_tuned
            )
            # The theory knows independent samples of equal weight, and takes a few squares of the width in memory.
            is_plain = units is None or units.are_repeats
            is_plain &= procedure.weights(y) is None and not point.condition.is_corrupted
            is_small = design.has_dense_rows and design.width <= _MOST_PREDICTED_WIDTH and not design.features.is_costly
            predicts = self.predicts_learning and is_plain and is_small and _has_predicted_curves(point, design)
            self._learning_curves[key] = curves.traces(point.samples, predicts)
        return self._learning_curves[key]
