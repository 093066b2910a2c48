"""How much better one score is than another, in the same trials."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from torch_noiseinj._util.checks import Array
from torch_noiseinj.analysis.estimates import Estimate, jackknife_variance, mean_without_rounding
from torch_noiseinj.analysis.measurements import TrialScores, estimated
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.store.records import Candidate

_TAIL = 0.025  # the chance that a 95% interval misses on one side
_NORMAL_QUANTILE = 1.96  # at 1 - _TAIL
_RULE_OF_THREE = 3  # an event that was never seen may, with 95% confidence, be expected up to this many times
_NO_SPREAD = 1e-9  # a standard error below this share of the mean is only a rounding error


class Gain(NamedTuple):
    """By how much one model beats another, with the ends of the paired 95% interval. Above 0 is always better."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan


NO_GAIN = Gain(0.0, 0.0, 0.0)  # of a model over itself


def _with_interval(row: Row, difference: Estimate, count: int, comparisons: int) -> Gain:
    """Turn an estimate of a rival's score minus the row's into the row's gain, with Student's 95% interval.

    The ``difference`` was estimated from ``count`` values. The interval widens with the number of ``comparisons``, so
    that all of them together miss 5% of the time (Bonferroni's correction).
    """
    mean = row.run.metric.cost(difference.mean) + 0.0  # adding 0.0 turns -0.0 into 0.0
    if difference.se <= _NO_SPREAD * abs(mean):
        half_width = _half_width_without_spread(row, mean)
    else:
        half_width = float(stdtrit(count - 1, 1 - _TAIL / comparisons)) * difference.se
    return Gain(mean, mean - half_width, mean + half_width)


def _half_width_without_spread(row: Row, mean_gain: float) -> float:
    """Return half the width of the 95% interval for a gain that was the same in every trial; NaN for regression.

    Two classifiers may differ on equally many samples each time, or on none, and still the gain is uncertain: the
    count of those samples has Poisson's spread, and a count of 0 is compatible with 3.
    """
    data = row.run.data
    if data.task != "classification":
        return math.nan
    samples = max(data.test_rows / data.rows_per_unit, _RULE_OF_THREE)
    return max(_NORMAL_QUANTILE * math.sqrt(abs(mean_gain) / samples), _RULE_OF_THREE / samples)


def paired_gain(row: Row, differences: Array, comparisons: int = 1) -> Gain:
    """Return the row's gain over a rival, given the rival's test scores minus the row's in each trial."""
    count = min(len(differences), row.run.data.test_blocks or len(differences))
    return _with_interval(row, row.averaged(differences), count, comparisons)


def gain(row: Row, over: Row, comparisons: int = 1) -> Gain:
    """Return the gain of ``row`` over the row ``over`` on the test part; ``NO_GAIN`` if they are the same model."""
    differences = over.differences(row, row.run.metric.quantity)
    if len(differences) > 1 and not differences[:, 0].any() and row.is_same_model(over):
        return NO_GAIN
    return paired_gain(row, differences, comparisons)


def predicted_gain(row: Row, over: Row) -> float:
    """Return the gain of ``row`` over the row ``over`` that the theory predicts at their own size, or NaN."""
    metric = row.run.metric
    return metric.cost(over.predicted(metric.quantity) - row.predicted(metric.quantity))


def limit_gain(row: Row, over: Row) -> float:
    """Return the gain of ``row`` over the row ``over`` that the theory predicts for an infinite size, or NaN."""
    metric = row.run.metric
    return metric.cost(over.limit(metric.quantity) - row.limit(metric.quantity))


def _gain_from_estimates(row: Row, estimates: TrialScores, rival_estimates: TrialScores, comparisons: int = 1) -> Gain:
    """Return a gain by cross-validation, given the cross-validated estimates of the row and its rival in each trial.

    Trials share training rows, so their spread says little. Each one's jackknife over blocks of its rows gives the
    variance, of which only the part from rows that they do not share shrinks with the number of trials. That part is
    at least the variance between the trials. If no trial has a jackknife, the gain has no interval.
    """
    values, rival_values = estimates.paired_with(rival_estimates)
    all_differences = rival_values - values
    differences, without_blocks = all_differences[:, 0], all_differences[:, 1:]
    mean = mean_without_rounding(differences)
    block_counts = np.count_nonzero(~np.isnan(without_blocks), axis=1)
    has_jackknife = block_counts > 0
    if not has_jackknife.any():
        return Gain(row.run.metric.cost(mean))
    shared_rows = row.sharing.training_share
    within_trial = np.mean([jackknife_variance(trial) for trial in without_blocks[has_jackknife]])
    between_trials = differences.var(ddof=1) if len(differences) > 1 else 0
    unshared_variance = max((1 - shared_rows) * within_trial, between_trials)
    se = math.sqrt(shared_rows * within_trial + unshared_variance / len(differences))
    return _with_interval(row, Estimate(mean, se), int(block_counts[has_jackknife].min()), comparisons)


def validated_gain(row: Row, over: Row, comparisons: int = 1) -> Gain:
    """Return the gain of ``row`` over the row ``over`` by cross-validation, in which the test rows play no part."""
    quantity = estimated(row.run.metric.quantity)
    return _gain_from_estimates(row, row.scores(quantity), over.scores(quantity), comparisons)


def _candidate_estimates(candidates: dict[int, Candidate], columns: int) -> TrialScores:
    """Lay out the cross-validated estimates of one candidate strength, given by trial, as the table's scores are."""
    values = np.full((len(candidates), columns), math.nan)
    for line, candidate in zip(values, candidates.values(), strict=True):
        line[: 1 + len(candidate.estimate_blocks)] = candidate.estimate, *candidate.estimate_blocks
    return TrialScores(list(candidates), values)


def candidate_gains(row: Row, over: Row) -> dict[float, Gain]:
    """Return the cross-validated gain over the row ``over`` at each strength that all of the row's trials tried.

    A strength that only some trials tried would look too good, so it is left out.
    """
    tried = {
        trial: {candidate.level: candidate for candidate in measurement.candidates}
        for trial, measurement in row.trials.items()
        if trial in over.trials and over.trials[trial].estimate is not None
    }
    levels = sorted(set.intersection(*map(set, tried.values()))) if tried else []
    rival_estimates = over.scores(estimated(row.run.metric.quantity))
    gains = {}
    for level in levels:
        if level == 0 and row.point.plain_at_zero and over.is_plain:
            gains[level] = NO_GAIN
        else:
            candidates = {trial: by_level[level] for trial, by_level in tried.items()}
            estimates = _candidate_estimates(candidates, rival_estimates.values.shape[1])
            gains[level] = _gain_from_estimates(row, estimates, rival_estimates)
    return gains
