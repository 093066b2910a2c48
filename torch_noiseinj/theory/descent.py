"""Predicted SGD curves: the mean and the variance of the readout at each step, in the eigenbasis of the Gram matrix.

``Iterate`` carries those moments through one step of ``torch.optim.SGD``. ``trajectory`` follows the package's own
SGD: from w = 0 with a constant step, with or without momentum and averaging, on batches drawn with replacement. It
takes the gradient noise to be that of Gaussian features, and uncorrelated between eigendirections.
docs/reference/theory.md states the recursion.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import ndtr

from torch_noiseinj._util.checks import Array

_LEAST_VARIANCE = 1e-300  # keeps a division by the standard deviation defined
_CLASS_NODES = 12  # of the quadrature over the right class's output, whose integrand is smooth and bounded


class Trajectory(NamedTuple):
    """The predicted course of SGD, with one row for each requested step."""

    train_error: Array  # half the expected mean squared residual
    mean: Array  # of the readout over random batches, as (steps, eigendirections), or (steps, outputs, eigendirections)
    variance: Array  # of the readout, in the same shape


class Iterate:
    """The moments of SGD's weights w and of its momentum buffer b, in each eigendirection. Both start at zero.

    ``w`` and ``b`` are the means, ``ww`` and ``bb`` the variances, and ``wb`` the covariance. All have the ``shape``,
    whose last axis is that of ``curvature``, the eigenvalues of the Gram matrix.
    """

    def __init__(self, curvature: Array, shape: tuple[int, ...], *, ridge: float, lr: float, momentum: float) -> None:
        self.ridged_curvature, self.ridge, self.lr, self.momentum = curvature + ridge, ridge, lr, momentum
        self.w, self.b, self.ww, self.wb, self.bb = np.zeros((5, *shape))

    def carried(self, in_w: Array, in_b: Array, in_gradient: Array | float = 0.0) -> tuple[Array, Array]:
        """Return what one step makes of a disturbance of w and b, given any disturbance of that step's gradient.

        The step is linear, so this also carries forward the covariances of w and b with any other random variable.
        """
        in_b = self.momentum * in_b + self.ridged_curvature * in_w + in_gradient
        return in_w - self.lr * in_b, in_b

    def step(
        self,
        gradient: Array,
        noise_variance: Array,
        noise_with_w: Array | float = 0.0,
        noise_with_b: Array | float = 0.0,
    ) -> None:
        """Update the means, the variances and the covariance of w and b by one step of SGD with momentum.

        ``gradient`` is the mean gradient of the loss without the ridge, and ``noise_variance`` the variance of a
        batch's gradient around it. The last two arguments are that noise's covariances with w and b, which are 0 if the
        batches are independent. Around their means, the new b is momentum·b + curvature·w + noise.
        """
        momentum, curvature, lr = self.momentum, self.ridged_curvature, self.lr

        # b ← momentum·b + gradient + ridge·w + noise
        self.b = momentum * self.b + gradient + self.ridge * self.w
        old_b_with_new_b = momentum * self.bb + curvature * self.wb + noise_with_b
        noise_with_new_b = momentum * noise_with_b + curvature * noise_with_w + noise_variance
        self.wb = momentum * self.wb + curvature * self.ww + noise_with_w
        self.bb = momentum * old_b_with_new_b + curvature * self.wb + noise_with_new_b

        # w ← w - lr·b
        self.w = self.w - lr * self.b
        self.ww = self.ww - lr * (2 * self.wb - lr * self.bb)
        self.wb = self.wb - lr * self.bb


def trajectory(
    curvature: Array,
    rhs: Array,
    y_square: float,
    steps: Sequence[int],
    *,
    ridge: float,
    lr: float,
    batch_size: int,
    momentum: float,
    averaging_rate: Callable[[int], float],
) -> Trajectory:
    """Predict the training error, and the mean and the variance of the readout, at the given ``steps`` of SGD.

    In the eigenbasis of the Gram matrix, a readout w has the mean squared residual y_square - 2·rhsᵀw + Σ curvature·w².
    SGD minimises half of that, plus ridge/2·‖w‖². The result describes the running average of its iterates.

    Args:
        curvature: The eigenvalues of the features' Gram matrix, without the ridge.
        rhs: The mean of features·target, in that eigenbasis. It is the right-hand side of the normal equations.
        y_square: The mean squared target.
        averaging_rate: For each step, the weight of the newest iterate in the running average. 1 means no averaging.
    """
    wanted_steps = set(steps)
    iterate = Iterate(curvature, curvature.shape, ridge=ridge, lr=lr, momentum=momentum)
    # In each eigendirection, the mean of the running average a, its covariances with w and b, and its variance.
    a, aw, ab, aa = np.zeros((4, len(curvature)))
    logged = []  # the fields of ``Trajectory`` at each wanted step

    def mean_squared_residual(mean: Array, variance: Array) -> float:
        return float(y_square - 2 * rhs @ mean + curvature @ (mean * mean + variance))

    for step in range(1, max(steps) + 1):
        gradient = curvature * iterate.w - rhs
        # For Gaussian features, one sample's gradient has the variance residual_noise + gradient².
        residual_noise = curvature * (mean_squared_residual(iterate.w, iterate.ww) + curvature * iterate.ww)
        iterate.step(gradient, (residual_noise + gradient**2) / batch_size)
        aw, ab = iterate.carried(aw, ab)

        # a ← (1 - rate)·a + rate·w
        rate = averaging_rate(step)
        a = a + rate * (iterate.w - a)
        aa = (1 - rate) ** 2 * aa + 2 * rate * (1 - rate) * aw + rate**2 * iterate.ww
        aw = aw + rate * (iterate.ww - aw)
        ab = ab + rate * (iterate.wb - ab)

        if step in wanted_steps:
            logged.append((mean_squared_residual(a, aa) / 2, a, np.maximum(aa, 0)))
    train_error, mean, variance = map(np.array, zip(*logged, strict=True))
    return Trajectory(train_error, mean, variance)


def expected_test_error(path: Trajectory, features: Array, y: Array, classifies: bool) -> Array:
    """Return the expected test error at each step of ``path``, which has one output, for a Gaussian readout.

    ``features`` are those of the clean test samples, in the same eigenbasis as ``path``. The error is the share of
    outputs whose sign differs from the ±1 target ``y`` if ``classifies``, and else the mean squared error.
    """
    output_mean = path.mean @ features.T
    output_variance = path.variance @ (features**2).T
    if classifies:
        return ndtr(-y * output_mean / np.sqrt(np.maximum(output_variance, _LEAST_VARIANCE))).mean(1)
    return ((output_mean - y) ** 2 + output_variance).mean(1)


def expected_wrong_classes(path: Trajectory, features: Array, classes: np.ndarray) -> Array:
    """Return, at each step of ``path``, the expected share of test samples whose largest output is not their class's.

    ``path`` has an output for each class. ``features`` are the test samples', in the eigenbasis of ``path``, and
    ``classes`` holds their classes. The outputs are taken to be independent Gaussians. Gauss-Hermite quadrature runs
    over the right class's output. At each node, the prediction is correct if all other outputs lie below that one.
    """
    nodes, weights = hermegauss(_CLASS_NODES)
    weights /= weights.sum()
    outputs, samples, squared_features = path.mean.shape[1], np.arange(len(classes)), features**2
    # All samples' targets have the same sum, so the outputs' noises sum to about zero. Their differences then vary as
    # those of independent outputs would, if their variance were larger by this factor.
    inflation = outputs / (outputs - 1)
    errors = []
    for mean, variance in zip(path.mean, path.variance, strict=True):
        output_mean = mean @ features.T
        output_std = np.sqrt(np.maximum(inflation * variance @ squared_features.T, _LEAST_VARIANCE))
        right_output = output_mean[classes, samples] + nodes[:, None] * output_std[classes, samples]
        chance_below = ndtr((right_output[:, None] - output_mean) / output_std)  # (nodes, outputs, samples)
        chance_below[:, classes, samples] = 1  # leaves the right class itself out of the product
        errors.append((weights @ (1 - chance_below.prod(1))).mean())
    return np.array(errors)
