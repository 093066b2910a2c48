"""Dividing rows into test parts, folds and blocks, without parting those that belong together."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from torch_noiseinj._util.streams import Stream, numpy_stream

BLOCKS = 20  # of a jackknife
LEAVE_ONE_OUT = "leave-one-sample-out"  # the scheme without folds, as runs store it
# Groups that share a repeated sample are merged, unless the largest group would then have more than this share of the
# rows, and could not be held out.
_LARGEST_MERGED_SHARE = 0.2


class Units(NamedTuple):
    """Rows with the same label stay on one side of every split. Labels count from 0, without gaps."""

    labels: np.ndarray
    timed: bool = False  # the labels are in time order, and a fit may only see the past
    are_repeats: bool = False  # a unit is a sample with its repeats, and not a group or a time that the user named
    # If a sample repeats in several groups or at several times: a label for each row, which its repeats share.
    repeats: np.ndarray | None = None

    @classmethod
    def of(cls, values: Any, timed: bool = False) -> "Units":
        return cls(pd.factorize(np.asarray(values), sort=timed)[0], timed)

    @property
    def size(self) -> int:
        return int(self.labels.max()) + 1

    @property
    def row_counts(self) -> np.ndarray:
        return np.bincount(self.labels)

    @property
    def noun(self) -> str:
        return "different times" if self.timed else "different samples" if self.are_repeats else "groups"

    def select(self, rows: np.ndarray | slice) -> "Units":
        labels = Units.of(self.labels[rows], self.timed).labels
        return self._replace(labels=labels, repeats=None if self.repeats is None else self.repeats[rows])


def units_of_groups(groups: Any, samples: int) -> Units:
    labels = np.asarray(groups)
    if labels.shape != (samples,) or pd.isna(labels).any():
        raise ValueError(f"groups must have a label for each of the {samples} samples, and none missing")
    return Units.of(labels)


def linked(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A label for each of ``count`` items, shared by all that the links from ``first`` to ``second`` connect."""
    links = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(links, directed=False)[1]


def with_repeats(units: Units | None, repeats: np.ndarray | None) -> Units | None:
    """Units that keep together both the rows of a group or a time, and the rows with the same label in ``repeats``."""
    if repeats is None:
        return units
    if units is None:
        return Units.of(repeats)._replace(are_repeats=True)
    if len(np.unique([units.labels, repeats], axis=1).T) == len(np.unique(repeats)):
        return units  # each sample lies within one of them already
    if not units.timed:
        merged_groups = linked(units.size + repeats.max() + 1, units.labels, units.size + repeats)
        merged = Units.of(merged_groups[units.labels])
        if merged.row_counts.max() <= _LARGEST_MERGED_SHARE * len(repeats):
            return merged
    return units._replace(repeats=repeats)


def _home_parts(units: Units, parts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """From the number of each row's part, the one part in which its sample may appear.

    A sample that repeats in several parts belongs to the earliest of them, or for groups to a random one.
    """
    if units.repeats is None:
        return parts
    order = np.argsort(parts) if units.timed else rng.permutation(len(parts))
    samples, first = np.unique(units.repeats[order], return_index=True)
    return parts[order[first]][np.searchsorted(samples, units.repeats)]


def is_at_home(units: Units, parts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Which rows may stay in their part. The others repeat a sample of another part, and are left out of this split."""
    return _home_parts(units, parts, rng) == parts


def _part_numbers(units: Units, count: int, rng: np.random.Generator) -> np.ndarray:
    """For each row, one of ``count`` parts with about as many units each: in time order, or else at random."""
    order, numbers = np.arange(units.size) if units.timed else rng.permutation(units.size), np.empty(units.size, int)
    for number, members in enumerate(np.array_split(order, count)):
        numbers[members] = number
    return numbers[units.labels]


def divide(units: Units, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The rows of ``count`` folds. There are fewer if a fold would hold nothing but repeats of the others."""
    if units.size == len(units.labels) and units.repeats is None:
        order = np.arange(units.size) if units.timed else rng.permutation(units.size)
        return np.array_split(np.argsort(units.labels)[order], count)
    parts = _part_numbers(units, count, rng)
    stays = is_at_home(units, parts, rng)
    return [np.flatnonzero(stays & (parts == number)) for number in np.unique(parts[stays])]


def jackknife_blocks(units: Units, rng: np.random.Generator) -> list[np.ndarray]:
    """Blocks that hold every row once. A single unit shows no spread, so then its rows count as independent."""
    for candidate in (units, Units(np.arange(len(units.labels)))):
        parts = _home_parts(candidate, _part_numbers(candidate, min(BLOCKS, candidate.size), rng), rng)
        if len(numbers := np.unique(parts)) > 1:
            break
    return [np.flatnonzero(parts == number) for number in numbers]


def blocks_of_test_part(units: Units) -> list[np.ndarray]:
    """The blocks of a jackknife. They do not depend on a seed, so trials with the same test rows share them."""
    return jackknife_blocks(units, numpy_stream(0, Stream.BLOCKS))


def latest(units: Units, rows: int) -> np.ndarray:
    """Which rows have the latest times: as near to ``rows`` of them as ties allow."""
    from_end = units.row_counts[::-1].cumsum()
    return units.labels >= units.size - 1 - np.abs(from_end - rows).argmin()


def random_split(
    units: Units, count: int, classes: np.ndarray | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The training rows and the test rows, each in random order. The test part has ``count`` units.

    With the rows' ``classes``, it takes each class's share of the units, rounded up or down at random. So, unlike
    scikit-learn's splitters, this needs no two units of a class, nor a test part with room for every class.
    """
    order = rng.permutation(units.size)
    tested = order[:count]
    if classes is not None:
        totals = pd.DataFrame({"unit": units.labels, "class": classes}).value_counts(sort=False)
        most_common = totals.sort_values(kind="stable").reset_index().groupby("unit")["class"].last().to_numpy()
        by_class = order[np.argsort(most_common[order], kind="stable")]
        tested = by_class[(np.arange(count) * units.size + rng.integers(units.size)) // count]
    rows = np.argsort(np.argsort(order)[units.labels], kind="stable")
    in_test = np.isin(units.labels, tested)
    rows = rows[is_at_home(units, in_test, rng)[rows]]
    return rows[~in_test[rows]], rows[in_test[rows]]
