"""What a point or a baseline measured: one value for each trial and quantity. All statistics start from these."""

import functools
import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj._util.checks import Array
from torch_noiseinj.analysis.estimates import mean_without_rounding
from torch_noiseinj.config.quantities import without_block
from torch_noiseinj.samples.partitions import BLOCKS
from torch_noiseinj.store.records import Measurement, RunRecord

DISTANCE = "equivalence_distance"  # the quantity that the check of Gaussian equivalence measures

Measurements = dict[int, dict[str, float]]  # of one point or baseline: by the trial's number, then by quantity


def estimated(quantity: str) -> str:
    """Return the name of the cross-validated estimate of a test score."""
    return f"{quantity}_estimated"


@functools.cache
def _with_block_names(quantity: str) -> tuple[str, ...]:
    """Return the name of a quantity, followed by the names of its values with each jackknife block left out."""
    return quantity, *(without_block(quantity, block) for block in range(2 * BLOCKS))


class TrialScores(NamedTuple):
    """The values of one quantity for one setting, in each of its trials."""

    trials: list[int]
    # One line for each trial: the score and then, on real data, the score with each jackknife block of samples left
    # out: first the trial's own blocks, and then those that all trials share. What a trial did not store is NaN.
    values: Array

    @property
    def mean(self) -> float:
        return mean_without_rounding(self.values[:, 0])

    def in_trials(self, trials: list[int]) -> Array:
        """Return the lines of these trials, in their order."""
        line_of = {trial: line for line, trial in enumerate(self.trials)}
        return self.values[[line_of[trial] for trial in trials]]

    def paired_with(self, other: "TrialScores") -> tuple[Array, Array]:
        """Return these values and the other's, in the trials that both have, and in the same order."""
        if self.trials == other.trials:
            return self.values, other.values
        shared_trials = sorted(set(self.trials) & set(other.trials))
        return self.in_trials(shared_trials), other.in_trials(shared_trials)


def all_quantities(trials: dict[int, Measurement], run: RunRecord) -> Measurements:
    """Return all numbers that each trial measured, by the trial's number and then by the name of the quantity.

    These are its scores, and two things that only some trials have: the cross-validated estimate with its jackknife
    values, and the Kolmogorov distance from the check of Gaussian equivalence.
    """
    estimate_names = _with_block_names(estimated(run.metric.quantity))
    by_trial = {number: dict(trial.scores) for number, trial in trials.items()}
    for number, trial in trials.items():
        if trial.estimate is not None:  # a trial with few samples has fewer blocks than there are names
            by_trial[number].update(zip(estimate_names, (trial.estimate, *trial.estimate_blocks), strict=False))
        if trial.distance is not None:
            by_trial[number][DISTANCE] = trial.distance
    return by_trial


def trial_scores(measurements: Measurements, quantity: str, run: RunRecord) -> TrialScores:
    """Gather the values of one quantity from each trial's measurements."""
    names = _with_block_names(quantity) if run.data.is_real else [quantity]
    values = [trial.get(name, math.nan) for trial in measurements.values() for name in names]
    return TrialScores(list(measurements), np.array(values, dtype=np.float64).reshape(-1, len(names)))


def lines_of(by_trial: dict[int, list[float]]) -> TrialScores:
    """Return each trial's score and its jackknife values, which may be missing, in the layout of ``trial_scores``."""
    values = np.full((len(by_trial), 1 + 2 * BLOCKS), math.nan)
    for line, stored in zip(values, by_trial.values(), strict=True):
        line[: len(stored)] = stored
    return TrialScores(list(by_trial), values)


def long_frame(points: list[tuple[str, Measurements]]) -> pd.DataFrame:
    """Return a data frame with a line for each value that the points measured, other than those of the jackknife.

    Each point is given by its method and its measurements. The column ``setting`` is its position in the list.
    """
    lines = [
        (setting, method, trial, quantity, value)
        for setting, (method, measurements) in enumerate(points)
        for trial, quantities in measurements.items()
        for quantity, value in quantities.items()
    ]
    frame = pd.DataFrame(lines, columns=["setting", "method", "trial", "quantity", "value"])
    jackknife_names = {without_block(name, block) for name in set(frame.quantity) for block in range(2 * BLOCKS)}
    frame = frame[~frame.quantity.isin(jackknife_names)].reset_index(drop=True)
    return frame.astype({"setting": "int64", "trial": "int64", "value": "float64"})
