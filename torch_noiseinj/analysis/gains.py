"""How much better one score is than another, in the same trials."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from torch_noiseinj._util.checks import Array
from torch_noiseinj.analysis.rows import Estimate, Row, jackknife_variance, mean_without_rounding
from torch_noiseinj.store.records import Candidate, Measurement


class Gain(NamedTuple):
    """With the ends of its paired 95% interval."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def columns(self, row: Row) -> dict[str, float]:
        return dict(zip(("gain", "gain_low", "gain_high"), map(row.rounded, self), strict=True))


NO_GAIN = Gain(0.0, 0.0, 0.0)


def _with_interval(row: Row, difference: Estimate, count: int, comparisons: int = 1) -> Gain:
    """The ``difference`` was estimated from ``count`` values. The 5% of misses are shared among the ``comparisons``."""
    mean, se = row.run.metric.cost(difference.mean) + 0.0, difference.se  # -0.0 + 0.0 is 0.0
    reach = float(stdtrit(count - 1, 1 - 0.025 / comparisons)) * se  # Student's quantile
    if se <= 1e-9 * abs(mean):
        # Two models that differ by the same count of samples every time, or by none, show no spread. That is no
        # certainty: the count has Poisson's spread, and a count of 0 is compatible with 3.
        data = row.run.data
        samples = max(data.test_rows / data.rows_per_unit, 3)
        reach = max(1.96 * math.sqrt(abs(mean) / samples), 3 / samples) if data.task == "classification" else math.nan
    return Gain(mean, mean - reach, mean + reach)


def paired_gain(row: Row, differences: list[Array], comparisons: int = 1) -> Gain:
    """From a rival's test scores minus the row's, in each trial."""
    count = min(len(differences), row.run.data.test_blocks or len(differences))
    return _with_interval(row, row.averaged(differences), count, comparisons)


def gain(row: Row, over: Row, comparisons: int = 1) -> Gain:
    """On the test part. A model gains exactly nothing over itself."""
    differences = over.differences(row, row.run.metric.quantity)
    if len(differences) > 1 and row.is_same_model(over) and not any(each[0] for each in differences):
        return NO_GAIN
    return paired_gain(row, differences, comparisons)


def _validated(row: Row, pairs: list[tuple[Measurement | Candidate, Measurement]], comparisons: int = 1) -> Gain:
    """From the row's estimate and its rival's in each trial.

    Trials share training rows, so their spread says little. Each one's jackknife over blocks of its rows gives the
    variance, of which only the part from rows that they do not share shrinks with the number of trials. That part is
    at least the spread between the trials.
    """
    differences = np.diff(np.array([(own.estimate, theirs.estimate) for own, theirs in pairs], float))[:, 0]
    mean = mean_without_rounding(differences)
    blocks = [
        np.subtract(b.estimate_blocks, a.estimate_blocks) for a, b in pairs if a.estimate_blocks and b.estimate_blocks
    ]
    if not blocks:
        return Gain(row.run.metric.cost(mean))
    shared, within = row.run.data.training_share, np.mean([jackknife_variance(each) for each in blocks])
    between = max((1 - shared) * within, differences.var(ddof=1) if len(differences) > 1 else 0)
    se = math.sqrt(shared * within + between / len(differences))
    return _with_interval(row, Estimate(mean, se), min(map(len, blocks)), comparisons)


def validated_gain(row: Row, over: Row, comparisons: int = 1) -> Gain:
    """By cross-validation alone."""
    pairs = [(own, over.trials[index]) for index, own in row.trials.items() if index in over.trials]
    return _validated(row, [*pairs], comparisons)


def candidate_gains(row: Row, over: Row) -> dict[float, Gain]:
    """By cross-validation, at each strength that every trial tried. One that only some tried would look too good."""
    shared = [index for index in row.trials if index in over.trials and over.trials[index].estimate is not None]
    tried = [{each.level: each for each in row.trials[index].candidates} for index in shared]
    levels = sorted(set.intersection(*map(set, tried))) if tried else []
    rivals = [over.trials[index] for index in shared]
    pairs = {level: [(own[level], rival) for own, rival in zip(tried, rivals, strict=True)] for level in levels}
    is_plain = {level: level == 0 and row.point.plain_at_zero and over.is_plain for level in levels}
    return {level: NO_GAIN if is_plain[level] else _validated(row, [*pairs[level]]) for level in levels}
