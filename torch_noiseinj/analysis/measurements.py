"""The table of measurements: one value for each setting, trial and quantity. Means and paired gains come from it.

A setting is a point of the run or a baseline. The jobs of a sweep are first pooled into runs, so they have such tables
too.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj._util.checks import Array
from torch_noiseinj.analysis.estimates import mean_without_rounding
from torch_noiseinj.config.quantities import without_block
from torch_noiseinj.samples.partitions import BLOCKS
from torch_noiseinj.store.records import Measurement, Results

DISTANCE = "equivalence_distance"  # the quantity that the check of Gaussian equivalence measures

Setting = int | str  # a point's position in its run, or the name under which a baseline is stored


def estimated(quantity: str) -> str:
    """Return the name of the cross-validated estimate of a test score."""
    return f"{quantity}_estimated"


def _with_block_names(quantity: str, blocks: int = BLOCKS) -> list[str]:
    """Return the name of a quantity, followed by the names of its values with each jackknife block left out."""
    return [quantity, *(without_block(quantity, block) for block in range(blocks))]


class TrialScores(NamedTuple):
    """The values of one quantity for one setting, in each of its trials."""

    trials: list[int]
    # One line for each trial: the score and then, on real data, the score with each jackknife block of samples left
    # out. What a trial did not store is NaN.
    values: Array

    @property
    def mean(self) -> float:
        return mean_without_rounding(self.values[:, 0])

    def paired_with(self, other: "TrialScores") -> tuple[Array, Array]:
        """Return these values and the other's, in the trials that both have, and in the same order."""
        if self.trials == other.trials:
            return self.values, other.values
        other_lines = {trial: line for line, trial in enumerate(other.trials)}
        lines = [line for line, trial in enumerate(self.trials) if trial in other_lines]
        return self.values[lines], other.values[[other_lines[self.trials[line]] for line in lines]]


def _all_quantities(measurement: Measurement, estimate_names: list[str]) -> dict[str, float]:
    """Return a measurement's scores by name, together with its cross-validated estimate and its distance, if any."""
    quantities = measurement.scores
    if measurement.estimate is not None:
        estimates = measurement.estimate, *measurement.estimate_blocks
        quantities = quantities | dict(zip(estimate_names, estimates, strict=False))
    if measurement.distance is not None:
        quantities = quantities | {DISTANCE: measurement.distance}
    return quantities


class MeasurementTable:
    """Every value that a run measured, by setting, trial and quantity."""

    def __init__(self, results: Results) -> None:
        self.points = results.run.points
        self._blocks = BLOCKS if results.run.data.own_size else 0
        self._lines: list[dict[str, float]] = []  # the quantities of one setting in one trial
        self._places: dict[Setting, tuple[list[int], slice]] = {}  # each setting's trials, and where their lines are
        self._columns: dict[str, Array] = {}  # by quantity; each is gathered when it is first needed
        estimate_names = _with_block_names(estimated(results.run.metric.quantity))
        for position, measurements in enumerate(results.measurements):
            self._add(position, {trial: _all_quantities(m, estimate_names) for trial, m in measurements.items()})
        for baseline, scores in results.baselines.items():
            self._add(baseline, scores)

    def _add(self, setting: Setting, by_trial: dict[int, dict[str, float]]) -> None:
        """Append one setting's quantities, which are given by the number of the trial."""
        start = len(self._lines)
        self._lines += by_trial.values()
        self._places[setting] = list(by_trial), slice(start, len(self._lines))

    def __contains__(self, setting: Setting) -> bool:
        return setting in self._places

    def scores(self, setting: Setting, quantity: str) -> TrialScores:
        """Return the values of one quantity in each trial of one setting."""
        if quantity not in self._columns:
            names = _with_block_names(quantity, self._blocks)
            values = [line.get(name, math.nan) for line in self._lines for name in names]
            self._columns[quantity] = np.array(values, dtype=np.float64).reshape(-1, len(names))
        trials, lines = self._places[setting]
        return TrialScores(trials, self._columns[quantity][lines])

    def frame(self) -> pd.DataFrame:
        """Return the measurements of the run's points as a long data frame, without the jackknife's values.

        Its column ``setting`` is the position of the point in the run.
        """
        names = {name for line in self._lines for name in line}
        jackknife_names = {without_block(name, block) for name in names for block in range(BLOCKS)}
        entries = []
        for position, point in enumerate(self.points):
            trials, lines = self._places[position]
            for trial, line in zip(trials, self._lines[lines], strict=True):
                entries += [
                    (position, point.method, trial, quantity, value)
                    for quantity, value in line.items()
                    if quantity not in jackknife_names
                ]
        frame = pd.DataFrame(entries, columns=["setting", "method", "trial", "quantity", "value"])
        return frame.astype({"setting": "int64", "trial": "int64", "value": "float64"})


def joint_frame(tables: list[MeasurementTable]) -> pd.DataFrame:
    """Return the long data frames of several tables as one, in which the settings are numbered throughout."""
    frames, first_setting = [], 0
    for table in tables:
        frame = table.frame()
        frames.append(frame.assign(setting=frame.setting + first_setting))
        first_setting += len(table.points)
    return pd.concat(frames, ignore_index=True)
