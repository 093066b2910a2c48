"""Columns of numbers that tell where a row stands: row counters, and the times of a series.

A counter gives away the target of a file that is sorted by it, so it must not be an input. In a series, neighbouring
rows resemble each other, so a random split would test the model on what it has nearly seen.
"""

import re

import numpy as np
import pandas as pd
from scipy.special import bdtr

_COUNTER_NAME = re.compile(
    r"(?i)(?:(?:sample|row|record|obs|observation|case|item|entry|seq|serial|line)[\W_]*(?:no|nr|num|number|#)?"
    r"|no|nr|num|number|counter)\.?"
)
_YEAR_NAME = re.compile(r"(?i)(?:.*[\W_])?(?:year|yr)(?:[\W_].*)?")
_TIME_NAME = re.compile(r"(?i)(?:.*[\W_])?(?:date|datetime|timestamp|unix\w*|ts)(?:[\W_].*)?|.*_at|time|epoch")
_YEARS = 1700, 2100
_UNIX_SECONDS = 6e8, 4.2e9  # the years 1989 to 2103
_LEAST_TIME_STEPS = 5  # fewer may be in order by chance, and are too few for folds
_WIDEST_COUNTER_GAP = 3  # between the values that are left of a counter, as a median, after rows were deleted
# A measured quantity whose n values lie g apart would have about n/2g ties. A counter has none. So many must be
# expected before their absence counts: fewer if the column is in order too.
_LEAST_TIES_IN_ORDER, _LEAST_TIES_SHUFFLED = 4.5, 9


def orders_rows(values: np.ndarray) -> bool:
    """Whether the values rise, or fall, down the rows. They may start anew now and then, as for each shop in turn."""
    steps = np.diff(values)
    rises, falls = int((steps > 0).sum()), int((steps < 0).sum())
    count, against = rises + falls, min(rises, falls)
    return count >= _LEAST_TIME_STEPS and (against == 0 or (against <= count / 4 and bdtr(against, count, 0.5) < 1e-4))


def _are_compact_dates(values: np.ndarray) -> bool:
    """Such as 20140819, or 201408 for a month."""
    for pattern, scale in (("%Y%m%d", 10**4), ("%Y%m", 10**2)):
        if _YEARS[0] * scale < values.min() and values.max() < _YEARS[1] * scale and not (values % 1).any():
            return bool(
                pd.to_datetime(np.unique(values).astype(int).astype(str), format=pattern, errors="coerce").notna().all()
            )
    return False


def _are_unix_times(name: str, values: np.ndarray) -> bool:
    """In seconds, milli-, micro- or nanoseconds. Without a telling name, steps of 1 are taken for serial numbers."""
    low, high = _UNIX_SECONDS
    if not any(low * unit < values.min() and values.max() < high * unit for unit in (1, 1e3, 1e6, 1e9)):
        return False
    steps = np.diff(np.unique(values))
    return len(steps) > 0 and (bool(_TIME_NAME.fullmatch(name)) or np.median(steps) != 1)


def are_times(name: str, values: np.ndarray) -> bool:
    """Whether a column of numbers holds times, by its name or by its values. None of them may be missing."""
    return len(values) > 0 and (
        bool(_TIME_NAME.fullmatch(name)) or _are_unix_times(name, values) or _are_compact_dates(values)
    )


def is_counter(name: str, values: np.ndarray) -> bool:
    """Whether the values number the rows. They may start anywhere, have gaps, run backwards or have been shuffled.

    Years and dates are no counters, even with one row for each. None of the values may be missing.
    """
    distinct = np.unique(values)
    if len(distinct) < 3 or (distinct % 1).any() or abs(distinct).max() >= 2**53:
        return False
    is_in_order, ties = orders_rows(values), len(values) - len(distinct)
    if _COUNTER_NAME.fullmatch(name):
        restarts = (np.diff(values) == 1).mean() >= 0.9  # as where files were joined
        if restarts or (is_in_order and not ties):
            return True
    are_years = _YEAR_NAME.fullmatch(name) or (_YEARS[0] <= distinct[0] and distinct[-1] <= _YEARS[1])
    if are_years or _are_unix_times(name, values) or _are_compact_dates(values):
        return False
    gaps = np.diff(distinct).astype(np.int64)
    gap = np.median(gaps / (np.gcd.reduce(gaps) if is_in_order else 1))  # 10, 20, 30 count rows too
    expected_ties, least = len(values) / (2 * gap), _LEAST_TIES_IN_ORDER if is_in_order else _LEAST_TIES_SHUFFLED
    return bool(gap <= _WIDEST_COUNTER_GAP and expected_ties >= least and ties <= expected_ties / 10)
