"""Means over trials, and their standard errors."""

import math
from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj.samples.partitions import BLOCKS

ROUNDING = 1e-11  # numbers that differ by less than this share of their size count as the same


class Estimate(NamedTuple):
    """A mean and its standard error. Either is NaN if there are too few trials to give it."""

    mean: float
    se: float


class Difference(NamedTuple):
    """A mean of paired differences, its standard error, and the degrees of freedom of that standard error."""

    mean: float
    se: float
    degrees: float


class Sharing(NamedTuple):
    """How much the trials of one point have in common. The defaults are for trials that each draw their own data."""

    test_train_ratio: float = 0.0  # test rows for each training row; 0 unless the trials split one data set at random
    test_share: float = 1.0  # the share of the data set that one trial tests on
    training_share: float = 1.0  # the share of the data set that one trial trains on
    has_same_test_rows: bool = False


def rounded(value: float) -> float:
    """Round to 8 significant digits, since the later ones depend on the number of threads."""
    return float(f"{value:.8g}")


def jackknife_variance(without_blocks: Array) -> float:
    """Return the variance of a score, given its values with each block of samples left out in turn.

    NaN stands for a block that does not exist. Without any block, the variance is 0.
    """
    values = without_blocks[~np.isnan(without_blocks)]
    return float(values.var() * (len(values) - 1)) if len(values) else 0.0


def mean_without_rounding(values: Array) -> float:
    """Return the mean, which is exactly 0 if the values cancel up to rounding errors, and NaN if there are none."""
    if not len(values):
        return math.nan
    mean = float(values.mean())
    return 0.0 if abs(mean) < ROUNDING * np.abs(values).max() else mean


def _data_set_variance(between_trials: float, by_test_rows: float, sharing: Sharing) -> float:
    """Return the variance of a mean score from one data set to another, which no number of random splits removes.

    ``between_trials`` is the sample variance of the trials' scores. ``by_test_rows`` is the variance of one trial's
    score from drawing its test rows, or NaN if that is unknown. Rows here are the samples of the data set.

    The usual estimate is Nadeau and Bengio's, ``test_train_ratio`` times the variance between the trials. That
    understates it for stratified splits, which all have the data set's class shares though these are random too, so the
    test rows' variance is a floor. It overstates it many times for a small training part: the trials then differ mostly
    by their training rows, which they hardly share. There it is capped by what the two parts can contribute at most:

    - The test rows of all trials are at most the whole data set, whose score varies ``test_share`` times as much as
      that of one test part.
    - What the test rows do not explain of the variance between the trials may come from the training rows. The trials
      share at most ``training_share`` of those rows' effect, so only the rest of it shows between them.

    A sample acts in both parts, so the cap adds their standard deviations rather than their variances:

        usual = ratio · max(between_trials, by_test_rows / (1 + ratio))
        result = min(usual, (√from_test_rows + √from_training_rows)²)
    """
    ratio, test_share, training_share = sharing.test_train_ratio, sharing.test_share, sharing.training_share
    usual = ratio * float(np.fmax(between_trials, by_test_rows / (1 + ratio)))  # fmax ignores a NaN
    has_large_training_part = ratio <= training_share  # as for any test fraction up to 0.38
    if has_large_training_part or max(test_share, training_share) >= 1:  # the cap needs both shares below 1
        return usual
    if math.isnan(by_test_rows):  # then either part may cause all the variance between the trials
        by_test_rows, unexplained = between_trials / (1 - test_share), between_trials
    else:
        unexplained = max(between_trials - (1 - test_share) * by_test_rows, 0)
    from_test_rows = test_share * by_test_rows
    from_training_rows = unexplained * training_share / (1 - training_share)
    return min(usual, (math.sqrt(from_test_rows) + math.sqrt(from_training_rows)) ** 2)


def estimate(by_trial: Array, sharing: Sharing) -> Estimate:
    """Return the mean of a score over the trials, and its standard error.

    ``by_trial`` is (trials, 1 + blocks). Column 0 is the score. Each further column, if there are any, is the score
    with one block of the test samples left out, from which the jackknife gives the variance due to those samples.

    The variance of the mean is var(scores) / trials if the trials are independent. Trials on one data set share
    samples, so a term is added for the variance that more trials cannot reduce.
    """
    scores, without_blocks = by_trial[:, 0], by_trial[:, 1 : 1 + BLOCKS]
    if len(scores) < 2:
        return Estimate(mean_without_rounding(scores), math.nan)
    between_trials = scores.var(ddof=1)
    variance = between_trials / len(scores)
    splits_one_data_set = sharing.test_train_ratio > 0  # it is 0 if each trial draws data of its own
    if sharing.has_same_test_rows:  # then the trials do not show how much the choice of the test samples matters
        variance += jackknife_variance(without_blocks.mean(0))
    elif splits_one_data_set:
        by_test_rows = math.nan  # unknown without a jackknife
        if not np.isnan(without_blocks).all():
            by_test_rows = float(np.mean([jackknife_variance(trial) for trial in without_blocks]))
        variance += _data_set_variance(between_trials, by_test_rows, sharing)
    return Estimate(mean_without_rounding(scores), math.sqrt(variance))


def paired_difference(by_trial: Array, sharing: Sharing) -> Difference:
    """Return the mean of the differences between two models' scores, which are laid out as for ``estimate``.

    Much of the variance of such a difference is chance that the trials do not share, so the rule of ``estimate`` would
    be far too wide. If the trials were also scored without blocks of samples that are the same in all of them, those
    show the covariance C of two trials directly. For J trials that each have the jackknife variance v,

        the jackknife variance of their mean = v/J + (1 - 1/J)·C,   and   se² = var(differences)/J + C.

    The degrees of freedom of that sum are Satterthwaite's.
    """
    trials, shared_blocks = len(by_trial), by_trial[:, 1 + BLOCKS :]
    if trials < 2 or not shared_blocks.size or np.isnan(shared_blocks).any():
        return Difference(*estimate(by_trial, sharing), degrees=trials - 1)
    within_trial = np.mean([jackknife_variance(trial) for trial in shared_blocks])
    covariance = max((jackknife_variance(shared_blocks.mean(0)) - within_trial / trials) / (1 - 1 / trials), 0)
    variance = by_trial[:, 0].var(ddof=1) / trials + covariance
    shared_part = covariance / variance if variance else 0
    degrees = 1 / ((1 - shared_part) ** 2 / (trials - 1) + shared_part**2 / (BLOCKS - 1))
    return Difference(mean_without_rounding(by_trial[:, 0]), math.sqrt(variance), float(degrees))
