"""Recognising the columns of numbers that give a row's position: row counters, and dates.

A counter gives away the target of a file that is sorted by its target, so it must not be an input. In a series,
neighbouring rows resemble each other, so a random split would test the model on what it has nearly seen.
"""

import re

import numpy as np
import pandas as pd
from scipy.special import bdtr

# Names such as "id", "user_id", "customerID", "index", "row number" and "No."
_ID_NAME = re.compile(
    r"(?i:(?:.*[\W_])?(?:id|uuid|guid)|id[\W_].*|index|idx|row ?_?(?:names?|number|num)?|#)|[Nn]o\.?|.*[a-z]I[dD]"
)
# Names such as "record" or "sample_no", under which a counter is no measurement.
_ROW_NAME = re.compile(
    r"(?i)(?:sample|record|obs|observation|case|item|entry|seq|serial|line)[\W_]*(?:no|nr|num|number|#)?\.?"
)
_BLANK_NAME = re.compile(r"(?i)unnamed:? \d+.*")  # as pandas and the readers here write it
_POSITION_NAME = re.compile(r"column \d+")  # of a column in a matrix, or in a file without a header
_DATE_NAME = re.compile(r"(?i)(?:.*[\W_])?(?:date|datetime|timestamp|unix\w*)(?:[\W_].*)?|.*_at")
_YEARS = 1700, 2050  # the range in which the first four digits of a number may be a year

_LEAST_TIME_STEPS = 5  # fewer may be in order by chance, and are too few for folds
# A column is still in order if at most this share of its steps go the other way, and if coin flips would give so few
# with less than this chance.
_MOST_REVERSED_SHARE, _ORDER_SIGNIFICANCE = 0.25, 1e-4
_NEARLY_ALL = 0.9  # of a column's steps

_EXACT_INTEGERS = 2**53  # float64 holds every whole number below this
_WIDEST_COUNTER_GAP = 3  # the median step between a counter's values may be so large, since rows may have been deleted
# A measured quantity whose n values lie g apart would have about n/2g ties, but a counter has none. Their absence is
# evidence only if at least so many are expected. Less evidence is needed if the column is in order too.
_LEAST_TIES_IN_ORDER, _LEAST_TIES_SHUFFLED = 4.5, 9
_TIMES_FEWER_TIES = 10  # a counter may have a few ties, but so many times fewer than expected


def orders_rows(values: np.ndarray) -> bool:
    """Return whether a column's values keep rising, or keep falling, down the rows.

    They may start anew now and then, as in a table that lists the days of each shop in turn.
    """
    steps = np.diff(values)
    rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
    changes, reversals = rises + falls, min(rises, falls)
    if changes < _LEAST_TIME_STEPS:
        return False
    if reversals == 0:
        return True
    chance_of_so_few = bdtr(reversals, changes, 0.5)  # the binomial distribution function, as for coin flips
    return reversals <= _MOST_REVERSED_SHARE * changes and chance_of_so_few < _ORDER_SIGNIFICANCE


def _are_compact_dates(values: np.ndarray) -> bool:
    """Return whether all values are dates written as digits, such as 20140819, 201408 or, with an hour, 2014081907."""
    for pattern in ("%Y%m", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"):
        scale = 10 ** (len(pattern) - 2)  # each field after %Y has two characters here, and two digits in a date
        if _YEARS[0] * scale < values.min() and values.max() < _YEARS[1] * scale and not (values % 1).any():
            texts = np.unique(values).astype(np.int64).astype(str)
            return bool(pd.to_datetime(texts, format=pattern, errors="coerce").notna().all())
    return False


def are_dates_as_numbers(name: str, values: np.ndarray) -> bool:
    """Return whether a column of numbers holds dates, by a name such as ``timestamp`` or by values such as 20140819."""
    if not len(values) or has_id_name(name):
        return False
    return bool(_DATE_NAME.fullmatch(name)) or _are_compact_dates(values)


def has_id_name(name: str) -> bool:
    """Return whether a column's name is one that IDs have, such as "id", "user_id" or "row number"."""
    return bool(_ID_NAME.fullmatch(name))


def _are_dense_without_ties(distinct: np.ndarray, rows: int, is_in_order: bool) -> bool:
    """Return whether a column's whole numbers lie close together, and yet repeat far less than measurements would.

    The column has ``rows`` cells, and ``distinct`` holds its sorted, distinct values.

    A tie is a cell that repeats an earlier value. Measurements whose distinct values lie ``typical_gap`` apart would
    have about rows / (2·typical_gap) ties, whereas a counter has next to none.
    """
    gaps = np.diff(distinct).astype(np.int64)
    common_step = np.gcd.reduce(gaps) if is_in_order else 1  # 10, 20, 30 count rows too
    typical_gap = np.median(gaps / common_step)
    ties, expected_ties = rows - len(distinct), rows / (2 * typical_gap)
    least_expected_ties = _LEAST_TIES_IN_ORDER if is_in_order else _LEAST_TIES_SHUFFLED
    lacks_ties = expected_ties >= least_expected_ties and ties <= expected_ties / _TIMES_FEWER_TIES
    return bool(typical_gap <= _WIDEST_COUNTER_GAP and lacks_ties)


def looks_like_counter(values: np.ndarray) -> bool:
    """Return whether a column's values could just number the rows. No value may be missing.

    A counter may start anywhere, have gaps, run backwards or have been shuffled. A swept input looks the same.
    """
    distinct = np.unique(values)
    if len(distinct) < 3 or (distinct % 1).any() or abs(distinct).max() >= _EXACT_INTEGERS:
        return False
    return _are_dense_without_ties(distinct, len(values), orders_rows(values))


def is_certain_counter(name: str, values: np.ndarray) -> bool:
    """Return whether the column ``name`` surely just identifies the rows. No value may be missing.

    It does if it has mostly distinct whole numbers under the name of an ID or a blank one, or if it counts under a name
    such as "record". Where no column has a name, it must count in ones.
    """
    distinct, steps = np.unique(values), np.diff(values)
    if len(distinct) < 2 or (distinct % 1).any():
        return False
    if _POSITION_NAME.fullmatch(name):
        return looks_like_counter(values) and bool(np.median(np.diff(distinct)) == 1)
    if _ROW_NAME.fullmatch(name):
        counts_up = (steps == 1).mean() >= _NEARLY_ALL  # it may start anew, as where files were joined
        return bool(counts_up or (steps > 0).all()) or looks_like_counter(values)
    return (has_id_name(name) or bool(_BLANK_NAME.fullmatch(name))) and len(distinct) > len(values) / 2


def is_monotonic(values: np.ndarray) -> bool:
    """Return whether a column's values never fall down the rows, or never rise."""
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())
