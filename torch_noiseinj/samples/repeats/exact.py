"""Finding equal rows, and deciding whether chance explains them.

Chance explains as many equal rows as independent columns would give. Since columns may depend on each other, a row may
also be as common as the rows that differ from it in just one cell.
"""

import hashlib
import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import pdtrc

from torch_noiseinj.samples.repeats.inputs import MOST_TABLE_COLUMNS, Comparable

# The most settings that a designed experiment is taken to have, unless they fill a grid. A column with more distinct
# values than this counts as many-valued.
FEW_SETTINGS = 32
_SIGNIFICANCE = 1e-3  # equal rows count as repeats if chance would give so many less often than this
# A row for which chance alone would give so many equal rows is a common setting, and never a repeat. For comparison, a
# full grid of settings that was run twice has each row 2 times.
_COMMON_SETTING = 1.5
_NEGLIGIBLE = 1e-9  # a chance, or an expected number of equal rows, that is as good as zero
_LEAST_IDENTIFYING_COLUMNS = 3  # the fewest many-valued columns that are trusted to tell samples apart
_DIFFERING_TARGETS = 0.2  # the targets of duplicates may differ this share as often as those of random pairs
_FEW_MISTAKES = 5  # and so many may differ in any case
_FINE = 0.1  # a target is finely measured if its values fill less than this share of their grid


def equal_rows(inputs: Comparable) -> np.ndarray:
    """Return, for each row, the index of the first row that equals it. For a row's first appearance that is its own."""
    numbers, categories, sparse = inputs
    first_seen: dict[bytes, int] = {}
    first_equal = np.empty(inputs.samples, int)
    for row, (start, stop) in enumerate(itertools.pairwise(sparse.indptr)):
        # Adding 0 turns -0.0 into 0.0, whose bytes differ.
        parts = numbers[row] + 0, categories[row], sparse.indices[start:stop], sparse.data[start:stop]
        digest = hashlib.blake2b(b"".join(map(np.ndarray.tobytes, parts))).digest()
        first_equal[row] = first_seen.setdefault(digest, row)
    return first_equal


def is_few_settings(inputs: Comparable, distinct: np.ndarray) -> bool:
    """Return whether the table looks like a designed experiment, which repeats a few settings on purpose.

    ``distinct`` has the indices of the distinct rows. There must be few of them, but more than there are varying
    columns, and at least half of those columns must have few values.
    """
    if len(distinct) > FEW_SETTINGS or len(distinct) == inputs.samples:
        return False
    numbers, categories, sparse = inputs.select(distinct)
    columns = np.hstack([numbers, categories, sparse[:, np.unique(sparse.indices)].toarray()])
    value_counts = 1 + np.count_nonzero(np.diff(np.sort(columns, 0), axis=0), axis=0)
    value_counts = value_counts[value_counts > 1]  # constant columns tell nothing
    few_valued_columns = (value_counts <= len(distinct) / 2).sum()
    return len(value_counts) < len(distinct) and few_valued_columns >= len(value_counts) / 2


def _filled_share(values: np.ndarray) -> float:
    """Estimate what share of the points of a grid the distinct ``values`` occupy, if their smallest gap is its step.

    This is 1 for consecutive whole numbers, and near 0 for measurements with many digits.
    """
    steps = np.diff(np.sort(values.astype(np.float64)))
    return float(steps.min() / np.median(steps))


def is_finely_measured(y: np.ndarray) -> bool:
    """Return whether some column of the targets ``y`` has so many digits that a value hardly repeats by chance."""
    return any(len(values) > FEW_SETTINGS and _filled_share(values) < _FINE for values in map(np.unique, y.T))


def _chances_of_a_match(inputs: Comparable, distinct_rows: int) -> Iterator[np.ndarray]:
    """Yield an array for each column, which holds for each row the chance that a random sample has its value there.

    ``distinct_rows`` is the number of different rows in the table.
    """
    for codes in inputs.categories.T:
        yield np.bincount(codes)[codes] / inputs.samples
    if inputs.sparse.nnz:  # the sparse columns give one chance together, and count only as filled or empty
        is_filled = inputs.sparse.astype(bool)
        shares = np.minimum(is_filled.sum(0) / inputs.samples, 1 - _NEGLIGIBLE).clip(min=_NEGLIGIBLE)
        yield np.exp(np.log1p(-shares).sum() + is_filled @ np.log(shares / (1 - shares)))
    for column in inputs.numbers.T:
        codes, values = pd.factorize(column)
        # In a continuous column a value is common only because its row repeats. A random sample could as well have
        # any of the values between those that occur.
        is_continuous = len(values) > max(FEW_SETTINGS, distinct_rows / 2)
        yield np.bincount(codes)[codes] / inputs.samples * (_filled_share(values) if is_continuous else 1)


def _mean_neighbour_counts(inputs: Comparable, row_counts: np.ndarray) -> np.ndarray:
    """Return, for each row, how often a neighbour of it occurs on average: a row that differs in just one cell.

    The mean is over the other values of a column, and then over the columns. ``row_counts`` says how often each row
    itself occurs. The result is 0 for sparse inputs, a single column, or very many.
    """
    if not 1 < inputs.numbers.shape[1] + inputs.categories.shape[1] <= MOST_TABLE_COLUMNS or inputs.sparse.nnz:
        return np.zeros(inputs.samples)
    all_codes = (pd.factorize(column)[0] for column in (*inputs.numbers.T, *inputs.categories.T))
    columns = [codes for codes in all_codes if codes.any()]  # without the constant ones
    # Each value gets a random 64-bit number, and their sum is a hash of the row. Subtracting one column's term gives a
    # hash of the rest of the row.
    rng = np.random.default_rng(0)
    terms = [rng.integers(2**64, size=codes.max() + 1, dtype=np.uint64)[codes] for codes in columns]
    row_hashes = np.sum(terms, 0, np.uint64)
    total = np.zeros(inputs.samples)
    for codes, term in zip(columns, terms, strict=True):
        rest_of_row = pd.factorize(row_hashes - term)[0]
        differing_only_here = np.bincount(rest_of_row)[rest_of_row] - row_counts
        other_values = codes.max()
        total += differing_only_here / other_values
    return total / max(len(columns), 1)


def _expected_equals(inputs: Comparable, distinct_rows: int, row_counts: np.ndarray) -> np.ndarray:
    """Return, for each row, how many other rows would equal it by chance.

    That is the number that independent columns would give, or how often its neighbours, the rows that differ from it in
    one cell, occur if that is more. ``row_counts`` says how often each row itself occurs.
    """
    expected = np.full(inputs.samples, inputs.samples - 1.0)
    for chances in _chances_of_a_match(inputs, distinct_rows):
        expected *= chances
        if expected.max() < _NEGLIGIBLE:
            break
    return np.maximum(expected, _mean_neighbour_counts(inputs, row_counts))


def _has_clear_excess(has_equal: np.ndarray, expected_equals: np.ndarray) -> np.ndarray:
    """Return, for each k, whether clearly more of the first k rows have an equal row than chance would give.

    The excess must be significant, and also large: twice the expected number of rows with an equal, or half the
    expected number without one. ``expected_equals`` is each row's expected number of equal rows.
    """
    observed = has_equal.cumsum()
    expected = -np.expm1(-expected_equals).cumsum()  # a Poisson count with the mean m is above 0 with chance 1 - e^-m
    rows = np.arange(1, len(has_equal) + 1)
    is_large = (observed >= 2 * expected) | (rows - observed <= (rows - expected) / 2)
    # Equal rows come in pairs or more, so it is the number of pairs that has a Poisson distribution.
    pairs = (observed + 1) // 2
    chance_of_so_many = pdtrc(np.maximum(pairs - 1, 0), expected / 2)
    return is_large & (pairs > 0) & (chance_of_so_many < _SIGNIFICANCE)


def is_beyond_chance(inputs: Comparable, first_equal: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that have a duplicate which chance does not explain.

    ``first_equal`` gives, for each row, the position of the first row with the same values. Common combinations of
    values have duplicates by chance, and never count. The other rows are sorted by how unlikely a duplicate is. The
    result is the duplicates among the first k of them, for the largest k at which there are clearly more than expected.
    """
    row_counts = np.bincount(first_equal)[first_equal]
    has_equal = row_counts > 1
    if not has_equal.any():
        return has_equal
    expected_equals = _expected_equals(inputs, len(np.unique(first_equal)), row_counts)
    order = np.lexsort([first_equal, expected_equals])
    order = order[expected_equals[order] < _COMMON_SETTING]
    is_clear = _has_clear_excess(has_equal[order], expected_equals[order])
    if not is_clear.any():
        return np.zeros(inputs.samples, bool)
    last_clear_row = order[np.flatnonzero(is_clear)[-1]]
    return has_equal & (expected_equals <= expected_equals[last_clear_row])


def _identifying_parts(inputs: Comparable) -> Iterator[Comparable]:
    """Yield subsets of the columns that should be enough to tell one sample from another.

    One is the text or other sparse part. The other is about half of the numeric columns that have many values.
    """
    numbers, categories, sparse = inputs
    if sparse.nnz and numbers.shape[1] + categories.shape[1]:
        yield Comparable(numbers[:, :0], categories[:, :0], sparse)
    if numbers.shape[1] <= MOST_TABLE_COLUMNS:
        value_counts = np.array([len(pd.unique(column)) for column in numbers.T])
        (columns,) = np.nonzero(value_counts > FEW_SETTINGS)
        if len(columns) >= _LEAST_IDENTIFYING_COLUMNS and np.median(value_counts[columns]) < inputs.samples:
            # The duplicated columns have about as many distinct values as each other, and one that differs has not.
            from_typical = abs(value_counts[columns] - np.median(value_counts[columns]))
            count = max(_LEAST_IDENTIFYING_COLUMNS, len(columns) // 2)
            most_typical = columns[np.argsort(from_typical, kind="stable")[:count]]
            yield Comparable.of_numbers(numbers[:, most_typical])


def _targets_agree(first: np.ndarray, second: np.ndarray, y: np.ndarray) -> bool:
    """Return whether the rows ``first`` and ``second`` differ in their targets far less often than random pairs do."""
    shuffled_y = y[np.random.default_rng(0).permutation(len(y))]
    return bool((y[first] != y[second]).any(1).mean() <= _DIFFERING_TARGETS * (y != shuffled_y).any(1).mean())


def have_own_targets(pairs: np.ndarray, y: np.ndarray) -> bool:
    """Return whether pairs of rows, given as (2, pairs), differ in their targets too often to be copies."""
    first, second = pairs
    return (y[first] != y[second]).any(1).sum() > _FEW_MISTAKES and not _targets_agree(first, second, y)


def partial_duplicates(inputs: Comparable, first_equal: np.ndarray, y: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows that duplicate an earlier row in all but a few columns, such as the record's date or source.

    Each result is two rows of indices: the duplicates, and their originals. ``first_equal`` is what ``equal_rows``
    returns. Rows also share many columns where tables were joined, as the sales of one shop do. So rows count as
    duplicates only if their targets ``y`` mostly agree too.
    """
    for part in _identifying_parts(inputs):
        first_in_part = equal_rows(part)
        (rows,) = np.nonzero(is_beyond_chance(part, first_in_part) & (first_in_part != first_equal))
        if len(rows) and _targets_agree(rows, first_in_part[rows], y):
            yield np.array([rows, first_in_part[rows]])
