"""Predictions by fits that leave out a fold of the samples."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.streams import Stream, derive_seed, numpy_stream
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.gram import Sums
from torch_noiseinj.fit.lbfgs import RidgePath, objective_of
from torch_noiseinj.fit.leave_one_out import Predictor
from torch_noiseinj.fit.path import solve_sums
from torch_noiseinj.fit.scoring import outputs_of
from torch_noiseinj.fit.solve import has_closed_form
from torch_noiseinj.fit.solvers import Request
from torch_noiseinj.losses import SQUARED, Loss
from torch_noiseinj.samples.partitions import Units, divide
from torch_noiseinj.samples.sparse import take

FOLDS = 5
# For L-BFGS, which here passes over the rows hundreds of times, and only has to rank the candidates:
KEPT_BYTES = 2**31
TOLERANCE = 1e-5

_Solver = Callable[[int, Sequence[float]], list[Tensor]]  # for a fold, each ridge's weights above their intercept


class Folds(NamedTuple):
    """Parts of the samples. In time order each is predicted from those before it, so the first is never scored."""

    parts: list[np.ndarray]
    timed: bool

    @classmethod
    def of(cls, units: Units, count: int, seed: int) -> "Folds":
        return cls(divide(units, count + units.timed, numpy_stream(seed, Stream.FOLDS)), units.timed)

    @property
    def scored(self) -> range:
        return range(int(self.timed), len(self.parts))

    def seen(self, fold: int) -> list[int]:
        """The parts that the fit for ``fold`` learns from."""
        return [part for part in range(fold if self.timed else len(self.parts)) if part != fold]


def _by_sums(
    design: Design, targets: Targets, copies: float, members: list[Tensor], folds: Folds, rough: bool
) -> _Solver:
    """The sums of a part are made once, so all folds together cost one pass over the rows."""
    centred, centre = targets.centred()
    sums = []
    for part, index in enumerate(members):
        own = replace(design, x=design.x[index], seed=derive_seed(design.seed, Stream.FOLDS, part))
        sums.append((Sums.rough if rough else Sums.of)(own, centred.select(index), copies))

    def solve(fold: int, ridges: Sequence[float]) -> list[Tensor]:
        total, requests = Sums.empty(design.width, centred), [Request(design.width, copies, ridge) for ridge in ridges]
        for part in folds.seen(fold):
            total.merge(sums[part])
        total.check_ridges(ridges)
        found = solve_sums(total, requests)
        return [torch.cat([found[each].weights, (found[each].intercept + centre)[None]]) for each in requests]

    return solve


def _by_lbfgs(
    design: Design, targets: Targets, copies: float, members: list[Tensor], folds: Folds, loss: Loss
) -> _Solver:
    """The folds share each pass over the rows, and give no weight to those that they may not see."""
    masses = targets.y.new_zeros(len(targets.y), len(folds.scored))
    for column, fold in zip(masses.T, folds.scored, strict=True):
        index = torch.cat([members[part] for part in folds.seen(fold)])
        column[index] = targets.masses[index]
    path = RidgePath(objective_of(design, targets, copies, loss, masses, KEPT_BYTES), TOLERANCE)

    def solve(fold: int, ridges: Sequence[float]) -> list[Tensor]:
        found = {ridge: path.at(ridge) for ridge in sorted(ridges, reverse=True)}
        return [path.objective.uncentred(found[ridge])[:, folds.scored.index(fold)] for ridge in ridges]

    return solve


def by_folds(
    design: Design, targets: Targets, copies: float, folds: Folds, loss: Loss = SQUARED, rough: bool = False
) -> Predictor:
    """A sample that is never scored is predicted as 0."""
    design = design.in_float64()
    members = [torch.from_numpy(part).to(design.x.device) for part in folds.parts]
    if has_closed_form(design, loss):
        solve = _by_sums(design, targets, copies, members, folds, rough)
    else:
        solve = _by_lbfgs(design, targets, copies, members, folds, loss)

    def predict(ridges: Sequence[float], x: Tensor | None = None) -> Tensor:
        result = targets.y.new_zeros(len(targets.y), len(ridges), targets.y.shape[1])
        for fold in folds.scored:
            weights, rows = torch.stack(solve(fold, ridges), 1), members[fold]
            outputs = outputs_of(design, take(design.x if x is None else x, rows), weights[:-1].flatten(1))
            result[rows] = outputs.view(len(rows), *weights.shape[1:]) + weights[-1]
        return result.transpose(0, 1)

    return predict
