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
    r"|(?:.*[\W_])?(?:no|nr|num|number|counter))\.?"
)
# Quantities that a table may well step through, one row for each value.
_QUANTITY_NAME = re.compile(
    r"(?i)(?:.*[\W_])?(?:year|yr|age|temp|temperature|dose|pressure|depth|height|distance|angle|speed|voltage|wavelength"
    r"|frequency|concentration|price|size)(?:[\W_].*)?"
)
_DATE_NAME = re.compile(r"(?i)(?:.*[\W_])?(?:date|datetime|timestamp|unix\w*)(?:[\W_].*)?|.*_at")
_CLOCK_NAME = re.compile(r"(?i)time|ts|epoch")  # it may also name a duration, such as how long a patient survived
_YEARS = 1700, 2050
_LONGEST_UNNAMED_SERIES = 10 * 365 * 86400  # seconds; a sorted column that spreads further may as well be a revenue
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
    """Such as 20140819, or 201408 for a month, or 2014081907 with an hour."""
    for pattern in ("%Y%m", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"):
        scale = 10 ** (len(pattern) - 2)  # two digits for each field after the year
        if _YEARS[0] * scale < values.min() and values.max() < _YEARS[1] * scale and not (values % 1).any():
            texts = np.unique(values).astype(np.int64).astype(str)
            return bool(pd.to_datetime(texts, format=pattern, errors="coerce").notna().all())
    return False


def _are_evenly_spaced(values: np.ndarray) -> bool:
    """Whether nearly all steps are the same, as between the readings of a sensor."""
    steps = np.diff(np.unique(values))
    return len(steps) > 0 and np.isclose(steps, np.median(steps), rtol=0.01).mean() >= 0.9


def _are_unix_times(name: str, values: np.ndarray) -> bool:
    """In seconds, milli-, micro- or nanoseconds. Without a telling name, steps of 1 are taken for serial numbers."""
    low, high = _UNIX_SECONDS
    units = [unit for unit in (1, 1e3, 1e6, 1e9) if low * unit < values.min() and values.max() < high * unit]
    if not units or values.min() == values.max():
        return False
    if _DATE_NAME.fullmatch(name) or _CLOCK_NAME.fullmatch(name):
        return True
    is_plausible = np.ptp(values) < _LONGEST_UNNAMED_SERIES * units[0] or _are_evenly_spaced(values)
    return bool(is_plausible and np.median(np.diff(np.unique(values))) != 1)


def are_times(name: str, values: np.ndarray) -> bool:
    """Whether a column of numbers holds times, by its name or by its values. None of them may be missing."""
    if not len(values):
        return False
    is_named = _DATE_NAME.fullmatch(name) or (_CLOCK_NAME.fullmatch(name) and _are_evenly_spaced(values))
    return bool(is_named) or _are_unix_times(name, values) or _are_compact_dates(values)


def is_counter(name: str, values: np.ndarray) -> bool:
    """Whether the values number the rows. They may start anywhere, have gaps, run backwards or have been shuffled.

    Years, dates and named quantities are no counters, even with one row for each value. No value may be missing.
    """
    distinct = np.unique(values)
    if len(distinct) < 3 or (distinct % 1).any() or abs(distinct).max() >= 2**53:
        return False
    is_in_order, ties = orders_rows(values), len(values) - len(distinct)
    if _COUNTER_NAME.fullmatch(name):
        restarts = (np.diff(values) == 1).mean() >= 0.9  # as where files were joined
        if restarts or (is_in_order and not ties):
            return True
    are_years = _YEARS[0] <= distinct[0] and distinct[-1] <= _YEARS[1]
    if are_years or _QUANTITY_NAME.fullmatch(name) or _are_unix_times(name, values) or _are_compact_dates(values):
        return False
    gaps = np.diff(distinct).astype(np.int64)
    gap = np.median(gaps / (np.gcd.reduce(gaps) if is_in_order else 1))  # 10, 20, 30 count rows too
    expected_ties, least = len(values) / (2 * gap), _LEAST_TIES_IN_ORDER if is_in_order else _LEAST_TIES_SHUFFLED
    return bool(gap <= _WIDEST_COUNTER_GAP and expected_ties >= least and ties <= expected_ties / 10)
