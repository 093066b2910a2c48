"""The same theory with matrices in place of the five moments, for data that is not Gaussian."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.theory.saddle import MAX_STEPS

_DRAWS = 32  # of the readout, which leave about a sixth of the spread between training sets


class Pool(NamedTuple):
    """Second moments of the population from which the training samples are drawn."""

    between: Array  # Σ: of the features' mean over copies
    within: Array  # Γ: the covariance of a copy
    cross: Array  # ψ = E[mean features · y], as (features, outputs)
    energy: Array  # E[yyᵀ]
    means: Array  # of some of the samples, the mean features
    targets: Array  # and their y


class Scoring(NamedTuple):
    """The same for the features of the samples on which a fit is scored."""

    second: Array
    cross: Array
    energy: float


def _squared_error(w: Array, second: Array, cross: Array, energy: float) -> float:
    return energy + float(np.sum(w * (second @ w - 2 * cross)))


class Readouts(NamedTuple):
    """Over training sets, the weights are Gaussian. Their covariance is Σ_i across_features[i] ⊗ across_outputs[i]."""

    mean: Array  # (features, outputs)
    across_features: Array
    across_outputs: Array
    influence: Array  # √gain·G⁻¹: how far a sample with features x and residual e moves the weights, over x·eᵀ
    gain: float

    def squared_error(self, scoring: Scoring) -> float:
        """Expected, and averaged over the outputs."""
        spread = np.tensordot(self.across_features, scoring.second) @ self.across_outputs.trace(axis1=1, axis2=2)
        return (_squared_error(self.mean, *scoring) + float(spread)) / self.mean.shape[1]

    def variances(self, features: Array) -> Array:
        """The factor of each of ``across_outputs`` at each sample."""
        return np.stack([((features @ each) * features).sum(1) for each in self.across_features]).clip(0)

    def wrong_classes(self, pool: Pool, features: Array, classes: np.ndarray, offset: Array) -> float:
        """The expected share, by sampling the outputs, to which ``offset`` is added.

        The product form takes a sample's residual to be unrelated to its features. But a shirt's residual lies in the
        outputs that shirts are mistaken for, and moves them at other shirts. So the part of the covariance that comes
        from the residuals is sampled from the pool's own pairs, with Gaussian multipliers.
        """
        rng, residuals = np.random.default_rng(0), pool.targets - pool.means @ self.mean
        multipliers = rng.standard_normal((len(residuals), _DRAWS, 1)) / np.sqrt(len(residuals))
        moves = self.influence @ (pool.means.T @ (multipliers * residuals[:, None]).reshape(len(residuals), -1))
        outputs = (features @ moves).reshape(len(features), _DRAWS, -1) + (features @ self.mean + offset)[:, None]
        rest = self.across_outputs.copy()
        rest[0] -= self.gain * residuals.T @ residuals / len(residuals)
        for variance, covariance in zip(self.variances(features), rest, strict=True):
            values, vectors = np.linalg.eigh(covariance)
            noise = rng.standard_normal(outputs.shape) @ (vectors * np.sqrt(values.clip(0))).T
            outputs += np.sqrt(variance)[:, None, None] * noise
        predicted = outputs[..., 0] > 0 if outputs.shape[-1] == 1 else outputs.argmax(-1)
        return float(np.mean(predicted != classes[:, None]))

    def tails(self, features: Array) -> float:
        """The share of the outputs' variance at the 1% of samples with the most. The theory needs it to be small."""
        variances = np.sort(self.across_outputs.trace(axis1=1, axis2=2) @ self.variances(features))
        return float(variances[-max(1, len(variances) // 100) :].sum() / (variances.sum() or 1))


def _inverse(matrix: Tensor) -> Tensor:
    """Σ is estimated without bias, so it can be slightly indefinite."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return torch.linalg.inv(matrix) if failed else torch.cholesky_inverse(factor).T  # the transpose is contiguous


def _traces(s: Tensor, gamma: Tensor | None, ridges: Tensor, u: Array, r: float) -> tuple[Array, Array, Array]:
    """G⁻¹; G⁻¹S and G⁻¹Γ; and the traces of their products. G⁻¹G = I gives G⁻¹S without a product of matrices."""
    matrix = u[0] * s if gamma is None else (u[0] * s).add_(gamma, alpha=u[1] * (1 - r))
    matrix.diagonal().add_(ridges)
    inverse, products = _inverse(matrix), s.new_zeros(2, *s.shape)
    torch.mul(inverse, -ridges / u[0], out=products[0]).diagonal().add_(1 / u[0])
    if gamma is not None:
        products[0].sub_(torch.mm(inverse, gamma, out=products[1]), alpha=u[1] * (1 - r) / u[0])
    own = products[:1] if gamma is None else products
    second = np.zeros((2, 2))
    second[: len(own), : len(own)] = (own.flatten(1) @ torch.stack([each.T.flatten() for each in own]).T).numpy()
    return inverse.numpy(), products.numpy(), second


def readouts(pool: Pool, samples: int, copies: float, ridges: Array) -> Readouts:
    """``ridges`` has one penalty for each feature."""
    r = 1 / copies
    s, gamma = pool.between + r * pool.within, pool.within
    matrices = torch.from_numpy(s), torch.from_numpy(gamma) if gamma.any() else None, torch.from_numpy(ridges)
    scale, share, u = np.array([1, r]) / samples, np.array([1, 1 - r]), np.ones(2)
    for _ in range(MAX_STEPS):  # Newton's method, as in saddle.py
        inverse, products, second = _traces(*matrices, u, r)
        t = 1 / (1 + scale * [np.trace(p) for p in products])
        if np.abs(t / u - 1).max() < 1e-4:
            break
        u = u - np.linalg.solve(np.eye(2) - (scale * t**2)[:, None] * second * share, u - t)
    else:
        raise NumericalError(f"the prediction for {samples} samples did not converge; a larger ridge helps")
    w, gains = u[0] * (inverse @ pool.cross), scale * share * u**2
    explained = w.T @ pool.cross
    residuals = np.array([pool.energy - explained - explained.T + w.T @ s @ w, w.T @ gamma @ w])
    spread = np.tensordot(gains[:, None] * np.linalg.inv(np.eye(2) - second * gains), residuals, 1)
    across_features = [(products[0] - r * products[1]) @ inverse]  # of Σ, and then of Γ
    if gamma.any():
        across_features.append(products[1] @ inverse)
    across_outputs = np.array([spread[0], r * spread[0] + spread[1]])[: len(across_features)]
    return Readouts(w, np.array(across_features), across_outputs, np.sqrt(gains[0]) * inverse, float(gains[0]))
