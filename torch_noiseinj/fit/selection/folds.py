"""Predictions by fits that leave out a fold of the samples."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.streams import Stream, derive_seed, numpy_stream
from torch_noiseinj.fit.averaging.held_out import CLEAN, HeldOutFeatures, HeldOutInputs
from torch_noiseinj.fit.closed_form.path import has_closed_form, solve_path, solve_sums
from torch_noiseinj.fit.closed_form.sums import Sums, gains_from_float32
from torch_noiseinj.fit.closed_form.wide import is_wide
from torch_noiseinj.fit.iterative.curvature import ObjectiveWithHessian
from torch_noiseinj.fit.iterative.lbfgs import RidgePath, objective_of
from torch_noiseinj.fit.iterative.pooled import PooledObjective, can_pool
from torch_noiseinj.fit.memory import LBFGS_KEPT_BYTES_IN_FOLDS
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.labelled import with_labels
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.leave_one_out import Predictor
from torch_noiseinj.fit.sizes import FOLDS
from torch_noiseinj.fit.solution import FitRequest
from torch_noiseinj.losses import SQUARED, Loss
from torch_noiseinj.metrics import class_index
from torch_noiseinj.samples.partitions import VALIDATION_SHARE, Units, divide

TOLERANCE = 1e-4  # of L-BFGS, which here only has to rank the candidates
_MOST_VALIDATION_ROWS = 2000  # about; more would cost time at every checkpoint, and hardly improve the choice

# Given a fold and some ridges, it returns each ridge's readout as (width + 1, outputs). The last row is the intercept.
_FoldSolver = Callable[[int, Sequence[float]], list[Tensor]]


class Folds(NamedTuple):
    """A division of the samples into ``parts``, each of which is predicted by a fit on the others.

    If the parts are ``timed``, each is predicted only from those before it, so the first is never scored.
    """

    parts: list[np.ndarray]
    timed: bool

    @classmethod
    def of(cls, units: Units, count: int | None, seed: int, classes: np.ndarray | None = None) -> "Folds":
        """Divide the samples into ``count`` scored folds, keeping each of the ``units`` whole.

        By default there are five, or as many as there are units for. With the samples' ``classes``, each fold gets its
        share of each class.
        """
        unscored = 1 if units.timed else 0  # the earliest part is only trained on
        count = count or min(FOLDS, units.size - unscored)
        return cls(divide(units, count + unscored, numpy_stream(seed, Stream.FOLDS), classes), units.timed)

    @classmethod
    def with_one_validation_part(cls, units: Units, seed: int) -> "Folds":
        """Return a part to train on, and one to compare the candidates on: a fifth of the samples, or the latest fifth.

        A very large training set is divided into more parts than five, of which the last is held out.
        """
        samples = len(units.labels)
        count = max(round(1 / VALIDATION_SHARE), samples // _MOST_VALIDATION_ROWS)
        parts = divide(units, min(count, units.size), numpy_stream(seed, Stream.FOLDS))
        if len(parts) < 2 or len(parts[-1]) < 2:
            in_several_units = "" if units.size == samples else f", in several {units.noun}"
            raise ValueError(
                "train_features=true validates on a fifth of the training samples, and so needs about 10 of them or "
                f"more{in_several_units}. A trial has {samples}; give more samples, or lower data.test_fraction"
            )
        return cls([np.sort(np.concatenate(parts[:-1])), np.sort(parts[-1])], timed=True)

    @property
    def scored(self) -> range:
        """The numbers of the parts that get predictions."""
        return range(1 if self.timed else 0, len(self.parts))

    def seen(self, fold: int) -> list[int]:
        """Return the numbers of the parts on which the fit that predicts ``fold`` is trained."""
        return [part for part in range(fold if self.timed else len(self.parts)) if part != fold]

    def training_means(self, targets: Targets) -> Tensor:
        """Return for each scored sample the ``centre`` of the targets on which its fit is trained."""
        means = torch.zeros_like(targets.y)
        members = [torch.from_numpy(part).to(means.device) for part in self.parts]
        for fold in self.scored:
            seen = targets.subset(torch.cat([members[part] for part in self.seen(fold)]))
            means[members[fold]] = seen.centre(seen.y)
        return means


def _closed_form_solver(
    design: Design, targets: Targets, copies: float, members: list[Tensor], folds: Folds, in_float32: bool
) -> _FoldSolver:
    """Return a function that solves a fold's ridge regression. ``members`` lists the samples of each part.

    The sums of each part are made once, so all folds together cost one pass over the rows.
    """
    centred, y_centre = targets.centred()
    sums_of_parts = []
    for part, samples in enumerate(members):
        subset = design.subset(samples, derive_seed(design.seed, Stream.FOLDS, part))
        sums_of_parts.append(Sums.of(subset, centred.subset(samples), copies, in_float32=in_float32))

    def solve(fold: int, ridges: Sequence[float]) -> list[Tensor]:
        sums = Sums.empty(design.width, centred)
        for part in folds.seen(fold):
            sums.merge(sums_of_parts[part])
        sums.check_precise_enough(ridges)
        solutions = solve_sums(sums, [FitRequest(design.width, copies, ridge) for ridge in ridges])
        return [torch.cat([solution.weights, (solution.intercept + y_centre)[None]]) for solution in solutions]

    return solve


def _separate_solver(
    design: Design, targets: Targets, copies: float, members: list[Tensor], folds: Folds
) -> _FoldSolver:
    """Return a function that fits each fold on its own: in the dual form, or with class noise of its own."""

    def solve(fold: int, ridges: Sequence[float]) -> list[Tensor]:
        seen = torch.cat([members[part] for part in folds.seen(fold)])
        requests = [FitRequest(design.width, copies, ridge) for ridge in ridges]
        of_fold = targets.subset(seen)
        solutions = solve_path(with_labels(design.subset(seen), of_fold, class_index(of_fold.y)), of_fold, requests)
        return [torch.cat([solution.weights, solution.intercept[None]]) for solution in solutions]

    return solve


def _lbfgs_solver(
    design: Design, targets: Targets, copies: float, members: list[Tensor], folds: Folds, loss: Loss, in_float32: bool
) -> _FoldSolver:
    """Return a function that minimises a fold's loss by L-BFGS. ``members`` lists the samples of each part.

    All folds are fitted together and share each pass over the rows. Each gives the samples it must not see weight 0.
    """
    weights_by_fold = targets.y.new_zeros(len(targets.y), len(folds.scored))
    for column, fold in zip(weights_by_fold.T, folds.scored, strict=True):
        seen = torch.cat([members[part] for part in folds.seen(fold)])
        column[seen] = targets.sample_weights[seen]
    objective: ObjectiveWithHessian | PooledObjective
    ridge_factor = 1.0
    if can_pool(design, loss):
        dtype = torch.float32 if in_float32 else torch.float64
        of_copies = replace(design, dtype=dtype) if gains_from_float32(design, copies) else design
        objective = PooledObjective(of_copies, targets, copies, weights_by_fold, dtype)
        # A fold keeps the whole fit's penalty on the summed loss, or its fewer samples would ask for too heavy a ridge.
        ridge_factor = float(targets.sample_weights.sum() / weights_by_fold.sum(0).mean())
    elif design.needs_labels:
        raise ValueError(f"class_noise can be cross-validated under loss=squared or loss=logistic, not {loss.name}")
    else:
        objective = objective_of(design, targets, copies, loss, weights_by_fold, LBFGS_KEPT_BYTES_IN_FOLDS)
    path = RidgePath(objective, TOLERANCE)

    @functools.lru_cache(1)  # each fold asks for the same ridges
    def readouts(ridges: tuple[float, ...]) -> list[Tensor]:
        minimisers = {ridge: path.at(ridge_factor * ridge) for ridge in sorted(ridges, reverse=True)}
        return [objective.uncentred(minimisers[ridge]) for ridge in ridges]

    def solve(fold: int, ridges: Sequence[float]) -> list[Tensor]:
        return [of_all_folds[:, folds.scored.index(fold)] for of_all_folds in readouts(tuple(ridges))]

    return solve


def by_folds(
    design: Design, targets: Targets, copies: float, folds: Folds, loss: Loss = SQUARED, in_float32: bool = False
) -> Predictor:
    """Return a predictor that predicts each fold by a fit on the other folds. Samples that no fold scores get 0.

    With ``in_float32``, the copies are made in float32.
    """
    design = design.in_float64()
    members = [torch.from_numpy(part).to(design.x.device) for part in folds.parts]
    if has_closed_form(design, loss) and (is_wide(design, copies) or design.needs_labels):
        solve = _separate_solver(design, targets, copies, members, folds)
    elif has_closed_form(design, loss):
        solve = _closed_form_solver(design, targets, copies, members, folds, in_float32)
    else:
        solve = _lbfgs_solver(design, targets, copies, members, folds, loss, in_float32)

    def fresh_features(fold: int, inputs: HeldOutInputs) -> HeldOutFeatures:
        return inputs.features(design, (Stream.FOLDS, fold), members[fold], keeps=True)

    kept_features = functools.lru_cache(len(members))(fresh_features)  # further ridges ask for the same averages

    def predict(ridges: Sequence[float], inputs: HeldOutInputs = CLEAN) -> Tensor:
        features_of = kept_features if inputs.is_averaged_under(design.augmentation) else fresh_features
        predictions = targets.y.new_zeros(len(targets.y), len(ridges), targets.y.shape[1])
        for fold in folds.scored:
            samples = members[fold]
            readouts = torch.stack(solve(fold, ridges), 1)  # (width + 1, ridges, outputs)
            weights, intercepts = readouts[:-1], readouts[-1]
            outputs = features_of(fold, inputs).times(weights.flatten(1))
            predictions[samples] = outputs.view(len(samples), *intercepts.shape) + intercepts
        return predictions.transpose(0, 1)

    return predict
