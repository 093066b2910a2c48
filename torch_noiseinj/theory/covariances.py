"""The same theory with matrices in place of the five moments, for data that is not Gaussian."""

from typing import NamedTuple

import numpy as np

from torch_noiseinj.checks import Array
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.theory.saddle import MAX_STEPS


class Pool(NamedTuple):
    """Second moments of the population from which the training samples are drawn."""

    between: Array  # Σ: of the features' mean over copies
    within: Array  # Γ: the covariance of a copy
    cross: Array  # ψ = E[mean features · y], as (features, outputs)
    energy: float  # E‖y‖²


class Scoring(NamedTuple):
    """The same for the clean features of the samples on which a fit is scored."""

    second: Array
    cross: Array
    energy: float


def _squared_error(w: Array, second: Array, cross: Array, energy: float) -> float:
    return energy + float(np.sum(w * (second @ w - 2 * cross)))


def squared_error(pool: Pool, scoring: Scoring, samples: int, copies: float, ridges: Array) -> float:
    """The expected squared error, averaged over the outputs. ``ridges`` has one penalty for each feature."""
    r = 1 / copies
    s, gamma = pool.between + r * pool.within, pool.within
    scale, share, u = np.array([1, r]) / samples, np.array([1, 1 - r]), np.ones(2)
    for _ in range(MAX_STEPS):  # Newton's method, as in saddle.py
        inverse = np.linalg.inv(u[0] * s + u[1] * (1 - r) * gamma + np.diag(ridges))
        products = inverse @ s, inverse @ gamma
        second = np.array([[np.einsum("ij,ji", p, q) for q in products] for p in products])
        t = 1 / (1 + scale * [np.trace(p) for p in products])
        if np.abs(t / u - 1).max() < 1e-4:
            break
        u = u - np.linalg.solve(np.eye(2) - (scale * t**2)[:, None] * second * share, u - t)
    else:
        raise NumericalError(f"the prediction for {samples} samples did not converge; a larger ridge helps")
    w, gains = u[0] * inverse @ pool.cross, scale * share * u**2
    residuals = [_squared_error(w, s, pool.cross, pool.energy), float(np.sum(w * (gamma @ w)))]
    spread = gains * np.linalg.solve(np.eye(2) - second * gains, residuals)
    covariance = (spread[0] * products[0] + spread[1] * products[1]) @ inverse
    return (_squared_error(w, *scoring) + float(np.sum(covariance * scoring.second))) / w.shape[1]
