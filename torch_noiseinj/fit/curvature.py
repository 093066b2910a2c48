"""Estimates of an objective's Hessian, from which L-BFGS starts. They decide its speed, and not its result."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_noiseinj._util.products import add_gram
from torch_noiseinj.fit.objective import Objective, summed
from torch_noiseinj.fit.solvers import factorise

FULL_SIZE = 6144  # the most rows of a Hessian; beyond them, as for sparse inputs, it is only a diagonal
_NEGLIGIBLE = 0.01  # of the mean curvature; samples that are classified surely add little, but cost as much
_FLOOR = 1e-9  # of a loss's curvature; it gives a step where there is none
_ROUNDING = 1e-11  # of the diagonal; more than centring or factorising takes away

Inverse = Callable[[Tensor], Tensor]


def is_full(objective: Objective) -> bool:
    return objective.width <= FULL_SIZE and not objective.blocks.design.x.is_sparse


def can_join(objective: Objective) -> bool:
    outputs = objective.y.shape[1]
    return objective.loss.classifies and is_full(objective) and 1 < outputs <= FULL_SIZE / objective.width


def _solver(lower: Tensor, ridges: Tensor | float) -> Inverse:
    factor = lower.clone()
    factor.diagonal().add_(ridges)
    factorise(factor, 1e-300)

    def solve(values: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, values, upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True)

    return solve


class Shared(NamedTuple):
    """One matrix for all problems and outputs. For one of each and finitely many copies, it is nearly the Hessian.

    Centring the features parts the intercept from the rest.
    """

    spread: Tensor  # the lower triangle of (width, width), or only the diagonal
    centre: Tensor  # (width,)
    total: Tensor | None  # of the intercept, if there is one

    @classmethod
    def of(cls, objective: Objective, weights: Tensor) -> Self:
        full = is_full(objective)
        spread = weights.new_zeros((objective.width,) * (1 + full))
        diagonal = spread.diagonal() if full else spread
        first, total = weights.new_zeros(objective.width), weights.new_zeros(())
        for block in objective.blocks:
            rows, bends = block.rows.values, objective.bends(block, weights).mean(-1) + _FLOOR
            masses = (objective.shares[block.samples] * bends).mean(1, keepdim=True)
            if full:
                masses = torch.where(masses > _NEGLIGIBLE * masses.mean(), masses, 0)
                matter = masses[:, 0] > 0
                add_gram(spread, rows[matter].mul_(masses[matter].sqrt()))
            else:
                spread += (rows.square().t() @ masses)[:, 0]
            first += block.rows.back(masses)[:, 0]
            total += masses.sum()
            if block.variances is not None:
                variances = summed(block.variances, masses)[:, 0]
                diagonal += variances if block.mixing is None else variances @ block.mixing.square()
        diagonal *= 1 + _ROUNDING
        if not objective.intercept:
            return cls(spread, torch.zeros_like(first), None)
        centre = first / total
        if full:
            spread.addr_(first, centre, alpha=-1)
        else:
            spread -= first * centre
        return cls(spread, centre, total)

    @property
    def diagonal(self) -> Tensor:
        return self.spread.diagonal() if self.spread.ndim == 2 else self.spread

    def inverse(self, ridge: float) -> Inverse:
        shift = ridge or _ROUNDING * float(self.diagonal.mean()) or 1.0
        solve = _solver(self.spread, shift) if self.spread.ndim == 2 else lambda x: x / (self.spread + shift)[:, None]

        def apply(gradient: Tensor) -> Tensor:
            flat = gradient.flatten(1)
            step = solve(torch.addr(flat[:-1], self.centre, flat[-1], alpha=-1))
            last = flat[-1] if self.total is None else flat[-1] / self.total - self.centre @ step
            return torch.cat([step, last[None]]).view_as(gradient)

        return apply


class Joint(NamedTuple):
    """The softmax's own Hessian, over the weights of all classes, at the mean of the problems."""

    lower: Tensor  # its rows go by class, and within a class by weight
    classes: int

    @classmethod
    def of(cls, objective: Objective, weights: Tensor) -> Self:
        size, _, classes = weights.shape
        lower = weights.new_zeros(classes * size, classes * size)
        own = weights.new_zeros(classes, size, size)
        for block in objective.blocks:
            rows = torch.nn.functional.pad(block.rows.values, (0, 1), value=float(objective.intercept))
            rows *= objective.shares[block.samples].mean(1, keepdim=True).sqrt()
            chances = objective.outputs(block, weights).mean(1).softmax(-1)
            add_gram(lower, (chances[:, :, None] * rows[:, None]).flatten(1))
            for gram, chance in zip(own, chances.T, strict=True):
                add_gram(gram, rows * (chance * (1 - chance) + _FLOOR**2).sqrt()[:, None])
        pairs = lower.neg_().view(classes, size, classes, size)
        pairs.diagonal(0, 0, 2).copy_(own.permute(1, 2, 0))
        # Moving all classes alike changes no loss, and no gradient points that way. Any curvature will do there.
        pairs.diagonal(0, 1, 3).add_(own.diagonal(0, 1, 2).amin(0) / classes)
        lower.diagonal().mul_(1 + _ROUNDING)
        return cls(lower, classes)

    @property
    def diagonal(self) -> Tensor:
        return self.lower.diagonal()

    def inverse(self, ridge: float) -> Inverse:
        ridges = torch.full_like(self.diagonal, ridge).view(self.classes, -1)
        ridges[:, -1] = 0
        solve = _solver(self.lower, ridges.flatten())

        def apply(gradient: Tensor) -> Tensor:
            step = solve(gradient.permute(2, 0, 1).flatten(0, 1)).reshape(self.classes, len(gradient), -1)
            return (step - step.mean(0)).permute(1, 2, 0)

        return apply
