"""Predicted fits of ridge regression on any features, from their second moments in a large pool of samples.

The equations are those of ``saddle.py``, with matrices in place of the five moments. A sample's *mean features* are its
features averaged over its copies. Let Σ be their second moment, Γ the covariance of a sample's copies, r = 1/copies,
and Λ the diagonal matrix of the ridges. Then for n training samples, two numbers u1 and u2 solve

    S = Σ + rΓ      G = u1·S + u2(1-r)·Γ + Λ      u1 = 1/(1 + tr(G⁻¹S)/n)      u2 = 1/(1 + r·tr(G⁻¹Γ)/n)

and they give the mean and the covariance of the fitted readout over random training sets.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.theory.saddle import MAX_STEPS

_TOLERANCE = 1e-4  # Newton's method stops when u1 and u2 satisfy their equations to this relative error


class Pool(NamedTuple):
    """The population from which training samples are drawn, by the moments of its features and its targets y."""

    between: Tensor  # Σ
    within: Tensor | None  # Γ, or None without augmentation
    within_factor: Tensor | None  # its lower Cholesky factor
    cross: Tensor  # E[mean features · yᵀ], as (features, outputs)
    y_square: Tensor  # E[yyᵀ]
    means: Tensor  # the mean features of the pool's samples, as (samples, features)
    targets: Tensor  # their y

    def narrowed(self, width: int) -> "Pool":
        """Return the pool of the first ``width`` features."""
        between, within, factor = (None if matrix is None else matrix[:width, :width] for matrix in self[:3])
        assert between is not None
        return Pool(between, within, factor, self.cross[:width], self.y_square, self.means[:, :width], self.targets)


class Readouts(NamedTuple):
    """The predicted distribution of the fitted readout over random training sets, which is Gaussian.

    Its covariance is G⁻¹SG⁻¹ ⊗ along_samples + G⁻¹ΓG⁻¹ ⊗ along_copies. The first term comes from the variation between
    samples, and the second from that between copies.
    """

    pool: Pool
    inverse: Tensor  # G⁻¹
    mean: Tensor  # (features, outputs)
    along_samples: Tensor  # (outputs, outputs)
    along_copies: Tensor
    residual_factor: float  # u1²/n, with which the residuals' second moment enters ``along_samples``
    train_error: float  # half the mean squared residual on the training copies

    def drawn(self, pairs: int, generator: torch.Generator) -> Tensor:
        """Draw twice ``pairs`` readouts, as (features, readouts, outputs). Each pair has the ``mean`` as its mean.

        The Kronecker form of the covariance treats a sample's residual as unrelated to its features. That is wrong for
        classes: a shirt's residual lies in the outputs that shirts are mistaken for, and moves those outputs at other
        shirts. So the part that comes from the residuals is drawn from the pool's real pairs of features and residuals.
        """
        pool, (width, outputs) = self.pool, self.mean.shape
        samples, residuals = len(pool.means), pool.targets - pool.means @ self.mean

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32).to(self.mean)

        of_residuals = self.residual_factor**0.5 * normal(samples, pairs, 1) * residuals[:, None]
        remainder = self.along_samples - self.residual_factor * residuals.T @ residuals / samples
        of_samples = (of_residuals + normal(samples, pairs, outputs) @ _root(remainder)).flatten(1)
        changes = pool.means.T @ of_samples / samples**0.5
        if pool.within_factor is not None:
            changes += pool.within_factor @ (normal(width, pairs, outputs) @ _root(self.along_copies)).flatten(1)
        changes = (self.inverse @ changes).view(width, pairs, outputs)
        return self.mean[:, None] + torch.cat([changes, -changes], 1)


def _root(covariance: Tensor) -> Tensor:
    """Return the symmetric square root of a covariance matrix, whose eigenvalues may lie slightly below 0."""
    eigenvalues, vectors = torch.linalg.eigh(covariance)
    return vectors * eigenvalues.clamp(min=0).sqrt() @ vectors.T


def _inverse_and_traces(pool: Pool, a: float, b: float, ridges: Tensor) -> tuple[Tensor, Array, Array]:
    """Return the inverse of G = a·Σ + b·Γ + diag(ridges), the traces of G⁻¹Σ and G⁻¹Γ, and those of their products."""
    g = a * pool.between if pool.within is None else torch.add(a * pool.between, pool.within, alpha=b)
    g.diagonal().add_(ridges)
    factor, failed = torch.linalg.cholesky_ex(g)  # Σ is estimated without bias, and so may be slightly indefinite
    inverse = torch.linalg.inv(g) if failed else torch.cholesky_inverse(factor).T  # the transpose is contiguous

    # Since G⁻¹G = I, the product G⁻¹Σ = (I - G⁻¹·diag(ridges) - b·G⁻¹Γ) / a needs no product of matrices.
    products = [inverse * (-ridges / a)]
    products[0].diagonal().add_(1 / a)
    if pool.within is not None:
        products.append(inverse @ pool.within)
        products[0].sub_(products[1], alpha=b / a)
    traces, pair_traces = np.zeros(2), np.zeros((2, 2))  # without Γ, its traces stay 0
    for i, product in enumerate(products):
        traces[i] = float(product.trace())
        transposed = product.T.flatten()  # tr(AB) is the inner product of the flattened A and Bᵀ
        pair_traces[i, : len(products)] = [float(other.flatten() @ transposed) for other in products]
    return inverse, traces, pair_traces


def _fixed_point(pool: Pool, ridges: Tensor, samples: int, r: float) -> tuple[Array, Tensor, Array]:
    """Solve u1 = 1/(1 + tr(G⁻¹S)/samples) and u2 = 1/(1 + r·tr(G⁻¹Γ)/samples) by Newton's method, from u = (1, 1).

    Return (u1, u2), G⁻¹ at that solution, and the 2×2 matrix of tr(G⁻¹·P·G⁻¹·Q) for P and Q in (S, Γ).
    """
    trace_factors = np.array([1, r]) / samples  # of the traces in the two equations
    factors_in_g = np.array([1, 1 - r])  # of u1·S and of u2·Γ
    to_s_and_gamma = np.array([[1, r], [0, 1]])  # turns traces with (Σ, Γ) into those with (S, Γ)
    u = np.ones(2)
    for _ in range(MAX_STEPS):
        inverse, traces, pair_traces = _inverse_and_traces(pool, u[0], u[0] * r + u[1] * (1 - r), ridges)
        pair_traces = to_s_and_gamma @ pair_traces @ to_s_and_gamma.T
        right_side = 1 / (1 + trace_factors * (to_s_and_gamma @ traces))
        if np.abs(right_side / u - 1).max() < _TOLERANCE:
            return u, inverse, pair_traces
        jacobian = (trace_factors * right_side**2)[:, None] * pair_traces * factors_in_g
        u = u - np.linalg.solve(np.eye(2) - jacobian, u - right_side)
    raise NumericalError(f"the theory's equations for {samples} training samples did not converge; raise the ridge")


def readouts(pool: Pool, samples: int, copies: float, ridges: Tensor) -> Readouts:
    """Predict the distribution of the readout that ridge regression fits to ``samples`` random samples of the ``pool``.

    Each sample has ``copies`` copies, which may be ``math.inf``. ``ridges`` has one penalty for each feature.

    The readout has the mean W = u1·G⁻¹·E[xyᵀ]. Its residuals make it vary, which in turn enlarges the residuals. So
    their two second moments, that of their mean over a sample's copies and that of their scatter, solve

        moments = those of W + pair_traces·(noise_factors·moments)

    and noise_factors·moments are ``along_samples`` and ``along_copies``.
    """
    r = 1 / copies
    u, inverse, pair_traces = _fixed_point(pool, ridges, samples, r)
    mean = u[0] * inverse @ pool.cross
    with_targets, between = mean.T @ pool.cross, mean.T @ pool.between @ mean
    within = torch.zeros_like(between) if pool.within is None else mean.T @ pool.within @ mean
    of_mean = torch.stack([pool.y_square - with_targets - with_targets.T + between + r * within, within])

    shrinkage = np.array([1, 1 - r]) * u**2  # by which a sample's own residuals are smaller than those of a new one
    noise_factors = np.array([1, r]) / samples * shrinkage
    to_moments = mean.new_tensor(np.linalg.inv(np.eye(2) - pair_traces * noise_factors))
    moments = torch.tensordot(to_moments, of_mean, 1)
    along_samples, along_copies = mean.new_tensor(noise_factors)[:, None, None] * moments
    # W is itself fitted to the pool, with samples·(1 - u1) degrees of freedom, so its residuals there are too small.
    # The test error needs no such correction, since that fit also makes W worse on new samples.
    corrections = mean.new_tensor([1 / (1 - samples * (1 - u[0]) / max(len(pool.means), 2 * samples)), 1])
    residuals = corrections * of_mean.diagonal(dim1=1, dim2=2).sum(1)
    train_error = float(mean.new_tensor(shrinkage) @ to_moments @ residuals) / 2
    return Readouts(pool, inverse, mean, along_samples, along_copies, float(noise_factors[0]), train_error)
