"""A model that is fitted in a fraction of a second, to measure whether some way of splitting the rows matters.

It is ridge regression on the standardised inputs and on random features of them. With its hat matrix H and its
residuals r, holding out a set g of rows together gives those rows the residuals (I - H_gg)⁻¹ r_g. So one fit serves
every way of holding rows out.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj._util.checks import Array
from torch_noiseinj.samples.repeats.inputs import Comparable
from torch_noiseinj.samples.repeats.vectors import as_vectors, column_scales

MOST_ROWS = 2000  # that the model is fitted on
_RANDOM_FEATURES = 400
_RIDGES = np.geomspace(1e-6, 0.1, 6)  # for inputs whose squared length is 1 on average
_LARGEST_INPUT = 6  # in standard deviations; beyond it, a single row would decide the mean error
_BLOCKS = 10
_LEAST_ROWS_OF_A_SET = 20  # that a subsample keeps together, so that the rows can still give each other away

NOTICEABLE = 1.2  # a ratio of two errors that is too large to pass over in silence
# In standard errors. The second may be lower, because a model that has learnt nothing does worse than a constant.
_CLEAR_DIFFERENCE, _CLEARLY_EXPLAINED = 3, 1.5
_NEGLIGIBLE, _SMALLEST_SHARE = 0.002, 0.05  # of the target's variance: a difference to ignore, and a share worth having


class HeldOutErrors(NamedTuple):
    """Each row's squared error while it was held out: under the quick model, and under the mean of the other rows.

    The errors are shares of the target's variance.
    """

    model: Array
    constant: Array

    @property
    def explained_share(self) -> float:
        """The share of the constant's error that the model removes, which is its R²."""
        return float(1 - self.model.mean() / self.constant.mean())

    @property
    def percentage(self) -> str:
        """The explained share for a message, with a decimal if it is nearly everything. Less than nothing is 0%."""
        decimals = 1 if self.explained_share > 0.98 else 0
        return f"{max(self.explained_share, 0):.{decimals}%}"

    def of_rows(self, rows: np.ndarray) -> "HeldOutErrors":
        return HeldOutErrors(self.model[rows], self.constant[rows])

    def is_clearly_above(self, other: "HeldOutErrors", factor: float) -> bool:
        """Whether the model's error is over ``factor`` times the ``other`` one, and by more than chance explains."""
        is_large = self.model.mean() > factor * other.model.mean() + _NEGLIGIBLE
        return bool(is_large) and _is_above_zero(self.model - other.model, _CLEAR_DIFFERENCE)

    def is_far_worse_than(self, other: "HeldOutErrors") -> bool:
        """Whether this error is clearly twice the ``other`` one, or explains under half as much and is clearly higher.

        The second condition is for noisy targets, whose error cannot double. It applies only if the ``other`` errors
        clearly beat the constant, by a share that is worth having.
        """
        other_explains = _is_above_zero(other.constant - other.model, _CLEARLY_EXPLAINED)
        other_explains &= other.explained_share > _SMALLEST_SHARE
        loses_half = other_explains and self.explained_share < other.explained_share / 2
        return self.is_clearly_above(other, factor=1 if loses_half else 2)


def _is_above_zero(differences: Array, standard_errors: float) -> bool:
    return bool(differences.mean() > standard_errors * differences.std() / math.sqrt(len(differences)))


def _centred_features(inputs: Comparable) -> Array:
    """Return the standardised and one-hot encoded inputs, followed by random relu features of them.

    The inputs x are scaled to a mean squared length of 1. The result is [x, √(2/k)·relu(xF + b)] with centred columns,
    where k is the number of features, and F and b are standard normal.
    """
    rng = np.random.default_rng(0)
    x = as_vectors(inputs, column_scales(inputs.numbers)[0]).numpy().clip(-_LARGEST_INPUT, _LARGEST_INPUT)
    x /= math.sqrt(np.square(x).sum(1).mean()) or 1
    preactivations = x @ rng.standard_normal((x.shape[1], _RANDOM_FEATURES)) + rng.standard_normal(_RANDOM_FEATURES)
    features = np.hstack([x, preactivations.clip(min=0) * math.sqrt(2 / _RANDOM_FEATURES)])
    return features - features.mean(0)


class QuickModel:
    """The model, fitted on at most ``MOST_ROWS`` samples. ``y`` has their targets as (samples, outputs)."""

    def __init__(self, inputs: Comparable, y: Array) -> None:
        """Diagonalise featuresᵀ·features, which serves every ridge, and find the best ridge for single rows."""
        features = _centred_features(inputs)
        varying = y[:, np.ptp(y, axis=0) > 0]  # the outputs that are not constant; their variances are to sum to 1
        self._y = (varying - varying.mean(0)) / varying.std(0) / math.sqrt(varying.shape[1])
        self._squared_singular_values, directions = np.linalg.eigh(features.T @ features)
        self._rotated_features = features @ directions
        self._best_ridge = min(_RIDGES, key=lambda ridge: self._errors(np.arange(len(y)), ridge).mean())

    def _errors(self, sets: np.ndarray, ridge: float) -> Array:
        """Return each row's squared error while all rows with its number in ``sets`` are held out.

        With n rows and an intercept, the hat matrix is H = root·rootᵀ + 1/n. The rows g of one set then have the
        held-out residuals (I - H_gg)⁻¹·residuals_g.
        """
        count = len(self._y)
        root = self._rotated_features / np.sqrt(self._squared_singular_values + count * ridge)
        residuals = self._y - root @ (root.T @ self._y)
        by_set = np.argsort(sets, kind="stable")  # the rows, set after set
        sizes = np.bincount(sets)[sets]  # for each row, the size of its set
        for size in np.unique(sizes):  # the sets of one size are solved as one batch
            rows = by_set[sizes[by_set] == size].reshape(-1, size)  # (sets, size)
            hat_blocks = root[rows] @ root[rows].transpose(0, 2, 1) + 1 / count  # (sets, size, size)
            residuals[rows] = np.linalg.solve(np.eye(size) - hat_blocks, residuals[rows])
        return np.square(residuals).sum(1)

    def held_out(self, sets: np.ndarray, tunes: bool = True) -> HeldOutErrors:
        """Hold out in turn the rows that share a label in ``sets``, and return each row's errors.

        There must be two labels or more. With ``tunes``, the ridge is the best one for these sets. Otherwise it is the
        best one for single rows, which is quicker.
        """
        sets = pd.factorize(sets)[0]
        ridges = _RIDGES if tunes else [self._best_ridge]
        errors = min((self._errors(sets, ridge) for ridge in ridges), key=np.mean)
        sums_of_sets = pd.DataFrame(self._y).groupby(sets).transform("sum").to_numpy()
        means_of_others = -sums_of_sets / (len(sets) - np.bincount(sets)[sets, None])  # since all rows sum to 0
        return HeldOutErrors(errors, np.square(self._y - means_of_others).sum(1))


def consecutive_blocks(positions: np.ndarray, classes: np.ndarray | None = None) -> np.ndarray:
    """Divide the rows into ten blocks by the order of their ``positions``, and return the number of each row's block.

    With ``classes``, each class is divided on its own, so that no block of a file sorted by class holds a whole class.
    """
    by_class = pd.Series(positions).groupby(np.zeros(len(positions)) if classes is None else classes)
    return ((by_class.rank(method="min") - 1) * _BLOCKS // by_class.transform("size")).to_numpy(int)


def subsample_of_sets(sets: np.ndarray, count: int) -> np.ndarray:
    """Return the ascending positions of at most ``count`` rows, drawn by whole ``sets`` rather than one by one.

    ``sets`` has a label for each row. Drawing single rows would leave hardly two of one set. So each large set is first
    thinned at random, to make room for more sets. Then the sets are taken in random order until there are enough rows.
    """
    if len(sets) <= count:
        return np.arange(len(sets))
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(sets))
    shuffled_sets, distinct = pd.factorize(sets[rows])
    place_in_set = pd.Series(rows).groupby(shuffled_sets).cumcount().to_numpy()
    stays = place_in_set < max(_LEAST_ROWS_OF_A_SET, count // len(distinct))
    rank_of_set = rng.permutation(len(distinct))
    set_by_set = rows[stays][np.argsort(rank_of_set[shuffled_sets[stays]], kind="stable")]
    return np.sort(set_by_set[:count])
