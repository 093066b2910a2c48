"""Dividing rows into test parts, folds and blocks, without separating the rows that belong together."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.streams import Stream, numpy_stream

BLOCKS = 20  # the most blocks that a jackknife leaves out in turn
LEAVE_ONE_OUT = "leave-one-sample-out"  # the name under which runs store cross-validation without folds
VALIDATION_PART = "a validation part"  # and the name of holding out a single part, as trained features do
IN_TIME_ORDER = " in time order"  # ends the name of a scheme that predicts only later samples
VALIDATION_SHARE = 0.2  # of the training samples, which that part takes at most
# Groups that share a repeated sample are merged, unless the largest group would then have more than this share of the
# rows, and could not be held out.
_LARGEST_MERGED_SHARE = 0.2


class Units(NamedTuple):
    """An assignment of rows to units. A unit is a set of rows that must stay on the same side of every split.

    It is a group that the user named, the rows of one time, or a sample with its repeats.
    """

    labels: np.ndarray  # for each row, the number of its unit; they count from 0, without gaps
    timed: bool = False  # the labels are in time order, and a fit may only see the past
    are_repeats: bool = False  # a unit is a sample with its repeats, and not a group or a time that the user named
    # If a sample repeats in several groups or at several times: a label for each row, which its repeats share.
    repeats: np.ndarray | None = None

    @classmethod
    def of(cls, values: Any, timed: bool = False) -> "Units":
        """Make one unit of the rows that share a value. With ``timed``, the units are numbered in ascending order."""
        return cls(pd.factorize(np.asarray(values), sort=timed)[0], timed)

    @property
    def size(self) -> int:
        """The number of units."""
        return int(self.labels.max()) + 1

    @property
    def row_counts(self) -> np.ndarray:
        """The number of rows in each unit."""
        return np.bincount(self.labels)

    @property
    def noun(self) -> str:
        """What messages call these units, in the plural."""
        if self.timed:
            return "different times"
        return "different samples" if self.are_repeats else "groups"

    def select(self, rows: np.ndarray | slice) -> "Units":
        """Return the units of a subset of the ``rows``, numbered from 0 again."""
        labels = Units.of(self.labels[rows], self.timed).labels
        return self._replace(labels=labels, repeats=None if self.repeats is None else self.repeats[rows])


def units_of_groups(groups: Any, samples: int) -> Units:
    """Return one unit for each of the user's ``groups``, after checking that all ``samples`` samples have a label."""
    labels = np.asarray(groups)
    if labels.shape != (samples,) or pd.isna(labels).any():
        raise ValueError(f"groups must have a label for each of the {samples} samples, and no label may be missing")
    return Units.of(labels)


def linked(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the connected component of each of ``count`` nodes, in the graph with edges from first[i] to second[i]."""
    links = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(links, directed=False)[1]


def with_repeats(units: Units | None, repeats: np.ndarray | None) -> Units | None:
    """Extend ``units`` so that the repeats of a sample, the rows with one label in ``repeats``, are never separated.

    Groups that share a sample are merged. Times cannot be merged, nor groups that would grow too large. Then the result
    records the repeats, so that each split can leave out those that would leak. Either argument may be ``None``.
    """
    if repeats is None:
        return units
    if units is None:
        return Units.of(repeats)._replace(are_repeats=True)
    unit_sample_pairs = np.unique([units.labels, repeats], axis=1).shape[1]
    if unit_sample_pairs == len(np.unique(repeats)):
        return units  # the repeats of every sample already lie in one unit
    if not units.timed:
        # In this graph the groups are the first nodes and the samples the rest. Each row links its group to its sample.
        merged_groups = linked(units.size + repeats.max() + 1, units.labels, units.size + repeats)
        merged = Units.of(merged_groups[units.labels])
        if merged.row_counts.max() <= _LARGEST_MERGED_SHARE * len(repeats):
            return merged
    return units._replace(repeats=repeats)


def _parts_of_samples(units: Units, parts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return, for each row, the one part of a split in which its sample may appear. ``parts`` has each row's part.

    A sample that repeats in several parts belongs to the earliest of them if the units are times, and otherwise to a
    random one. Any other sample belongs to the part of its row.
    """
    if units.repeats is None:
        return parts
    # Each sample goes to the part of its first row in this order.
    order = np.argsort(parts) if units.timed else rng.permutation(len(parts))
    samples, first_positions = np.unique(units.repeats[order], return_index=True)
    part_of_sample = parts[order[first_positions]]
    return part_of_sample[np.searchsorted(samples, units.repeats)]


def may_stay_in_part(units: Units, parts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of the rows that may stay in the part of a split to which ``parts`` assigns them.

    The other rows repeat a sample that belongs to another part, and must be left out of this split.
    """
    return _parts_of_samples(units, parts, rng) == parts


def _unit_order(units: Units, rng: np.random.Generator) -> np.ndarray:
    """Return the numbers of all units: in time order if they are times, and otherwise shuffled."""
    return np.arange(units.size) if units.timed else rng.permutation(units.size)


def _part_numbers(units: Units, count: int, rng: np.random.Generator) -> np.ndarray:
    """Divide the units into ``count`` parts with about as many units each, and return the number of each row's part.

    Times are divided in order, and other units at random.
    """
    part_of_unit = np.empty(units.size, int)
    for part, members in enumerate(np.array_split(_unit_order(units, rng), count)):
        part_of_unit[members] = part
    return part_of_unit[units.labels]


def divide(units: Units, count: int, rng: np.random.Generator, classes: np.ndarray | None = None) -> list[np.ndarray]:
    """Divide the rows into ``count`` folds that keep each unit whole, and return the indices of each fold's rows.

    Times are divided in order, and other units at random. Rows that repeat a sample of another fold are left out, and
    so is a fold that holds nothing else. With the rows' ``classes``, the folds take turns within each class.
    """
    if classes is not None and not units.timed and units.repeats is None:
        order = rng.permutation(units.size)
        by_class = order[np.argsort(_most_common_classes(units, classes)[order], kind="stable")]
        fold_of_row = (np.argsort(by_class) % count)[units.labels]
        return [np.flatnonzero(fold_of_row == fold) for fold in range(count)]
    if units.size == len(units.labels) and units.repeats is None:  # every row is a unit of its own
        row_of_unit = np.argsort(units.labels)
        return np.array_split(row_of_unit[_unit_order(units, rng)], count)
    parts = _part_numbers(units, count, rng)
    stays = may_stay_in_part(units, parts, rng)
    return [np.flatnonzero(stays & (parts == number)) for number in np.unique(parts[stays])]


def jackknife_blocks(units: Units, rng: np.random.Generator) -> list[np.ndarray]:
    """Divide all rows into at most ``BLOCKS`` blocks for a jackknife, and return the indices of each block's rows.

    Units and repeats stay whole. If that gives just one block, which shows no spread, the rows are divided as if they
    were independent.
    """
    independent_rows = Units(np.arange(len(units.labels)))
    for candidate in (units, independent_rows):
        parts = _part_numbers(candidate, min(BLOCKS, candidate.size), rng)
        parts = _parts_of_samples(candidate, parts, rng)
        if len(numbers := np.unique(parts)) > 1:
            break
    return [np.flatnonzero(parts == number) for number in numbers]


@np.errstate(invalid="ignore")  # Scores that overflowed give NaN, which the caller refuses with their cause.
def allowing_for_choice(values: Array, choices: np.ndarray, kept_shares: Array) -> Array:
    """Return the chosen candidate's ``values``, with each block scored by the candidate that is chosen without it.

    ``values`` has a line for each candidate: its score on all samples, and then without each block. ``choices`` has the
    candidate that is chosen in each of those cases. ``kept_shares`` has, for each block, the share of the samples'
    weight that lies outside it.
    """
    chosen, chosen_without = choices[0], choices[1:]
    # What each block adds to each candidate's score. That is exact for a mean over the samples, and holds to first
    # order for other metrics, such as the AUC.
    contributions = values[:, :1] - kept_shares * values[:, 1:]
    corrections = contributions[chosen_without, np.arange(len(kept_shares))] - contributions[chosen]
    return with_corrections(values[chosen], corrections, kept_shares)


def with_corrections(values: Array, corrections: Array, kept_shares: Array) -> Array:
    """Add each block's correction to a score on all samples, and to its values without each other block."""
    return values + np.append(corrections.sum(), (corrections.sum() - corrections) / kept_shares)


def blocks_of_test_part(units: Units) -> list[np.ndarray]:
    """Return the row indices of the jackknife's blocks for a test part with these ``units``.

    They do not depend on the run's seed, so trials with the same test rows get the same blocks.
    """
    return jackknife_blocks(units, numpy_stream(0, Stream.BLOCKS))


def latest(units: Units, rows: int) -> np.ndarray:
    """Return a mask of the rows with the latest times. Their number is as near to ``rows`` as whole times allow."""
    rows_from_end = units.row_counts[::-1].cumsum()
    times_taken = np.abs(rows_from_end - rows).argmin() + 1
    return units.labels >= units.size - times_taken


def _most_common_classes(units: Units, classes: np.ndarray) -> np.ndarray:
    """Return, for each unit, the most common class among its rows. ``classes`` has each row's class."""
    counts = pd.DataFrame({"unit": units.labels, "class": classes}).value_counts(sort=False)
    return counts.sort_values(kind="stable").reset_index().groupby("unit")["class"].last().to_numpy()


def random_split(
    units: Units, count: int, classes: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw ``count`` units for the test part, and return the indices of the training rows and of the test rows.

    Both have their units in random order. A row that repeats a sample of the other part is left out.

    With the rows' ``classes`` the split is stratified: each class gets its share of the test units, rounded up or down
    at random. So, unlike scikit-learn's splitters, this works with a class of one unit, and with a test part that has
    no room for every class.
    """
    order = rng.permutation(units.size)
    test_units = order[:count]
    if classes is not None:
        # Sort the shuffled units by class, and take evenly spaced ones from a random start.
        by_class = order[np.argsort(_most_common_classes(units, classes)[order], kind="stable")]
        evenly_spaced = (np.arange(count) * units.size + rng.integers(units.size)) // count  # size / count apart
        test_units = by_class[evenly_spaced]
    position_of_unit = np.argsort(order)
    rows = np.argsort(position_of_unit[units.labels], kind="stable")  # unit after unit, in the shuffled order
    in_test = np.isin(units.labels, test_units)
    stays = may_stay_in_part(units, in_test, rng)
    rows = rows[stays[rows]]
    return rows[~in_test[rows]], rows[in_test[rows]]
