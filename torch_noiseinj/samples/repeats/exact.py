"""Equal rows, and whether chance explains them.

Chance explains as many equal rows as independent columns would give. Where the columns depend on each other, a row
may also be as common as the rows that differ from it in just one cell.
"""

import hashlib
import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import pdtrc

from torch_noiseinj.samples.repeats.inputs import MOST_TABLE_COLUMNS, Comparable

FEW_SETTINGS = 32  # the most that a designed experiment is taken to have, if they do not fill a grid
_SIGNIFICANCE = 1e-3
_COMMON_SETTING = 1.5  # expected equal rows; a full grid of settings that was run twice has 2
_NEGLIGIBLE = 1e-9  # expected equal rows; further columns need not make the number any smaller
_LEAST_IDENTIFYING_COLUMNS = 3
_DIFFERING_TARGETS = 0.2  # among copies, as a share of those that differ among random pairs
_FINE = 0.1  # a target is finely measured if its values fill less than this share of their grid


def equal_rows(inputs: Comparable) -> np.ndarray:
    """For each row, the position of the first one that equals it."""
    numbers, categories, sparse = inputs
    first_seen: dict[bytes, int] = {}
    found = np.empty(inputs.samples, int)
    for row, (start, stop) in enumerate(itertools.pairwise(sparse.indptr)):
        parts = (
            numbers[row] + 0,
            categories[row],
            sparse.indices[start:stop],
            sparse.data[start:stop],
        )  # -0.0 + 0 is 0.0
        found[row] = first_seen.setdefault(hashlib.blake2b(b"".join(map(np.ndarray.tobytes, parts))).digest(), row)
    return found


def is_few_settings(inputs: Comparable, distinct: np.ndarray) -> bool:
    """Whether the ``distinct`` rows look like an experiment's design: few, and made of a few values in few columns."""
    if len(distinct) > FEW_SETTINGS or len(distinct) == inputs.samples:
        return False
    numbers, categories, sparse = inputs.select(distinct)
    columns = np.hstack([numbers, categories, sparse[:, np.unique(sparse.indices)].toarray()])
    value_counts = 1 + np.count_nonzero(np.diff(np.sort(columns, 0), axis=0), axis=0)
    varying = value_counts[value_counts > 1]
    return len(varying) < len(distinct) and 2 * (varying <= len(distinct) / 2).sum() >= len(varying)


def _filled_share(values: np.ndarray) -> float:
    """About what share of the possible values occur among these distinct ones, if the finest step is their grid's."""
    steps = np.diff(np.sort(values.astype(np.float64)))
    return float(steps.min() / np.median(steps))


def is_finely_measured(y: np.ndarray) -> bool:
    """Whether the targets have so many digits that two samples would hardly share one by chance."""
    return any(len(values) > FEW_SETTINGS and _filled_share(values) < _FINE for values in map(np.unique, y.T))


def _chances_of_a_match(inputs: Comparable, distinct_rows: int) -> Iterator[np.ndarray]:
    """For each column, the chance that a random sample has the same value there as each row."""
    for codes in inputs.categories.T:
        yield np.bincount(codes)[codes] / inputs.samples
    if inputs.sparse.nnz:  # these columns come all at once, and count only as filled or not
        is_filled = inputs.sparse.astype(bool)
        shares = np.minimum(is_filled.sum(0) / inputs.samples, 1 - _NEGLIGIBLE).clip(min=_NEGLIGIBLE)
        yield np.exp(np.log1p(-shares).sum() + is_filled @ np.log(shares / (1 - shares)))
    for column in inputs.numbers.T:
        codes, values = pd.factorize(column)
        # In a continuous column a value is common only because its row repeats. A random sample could as well have
        # any of the values between those that occur.
        is_continuous = len(values) > max(FEW_SETTINGS, distinct_rows / 2)
        yield np.bincount(codes)[codes] / inputs.samples * (_filled_share(values) if is_continuous else 1)


def _neighbours_counts(inputs: Comparable, row_counts: np.ndarray) -> np.ndarray:
    """For each row, how often a row that differs from it in one given cell occurs, on average over such rows."""
    if not 1 < inputs.numbers.shape[1] + inputs.categories.shape[1] <= MOST_TABLE_COLUMNS or inputs.sparse.nnz:
        return np.zeros(inputs.samples)
    columns = [
        codes for column in (*inputs.numbers.T, *inputs.categories.T) if (codes := pd.factorize(column)[0]).any()
    ]
    # Each value gets a random 64-bit number. Their sum identifies a row, and without one term the rest of the row.
    rng = np.random.default_rng(0)
    terms = [rng.integers(2**64, size=codes.max() + 1, dtype=np.uint64)[codes] for codes in columns]
    whole, total = np.sum(terms, 0, np.uint64), np.zeros(inputs.samples)
    for codes, term in zip(columns, terms, strict=True):
        rest = pd.factorize(whole - term)[0]
        total += (np.bincount(rest)[rest] - row_counts) / codes.max()
    return total / max(len(columns), 1)


def is_beyond_chance(inputs: Comparable, first_equal: np.ndarray) -> np.ndarray:
    """Which rows have an equal that chance does not explain. ``first_equal`` is what ``equal_rows`` returns.

    Rows that chance alone would give an equal are left alone. The others are ranked from the least likely one on, and
    count as repeats for as far as clearly more of them have an equal than expected.
    """
    row_counts = np.bincount(first_equal)[first_equal]
    has_equal, found = row_counts > 1, np.zeros(inputs.samples, bool)
    if not has_equal.any():
        return found
    expected_equals = np.full(inputs.samples, inputs.samples - 1.0)
    for chances in _chances_of_a_match(inputs, len(np.unique(first_equal))):
        expected_equals *= chances
        if expected_equals.max() < _NEGLIGIBLE:
            break
    expected_equals = np.maximum(expected_equals, _neighbours_counts(inputs, row_counts))

    order = np.lexsort([first_equal, expected_equals])
    order = order[expected_equals[order] < _COMMON_SETTING]
    observed, expected = has_equal[order].cumsum(), -np.expm1(-expected_equals[order]).cumsum()
    lone_rows, expected_lone_rows = (np.arange(1, len(order) + 1) - each for each in (observed, expected))
    is_large = (observed >= 2 * expected) | (lone_rows <= expected_lone_rows / 2)
    # Equal rows come in pairs or more, so the count of pairs is what has Poisson's distribution.
    pairs = (observed + 1) // 2
    is_clear = is_large & (pairs > 0) & (pdtrc(np.maximum(pairs - 1, 0), expected / 2) < _SIGNIFICANCE)
    if is_clear.any():
        found = has_equal & (expected_equals <= expected_equals[order[np.flatnonzero(is_clear)[-1]]])
    return found


def _identifying_parts(inputs: Comparable) -> Iterator[Comparable]:
    """Parts of the rows that would tell one sample from another: the text, and some of the many-valued numbers."""
    numbers, categories, sparse = inputs
    nothing = Comparable(numbers[:, :0], categories[:, :0], sparse[:, :0])
    if sparse.nnz and numbers.shape[1] + categories.shape[1]:
        yield nothing._replace(sparse=sparse)
    if numbers.shape[1] <= MOST_TABLE_COLUMNS:
        value_counts = np.array([len(pd.unique(column)) for column in numbers.T])
        (columns,) = np.nonzero(value_counts > FEW_SETTINGS)
        if len(columns) >= _LEAST_IDENTIFYING_COLUMNS and np.median(value_counts[columns]) < inputs.samples:
            # A copied column has about as many values as most others do, and a column that differs has not.
            from_typical = abs(value_counts[columns] - np.median(value_counts[columns]))
            count = max(_LEAST_IDENTIFYING_COLUMNS, len(columns) // 2)
            yield nothing._replace(numbers=numbers[:, columns[np.argsort(from_typical, kind="stable")[:count]]])


def partial_copies(
    inputs: Comparable, first_equal: np.ndarray, y: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of rows that are copies but for a few columns, such as the date or the source of the record.

    Rows also share many columns where tables were joined, as the sales of one shop do. But then their targets differ.
    """
    differ_by_chance = (y != y[np.random.default_rng(0).permutation(len(y))]).any(1).mean()
    for part in _identifying_parts(inputs):
        first = equal_rows(part)
        (rows,) = np.nonzero(is_beyond_chance(part, first) & (first != first_equal))
        if len(rows) and (y[rows] != y[first[rows]]).any(1).mean() <= _DIFFERING_TARGETS * differ_by_chance:
            yield rows, first[rows]
