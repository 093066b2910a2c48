"""Leave-one-sample-out predictions, for a whole ridge path from one eigendecomposition.

Leaving out one row would keep that sample's other copies in the training set. Here a sample's label leaves with all
of its copies X_i, and the sample is scored on its clean features. With A = XᵀX + nℓλI and residuals e_i, exactly

    w_without_i = w - A⁻¹X_iᵀ (I - X_i A⁻¹ X_iᵀ)⁻¹ e_i.

The objective is least squares on each sample's mean features, plus a penalty from the scatter of its copies, which
holds no label. The rank-one form leaves out the mean alone and keeps the scatter, so that X_i is a single row. A
sample that repeats leaves with its repeats, and X_i then has the mean of each of them.

The penalty nℓλ stays as it is, so both equal a refit on n - 1 samples with ridge λ·n/(n - 1).
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.products import product, symmetrised
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.base import has_law
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.draws import BLOCK
from torch_noiseinj.fit.gram import Sums
from torch_noiseinj.fit.solvers import LAST_RESORT_BOUND
from torch_noiseinj.samples.partitions import Units

FORMS = ("auto", "rank_one", "exact")
MOST_COPIES = 128  # the exact form solves a system of this size for each sample and ridge
MOST_REPEATS = 128  # the rank-one form solves a system of this size for each repeated sample and ridge
MOST_ROWS = 20_000  # above this, folds estimate as well, and need not hold every sample's features
# With fewer samples, the rank-one form can be too hopeful by 5% or more at a ridge far below the best one. At the best
# ridge it is not, so this matters only where the ridge is fixed.
FEW_SAMPLES = 300
_CACHED = 2**18  # entries of the rows that are reused for every ridge


class Predictor(Protocol):
    def __call__(self, ridges: Sequence[float], x: Tensor | None = None) -> Tensor:
        """Each sample's prediction by a fit without it, as (ridges, samples, outputs).

        With ``x``, the samples are predicted from those inputs, such as corrupted ones.
        """


class _Eigenbasis:
    """The normal equations in the basis where every ridge makes them diagonal."""

    def __init__(self, sums: Sums) -> None:
        equations = sums.normal_equations(len(sums.gram))
        self._values, vectors = torch.linalg.eigh(symmetrised(equations.gram))
        self._vectors = vectors.contiguous()
        self._centre = equations.x_mean @ self._vectors
        self._least_ridge = equations.noise / LAST_RESORT_BOUND - float(self._values[0])
        self.rhs = self._vectors.T @ equations.rhs
        self.constant = float(sums.intercept)  # the intercept is one more feature, orthogonal to the centred ones

    def rotated(self, rows: Tensor) -> Tensor:
        return product(rows, self._vectors).sub_(self._centre)

    def inverses(self, ridges: Sequence[float]) -> Tensor:
        """The diagonal of A⁻¹, as (ridges, width)."""
        if min(ridges) <= self._least_ridge:
            raise NumericalError(
                f"ridge={min(ridges):g} is too small to leave one sample out here; raise it, or set tuning.folds=5"
            )
        return 1 / (self._values + self._values.new_tensor(ridges)[:, None])


def _repeated_rows(repeats: Units | None, device: torch.device) -> list[Tensor]:
    """For each number of rows that a repeated sample has, the rows of those samples, as (samples, rows)."""
    if repeats is None:
        return []
    order = np.argsort(repeats.labels, kind="stable")
    counts = repeats.row_counts[repeats.labels[order]]
    return [torch.from_numpy(order[counts == n].reshape(-1, n)).to(device) for n in np.unique(counts[counts > 1])]


def rank_one(
    design: Design, targets: Targets, copies: float, rough: bool = False, repeats: Units | None = None
) -> Predictor:
    """With ``rough``, the copies are made in float32. The rows of each unit of ``repeats`` are left out together."""
    design, (targets, shift) = design.in_float64(), targets.centred()
    means = targets.y.new_zeros(len(design.x), design.width)
    sums = (Sums.rough if rough else Sums.of)(design, targets, copies, means=means)
    basis = _Eigenbasis(sums)
    means = basis.rotated(means)
    shares = targets.masses / targets.masses.sum()
    repeated_rows = _repeated_rows(repeats, means.device)

    def joint_corrections(rows: Tensor, clean: Tensor, residuals: Tensor, inverse: Tensor) -> Tensor:
        """How far the outputs at ``rows``, as (samples, repeats), move when each sample leaves with its repeats."""
        left_out = means[rows]
        scaled = (left_out * inverse).mT
        own, cross = (shares[rows][:, None] * (each @ scaled + basis.constant) for each in (left_out, clean[rows]))
        identity = torch.eye(rows.shape[1], dtype=own.dtype, device=own.device)
        return cross @ torch.linalg.solve_ex(identity - own, residuals[rows]).result

    @functools.lru_cache(1)
    def features(x: Tensor | None) -> Tensor:
        if x is None and not design.random:
            return means
        return basis.rotated(design.clean(design.x if x is None else x))

    def predict(ridges: Sequence[float], x: Tensor | None = None) -> Tensor:
        sums.check_ridges(ridges)
        inverses, clean = basis.inverses(ridges).T, features(x)
        weights = (inverses[:, :, None] * basis.rhs[:, None]).flatten(1)
        fitted, outputs = (product(rows, weights).view(len(rows), len(ridges), -1) for rows in (means, clean))
        own, cross = (shares[:, None] * (product(rows * means, inverses) + basis.constant) for rows in (means, clean))
        residuals = targets.y[:, None] - fitted
        corrections = (cross / (1 - own))[..., None] * residuals
        for rows, (ridge, inverse) in itertools.product(repeated_rows, enumerate(inverses.T)):
            corrections[rows, ridge] = joint_corrections(rows, clean, residuals[:, ridge], inverse)
        return (outputs - corrections).transpose(0, 1) + shift

    return predict


def exact(design: Design, targets: Targets, copies: float) -> Predictor:
    """Exact leave-one-sample-out predictions, in float64."""
    design, (targets, shift) = design.in_float64(), targets.centred()
    count = int(copies) if design.random else 1
    basis = _Eigenbasis(Sums.of(design, targets, count))
    shares = targets.masses / (count * targets.masses.sum())
    identity = torch.eye(count, dtype=shares.dtype, device=shares.device)

    def corrected(rows: Tensor, y: Tensor, share: Tensor, inverse: Tensor) -> Tensor:
        """``rows`` holds each sample's copies, and then its clean features."""
        scaled = rows * inverse
        hat, fitted = share * (scaled @ rows[:, :-1].mT + basis.constant), scaled @ basis.rhs
        correction = hat[:, -1:] @ torch.linalg.solve_ex(identity - hat[:, :-1], y - fitted[:, :-1]).result
        return fitted[:, -1] - correction[:, 0]

    def predict(ridges: Sequence[float], x: Tensor | None = None) -> Tensor:
        inverses, result, scored = basis.inverses(ridges), [], design.x if x is None else x
        for start in range(0, len(design.x), BLOCK):
            samples = slice(start, min(start + BLOCK, len(design.x)))
            rows = basis.rotated(design.copier(samples)(slice(0, count))).transpose(0, 1)
            is_same = x is None and not design.random
            clean = rows if is_same else basis.rotated(design.clean(scored[samples]))[:, None]
            block = torch.cat([rows, clean], 1), targets.y[samples, None], shares[samples, None, None]
            size = max(1, _CACHED // (count * design.width)) if rows.device.type == "cpu" else BLOCK
            for part, y, share in zip(*(tensor.split(size) for tensor in block), strict=True):
                result.append(torch.stack([corrected(part, y, share, inverse) for inverse in inverses]))
        return torch.cat(result, 1) + shift

    return predict


def usable_form(
    asked: str, augmentation: Augmentation | None, copies: float, most_repeats: int, prefers_exact: bool = False
) -> str | None:
    """``"rank_one"`` or ``"exact"``, for one of the ``FORMS``; or ``None`` if that costs so much that folds are better.

    ``most_repeats`` is the number of rows of the most repeated sample. With ``prefers_exact``, ``"auto"`` takes the
    exact form wherever it can.

    The rank-one form is accurate where the copies scatter evenly around their mean, as under the noises and dropouts
    that declare their distribution. Under other augmentations, such as rotations, some copies are the clean sample or
    lie near it. The scatter that stays in the fit then tells where the held-out sample is, and the estimate is too low.
    """
    if augmentation is not None and asked != "rank_one":  # without copies, the two forms are the same
        can_be_exact = copies <= MOST_COPIES and most_repeats == 1
        if asked == "exact" or not has_law(augmentation):
            return "exact" if can_be_exact else None
        if prefers_exact and can_be_exact:
            return "exact"
    return "rank_one" if most_repeats <= MOST_REPEATS else None
