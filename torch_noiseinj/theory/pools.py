"""The population from which training samples are drawn, as ``covariances.py`` needs it: by two second moments.

A sample's "mean features" are its features averaged over its copies. Σ is their second moment, and Γ the covariance of
a sample's copies, averaged over the samples. The equations need the inverse of G = a·Σ + b·Γ + diag(ridges).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import Array

_LEAST_DIAGONAL = 1e-8  # of the intercept's entry of G; it stands in for a ridge of 0, by which one cannot divide


class Resolvent(NamedTuple):
    """The inverse of G, and the traces of its products with Σ and Γ."""

    solve: Callable[[Array], Array]  # multiplies columns by G⁻¹
    traces: Array  # of G⁻¹Σ and G⁻¹Γ
    pair_traces: Array  # the 2×2 matrix with the trace of each product of two of those


def _symmetric_inverse(matrix: Tensor) -> Tensor:
    """Invert a symmetric matrix by Cholesky's method, or by the general one if it is not positive definite.

    That can happen because the features' second moment is estimated without bias, and so may be slightly indefinite.
    """
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return torch.linalg.inv(matrix) if failed else torch.cholesky_inverse(factor).T  # the transpose is contiguous


class FullMoments(NamedTuple):
    """Σ and Γ as matrices over the features."""

    between: Array  # Σ
    within: Array | None  # Γ, or None without augmentation

    def times(self, columns: Array) -> Array:
        """Return Σ·columns and Γ·columns, stacked."""
        within = np.zeros_like(columns) if self.within is None else self.within @ columns
        return np.stack([self.between @ columns, within])

    def resolvent(self, a: float, b: float, ridges: Array) -> Resolvent:
        """Invert G = a·Σ + b·Γ + diag(ridges), and compute the traces of its products with Σ and Γ."""
        within = None if self.within is None else torch.from_numpy(self.within)
        g = a * torch.from_numpy(self.between)
        if within is not None:
            g.add_(within, alpha=b)
        g.diagonal().add_(torch.from_numpy(ridges))
        inverse = _symmetric_inverse(g)

        # Since G⁻¹G = I, the product G⁻¹Σ = (I - G⁻¹·diag(ridges) - b·G⁻¹Γ) / a needs no product of matrices.
        products = [inverse * torch.from_numpy(-ridges / a)]
        products[0].diagonal().add_(1 / a)
        if within is not None:
            products.append(inverse @ within)
            products[0].sub_(products[1], alpha=b / a)

        # ``products`` is [G⁻¹Σ], or [G⁻¹Σ, G⁻¹Γ]. Without Γ, its traces stay 0.
        traces, pair_traces = np.zeros(2), np.zeros((2, 2))
        for i, product in enumerate(products):
            traces[i] = product.trace()
            transposed = product.T.flatten()  # tr(AB) is the inner product of the flattened A and Bᵀ
            pair_traces[i, : len(products)] = [float(other.flatten() @ transposed) for other in products]
        return Resolvent(inverse.numpy().__matmul__, traces, pair_traces)


class LowRankMoments(NamedTuple):
    """Σ by the mean features of far fewer samples than features, and a diagonal Γ. No square matrix is ever formed."""

    means: Array  # (samples, features)
    variances: Array  # the diagonal of Γ

    def times(self, columns: Array) -> Array:
        """Return Σ·columns and Γ·columns, stacked."""
        return np.stack([self.means.T @ (self.means @ columns) / len(self.means), self.variances[:, None] * columns])

    def resolvent(self, a: float, b: float, ridges: Array) -> Resolvent:
        """Invert G = a·Σ + b·Γ + diag(ridges), and compute the traces of its products with Σ and Γ.

        Each feature is first divided by its ``scale``, so that b·Γ + diag(ridges) becomes the identity. In those terms

            Σ = V·diag(spectrum)·Vᵀ      Γ = diag(gamma)      G⁻¹ = I - V·diag(removed)·Vᵀ

        where V is (features, samples), and removed = 1 - kept = 1 - 1/(1 + a·spectrum).
        """
        diagonal = np.where(ridges > 0, ridges, a * _LEAST_DIAGONAL) + b * self.variances
        scale, gamma = np.sqrt(diagonal)[:, None], self.variances / diagonal
        v, singular_values, _ = np.linalg.svd(self.means.T / scale, full_matrices=False)
        spectrum = singular_values**2 / len(self.means)
        kept = 1 / (1 + a * spectrum)
        removed = 1 - kept

        def solve(columns: Array) -> Array:
            scaled = columns / scale
            return (scaled - v @ (removed[:, None] * (v.T @ scaled))) / scale

        gamma_in_v = v.T @ (gamma[:, None] * v)  # VᵀΓV
        traces = np.array([spectrum @ kept, gamma.sum() - removed @ gamma_in_v.diagonal()])
        sigma_sigma = np.sum((spectrum * kept) ** 2)  # tr(G⁻¹Σ·G⁻¹Σ), and likewise for the next two
        sigma_gamma = (spectrum * kept**2) @ gamma_in_v.diagonal()
        gamma_gamma = gamma @ gamma - 2 * gamma**2 @ v**2 @ removed + removed @ gamma_in_v**2 @ removed
        return Resolvent(solve, traces, np.array([[sigma_sigma, sigma_gamma], [sigma_gamma, gamma_gamma]]))


class Pool(NamedTuple):
    """The second moments of the features, and those with the targets y."""

    moments: FullMoments | LowRankMoments
    cross: Array  # E[mean features · yᵀ], as (features, outputs)
    y_square: Array  # E[yyᵀ]
    means: Array  # the mean features of some of the samples, as (samples, features)
    targets: Array  # the y of those same samples
