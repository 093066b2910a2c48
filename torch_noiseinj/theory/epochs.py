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
    energy: Array  # the mean squared target, as (outputs, 1)

    def mean_squared_residual(self, mean: Array, variance: Array | float = 0.0) -> Array:
        """Return each output's expected mean squared residual, as (outputs, 1), for weights with these moments."""
        change = self.curvature * (mean**2 + variance) - 2 * self.rhs * mean
        return np.maximum(self.energy + change.sum(1, keepdims=True), 0)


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
    """Return what decides whether SGD on these ``batches`` diverges, with their noise averaged over an epoch."""
    between, within = noise.per_weight_variance
    of_samples = np.mean([batches.variance(size) for size in batches.sizes])
    of_copies = np.mean([1 / size for size in batches.sizes])
    return Stability(problem.curvature + ridge, momentum, of_samples * between + of_copies * within)


class _UnseenSamples:
    """How far the mean gradient of the samples that an epoch has not yet used exceeds that of all samples.

    A step lowers its own samples' residuals more than the others', and later steps undo a part of that. The excess is
    the sum of what is left of this, over the epoch's earlier steps.
    """

    def __init__(self, iterate: Iterate, noise: GradientNoise, problem: LeastSquares, batches: Batches, steps: int):
        self._copy_covariance = noise.copy_covariance
        shared_curvature = problem.curvature  # the part that all copies of a sample share
        if self._copy_covariance is not None:
            shared_curvature = shared_curvature - self._copy_covariance.diagonal()
        length = min(len(batches.sizes), steps)
        self._responses = np.zeros(length)  # the share of a step's gradient that is in the excess 1, 2, ... steps later
        zeros = np.zeros_like(shared_curvature)
        in_w, in_b = iterate.carried(zeros, zeros, 1.0)
        for lag in range(length):
            self._responses[lag] = batches.covariance * shared_curvature @ in_w
            in_w, in_b = iterate.carried(in_w, in_b)
        # At each position, how many times as large their residuals are as all samples', if those are steady.
        self.residual_ratios = np.ones(length)
        for position in range(1, length):
            earlier = 1 + 2 * (self.residual_ratios[:position] - 1)  # as ``excess`` remembers a gradient of 1
            self.residual_ratios[position] += self._responses[position - 1 :: -1] @ earlier
        self._span = math.ceil(length / _MOST_SPANS)
        self._gradients = np.zeros((_MOST_SPANS, *problem.rhs.shape))

    def excess(self, position: int, gradient: Array, weights: Array) -> Array:
        """Return the excess at this ``position`` of an epoch, and remember the step's mean ``gradient`` for later."""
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
    """
    wanted_steps, sizes, rows = set(steps), batches.sizes, []
    iterate = Iterate(problem.curvature, problem.rhs.shape, ridge=ridge, lr=lr, momentum=momentum)
    unseen = _UnseenSamples(iterate, noise, problem, batches, max(steps))
    least_residual = _ROUNDING * problem.energy + np.finfo(float).tiny
    # The weights at which the gradient's noise was last computed, with the residual and the noise there.
    known_w, known_residual, known_noise = iterate.w, problem.energy + least_residual, noise.at(iterate.w)

    for step in range(max(steps)):
        position = step % len(sizes)
        size = sizes[position]
        residual = problem.mean_squared_residual(iterate.w) + least_residual
        if ((iterate.w - known_w) ** 2 @ problem.curvature).sum() > _MOST_DRIFT * residual.sum():
            known_w, known_residual, known_noise = iterate.w, residual, noise.at(iterate.w)
        between, within = (part * (residual / known_residual) for part in known_noise)
        between = between * unseen.residual_ratios[position] ** 2
        more_between, more_within = (iterate.ww @ part for part in noise.per_weight_variance)
        noise_variance = batches.variance(size) * (between + more_between) + (within + more_within) / size

        # Only the noise at the mean weights cancels over an epoch. These are the covariances of w and b with that noise
        # in any of the epoch's batches that are still to come, for each unit of its standard deviation.
        if position == 0:
            with_w, with_b = np.zeros((2, *problem.rhs.shape))
        std = np.sqrt(between)
        gradient = problem.curvature * iterate.w - problem.rhs
        gradient += unseen.excess(position, gradient, iterate.w)
        iterate.step(gradient, noise_variance, std * with_w, std * with_b)
        with_w, with_b = iterate.carried(with_w, with_b, batches.covariance * std)

        if step + 1 in wanted_steps:
            variance = np.maximum(iterate.ww, 0)
            rows.append((problem.mean_squared_residual(iterate.w, variance).sum() / 2, iterate.w, variance))
    return Trajectory(*(np.array(column) for column in zip(*rows, strict=True)))
