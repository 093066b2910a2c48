"""The noise in one sample's gradient, from the actual features, and the learning rates that it allows.

The gradient of a sample with features x and residual r is x·r. It varies for two reasons, which batches treat
differently: *between* the samples, and *within* a sample, as its copies differ. Two independent copies of each sample
separate them, since the mean of the product of their gradients is the square of the sample's mean gradient.

Everything is in the eigenbasis of the Gram matrix, whose directions are taken to fluctuate without correlation.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from torch_noiseinj._util.checks import Array

_POWER_ITERATIONS = 100  # for the largest eigenvalue of a matrix of positive entries, which stands well clear
_BELOW_EDGE = 1 - 1e-9  # of the rate at which descent without noise diverges, where the noise's gain is infinite


class Variances(NamedTuple):
    """The two parts of the variance of one sample's gradient."""

    between: Array
    within: Array


class GradientNoise:
    """The variance of the gradient of a random sample, in each eigendirection.

    Args:
        first: The features of one copy of some samples, as (rows, eigendirections).
        second: Those of another, independent copy of the same samples. ``None`` says that the rows are fixed.
        y: The rows' targets, as (outputs, rows).
    """

    def __init__(self, first: Array, second: Array | None, y: Array) -> None:
        self._first, self._second, self._y = first, second, y
        self._products = first * (first if second is None else second)
        between = self._products.T @ self._products / len(first)
        within = np.zeros_like(between)
        self.copy_covariance = None  # of a copy's features around their sample's mean, averaged over the samples
        if second is not None:
            half_gap = (first**2 - second**2) / np.sqrt(2 * len(first))
            within = half_gap.T @ half_gap
            half_gap = (first - second) / np.sqrt(2 * len(first))
            self.copy_covariance = half_gap.T @ half_gap
        between[np.diag_indices_from(between)] -= self._products.mean(0) ** 2
        # Entry (j, l) is the variance that the gradient gains in direction j, for each unit of the weights' in l.
        self.per_weight_variance = Variances(np.maximum(between, 0, out=between), within)

    def at(self, weights: Array) -> Variances:
        """Return the gradient's variance at fixed ``weights``. All three are (outputs, eigendirections)."""
        first, second, rows = self._first, self._second, len(self._first)
        residuals = weights @ first.T - self._y
        if second is None:
            between = residuals**2 @ self._products / rows - (residuals @ first / rows) ** 2
            return Variances(np.maximum(between, 0), np.zeros_like(between))
        other_residuals = weights @ second.T - self._y
        of_both = (residuals * other_residuals) @ self._products / rows
        of_each = (residuals**2 @ first**2 + other_residuals**2 @ second**2) / (2 * rows)
        mean = (residuals @ first + other_residuals @ second) / (2 * rows)
        return Variances(np.maximum(of_both - mean**2, 0), np.maximum(of_each - of_both, 0))


class Stability(NamedTuple):
    """Whether the variance of SGD's weights stays bounded. Their variance adds noise, which adds to their variance."""

    ridged_curvature: Array
    momentum: float
    noise_per_weight_variance: Array  # as ``GradientNoise.per_weight_variance``, but for the mean over a batch

    @property
    def _edge(self) -> float:
        """The learning rate from which descent diverges even without noise."""
        return 2 * (1 + self.momentum) / self.ridged_curvature.max()

    def feedback(self, lr: float) -> float:
        """Return the variance that a unit of the weights' variance causes in the long run. From 1 up, SGD diverges."""
        if lr >= self._edge:
            return np.inf
        curvature, momentum = self.ridged_curvature, self.momentum
        variance_per_noise = lr * (1 + momentum) / ((1 - momentum) * curvature * (2 * (1 + momentum) - lr * curvature))
        variance, growth = 1 / curvature, 0.0
        for _ in range(_POWER_ITERATIONS):
            variance = variance_per_noise * (self.noise_per_weight_variance @ variance)
            if not (growth := float(curvature @ variance)):
                break
            variance /= growth
        return growth

    def largest_lr(self) -> float:
        """Return the learning rate above which SGD diverges."""
        highest = _BELOW_EDGE * self._edge
        if self.feedback(highest) < 1:
            return self._edge
        return brentq(lambda share: self.feedback(share * highest) - 1, 0, 1, rtol=1e-4) * highest
