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
_BELOW_EDGE = 1 - 1e-9  # of the rate at which descent without noise diverges, where the feedback is infinite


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
        """Compute how much gradient noise a variance of the weights causes, from the features' fourth moments.

        With x and x' for the two copies, and means over the samples, entry (j, l) of the two parts is

            between = mean(x_j·x'_j·x_l·x'_l), minus mean(x_j·x'_j)² on the diagonal
            within  = mean((x_j² - x'_j²)·(x_l² - x'_l²))/2
        """
        self._first, self._second, self._y = first, second, y
        self._products = first * (first if second is None else second)
        between = self._products.T @ self._products / len(first)
        within = np.zeros_like(between)
        self.copy_covariance = None  # of a copy's features around their sample's mean, averaged over the samples
        if second is not None:
            differences = (first**2 - second**2) / np.sqrt(2 * len(first))
            within = differences.T @ differences
            differences = (first - second) / np.sqrt(2 * len(first))
            self.copy_covariance = differences.T @ differences
        between[np.diag_indices_from(between)] -= self._products.mean(0) ** 2
        # Entry (j, l) is the gradient's variance in direction j that a variance of 1 in weight l causes.
        self.per_weight_variance = Variances(np.maximum(between, 0, out=between), within)

    def at(self, weights: Array) -> Variances:
        """Return the variance of a sample's gradient at fixed ``weights``, each part as (outputs, eigendirections).

        Let g and g' be the gradients of a sample's two copies. The variance between samples is mean(g·g') - mean(g)²,
        and that within a sample is mean(g²) - mean(g·g'). Fixed rows have g' = g.
        """
        first, second, rows = self._first, self._second, len(self._first)
        residuals = weights @ first.T - self._y
        if second is None:
            between = residuals**2 @ self._products / rows - (residuals @ first / rows) ** 2
            return Variances(np.maximum(between, 0), np.zeros_like(between))
        other_residuals = weights @ second.T - self._y
        mean_product = (residuals * other_residuals) @ self._products / rows
        mean_square = (residuals**2 @ first**2 + other_residuals**2 @ second**2) / (2 * rows)
        mean = (residuals @ first + other_residuals @ second) / (2 * rows)
        return Variances(np.maximum(mean_product - mean**2, 0), np.maximum(mean_square - mean_product, 0))


class Stability(NamedTuple):
    """Whether the variance of SGD's weights stays bounded. Their variance adds noise, which adds to their variance."""

    ridged_curvature: Array
    momentum: float
    noise_per_weight_variance: Array  # as ``GradientNoise.per_weight_variance``, but for the mean over a batch

    @property
    def _largest_lr_without_noise(self) -> float:
        """The learning rate from which descent diverges even without noise."""
        return 2 * (1 + self.momentum) / self.ridged_curvature.max()

    def feedback(self, lr: float) -> float:
        """Return the factor by which the weights' variance reproduces itself in the long run. From 1 up, SGD diverges.

        A variance v of the weights causes the gradient noise noise_per_weight_variance·v, and steady noise causes the
        variance variance_per_noise·noise. The factor is the largest eigenvalue of that round trip, by power iteration.
        """
        if lr >= self._largest_lr_without_noise:
            return np.inf
        curvature, momentum = self.ridged_curvature, self.momentum
        variance_per_noise = lr * (1 + momentum) / ((1 - momentum) * curvature * (2 * (1 + momentum) - lr * curvature))
        variance = 1 / curvature  # any positive start will do
        for _ in range(_POWER_ITERATIONS):
            variance = variance_per_noise * (self.noise_per_weight_variance @ variance)
            growth = float(curvature @ variance)
            if growth == 0:  # the batches have no noise
                break
            variance /= growth
        return growth

    def largest_lr(self) -> float:
        """Return the learning rate above which SGD diverges, which is the one at which ``feedback`` reaches 1."""
        highest = _BELOW_EDGE * self._largest_lr_without_noise
        if self.feedback(highest) < 1:
            return self._largest_lr_without_noise
        return brentq(lambda share: self.feedback(share * highest) - 1, 0, 1, rtol=1e-4) * highest
