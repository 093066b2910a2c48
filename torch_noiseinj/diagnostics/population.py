"""The sampled theory: many samples stand for their population, and predict the fit to any smaller number of them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.products import add_gram, symmetrised
from torch_noiseinj._util.streams import Stream, torch_stream
from torch_noiseinj.fit.closed_form.sums import Sums
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.theory.covariances import Pool, readouts

_MOST_COPIES = 64  # of each sample, from which the moments of a copy are estimated
_LEAST_RIDGE = 1e-8  # the prediction inverts a matrix that can be singular without a ridge
_JITTER = 1e-6  # of each variance, which is added so that a singular covariance has a Cholesky factor
_DRAWN_COLUMNS, _LEAST_PAIRS = 64, 4  # of the readouts that are drawn: their pairs times their outputs, and the pairs


class PredictedFits(NamedTuple):
    """Readouts that are distributed like the fits to random training sets, and the training error of those."""

    weights: Tensor  # (width, readouts, outputs)
    intercepts: Tensor  # (readouts, outputs)
    train_error: float

    def outputs(self, features: Tensor) -> Tensor:
        """Return the outputs for the leading columns of ``features``, as (readouts, samples, outputs)."""
        outputs = features[:, : len(self.weights)] @ self.weights.flatten(1).to(features.dtype)
        return (outputs.view(len(features), *self.intercepts.shape) + self.intercepts.to(outputs)).transpose(0, 1)


class Population:
    """The second moments of the features of a design's samples, each with that many ``copies``, and of its targets."""

    def __init__(self, design: Design, targets: Targets, copies: float) -> None:
        """Split the second moment of a copy, without bias, into its parts between the samples and within them."""
        self._copies, self._seed = design.distinct_copies(copies), design.seed
        made = self._copies if self._copies == math.inf else min(self._copies, _MOST_COPIES)
        centred, self._y_mean = targets.centred()
        means = targets.y.new_zeros(len(design.x), design.width)
        in_float32 = 1 < made < math.inf and design.form is None
        equations = Sums.of(design, centred, made, means=means, in_float32=in_float32).normal_equations(design.width)
        self._x_mean, between = equations.x_mean, symmetrised(equations.gram)
        means -= self._x_mean
        within = factor = None
        if made > 1:
            of_means = torch.zeros_like(between)
            add_gram(of_means, means)
            within = (between - symmetrised(of_means) / len(means)) / (1 - 1 / made)
            between = between - within
        cross, self._has_intercept = equations.rhs, targets.intercept
        if self._has_intercept:  # it is a first feature that is always 1, and is orthogonal to the centred others
            between, means = torch.block_diag(between.new_ones(1, 1), between), functional.pad(means, (1, 0), value=1)
            cross, within = functional.pad(cross, (0, 0, 1, 0)), within if within is None else _with_zeros(within)
        if within is not None:
            jitter = _JITTER * (within.diagonal() + _JITTER * between.diagonal().mean())
            factor = torch.linalg.cholesky_ex(within + jitter.diag()).L
        self._pool = Pool(between, within, factor, cross, centred.y.T @ centred.y / len(means), means, centred.y)

    def fits(self, width: int, samples: int, ridge: float, exact_intercept: bool = False) -> PredictedFits:
        """Predict the fits of the first ``width`` features to that many ``samples``.

        With ``exact_intercept``, they do not vary with the mean of their targets, as those of a calibrated classifier.
        """
        first = int(self._has_intercept)  # the position of the first feature in the pool
        ridges = functional.pad(self._x_mean.new_full((width,), max(ridge, _LEAST_RIDGE)), (first, 0))
        distribution = readouts(self._pool.narrowed(first + width), samples, self._copies, ridges)
        pairs = max(_DRAWN_COLUMNS // len(self._y_mean) // 2, _LEAST_PAIRS)
        drawn = distribution.drawn(pairs, torch_stream(CPU, self._seed, Stream.POOL))
        intercepts = self._y_mean - torch.tensordot(self._x_mean[:width], drawn[first:], 1)
        if first and not exact_intercept:
            intercepts += drawn[0]
        return PredictedFits(drawn[first:], intercepts, distribution.train_error)


def _with_zeros(matrix: Tensor) -> Tensor:
    """Return the matrix with a first row and a first column of zeros."""
    return functional.pad(matrix, (1, 0, 1, 0))
