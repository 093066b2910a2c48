"""Exact leave-one-sample-out predictions, for a whole ridge path from one eigendecomposition.

Leaving out one row would keep that sample's other copies in the training set. Here all of its copies X_i
leave together, and it is scored on its clean features. With A = XᵀX + nℓλI and residuals e_i,

    w_without_i = w - A⁻¹X_iᵀ (I - X_i A⁻¹ X_iᵀ)⁻¹ e_i.

The penalty nℓλ stays as it is, so this equals a refit on n - 1 samples with ridge λ·n/(n - 1).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.draws import BLOCK
from torch_noiseinj.fit.gram import Sums
from torch_noiseinj.fit.solvers import LAST_RESORT_BOUND
from torch_noiseinj.products import product, symmetrised

_CACHED = 2**18  # entries of the rows that are reused for every ridge


def held_out_predictions(design: Design, targets: Targets, copies: int, ridges: Sequence[float]) -> Tensor:
    """Each sample's prediction by the fit without it, as (ridges, samples, outputs)."""
    design, copies = design.in_float64(), copies if design.random else 1
    targets, shift = targets.centred()
    equations = Sums.of(design, targets, copies).normal_equations(design.width)
    values, vectors = torch.linalg.eigh(symmetrised(equations.gram))
    if float(values[0]) + min(ridges) <= equations.noise / LAST_RESORT_BOUND:
        raise NumericalError(f"ridge={min(ridges):g} is too small for exact leave-one-out here; raise it")
    vectors = vectors.contiguous()
    inverses = 1 / (values + values.new_tensor(ridges)[:, None])
    rhs, centre = vectors.T @ equations.rhs, equations.x_mean @ vectors
    shares = targets.masses / (copies * targets.masses.sum())
    identity = torch.eye(copies, dtype=values.dtype, device=values.device)
    constant = float(targets.intercept)  # the intercept is one more feature, orthogonal to the centred ones

    def predict(rows: Tensor, y: Tensor, share: Tensor, inverse: Tensor) -> Tensor:
        """``rows`` holds each sample's copies, and then its clean features."""
        scaled = rows * inverse
        hat, fitted = share * (scaled @ rows[:, :-1].mT + constant), scaled @ rhs
        correction = hat[:, -1:] @ torch.linalg.solve(identity - hat[:, :-1], y - fitted[:, :-1])
        return fitted[:, -1] - correction[:, 0]

    result = []
    for start in range(0, len(design.x), BLOCK):
        samples = slice(start, min(start + BLOCK, len(design.x)))
        rows = product(design.copier(samples)(slice(0, copies)), vectors).transpose(0, 1)
        clean = product(design.clean(design.x[samples]), vectors)[:, None] if design.random else rows
        block = torch.cat([rows, clean], 1).sub_(centre), targets.y[samples, None], shares[samples, None, None]
        size = max(1, _CACHED // (copies * design.width))
        for part, y, share in zip(*(tensor.split(size) for tensor in block), strict=True):
            result.append(torch.stack([predict(part, y, share, inverse) for inverse in inverses]))
    return torch.cat(result, 1) + shift
