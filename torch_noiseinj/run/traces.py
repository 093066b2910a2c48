"""The curves that a trial records beside a point's scores: of training, of learning, and of the outputs' density."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from torch_noiseinj.config.points import SWEPT_KEYS, Point, default_value
from torch_noiseinj.config.quantities import ERROR, TRAINING_CURVES
from torch_noiseinj.config.run import Diagnostics
from torch_noiseinj.data import Source, Split
from torch_noiseinj.diagnostics import equivalence
from torch_noiseinj.diagnostics.learning_curves import learning_curves
from torch_noiseinj.diagnostics.sgd_curves import sgd_curves
from torch_noiseinj.diagnostics.trace import Trace
from torch_noiseinj.features import feature_settings
from torch_noiseinj.fit.averaging.held_out import HeldOut
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.sgd import SGDSolver
from torch_noiseinj.fit.solution import TrainingHistory
from torch_noiseinj.fit.solver import Fit
from torch_noiseinj.losses import SQUARED
from torch_noiseinj.metrics import METRICS
from torch_noiseinj.run.procedure import Procedure, width_of

EQUIVALENCE_SAMPLES = 20_000  # fresh inputs on which the density of a model's outputs is measured


def draws_curves(source: Source, diagnostics: Diagnostics) -> bool:
    """Whether a run on this data has learning curves."""
    return diagnostics.learning_curves and "learning_curves" in source.keys and not source.is_wide


def has_curves(point: Point, procedure: Procedure) -> bool:
    """Whether the curves of learning and of SGD can be made for a point.

    The curves need the squared loss, and predictions from clean inputs. They come from fits of their own, which know
    only the feature map and the keys that the theory covers. So every other swept key must have its default.
    """
    without_theory = {name for name, key in SWEPT_KEYS.items() if not key.theory_applies} - feature_settings()
    has_defaults = all(getattr(point, name) == default_value(name) for name in without_theory)
    is_plain_fit = point.loss == SQUARED.name and not point.averages_predictions and not procedure.needs_labels(point)
    return has_defaults and is_plain_fit


def _training_curves(history: TrainingHistory) -> dict[str, Trace]:
    """Return the curves of a candidate whose features trained, as far as they are finite. They have no prediction."""
    curves = history.train_errors, history.validation_losses, history.validation_scores
    return {
        f"training_{quantity}": Trace(x=list(history.steps), measured=values, predicted=[])
        for quantity, values in zip(TRAINING_CURVES, curves, strict=True)
        if all(map(math.isfinite, values))
    }


def _ridge_for_curves(fit: Fit) -> float:
    """Return the ridge of a fit's learning curves, whose own fits are not calibrated.

    A calibrated classifier may have so heavy a ridge that its outputs are nearly constant. Its curves take the listed
    ridge with the lowest held-out loss instead.
    """
    if fit.selection is None or fit.calibration is None:
        return fit.ridge
    return fit.spec.ridges[int(np.nanargmin(fit.selection.losses[fit.selection.row].mean(1)))]


@dataclass(frozen=True)
class Tracer:
    """Records the curves of those points of one trial that share a feature map."""

    design: Design
    split: Split
    procedure: Procedure
    with_learning_curves: frozenset[Point]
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
        sgd_options = solver.options if isinstance(solver, SGDSolver) and has_curves(point, self.procedure) else None
        if sgd_options is None and point not in self.with_learning_curves and not self.checks_equivalence:
            return {}
        design = fit.design_from(self.design.subset(training_rows))
        design = design.narrowed(width_of(point, design))
        y = self.split.y[training_rows]
        distance = None
        traces: dict[str, Trace] = {}
        if sgd_options is not None:
            error = METRICS[self.procedure.metric.task][ERROR]
            traces |= sgd_curves(design, y, point.copies, fit, sgd_options, test, error)
        if point in self.with_learning_curves:
            traces |= self._learning_curves_of(point, fit, design, y, test)
        if self.checks_equivalence and self.split.direction is not None:  # the teacher's direction
            weights = fit.solution.weights[:, 0].double()
            check = equivalence.compare(design, weights, self.split.direction, EQUIVALENCE_SAMPLES)
            traces["density"] = Trace(
                x=list(check.centres), measured=list(check.density), predicted=list(check.gaussian_density)
            )
            distance = check.distance
        return {"traces": traces, "distance": distance}

    def _learning_curves_of(self, point: Point, fit: Fit, design: Design, y: Tensor, test: HeldOut) -> dict[str, Trace]:
        """Return a point's learning curves. Methods that were tuned to strength 0 share those of plain ridge."""
        augmented_point = point if design.is_augmented else None  # so all points without augmentation share a key
        ridge = _ridge_for_curves(fit)
        key = point.condition, len(y), design.width, ridge, augmented_point
        if key not in self._learning_curves:
            copies = design.distinct_copies(point.copies)
            counts_classes = self.procedure.metric.task == "classification"
            self._learning_curves[key] = learning_curves(design, y, test, copies, ridge, counts_classes)
        return self._learning_curves[key]
