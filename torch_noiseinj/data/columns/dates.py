"""Dates and times of day, and the inputs that are made of them."""

import math
import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from torch_noiseinj.data.readers.cells import MISSING_NUMBERS, as_text, describe_first_cell, is_missing

_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?"
_TIME = rf"(?:(?:T|,? +){_CLOCK} ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?)?"  # optional, after a date
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR = r"(?:\d{4}|\d\d)"
# Such as 2024-03-04, 2024-03 or 20240304T120000Z.
_YEAR_FIRST = rf"[12]\d{{3}}(?:[-/.]\d\d?[-/.]\d\d?{_TIME}|-(?:0[1-9]|1[0-2])|\d{{4}}T\d{{6}}Z?)"
_DAY = r"(0?[1-9]|[12]\d|3[01])"
_YEAR_LAST = rf"{_DAY}([-/.]){_DAY}[-/.]{_YEAR}{_TIME}"  # such as 03/04/2024
# With the month's name, such as "4 March 2024", "Mon, Mar 4th, 2024" or "March 2024".
_NAMED = (
    rf"(?i:(?:[a-z]{{3,9}},? )?(?:\d\d?(?:st|nd|rd|th|\.)?[- /]?{_MONTH},?[- /]?{_YEAR}"
    rf"|{_MONTH}[- /]\d\d?(?:st|nd|rd|th)?,?[- /]{_YEAR}|{_MONTH}[- /]\d{{4}})){_TIME}"
)
_DATE = f"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED})"
# Captures what stands before a two-digit year, and that year.
_SHORT_YEAR = r"^(?!\d{4})(.*?\S[-/., ]+|\d\d?[A-Za-z]{3})(\d\d)(?=$|(?:T|,? +)\d\d?:)"
FIRST_SHORT_YEAR = 1940  # two-digit years run from 1940 to 2039; pandas' own rule would move with the calendar
_EPOCH = pd.Timestamp("1970-01-01", tz="UTC").as_unit("us")
_DATE_SHARE = 0.8  # a column holds dates if more than this share of its filled cells look like them
_MONTHS = 12
_DAYS_PER_YEAR = 365.25
_MONTH_END_DAYS = 4  # a month ends on one of four days, the 28th to the 31st


def are_dates(cells: pd.Series) -> bool:
    """Return whether a column has a date type, or most of its cells look like a date or a time of day."""
    if cells.dtype.kind == "M":
        return True
    text = as_text(cells)
    text = text[~is_missing(text, MISSING_NUMBERS)]
    clock = r"(?:[01]?\d|2[0-3]):[0-5]\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?"
    return len(text) > 0 and text.str.fullmatch(f"(?:{_DATE}|{clock})").mean() > _DATE_SHARE


def _day_and_month(text: pd.Series) -> tuple[pd.Series, pd.Series, pd.Series]:
    """Return the first number, the separator and the second number of dates such as 03/04/2024, and NaN for others."""
    parts = text.str.extract(f"^{_YEAR_LAST}$")
    return pd.to_numeric(parts[0]), parts[1], pd.to_numeric(parts[2])


def date_order(cells: pd.Series, default: str | None, option: str) -> str | None:
    """Return "day_first" or "month_first" for dates such as 03/04/2024, or ``None`` if the order does not matter.

    A number above 12 must be a day, and so shows the order. If no date has such a number, the order is ``default``, or
    day first for dates such as 03.04.2024. If the order is still open, an error asks the user to set ``option``.
    """
    first, separator, second = _day_and_month(as_text(cells))
    day_first_count, month_first_count = (first > _MONTHS).sum(), (second > _MONTHS).sum()
    if day_first_count or month_first_count:
        return "day_first" if day_first_count >= month_first_count else "month_first"
    is_ambiguous = first.notna() & (first != second)
    if default or not is_ambiguous.any():
        return default
    if (separator[is_ambiguous] == ".").all():  # no country puts the month first with points
        return "day_first"
    raise ValueError(
        f"{describe_first_cell(cells, is_ambiguous)}, where the day or the month may come first. Set "
        f"{option}=day_first or {option}=month_first"
    )


def _with_century(match: re.Match[str]) -> str:
    """Return the matched date with its two-digit year written in full, unless it already has a full year."""
    if re.search(r"\d{4}", match[0]):
        return match[0]
    return f"{match[1]}{FIRST_SHORT_YEAR + (int(match[2]) - FIRST_SHORT_YEAR) % 100}"


def _with_full_years(text: pd.Series) -> pd.Series:
    """Write each date with a year of four digits. A time of day without a date gets the date 1970-01-01."""
    text = text.str.replace(f"^({_CLOCK})$", r"1970-01-01 \1", regex=True)
    in_full = {date: re.sub(_SHORT_YEAR, _with_century, date) for date in text.unique()}
    return text.map(in_full).astype(str)


def _parsed_in_utc(text: pd.Series, day_first: bool) -> pd.Series:
    return pd.to_datetime(text, format="mixed", dayfirst=day_first, utc=True, errors="coerce").dt.as_unit("us")


def as_dates(cells: pd.Series, order: str | None, advice: str) -> pd.Series:
    """Parse a column into dates in UTC, with NaT where one is missing. A time alone falls on 1 January 1970.

    ``order`` is "day_first" or "month_first". It applies only to dates in digits with the year last, such as
    03/04/2024. Those are parsed apart from the others, because pandas would apply the order to 2024-03-04 too. A cell
    that is no date raises an error that ends with ``advice``.
    """
    text = as_text(cells)
    present = ~is_missing(text, MISSING_NUMBERS)
    text = _with_full_years(text).where(present)

    first_number, _, second_number = _day_and_month(text)  # NaN unless the date is like 03/04/2024
    needs_order = first_number.notna()
    month = second_number if order == "day_first" else first_number
    # A month above 12 is refused here, because pandas would silently swap it with the day.
    is_valid = text.str.fullmatch(_DATE, na=False) & ~(month > _MONTHS)

    dates = pd.Series(pd.NaT, index=cells.index, dtype="datetime64[us, UTC]", name=cells.name)
    if (rows := is_valid & needs_order).any():
        dates[rows] = _parsed_in_utc(text[rows], day_first=order == "day_first")
    if (rows := is_valid & ~needs_order).any():
        dates[rows] = _parsed_in_utc(text[rows], day_first=False)
    if (is_no_date := present & dates.isna()).any():
        raise ValueError(f"{describe_first_cell(cells, is_no_date)}, which is not a date like the others. {advice}")
    return dates


def _days_since_1970(dates: pd.Series) -> pd.Series:
    return (dates - _EPOCH) / pd.Timedelta(days=1)


def _cycle(phase: Callable[[pd.Series], pd.Series], wave: np.ufunc) -> Callable[[pd.Series], pd.Series]:
    """Return a function that maps dates to the sine or cosine (``wave``) of their ``phase``, a fraction of a cycle."""
    return lambda dates: wave(2 * math.pi * phase(dates).astype(np.float64))


def _fraction_of_year(dates: pd.Series) -> pd.Series:
    return (dates.dt.day_of_year - 1) / _DAYS_PER_YEAR


def _fraction_of_day(dates: pd.Series) -> pd.Series:
    return (dates - dates.dt.floor("D")) / pd.Timedelta(days=1)


# The inputs that a date can give. Saved models store these names.
# A sine and a cosine put the end of a cycle beside its start.
DATE_PARTS: dict[str, Callable[[pd.Series], pd.Series]] = {
    "days": _days_since_1970,
    "season, sine": _cycle(_fraction_of_year, np.sin),
    "season, cosine": _cycle(_fraction_of_year, np.cos),
    "weekday": lambda dates: dates.dt.day_name(),
    "time of day, sine": _cycle(_fraction_of_day, np.sin),
    "time of day, cosine": _cycle(_fraction_of_day, np.cos),
}


def parts_that_vary(dates: pd.Series) -> list[str]:
    """Return the keys of the ``DATE_PARTS`` that are informative for these dates. "days" always comes first.

    Monthly dates get no weekday. They are recognised by their few different days of the month, such as the 28th to the
    31st. Two times of day are not enough for that part, since daylight saving time alone makes two.
    """
    dates, parts = dates.dropna(), ["days"]
    if dates.dt.month.nunique() > 1:
        parts += ["season, sine", "season, cosine"]
    if dates.dt.day.nunique() > _MONTH_END_DAYS and dates.dt.day_of_week.nunique() > 1:
        parts.append("weekday")
    if _fraction_of_day(dates).nunique() > 2:
        parts += ["time of day, sine", "time of day, cosine"]
    return parts
