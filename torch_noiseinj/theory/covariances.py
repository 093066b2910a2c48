"""Predicted errors of the ridge fit on real data, from the measured second moments of its features.

The equations are those of ``saddle.py``, with matrices in place of the five moments. Let Σ be the second moment of a
sample's mean features, Γ the covariance of its copies, r = 1/copies, and Λ the diagonal matrix of the ridges. Then for
n training samples, two numbers u1 and u2 solve

    S = Σ + rΓ      G = u1·S + u2(1-r)·Γ + Λ      u1 = 1/(1 + tr(G⁻¹S)/n)      u2 = 1/(1 + r·tr(G⁻¹Γ)/n)

and they give the mean and the covariance of the fitted readout over random training sets.
"""

from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.theory.pools import Pool, Resolvent
from torch_noiseinj.theory.saddle import MAX_STEPS

_DRAWS = 32  # readouts drawn to count wrong classes; their mean keeps about a sixth of the spread between training sets
_TOLERANCE = 1e-4  # Newton's method stops when u1 and u2 satisfy their equations to this relative error


class Scoring(NamedTuple):
    """Rows whose sums of products equal the means over the test samples, which decide any readout's squared error."""

    features: Array
    targets: Array


class Readouts(NamedTuple):
    """The predicted distribution of the fitted readout over random training sets, which is Gaussian.

    Its covariance is G⁻¹ΣG⁻¹ ⊗ across_outputs[0] + G⁻¹ΓG⁻¹ ⊗ across_outputs[1]. The first term comes from the variation
    between samples, and the second from that between copies.
    """

    pool: Pool
    resolvent: Resolvent
    mean: Array  # (features, outputs)
    across_outputs: Array  # (terms, outputs, outputs)
    residual_factor: float  # u1²/n, with which the residuals' second moment enters ``across_outputs[0]``

    def _variances(self, features: Array) -> Array:
        """Return xᵀG⁻¹ΣG⁻¹x and xᵀG⁻¹ΓG⁻¹x for each row x of ``features``, as (terms, rows).

        Over training sets, the outputs at a row have the covariance Σ_i variances[i, row]·across_outputs[i].
        """
        solved = self.resolvent.solve(features.T)
        return (self.pool.moments.times(solved) * solved).sum(1)

    def squared_error(self, scoring: Scoring) -> float:
        """Return the expected squared test error, averaged over the outputs: the mean readout's, plus the variance."""
        variance = self._variances(scoring.features).sum(1) @ self.across_outputs.trace(axis1=1, axis2=2)
        of_the_mean = np.square(scoring.targets - scoring.features @ self.mean).sum()
        return float(of_the_mean + variance) / self.mean.shape[1]

    def wrong_classes(self, features: Array, classes: np.ndarray, offset: Array) -> float:
        """Estimate the expected share of test samples that are misclassified, by drawing readouts at random.

        ``features`` and ``classes`` belong to the test samples, and ``offset`` is added to their outputs.

        The Kronecker form of the covariance treats a sample's residual as unrelated to its features. That is wrong for
        classes: a shirt's residual lies in the outputs that shirts are mistaken for, and moves those outputs at other
        shirts. So the part of the covariance that comes from the residuals is drawn from the pool's real pairs of
        features and residuals. Only the remainder is drawn from the Kronecker form.
        """
        rng = np.random.default_rng(0)
        residuals = self.pool.targets - self.pool.means @ self.mean
        pairs = len(residuals)

        # Each draw changes the readout by √residual_factor·G⁻¹·Σ_i multiplier_i·(mean features)_i·residual_iᵀ.
        multipliers = rng.standard_normal((pairs, _DRAWS, 1)) / np.sqrt(pairs)
        drawn_residuals = (multipliers * residuals[:, None]).reshape(pairs, -1)
        readout_changes = np.sqrt(self.residual_factor) * self.resolvent.solve(self.pool.means.T @ drawn_residuals)
        mean_outputs = features @ self.mean + offset
        outputs = (features @ readout_changes).reshape(len(features), _DRAWS, -1) + mean_outputs[:, None]

        # For each of the two terms, add Gaussian noise with the covariance variance[test sample]·covariance.
        remainder = self.across_outputs.copy()
        remainder[0] -= self.residual_factor * residuals.T @ residuals / pairs
        for variance, covariance in zip(self._variances(features).clip(0), remainder, strict=True):
            eigenvalues, eigenvectors = np.linalg.eigh(covariance)
            noise = rng.standard_normal(outputs.shape) @ (eigenvectors * np.sqrt(eigenvalues.clip(0))).T
            outputs += np.sqrt(variance)[:, None, None] * noise

        has_two_classes = outputs.shape[-1] == 1  # which share one output, whose sign decides
        predicted = outputs[..., 0] > 0 if has_two_classes else outputs.argmax(-1)
        return float(np.mean(predicted != classes[:, None]))

    def tails(self, features: Array) -> float:
        """Return the share of the outputs' total variance that falls on the 1% of samples with the most variance.

        A large share means that the ``features`` have heavy tails, for which the prediction is unreliable.
        """
        variances = np.sort(self.across_outputs.trace(axis1=1, axis2=2) @ self._variances(features).clip(0))
        largest = variances[-max(1, len(variances) // 100) :]
        return float(largest.sum() / (variances.sum() or 1))


def _fixed_point(pool: Pool, ridges: Array, samples: int, r: float) -> tuple[Array, Resolvent, Array]:
    """Solve u1 = 1/(1 + tr(G⁻¹S)/samples) and u2 = 1/(1 + r·tr(G⁻¹Γ)/samples) by Newton's method, from u = (1, 1).

    Return (u1, u2), the resolvent G⁻¹ at that solution, and the 2×2 matrix of tr(G⁻¹·P·G⁻¹·Q) for P and Q in (S, Γ).
    """
    trace_factors = np.array([1, r]) / samples  # of the traces in the two equations
    factors_in_g = np.array([1, 1 - r])  # of u1·S and of u2·Γ
    to_s_and_gamma = np.array([[1, r], [0, 1]])  # turns the resolvent's traces with (Σ, Γ) into those with (S, Γ)
    u = np.ones(2)
    for _ in range(MAX_STEPS):
        resolvent = pool.moments.resolvent(a=u[0], b=u[0] * r + u[1] * (1 - r), ridges=ridges)  # G = aΣ + bΓ + Λ
        pair_traces = to_s_and_gamma @ resolvent.pair_traces @ to_s_and_gamma.T
        right_side = 1 / (1 + trace_factors * (to_s_and_gamma @ resolvent.traces))
        if np.abs(right_side / u - 1).max() < _TOLERANCE:
            return u, resolvent, pair_traces
        jacobian = (trace_factors * right_side**2)[:, None] * pair_traces * factors_in_g
        u = u - np.linalg.solve(np.eye(2) - jacobian, u - right_side)
    raise NumericalError(
        f"the equations that predict the error with {samples} training samples did not converge. Try a larger ridge"
    )


def readouts(pool: Pool, samples: int, copies: float, ridges: Array) -> Readouts:
    """Predict the distribution of the readout that ridge regression fits to ``samples`` random samples of the ``pool``.

    Each sample has ``copies`` copies, which may be ``math.inf``. ``ridges`` has one penalty for each feature.

    The readout has the mean W = u1·G⁻¹·E[xyᵀ], and the covariance G⁻¹SG⁻¹ ⊗ along_s + G⁻¹ΓG⁻¹ ⊗ along_gamma. The two
    factors are (outputs, outputs). The readout's residuals make it vary, which in turn enlarges the residuals, so
    the pair along = (along_s, along_gamma) solves the 2×2 system

        along = noise_factors·(residual_moments + pair_traces·along)
    """
    r = 1 / copies
    u, resolvent, pair_traces = _fixed_point(pool, ridges, samples, r)
    mean = u[0] * resolvent.solve(pool.cross)

    # W's residuals have two second moments: that of their mean over a sample's copies, and that of their scatter.
    with_targets = mean.T @ pool.cross  # Wᵀ·E[xyᵀ]
    between, within = mean.T @ pool.moments.times(mean)  # WᵀΣW and WᵀΓW
    residual_moments = np.array([pool.y_square - with_targets - with_targets.T + between + r * within, within])

    noise_factors = np.array([1, r]) / samples * np.array([1, 1 - r]) * u**2  # u1²/n and u2²·r(1-r)/n
    system_inverse = noise_factors[:, None] * np.linalg.inv(np.eye(2) - pair_traces * noise_factors)
    along_s, along_gamma = np.tensordot(system_inverse, residual_moments, 1)
    across_outputs = np.array([along_s, r * along_s + along_gamma])  # the factors of Σ and of Γ, since S = Σ + rΓ
    return Readouts(pool, resolvent, mean, across_outputs, residual_factor=float(noise_factors[0]))
