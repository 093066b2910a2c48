"""Predicted SGD curves: the mean and the variance of the weights, one eigendirection at a time.

It covers ``torch.optim.SGD`` from w = 0 with a constant step, with or without momentum and averaging, on
batches drawn with replacement. The gradient noise is taken to be that of Gaussian features, and
uncorrelated between eigendirections. docs/theory.md states the recursion.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from torch_noiseinj._util.checks import Array


class Trajectory(NamedTuple):
    """One row for each requested step; the weights are in the eigenbasis."""

    train_error: Array
    mean: Array
    variance: Array


def trajectory(
    curvature: Array,
    rhs: Array,
    energy: float,
    steps: Sequence[int],
    *,
    ridge: float,
    lr: float,
    batch_size: int,
    momentum: float,
    averaging_rate: Callable[[int], float],
) -> Trajectory:
    """Follow SGD on the mean squared residual energy - 2·rhsᵀw + Σ curvature·w².

    The state of a direction is the iterate w, the momentum buffer b and the running average a.
    """
    h, stiffness, wanted = curvature, curvature + ridge, set(steps)
    w, b, a, ww, wb, bb, aw, ab, aa = np.zeros((9, len(h)))
    rows = []

    def residual(mean: Array, variance: Array) -> float:
        return float(energy - 2 * rhs @ mean + h @ (mean * mean + variance))

    for step in range(1, max(steps) + 1):
        gradient, rate = h * w - rhs, averaging_rate(step)
        noise = (h * (residual(w, ww) + h * ww) + gradient**2) / batch_size
        # b ← momentum·b + stiffness·w - rhs + noise
        b = momentum * b + gradient + ridge * w
        mixed = momentum * bb + stiffness * wb
        wb, ab = momentum * wb + stiffness * ww, momentum * ab + stiffness * aw
        bb = momentum * mixed + stiffness * wb + noise
        # w ← w - lr·b
        w = w - lr * b
        ww, wb, aw = ww - lr * (2 * wb - lr * bb), wb - lr * bb, aw - lr * ab
        # a ← (1 - rate)·a + rate·w
        a = a + rate * (w - a)
        aa = (1 - rate) ** 2 * aa + 2 * rate * (1 - rate) * aw + rate**2 * ww
        aw, ab = aw + rate * (ww - aw), ab + rate * (wb - ab)
        if step in wanted:
            rows.append((residual(a, aa) / 2, a, np.maximum(aa, 0)))
    return Trajectory(*(np.array(column) for column in zip(*rows, strict=True)))


def expected_test_error(path: Trajectory, features: Array, y: Array, classifies: bool) -> Array:
    """The error on clean test ``features``, given in the eigenbasis, of Gaussian weights."""
    mean, variance = path.mean @ features.T, path.variance @ (features**2).T
    if classifies:
        return ndtr(-y * mean / np.sqrt(np.maximum(variance, 1e-300))).mean(1)
    return ((mean - y) ** 2 + variance).mean(1)
