"""The squared error and the share of wrong classes against the samples and the copies: measured and predicted.

The theory takes the training rows for the population, so the measured fits draw their samples from those
rows with replacement. Both sides are scored on the held-out rows.
"""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.products import symmetrised
from torch_noiseinj._util.streams import Stream, derive_seed, numpy_stream
from torch_noiseinj.config.quantities import TEST_ERROR
from torch_noiseinj.diagnostics.trace import Trace
from torch_noiseinj.fit.averaging.held_out import HeldOut, HeldOutInputs
from torch_noiseinj.fit.closed_form.path import solve_path
from torch_noiseinj.fit.closed_form.sums import Sums
from torch_noiseinj.fit.closed_form.wide import WideProblem, is_wide
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.sizes import HELD_OUT_ROWS
from torch_noiseinj.fit.solution import FitRequest
from torch_noiseinj.metrics import SQUARED_ERROR, WRONG_CLASSES, class_index
from torch_noiseinj.samples.sparse import take
from torch_noiseinj.theory.covariances import Readouts, Scoring, readouts
from torch_noiseinj.theory.pools import FullMoments, LowRankMoments, Pool

POOL_ROWS = 20_000  # the most training samples that stand for the population, and the most test samples
POOL_COPIES = 32  # of each of those training samples, from which the moments of a copy are estimated
SAMPLES = (25, 50, 100, 200, 400, 800, 1600, 3200)
COPIES = (1, 2, 4, 8, 16)
COPIES_AT = 200  # samples, for the curve against the copies
TRAINING_SETS = 3  # that are drawn for each measured point
PAIRS = 3000  # samples of the pool whose own residuals enter the prediction of wrong classes
CLASS_ROWS = 2000  # the most test rows on which wrong classes are counted
LEAST_RIDGE = 1e-8  # the prediction inverts a matrix that can be singular without a ridge


def _second_moments(sums: Sums) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the means of xxᵀ, xyᵀ and yyᵀ over the summed rows, where x is the features followed by a constant 1.

    ``sums`` holds the products with [y, 1], so it has the constant among the targets. Here that moves to the features.
    """
    features_rows = torch.cat([symmetrised(sums.gram), sums.cross[:, -1:]], 1)
    constant_row = torch.cat([sums.cross[:, -1], sums.target_gram[-1, -1:]])
    xx = torch.cat([features_rows, constant_row[None]])
    xy = torch.cat([sums.cross[:, :-1], sums.target_gram[-1:, :-1]])
    yy, total_weight = sums.target_gram[:-1, :-1], float(sums.total_weight)
    return xx.cpu().numpy() / total_weight, xy.cpu().numpy() / total_weight, yy.cpu().numpy() / total_weight


def _with_constant(features: Tensor, origin: Tensor | None) -> np.ndarray:
    """Return the features, minus the ``origin`` if there is one, with a last column of ones for the intercept."""
    shifted = features if origin is None else features - origin
    return np.pad(shifted.cpu().numpy(), [(0, 0), (0, 1)], constant_values=1)


def _pool(design: Design, y: Tensor, copies: int) -> tuple[Pool, Tensor | None]:
    """Estimate the moments that the theory needs from that many ``copies`` of each sample.

    The second moment of a copy is split, without bias, into the parts between and within samples. The pool also keeps
    the mean features and the targets of the first samples. If the features have a large offset, that ``origin`` is
    subtracted from them, and returned too.
    """
    targets = Targets(y, intercept=True)
    of_copies, of_means = Sums.empty(design.width, targets), Sums.empty(design.width, targets)
    first_means = []
    for samples, chunks in itertools.groupby(design.chunks(0, copies), lambda chunk: chunk.samples):
        total = y.new_zeros(len(y[samples]), design.width)
        for chunk in chunks:  # these hold all copies of the same samples
            total += chunk.features.sum(0)
            of_copies.add(chunk.features, targets.subset(samples), design.has_ternary_rows)
        of_means.add(total[None] / copies, targets.subset(samples))
        if samples.start < PAIRS:
            first_means.append(total / copies)
    origin = of_copies.origin
    xx, xy, yy = _second_moments(of_copies)
    xx_of_means, _, _ = _second_moments(of_means.about(origin))
    bessel_correction = copies / (copies - 1) if copies > 1 else 0
    within = (xx - xx_of_means) * bessel_correction
    means = _with_constant(torch.cat(first_means)[:PAIRS], origin)
    moments = FullMoments(xx - within, within if design.is_augmented else None)
    return Pool(moments, xy, yy, means, y[: len(means)].cpu().numpy()), origin


def _wide_pool(design: Design, y: Tensor) -> tuple[Pool, Tensor | None]:
    """Return the exact moments of a design that ``is_wide`` at infinitely many copies, about the features' mean."""
    problem, targets = WideProblem(design, Targets(y, intercept=True)), y.cpu().numpy()
    means = _with_constant(problem.rows / problem.root_weights, None)
    moments = LowRankMoments(means, np.append(problem.variances.cpu().numpy(), 0))
    return Pool(moments, means.T @ targets / len(y), targets.T @ targets / len(y), means, targets), problem.x_mean


def _scoring(design: Design, test: HeldOut, origin: Tensor | None) -> Scoring:
    """Condense the test samples into no more rows than they have columns, by QR decompositions.

    The R of the rows [features, 1, y]/√samples has the same sums of products, so it gives any readout the same error.
    """
    rows = np.zeros((0, design.width + 1 + test.y.shape[1]))
    for start in range(0, len(test.y), HELD_OUT_ROWS):
        part = slice(start, start + HELD_OUT_ROWS)
        features = _with_constant(design.clean(take(test.x, part)), origin)
        rows = np.concatenate([rows, np.hstack([features, test.y[part].cpu().numpy()]) / math.sqrt(len(test.y))])
        if len(rows) > rows.shape[1]:
            rows = np.asarray(np.linalg.qr(rows, "r"))
    return Scoring(rows[:, : design.width + 1], rows[:, design.width + 1 :])


class _Curves:
    """Measures and predicts the test errors of ridge regression on any number of samples from the training set."""

    def __init__(self, design: Design, y: Tensor, test: HeldOut, copies: float, ridge: float, classifies: bool) -> None:
        """Estimate the moments of the training samples (the ``pool``), and prepare the test samples for scoring."""
        self.design = design.in_float64().subset(slice(POOL_ROWS))
        self.ridge, self.classifies = max(ridge, LEAST_RIDGE), classifies
        self.y_mean = y.mean(0)
        self.y, self.test = y[:POOL_ROWS] - self.y_mean, HeldOut(take(test.x, slice(POOL_ROWS)), test.y[:POOL_ROWS])
        # A network's features are costly. So its pool has only the copies that the trial has made, and fewer fits.
        self.most_copies = min(max(copies, 2), POOL_COPIES) if design.features.is_costly else POOL_COPIES
        self.training_sets = 1 if design.features.is_costly and design.is_augmented else TRAINING_SETS
        # ``origin`` is any offset that the pool subtracts from the features. The test features must lose it too.
        if is_wide(self.design, math.inf):
            self.pool, origin = _wide_pool(self.design, self.y)
        else:
            self.pool, origin = _pool(self.design, self.y, int(design.distinct_copies(self.most_copies)))
        self.scoring = _scoring(self.design, HeldOut(self.test.x, self.test.y - self.y_mean), origin)
        # Wrong classes are counted on an evenly spaced subset of the test samples.
        self.class_rows = slice(None, None, math.ceil(len(self.test.y) / CLASS_ROWS))
        self.class_features = _with_constant(self.design.clean(take(self.test.x, self.class_rows)), origin)

    def measured(self, samples: int, copy_counts: list[float]) -> np.ndarray:
        """Fit on random draws of that many ``samples``, once for each number of augmented copies, and test the fits.

        Return a row for each of those ``copy_counts``: the squared error and the share of wrong classes, averaged over
        the draws.
        """
        design = self.design
        solutions, scores = [], []
        requests = [FitRequest(design.width, count, self.ridge) for count in copy_counts]
        for training_set in range(self.training_sets):
            seed = derive_seed(design.seed, Stream.CURVES, samples, training_set)
            drawn = torch.from_numpy(numpy_stream(seed).integers(len(self.y), size=samples)).to(self.y.device)
            solutions += solve_path(design.subset(drawn, seed), Targets(self.y[drawn], intercept=True), requests)
        y, weights, rows = self.test.y, self.y.new_ones(len(self.test.y)), self.class_rows
        all_outputs = HeldOutInputs(self.test.x).outputs(design, [solution.weights for solution in solutions])
        for solution, outputs in zip(solutions, all_outputs, strict=True):
            outputs = outputs + solution.intercept + self.y_mean
            wrong_classes = WRONG_CLASSES.function(outputs[rows], y[rows], weights[rows])
            scores.append([float(SQUARED_ERROR.function(outputs, y, weights)), float(wrong_classes)])
        return np.reshape(scores, (self.training_sets, len(copy_counts), 2)).mean(0)

    def readouts(self, samples: int, copies: float) -> Readouts:
        """Return the theory's distribution of the readout, over training sets of that many samples and copies."""
        ridges = np.append(np.full(self.design.width, self.ridge), 0)  # the last feature is the intercept
        return readouts(self.pool, samples, copies, ridges)

    def predicted(self, distribution: Readouts) -> tuple[float, float]:
        """Return the expected squared test error of such readouts, and their share of wrong classes (or else NaN)."""
        wrong_classes = math.nan
        if self.classifies:
            classes, offset = class_index(self.test.y[self.class_rows]).cpu().numpy(), self.y_mean.cpu().numpy()
            wrong_classes = distribution.wrong_classes(self.class_features, classes, offset)
        return distribution.squared_error(self.scoring), wrong_classes

    def tails(self, distribution: Readouts) -> float:
        """Return the share of the outputs' variance that falls on the 1% of training and test rows with the most.

        A large share means outliers, which spoil the prediction.
        """
        return distribution.tails(np.concatenate([self.pool.means, self.class_features]))


def learning_curves(
    design: Design, y: Tensor, test: HeldOut, copies: float, ridge: float, classifies: bool
) -> dict[str, Trace]:
    """Return the measured and the predicted test error against the number of samples, and against the number of copies.

    The traces "samples" and "copies" hold the squared error. If the task ``classifies``, two more hold the share of
    wrong classes.
    """
    curves = _Curves(design, y, test, copies, ridge, classifies)
    available = len(curves.y)
    sample_counts = [samples for samples in SAMPLES if samples <= available] or [available]
    by_samples = [curves.readouts(samples, copies) for samples in sample_counts]
    # The share of the variance at outliers is judged at COPIES_AT samples, or at the most that there are.
    tails = curves.tails(by_samples[min(SAMPLES.index(COPIES_AT), len(sample_counts) - 1)])

    def traces(axis: str, x: list[float], measured: np.ndarray, distributions: list[Readouts]) -> dict[str, Trace]:
        """Make the traces against the values ``x`` of one axis, from the measured errors and the predicted readouts.

        Errors have a row for each value, or one row for all. Their columns are the squared error and the wrong classes.
        """
        predicted = np.array([curves.predicted(distribution) for distribution in distributions])
        measured, predicted = (np.broadcast_to(errors, (len(x), 2)) for errors in (measured, predicted))
        names = [axis, f"{axis}_{TEST_ERROR}"] if classifies else [axis]
        columns = zip(names, measured.T.tolist(), predicted.T.tolist(), strict=False)
        return {name: Trace(x=x, measured=real, predicted=theory, tails=tails) for name, real, theory in columns}

    measured_by_samples = np.concatenate([curves.measured(samples, [copies]) for samples in sample_counts])
    sample_traces = traces("samples", [*sample_counts], measured_by_samples, by_samples)

    fixed_samples = min(COPIES_AT, available)
    copy_counts: list[float] = [count for count in COPIES if count <= curves.most_copies]
    distinct_counts: list[float] = copy_counts if design.is_augmented else [1]  # without augmentation the curve is flat
    by_copies = [curves.readouts(fixed_samples, count) for count in distinct_counts]
    return sample_traces | traces("copies", copy_counts, curves.measured(fixed_samples, distinct_counts), by_copies)
