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
    partial_copies,
)
from torch_noiseinj.samples.repeats.inputs import Comparable
from torch_noiseinj.samples.repeats.near import near_pairs

__all__ = ["Comparable", "find_repeats"]


def find_repeats(inputs: Comparable, y: np.ndarray, classifies: bool) -> np.ndarray | None:
    """A label for each sample, which it shares with its repeats; or ``None`` if no sample repeats.

    ``y`` has the targets as (samples, outputs), with classes as ±1.
    """
    rows = np.arange(len(y))
    first_equal = equal_rows(inputs)
    distinct = np.flatnonzero(first_equal == rows)
    pairs = [(rows[:0], rows[:0])]

    if len(distinct) < len(rows) and not classifies and is_finely_measured(y):
        # Equal inputs may be chance, but then their targets differ. If those are equal too, the row was copied.
        first_copy = equal_rows(inputs.with_numbers(y))
        if (first_copy != first_equal).any():
            pairs.append((rows, first_copy))

    if not is_few_settings(inputs, distinct):
        is_repeat = is_beyond_chance(inputs, first_equal)
        class_sizes = None
        if classifies:
            classes = np.unique(y[distinct], axis=0, return_inverse=True)[1].ravel()
            class_sizes = np.bincount(classes)[classes]
        first, second = (distinct[each] for each in near_pairs(inputs.select(distinct), class_sizes))
        is_repeat |= np.isin(first_equal, [first, second])
        pairs += [(rows[is_repeat], first_equal[is_repeat]), (first, second), *partial_copies(inputs, first_equal, y)]

    labels = linked(len(rows), *map(np.concatenate, zip(*pairs, strict=True)))
    return labels if labels.max() + 1 < len(rows) else None
