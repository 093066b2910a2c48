"""The predicted course of SGD on the batches of a shuffling ``DataLoader``, or on batches drawn with replacement.

An epoch holds each of the n samples once, which changes SGD in three ways.

- A batch of B samples varies less, by the factor (n - B)/(n - 1), so a full batch does not vary at all.
- The noises of two batches of one epoch have the covariance -1/(n - 1) times a sample's variance. So they cancel in
  the directions that move little during an epoch.
- The samples that are still to come have not been trained on in this epoch. Their residuals are larger than the mean
  over all samples, so descent is faster, and its noise larger.

The noise of fresh copies does not cancel. Full-batch descent on fixed rows is predicted exactly. Otherwise the error
of the prediction grows with ``Stability.feedback``.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj.theory.descent import Iterate, Trajectory
from torch_noiseinj.theory.gradient_noise import GradientNoise, Stability

# The gradient's variance needs a pass over the rows. It is computed anew once the mean outputs have moved by this share
# of the mean squared residual, and until then follows that residual.
_MOST_DRIFT = 3e-3
_ROUNDING = 1e-14  # a mean squared residual below this share of the mean squared target is lost in rounding
_MOST_SPANS = 64  # the gradients of a longer epoch are remembered as sums over this many spans of steps


class LeastSquares(NamedTuple):
    """A problem in the eigenbasis of its Gram matrix, whose eigenvalues ``curvature`` are all above 0."""

    curvature: Array
    rhs: Array  # the mean of features·target, as (outputs, eigendirections)
    y_square: Array  # the mean squared target, as (outputs, 1)

    def mean_squared_residual(self, mean: Array, variance: Array | float = 0.0) -> Array:
        """Return each output's expected mean squared residual, as (outputs, 1), for weights with these moments."""
        change = self.curvature * (mean**2 + variance) - 2 * self.rhs * mean
        return np.maximum(self.y_square + change.sum(1, keepdims=True), 0)


class Batches(NamedTuple):
    """How a loop draws batches from its ``samples``. The other fields are those of PyTorch's samplers."""

    samples: int
    batch_size: int
    replacement: bool
    drop_last: bool

    @property
    def sizes(self) -> list[int]:
        """The size of each batch of an epoch. With replacement, each batch is an epoch of its own."""
        if self.replacement:
            return [self.batch_size]
        whole_batches, rest = divmod(self.samples, self.batch_size)
        return [self.batch_size] * whole_batches + ([rest] if rest and not self.drop_last else [])

    def variance(self, size: int) -> float:
        """Return the variance of the mean over a batch of that ``size``, for a value whose variance is 1."""
        if self.replacement:
            return 1 / size
        return (self.samples - size) / max(self.samples - 1, 1) / size

    @property
    def covariance(self) -> float:
        """The covariance of two such means in one epoch."""
        return -1 / max(self.samples - 1, 1)


def stability(
    problem: LeastSquares, noise: GradientNoise, batches: Batches, ridge: float, momentum: float
) -> Stability:
    """Return what decides whether SGD on these ``batches`` diverges, with their noise averaged over an epoch.

    The gradient's variance between samples and its variance within a sample's copies each shrink by their own factor in
    the mean over a batch.
    """
    between, within = noise.per_weight_variance
    between_factor = np.mean([batches.variance(size) for size in batches.sizes])
    within_factor = np.mean([1 / size for size in batches.sizes])
    return Stability(problem.curvature + ridge, momentum, between_factor * between + within_factor * within)


class _UnseenSamples:
    """How far the mean gradient of the samples that an epoch has not yet used exceeds that of all samples.

    A step lowers its own samples' residuals more than the others', and later steps undo a part of that. The excess is
    the sum of what is left of this, over the epoch's earlier steps.
    """

    def __init__(self, iterate: Iterate, noise: GradientNoise, problem: LeastSquares, batches: Batches, steps: int):
        """Prepare the two tables from which the excess follows, for SGD that takes ``steps`` steps in all.

        ``_responses[lag]`` is the share of a step's gradient that is in the excess lag + 1 steps later. It is found by
        following a gradient of 1 through the ``iterate``'s steps. ``residual_ratios[position]`` is the unseen samples'
        residual over that of all samples at this position of an epoch, if the latter is steady.
        """
        self._copy_covariance = noise.copy_covariance
        shared_curvature = problem.curvature  # the part that all copies of a sample share
        if self._copy_covariance is not None:
            shared_curvature = shared_curvature - self._copy_covariance.diagonal()
        epoch_steps = min(len(batches.sizes), steps)

        self._responses = np.zeros(epoch_steps)
        zeros = np.zeros_like(shared_curvature)
        in_w, in_b = iterate.carried(zeros, zeros, in_gradient=1.0)
        for lag in range(epoch_steps):
            self._responses[lag] = batches.covariance * shared_curvature @ in_w
            in_w, in_b = iterate.carried(in_w, in_b)

        self.residual_ratios = np.ones(epoch_steps)
        for position in range(1, epoch_steps):
            earlier_gradients = 1 + 2 * (self.residual_ratios[:position] - 1)  # gradient + 2·excess, as in ``excess``
            self.residual_ratios[position] += self._responses[position - 1 :: -1] @ earlier_gradients

        # To bound the memory, the epoch's gradients are remembered as sums over spans of this many steps.
        self._span = math.ceil(epoch_steps / _MOST_SPANS)
        self._gradients = np.zeros((_MOST_SPANS, *problem.rhs.shape))

    def excess(self, position: int, gradient: Array, weights: Array) -> Array:
        """Return the excess at this ``position`` of an epoch, and remember the step's mean ``gradient`` for later.

        The excess is Σ response(lag)·gradient over the epoch's earlier steps. Their gradients are stored as sums over
        spans of steps, and each span takes the lag of its middle step. Only the part of a gradient that all copies of a
        sample share is stored, so the part that the copies' covariance causes at the mean ``weights`` is subtracted.
        """
        if position == 0:
            self._gradients[:] = 0
        starts = np.arange(0, position, self._span)
        middles = (starts + np.minimum(starts + self._span, position) - 1) // 2
        excess = np.tensordot(self._responses[position - 1 - middles], self._gradients[: len(starts)], 1)
        if self._copy_covariance is not None:
            gradient = gradient - weights @ self._copy_covariance
        # The excess counts twice: it is in the step's gradient, and the responses let all samples undo a step, although
        # its own samples do not come again in this epoch. That is the leave-one-out correction of the responses.
        self._gradients[position // self._span] += gradient + 2 * excess
        return excess


def epoch_trajectory(
    problem: LeastSquares,
    noise: GradientNoise,
    batches: Batches,
    steps: Sequence[int],
    *,
    ridge: float,
    lr: float,
    momentum: float,
) -> Trajectory:
    """Predict the training error, and the mean and the variance of the readout, at the given ``steps`` of SGD.

    SGD starts from zero, and minimises half the mean squared residual, summed over the outputs, plus ridge/2·‖w‖².

    The gradient's noise at the mean weights is costly, so it is cached with the weights and the mean squared residual
    for which it was computed. It is scaled with the residual, and computed anew once the outputs have moved much.
    """
    wanted_steps, sizes = set(steps), batches.sizes
    iterate = Iterate(problem.curvature, problem.rhs.shape, ridge=ridge, lr=lr, momentum=momentum)
    unseen = _UnseenSamples(iterate, noise, problem, batches, max(steps))
    least_residual = _ROUNDING * problem.y_square + np.finfo(float).tiny
    cached_w, cached_residual, cached_noise = iterate.w, problem.y_square + least_residual, noise.at(iterate.w)
    logged = []  # the fields of ``Trajectory`` at each wanted step

    for step in range(max(steps)):
        position = step % len(sizes)  # in the epoch
        size = sizes[position]

        residual = problem.mean_squared_residual(iterate.w) + least_residual
        squared_output_change = ((iterate.w - cached_w) ** 2 @ problem.curvature).sum()
        if squared_output_change > _MOST_DRIFT * residual.sum():
            cached_w, cached_residual, cached_noise = iterate.w, residual, noise.at(iterate.w)

        # A sample's gradient varies between samples and within its copies. The weights' own variance adds to both.
        between, within = (part * (residual / cached_residual) for part in cached_noise)
        between = between * unseen.residual_ratios[position] ** 2
        more_between, more_within = (iterate.ww @ part for part in noise.per_weight_variance)
        noise_variance = batches.variance(size) * (between + more_between) + (within + more_within) / size

        # Only the noise ``between`` cancels over an epoch. with_w and with_b are the covariances of w and of the
        # momentum buffer b with that noise in the epoch's later batches, divided by the noise's standard deviation.
        if position == 0:
            with_w, with_b = np.zeros((2, *problem.rhs.shape))
        std = np.sqrt(between)
        gradient = problem.curvature * iterate.w - problem.rhs
        gradient += unseen.excess(position, gradient, iterate.w)
        iterate.step(gradient, noise_variance, noise_with_w=std * with_w, noise_with_b=std * with_b)
        with_w, with_b = iterate.carried(with_w, with_b, in_gradient=batches.covariance * std)

        if step + 1 in wanted_steps:
            variance = np.maximum(iterate.ww, 0)
            logged.append((problem.mean_squared_residual(iterate.w, variance).sum() / 2, iterate.w, variance))
    train_error, mean, variance = map(np.array, zip(*logged, strict=True))
    return Trajectory(train_error, mean, variance)
