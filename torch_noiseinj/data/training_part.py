"""Changing the training part of given data on purpose: keeping only some of its rows, and spoiling its labels.

Both are drawn so that settings nest. A smaller part is the start of a larger one, and the labels that less noise
changes are among those that more noise changes. Differences between settings are then not swamped by chance.
"""

import numpy as np
import pandas as pd

from torch_noiseinj._util.checks import Array
from torch_noiseinj.data.target import class_numbers, class_targets


def first_rows(rows: np.ndarray, count: int, classes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Return the first ``count`` of the row positions ``rows``, after putting them into a random order.

    If ``classes`` gives the class of every row of the data, that order begins with one row of each class, and then
    keeps the classes' shares.
    """
    rows = rng.permutation(rows)
    if classes is None:
        return rows[:count]
    by_class = pd.Series(rows).groupby(classes[rows])
    place_within_class = (by_class.cumcount() / by_class.transform("size")).to_numpy()
    return rows[np.argsort(place_within_class, kind="stable")[:count]]


def with_wrong_classes(y: Array, share: float, class_count: int, rng: np.random.Generator) -> Array:
    """Return the ±1 targets ``y`` with that ``share`` of the samples moved to another class, chosen at random."""
    classes = class_numbers(y)
    order, steps = rng.permutation(len(y)), rng.integers(1, class_count, len(y))
    is_changed = order < round(share * len(y))
    return class_targets(np.where(is_changed, (classes + steps) % class_count, classes), class_count)


def with_noisy_values(y: Array, relative_std: float, rng: np.random.Generator) -> Array:
    """Return the targets ``y`` plus Gaussian noise, whose std is ``relative_std`` times that of each target."""
    return y + relative_std * y.std(0) * rng.standard_normal(y.shape)
