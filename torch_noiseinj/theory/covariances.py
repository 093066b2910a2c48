"""Predicted errors of the ridge fit on real data, from the measured second moments of its features.

The equations are those of ``saddle.py``, with matrices in place of the five moments. Let Σ be the second moment of a
sample's mean features, Γ the covariance of its copies, r = 1/copies, and Λ the diagonal matrix of the ridges. Then for
n training samples, two numbers u1 and u2 solve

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

_DRAWS = 32  # readouts drawn to count wrong classes; their mean keeps about a sixth of the spread between training sets
_TOLERANCE = 1e-4  # Newton's method stops when u1 and u2 satisfy their equations to this relative error


class Pool(NamedTuple):
    """Second moments of the population from which the training samples are drawn.

    A sample's "mean features" are its features averaged over its copies, and y are its targets.
    """

    between: Array  # Σ, the second moment of the mean features
    within: Array  # Γ, the covariance of a sample's copies, averaged over the samples
    cross: Array  # E[mean features · yᵀ], as (features, outputs)
    energy: Array  # E[yyᵀ]
    means: Array  # the mean features of some of the samples, as (samples, features)
    targets: Array  # the y of those same samples


class Scoring(NamedTuple):
    """Second moments of the test features x and the test targets y. They determine the squared error of any readout."""

    second: Array  # E[xxᵀ]
    cross: Array  # E[xyᵀ]
    energy: float  # E‖y‖²

    def squared_error(self, readout: Array) -> float:
        """Return E‖y - readoutᵀx‖², the squared test error summed over the outputs."""
        return self.energy + float(np.sum(readout * (self.second @ readout - 2 * self.cross)))


class Readouts(NamedTuple):
    """The predicted distribution of the fitted readout over random training sets, which is Gaussian.

    Its covariance is the sum over i of the Kronecker products ``across_features[i] ⊗ across_outputs[i]``. The first
    term comes from the variation between samples. The second, if there is one, comes from that between copies.
    """

    mean: Array  # (features, outputs)
    across_features: Array  # (terms, features, features)
    across_outputs: Array  # (terms, outputs, outputs)
    influence: Array  # √gain·G⁻¹: a sample with features x and residual e moves the readout along influence·x·eᵀ
    gain: float  # u1²/n, the factor with which the residuals' second moment enters ``across_outputs[0]``

    def squared_error(self, scoring: Scoring) -> float:
        """Return the expected squared test error, averaged over the outputs: the mean readout's, plus the variance."""
        variance = np.tensordot(self.across_features, scoring.second) @ self.across_outputs.trace(axis1=1, axis2=2)
        return (scoring.squared_error(self.mean) + float(variance)) / self.mean.shape[1]

    def variances(self, features: Array) -> Array:
        """Return how much the fitted model's outputs vary over training sets, at each row x of ``features``.

        The result is xᵀ·across_features[i]·x for each term i of the readout's covariance.
        The outputs at a sample have the covariance Σ_i variances[i, sample]·across_outputs[i].
        """
        return np.stack([((features @ matrix) * features).sum(1) for matrix in self.across_features]).clip(0)

    def wrong_classes(self, pool: Pool, features: Array, classes: np.ndarray, offset: Array) -> float:
        """Estimate the expected share of test samples that are misclassified, by drawing readouts at random.

        ``features`` and ``classes`` belong to the test samples, and ``offset`` is added to their outputs.

        The Kronecker form of the covariance treats a sample's residual as unrelated to its features. That is wrong for
        classes: a shirt's residual lies in the outputs that shirts are mistaken for, and moves those outputs at other
        shirts. So the part of the covariance that comes from the residuals is drawn from the pool's real pairs of
        features and residuals, each with a Gaussian multiplier. Only the remainder is drawn from the Kronecker form.
        """
        rng = np.random.default_rng(0)
        residuals = pool.targets - pool.means @ self.mean
        pairs = len(residuals)

        multipliers = rng.standard_normal((pairs, _DRAWS, 1)) / np.sqrt(pairs)
        drawn_residuals = (multipliers * residuals[:, None]).reshape(pairs, -1)
        readout_changes = self.influence @ (pool.means.T @ drawn_residuals)
        mean_outputs = features @ self.mean + offset
        outputs = (features @ readout_changes).reshape(len(features), _DRAWS, -1) + mean_outputs[:, None]

        remainder = self.across_outputs.copy()
        remainder[0] -= self.gain * residuals.T @ residuals / pairs
        for variance, covariance in zip(self.variances(features), remainder, strict=True):
            eigenvalues, eigenvectors = np.linalg.eigh(covariance)
            noise = rng.standard_normal(outputs.shape) @ (eigenvectors * np.sqrt(eigenvalues.clip(0))).T
            outputs += np.sqrt(variance)[:, None, None] * noise

        predicted = outputs[..., 0] > 0 if outputs.shape[-1] == 1 else outputs.argmax(-1)
        return float(np.mean(predicted != classes[:, None]))

    def tails(self, features: Array) -> float:
        """Return the share of the outputs' total variance that falls on the 1% of samples with the most variance.

        A large share means that the ``features`` have heavy tails, for which the prediction is unreliable.
        """
        variances = np.sort(self.across_outputs.trace(axis1=1, axis2=2) @ self.variances(features))
        largest = variances[-max(1, len(variances) // 100) :]
        return float(largest.sum() / (variances.sum() or 1))


class _Resolvent(NamedTuple):
    """The inverse of G = u1·S + u2(1-r)·Γ + Λ, and what the equations need of its products with S and Γ."""

    inverse: Array
    products: Array  # G⁻¹S and G⁻¹Γ
    pair_traces: Array  # the 2×2 matrix of tr(products[i] @ products[j])


def _symmetric_inverse(matrix: Tensor) -> Tensor:
    """Invert a symmetric matrix by Cholesky's method, or by the general one if it is not positive definite.

    That can happen because the features' second moment is estimated without bias, and so may be slightly indefinite.
    """
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return torch.linalg.inv(matrix) if failed else torch.cholesky_inverse(factor).T  # the transpose is contiguous


def _resolvent(s: Tensor, gamma: Tensor | None, ridges: Tensor, u: Array, r: float) -> _Resolvent:
    """Invert G = u[0]·S + u[1](1-r)·Γ + diag(ridges), and multiply the inverse by S and by Γ.

    ``gamma=None`` stands for Γ = 0. Since G⁻¹G = I, the product G⁻¹S follows without multiplying matrices.
    """
    gamma_factor = u[1] * (1 - r)
    g = u[0] * s
    if gamma is not None:
        g.add_(gamma, alpha=gamma_factor)
    g.diagonal().add_(ridges)
    inverse = _symmetric_inverse(g)

    # G⁻¹S = (I - G⁻¹·diag(ridges) - gamma_factor·G⁻¹Γ) / u[0]
    products = s.new_zeros(2, *s.shape)
    torch.mul(inverse, -ridges / u[0], out=products[0])
    products[0].diagonal().add_(1 / u[0])
    if gamma is not None:
        torch.mm(inverse, gamma, out=products[1])
        products[0].sub_(products[1], alpha=gamma_factor / u[0])

    terms = 1 if gamma is None else 2
    transposes = torch.stack([product.T.flatten() for product in products[:terms]])
    pair_traces = np.zeros((2, 2))
    pair_traces[:terms, :terms] = (products[:terms].flatten(1) @ transposes.T).numpy()
    return _Resolvent(inverse.numpy(), products.numpy(), pair_traces)


def _fixed_point(s: Array, gamma: Array, ridges: Array, samples: int, r: float) -> tuple[Array, _Resolvent]:
    """Solve u1 = 1/(1 + tr(G⁻¹S)/samples) and u2 = 1/(1 + r·tr(G⁻¹Γ)/samples) by Newton's method.

    G is u1·S + u2(1-r)·Γ + diag(ridges). Return (u1, u2), and G's inverse and products at that solution.
    """
    tensors = torch.from_numpy(s), torch.from_numpy(gamma) if gamma.any() else None, torch.from_numpy(ridges)
    trace_factors = np.array([1, r]) / samples
    factors_in_g = np.array([1, 1 - r])
    u = np.ones(2)
    for _ in range(MAX_STEPS):
        resolvent = _resolvent(*tensors, u, r)
        right_side = 1 / (1 + trace_factors * [np.trace(product) for product in resolvent.products])
        if np.abs(right_side / u - 1).max() < _TOLERANCE:
            return u, resolvent
        jacobian = (trace_factors * right_side**2)[:, None] * resolvent.pair_traces * factors_in_g
        u = u - np.linalg.solve(np.eye(2) - jacobian, u - right_side)
    raise NumericalError(
        f"the equations that predict the error with {samples} training samples did not converge. Try a larger ridge"
    )


def readouts(pool: Pool, samples: int, copies: float, ridges: Array) -> Readouts:
    """Predict the distribution of the readout that ridge regression fits to ``samples`` random samples of the ``pool``.

    Each sample has ``copies`` copies, which may be ``math.inf``. ``ridges`` has one penalty for each feature.
    """
    r = 1 / copies
    s, gamma = pool.between + r * pool.within, pool.within
    u, (inverse, products, pair_traces) = _fixed_point(s, gamma, ridges, samples, r)
    mean = u[0] * (inverse @ pool.cross)

    # The mean readout's residuals have two second moments: that of a sample's mean, and the scatter of its copies.
    explained = mean.T @ pool.cross
    residuals = np.array([pool.energy - explained - explained.T + mean.T @ s @ mean, mean.T @ gamma @ mean])
    # They make the readout vary, which in turn enlarges them. A 2×2 linear system accounts for that.
    gains = np.array([1, r]) / samples * np.array([1, 1 - r]) * u**2
    amplification = gains[:, None] * np.linalg.inv(np.eye(2) - pair_traces * gains)
    along_s, along_gamma = np.tensordot(amplification, residuals, 1)

    across_features = [(products[0] - r * products[1]) @ inverse]  # G⁻¹ΣG⁻¹
    across_outputs = [along_s]
    if gamma.any():
        across_features.append(products[1] @ inverse)  # G⁻¹ΓG⁻¹
        across_outputs.append(r * along_s + along_gamma)
    gain = float(gains[0])
    return Readouts(mean, np.array(across_features), np.array(across_outputs), np.sqrt(gain) * inverse, gain)
