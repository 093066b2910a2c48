"""Predicted SGD curves: the mean and the variance of the readout at each step, in the eigenbasis of the Gram matrix.

This covers ``torch.optim.SGD`` from w = 0 with a constant step, with or without momentum and averaging, on
batches drawn with replacement. The gradient noise is taken to be that of Gaussian features, and
uncorrelated between eigendirections. docs/theory.md states the recursion.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from torch_noiseinj._util.checks import Array

_LEAST_VARIANCE = 1e-300  # keeps a division by the standard deviation defined


class Trajectory(NamedTuple):
    """The predicted course of SGD, with one row for each requested step."""

    train_error: Array  # half the expected mean squared residual
    mean: Array  # of the readout over random batches, as (steps, eigendirections)
    variance: Array  # of the readout, in the same shape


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
    """Predict the training error, and the mean and the variance of the readout, at the given ``steps`` of SGD.

    In the eigenbasis of the Gram matrix, a readout w has the mean squared residual energy - 2·rhsᵀw + Σ curvature·w².
    SGD minimises half of that, plus ridge/2·‖w‖². The result describes the running average of its iterates.

    Args:
        curvature: The eigenvalues of the features' Gram matrix, without the ridge.
        rhs: The mean of features·target, in that eigenbasis.
        energy: The mean squared target.
        averaging_rate: For each step, the weight of the newest iterate in the running average. 1 means no averaging.
    """
    ridged_curvature = curvature + ridge
    wanted_steps = set(steps)
    # In each eigendirection, the means of the iterate w, of the momentum buffer b and of the running average a.
    w, b, a = np.zeros((3, len(curvature)))
    # Their variances and covariances: ww is Var w, wb is Cov(w, b), and so on.
    ww, wb, bb, aw, ab, aa = np.zeros((6, len(curvature)))
    rows = []

    def mean_squared_residual(mean: Array, variance: Array) -> float:
        return float(energy - 2 * rhs @ mean + curvature @ (mean * mean + variance))

    for step in range(1, max(steps) + 1):
        gradient = curvature * w - rhs
        noise_variance = (curvature * (mean_squared_residual(w, ww) + curvature * ww) + gradient**2) / batch_size

        # b ← momentum·b + ridged_curvature·w - rhs + noise
        b = momentum * b + gradient + ridge * w
        old_b_with_new_b = momentum * bb + ridged_curvature * wb
        wb = momentum * wb + ridged_curvature * ww
        ab = momentum * ab + ridged_curvature * aw
        bb = momentum * old_b_with_new_b + ridged_curvature * wb + noise_variance

        # w ← w - lr·b
        w = w - lr * b
        ww = ww - lr * (2 * wb - lr * bb)
        wb = wb - lr * bb
        aw = aw - lr * ab

        # a ← (1 - rate)·a + rate·w
        rate = averaging_rate(step)
        a = a + rate * (w - a)
        aa = (1 - rate) ** 2 * aa + 2 * rate * (1 - rate) * aw + rate**2 * ww
        aw = aw + rate * (ww - aw)
        ab = ab + rate * (wb - ab)

        if step in wanted_steps:
            rows.append((mean_squared_residual(a, aa) / 2, a, np.maximum(aa, 0)))
    return Trajectory(*(np.array(column) for column in zip(*rows, strict=True)))


def expected_test_error(path: Trajectory, features: Array, y: Array, classifies: bool) -> Array:
    """Return the expected test error at each step of ``path``, taking the readout to be Gaussian.

    ``features`` are those of the clean test samples, in the same eigenbasis as ``path``. The error is the share of
    outputs whose sign differs from the ±1 target ``y`` if ``classifies``, and else the mean squared error.
    """
    output_mean = path.mean @ features.T
    output_variance = path.variance @ (features**2).T
    if classifies:
        return ndtr(-y * output_mean / np.sqrt(np.maximum(output_variance, _LEAST_VARIANCE))).mean(1)
    return ((output_mean - y) ** 2 + output_variance).mean(1)
