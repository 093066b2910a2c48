"""Finding the samples that repeat, exactly or nearly, more often than chance explains.

A model that is tested on a repeat of a training sample only has to remember it, so repeats must stay on one side of
every split. But equal rows are not always repeats. A table of a few discrete settings has them by design, and there a
new sample will have one of the known settings too. And rows with equal inputs may each have a measured target of their
own, as the sales of one shop do.
"""

from typing import NamedTuple

import numpy as np

from torch_noiseinj.samples.partitions import linked
from torch_noiseinj.samples.repeats.exact import (
    equal_rows,
    have_own_targets,
    is_beyond_chance,
    is_few_settings,
    is_finely_measured,
    partial_duplicates,
)
from torch_noiseinj.samples.repeats.inputs import Comparable
from torch_noiseinj.samples.repeats.near import near_pairs

__all__ = ["Comparable", "Repeats", "find_repeats"]


class Repeats(NamedTuple):
    """Two labels for each sample. Either array is ``None`` if no two samples would share a label."""

    duplicates: np.ndarray | None = None  # shared by a sample and its exact or near duplicates
    same_inputs: np.ndarray | None = None  # also shared by rows with the same inputs and targets of their own

    def kept_together(self, mode: str) -> np.ndarray | None:
        """Return the labels of the rows that stay on one side of a split, if the key ``repeats`` has this value."""
        return {"auto": self.duplicates, "same_inputs": self.same_inputs, "independent": None}[mode]


def _class_sizes(y: np.ndarray) -> np.ndarray:
    """Return, for each sample, the number of samples in its class. ``y`` has the targets as (samples, outputs)."""
    classes = np.unique(y, axis=0, return_inverse=True)[1].ravel()
    return np.bincount(classes)[classes]


def _labels_of(pairs: list[np.ndarray], samples: int) -> np.ndarray | None:
    """Return a label for each sample that it shares with all to which the ``pairs`` link it, if they link any."""
    labels = linked(samples, *np.hstack(pairs))
    return labels if labels.max() + 1 < samples else None


def _pairs_with_like_inputs(inputs: Comparable, first_equal: np.ndarray, y: np.ndarray, classifies: bool) -> np.ndarray:
    """Return as (2, pairs) the rows whose inputs are equal or nearly equal, where chance does not explain that."""
    rows = np.arange(len(y))
    distinct = np.flatnonzero(first_equal == rows)
    class_sizes = _class_sizes(y[distinct]) if classifies else None
    near = distinct[near_pairs(inputs.select(distinct), class_sizes)]
    # If a sample has a near repeat, the rows that equal it count as repeats too, even if chance could explain them.
    is_repeat = (is_beyond_chance(inputs, first_equal) | np.isin(first_equal, near)) & (first_equal != rows)
    return np.hstack([[rows[is_repeat], first_equal[is_repeat]], near])


def find_repeats(inputs: Comparable, y: np.ndarray, classifies: bool) -> Repeats:
    """Find the samples that repeat each other.

    ``y`` has the targets as (samples, outputs). If the task ``classifies``, the classes are encoded as ±1.
    """
    inputs, rows = inputs.without_implied_categories(), np.arange(len(y))
    first_equal = equal_rows(inputs)
    distinct = np.flatnonzero(first_equal == rows)
    duplicates = [np.empty((2, 0), int)]  # each entry is two rows of positions, of which the i-th repeat each other

    if len(distinct) < len(rows) and not classifies and is_finely_measured(y):
        # Inputs that are equal by chance have different targets. If the targets are equal too, the row was duplicated.
        first_duplicate = equal_rows(inputs.with_numbers(y))
        if (first_duplicate != first_equal).any():
            duplicates.append(np.array([rows, first_duplicate]))
    if is_few_settings(inputs, distinct):
        labels = _labels_of(duplicates, len(y))
        return Repeats(duplicates=labels, same_inputs=labels)

    duplicates.extend(partial_duplicates(inputs, first_equal, y))
    alike = _pairs_with_like_inputs(inputs, first_equal, y, classifies)
    # Rows that differ a little in most columns are one sample, perturbed or measured again, whatever their targets.
    # Rows that have most values in common may instead be separate records of one shop or one city.
    shares_values = inputs.have_most_values_in_common(*alike)
    most_share_values = np.count_nonzero(shares_values) > len(shares_values) / 2
    are_separate_records = most_share_values and have_own_targets(alike[:, shares_values], y)
    same_inputs = _labels_of([*duplicates, alike], len(y))
    return Repeats(_labels_of(duplicates, len(y)) if are_separate_records else same_inputs, same_inputs)
