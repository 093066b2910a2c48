"""Recognising the columns of numbers that give a row's position: row counters, and the times of a series.

A counter gives away the target of a file that is sorted by its target, so it must not be an input. In a series,
neighbouring rows resemble each other, so a random split would test the model on what it has nearly seen.
"""

import re

import numpy as np
import pandas as pd
from scipy.special import bdtr

# Names such as "row", "sample_no" or "invoice number".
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
_YEARS = 1700, 2050  # numbers in this range may be years
_LONGEST_UNNAMED_SERIES = 10 * 365 * 86400  # seconds; a sorted column that spreads further may as well be a revenue
_UNIX_SECONDS = 6e8, 4.2e9  # the years 1989 to 2103
_TICKS_PER_SECOND = 1, 1e3, 1e6, 1e9  # Unix times come in seconds, or in milli-, micro- or nanoseconds

_LEAST_TIME_STEPS = 5  # fewer may be in order by chance, and are too few for folds
# A column is still in order if at most this share of its steps go the other way, and if coin flips would give so few
# with less than this chance.
_MOST_REVERSED_SHARE, _ORDER_SIGNIFICANCE = 0.25, 1e-4
_NEARLY_ALL = 0.9  # of a column's steps
_STEP_TOLERANCE = 0.01  # relative; steps that differ by less count as equal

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
    return reversals <= _MOST_REVERSED_SHARE * changes and bdtr(reversals, changes, 0.5) < _ORDER_SIGNIFICANCE


def _are_compact_dates(values: np.ndarray) -> bool:
    """Return whether all values are dates written as digits, such as 20140819, 201408 or, with an hour, 2014081907."""
    for pattern in ("%Y%m", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"):
        scale = 10 ** (len(pattern) - 2)  # two digits for each field after the year
        if _YEARS[0] * scale < values.min() and values.max() < _YEARS[1] * scale and not (values % 1).any():
            texts = np.unique(values).astype(np.int64).astype(str)
            return bool(pd.to_datetime(texts, format=pattern, errors="coerce").notna().all())
    return False


def _are_evenly_spaced(values: np.ndarray) -> bool:
    """Return whether nearly all steps between the sorted, distinct values are equal, as for a sensor's readings."""
    steps = np.diff(np.unique(values))
    return len(steps) > 0 and np.isclose(steps, np.median(steps), rtol=_STEP_TOLERANCE).mean() >= _NEARLY_ALL


def _are_unix_times(name: str, values: np.ndarray) -> bool:
    """Return whether the column ``name`` holds Unix timestamps, in seconds or in milli-, micro- or nanoseconds.

    The values must lie in a plausible range of years. If the name does not suggest a time, they must also span less
    than ten years or be evenly spaced, and must not step by 1, as serial numbers do.
    """
    low, high = _UNIX_SECONDS
    tick_rates = [rate for rate in _TICKS_PER_SECOND if low * rate < values.min() and values.max() < high * rate]
    if not tick_rates or values.min() == values.max():
        return False
    if _DATE_NAME.fullmatch(name) or _CLOCK_NAME.fullmatch(name):
        return True
    is_plausible = np.ptp(values) < _LONGEST_UNNAMED_SERIES * tick_rates[0] or _are_evenly_spaced(values)
    return bool(is_plausible and np.median(np.diff(np.unique(values))) != 1)


def are_times(name: str, values: np.ndarray) -> bool:
    """Return whether a column of numbers holds times, judged by its name or its values. No value may be missing."""
    if not len(values):
        return False
    is_named = _DATE_NAME.fullmatch(name) or (_CLOCK_NAME.fullmatch(name) and _are_evenly_spaced(values))
    return bool(is_named) or _are_unix_times(name, values) or _are_compact_dates(values)


def _are_years_dates_or_quantities(name: str, values: np.ndarray) -> bool:
    """Return whether a column of whole numbers holds years, dates or times, or has the name of a measured quantity."""
    are_years = _YEARS[0] <= values.min() and values.max() <= _YEARS[1]
    return bool(
        are_years or _QUANTITY_NAME.fullmatch(name) or _are_unix_times(name, values) or _are_compact_dates(values)
    )


def _are_dense_without_ties(distinct: np.ndarray, rows: int, is_in_order: bool) -> bool:
    """Return whether a column's whole numbers lie close together, and yet repeat far less than measurements would.

    The column has ``rows`` cells, and ``distinct`` holds its sorted, distinct values.
    """
    gaps = np.diff(distinct).astype(np.int64)
    common_step = np.gcd.reduce(gaps) if is_in_order else 1  # 10, 20, 30 count rows too
    typical_gap = np.median(gaps / common_step)
    ties, expected_ties = rows - len(distinct), rows / (2 * typical_gap)
    least_expected_ties = _LEAST_TIES_IN_ORDER if is_in_order else _LEAST_TIES_SHUFFLED
    lacks_ties = expected_ties >= least_expected_ties and ties <= expected_ties / _TIMES_FEWER_TIES
    return bool(typical_gap <= _WIDEST_COUNTER_GAP and lacks_ties)


def is_counter(name: str, values: np.ndarray) -> bool:
    """Return whether the column ``name`` just numbers the rows. No value may be missing.

    A counter may start anywhere, have gaps, run backwards or have been shuffled. Years, dates and named quantities are
    no counters, even if each value has one row.
    """
    distinct = np.unique(values)
    if len(distinct) < 3 or (distinct % 1).any() or abs(distinct).max() >= _EXACT_INTEGERS:
        return False
    is_in_order = orders_rows(values)
    if _COUNTER_NAME.fullmatch(name):
        counts_up = (np.diff(values) == 1).mean() >= _NEARLY_ALL  # it may restart, as where files were joined
        if counts_up or (is_in_order and len(distinct) == len(values)):
            return True
    if _are_years_dates_or_quantities(name, values):
        return False
    return _are_dense_without_ties(distinct, len(values), is_in_order)
