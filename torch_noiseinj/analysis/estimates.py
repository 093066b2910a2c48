"""Means over trials, and their standard errors."""

import math
from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array

ROUNDING = 1e-11  # numbers that differ by less than this share of their size count as the same


class Estimate(NamedTuple):
    """A mean and its standard error. Either is NaN if there are too few trials to give it."""

    mean: float
    se: float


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


def estimate(values: Any, overlap: float = 0.0, has_same_test_rows: bool = False) -> Estimate:
    """Return the mean of a score over the trials, and its standard error.

    ``values`` has one entry for each trial: either the score, or the score followed by its values with each block of
    the trial's test rows left out. Random splits of one data set share samples, so their scores are not independent.
    Nadeau and Bengio's correction allows for that with ``overlap``, the ratio of test rows to training rows.
    """
    if not len(values):
        return Estimate(math.nan, math.nan)
    by_trial = np.asarray(values, dtype=np.float64).reshape(len(values), -1)
    scores, without_blocks = by_trial[:, 0], by_trial[:, 1:]
    if len(scores) == 1:
        return Estimate(float(scores[0]), math.nan)
    between_trials = scores.var(ddof=1)
    variance = between_trials / len(scores)
    if has_same_test_rows:  # then the trials do not show how much the choice of those rows matters
        variance += jackknife_variance(without_blocks.mean(0))
    elif overlap:
        # The overlap stands for the chance in the data set itself, which no number of trials removes. The variance
        # between trials understates that: stratified splits all have the data set's class shares, though these are
        # random too. So it counts as no less than the variance that drawing the test rows at random would give.
        by_test_rows = np.mean([jackknife_variance(trial) for trial in without_blocks]) / (1 + overlap)
        variance += overlap * max(between_trials, by_test_rows)
    return Estimate(mean_without_rounding(scores), math.sqrt(variance))
