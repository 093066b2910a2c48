"""Finding the samples that repeat, exactly or nearly, more often than chance explains.

A model that is tested on a repeat of a training sample only has to remember it, so repeats must stay on one side of
every split. But equal rows are not always repeats. A table of a few discrete settings has them by design, and there a
new sample will have one of the known settings too.
"""

import numpy as np

from torch_noiseinj.samples.partitions import linked
from torch_noiseinj.samples.repeats.exact import (
    equal_rows,
    is_beyond_chance,
    is_few_settings,
    is_finely_measured,
    partial_duplicates,
)
from torch_noiseinj.samples.repeats.inputs import Comparable
from torch_noiseinj.samples.repeats.near import near_pairs

__all__ = ["Comparable", "find_repeats"]


def _class_sizes(y: np.ndarray) -> np.ndarray:
    """Return, for each sample, the number of samples in its class. ``y`` has the targets as (samples, outputs)."""
    classes = np.unique(y, axis=0, return_inverse=True)[1].ravel()
    return np.bincount(classes)[classes]


def find_repeats(inputs: Comparable, y: np.ndarray, classifies: bool) -> np.ndarray | None:
    """Return a label for each sample, which it shares with its exact and near repeats, or ``None`` if none repeats.

    ``y`` has the targets as (samples, outputs). If the task ``classifies``, the classes are encoded as ±1.
    """
    rows = np.arange(len(y))
    first_equal = equal_rows(inputs)
    distinct = np.flatnonzero(first_equal == rows)
    links = [(rows[:0], rows[:0])]  # each entry is two arrays of rows, of which the i-th repeat each other

    if len(distinct) < len(rows) and not classifies and is_finely_measured(y):
        # Inputs that are equal by chance have different targets. If the targets are equal too, the row was duplicated.
        first_duplicate = equal_rows(inputs.with_numbers(y))
        if (first_duplicate != first_equal).any():
            links.append((rows, first_duplicate))

    if not is_few_settings(inputs, distinct):
        class_sizes = _class_sizes(y[distinct]) if classifies else None
        first, second = distinct[near_pairs(inputs.select(distinct), class_sizes)]
        # If a sample has a near repeat, the rows that equal it count as repeats too, even if chance could explain them.
        is_repeat = is_beyond_chance(inputs, first_equal) | np.isin(first_equal, [first, second])
        links.append((rows[is_repeat], first_equal[is_repeat]))
        links.append((first, second))
        links.extend(partial_duplicates(inputs, first_equal, y))

    sources, destinations = map(np.concatenate, zip(*links, strict=True))
    labels = linked(len(rows), sources, destinations)
    return labels if labels.max() + 1 < len(rows) else None
