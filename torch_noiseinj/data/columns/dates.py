"""Dates and times of day, and the inputs that are made of them."""

import math
import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from torch_noiseinj.data.readers.cells import MISSING_NUMBERS, as_text, is_missing, place

_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?"
_TIME = rf"(?:(?:T|,? +){_CLOCK} ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR = r"(?:\d{4}|\d\d)"
_YEAR_FIRST = rf"[12]\d{{3}}(?:[-/.]\d\d?[-/.]\d\d?{_TIME}|-(?:0[1-9]|1[0-2])|\d{{4}}T\d{{6}}Z?)"
_DAY = r"(0?[1-9]|[12]\d|3[01])"
_YEAR_LAST = rf"{_DAY}([-/.]){_DAY}[-/.]{_YEAR}{_TIME}"
_NAMED = (
    rf"(?i:(?:[a-z]{{3,9}},? )?(?:\d\d?(?:st|nd|rd|th|\.)?[- /]?{_MONTH},?[- /]?{_YEAR}"
    rf"|{_MONTH}[- /]\d\d?(?:st|nd|rd|th)?,?[- /]{_YEAR}|{_MONTH}[- /]\d{{4}})){_TIME}"
)
_SHORT_YEAR = r"^(?!\d{4})(.*?\S[-/., ]+|\d\d?[A-Za-z]{3})(\d\d)(?=$|(?:T|,? +)\d\d?:)"
FIRST_SHORT_YEAR = 1940  # a fixed rule, where pandas' own moves with the calendar
_EPOCH = pd.Timestamp("1970-01-01", tz="UTC").as_unit("us")


def are_dates(cells: pd.Series) -> bool:
    """Whether most cells are shaped like a date or a time of day."""
    if cells.dtype.kind == "M":
        return True
    text = as_text(cells)
    text = text[~is_missing(text, MISSING_NUMBERS)]
    clock = r"(?:[01]?\d|2[0-3]):[0-5]\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?"
    return len(text) > 0 and text.str.fullmatch(f"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}|{clock})").mean() > 0.8


def date_order(cells: pd.Series, usual: str | None, option: str) -> str | None:
    """The order that dates such as 03/04/2024 need, or else ``usual``. Where neither tells, ask."""
    found = as_text(cells).str.extract(f"^{_YEAR_LAST}$")
    first, second = pd.to_numeric(found[0]), pd.to_numeric(found[2])
    days, months = (first > 12).sum(), (second > 12).sum()
    if days or months:
        return "day_first" if days >= months else "month_first"
    unclear = first.notna() & (first != second)
    if usual or not unclear.any():
        return usual
    if (found[1][unclear] == ".").all():  # no country puts the month first with points
        return "day_first"
    raise ValueError(
        f"{place(cells, unclear)}, where the day or the month may come first. Set {option}=day_first or "
        f"{option}=month_first"
    )


def _with_century(match: re.Match[str]) -> str:
    if re.search(r"\d{4}", match[0]):
        return match[0]
    return f"{match[1]}{FIRST_SHORT_YEAR + (int(match[2]) - FIRST_SHORT_YEAR) % 100}"


def as_dates(cells: pd.Series, order: str | None, advice: str) -> pd.Series:
    """In UTC where a cell names a zone, with NaT where one is missing. A time alone falls on 1 January 1970."""
    text = as_text(cells)
    present = ~is_missing(text, MISSING_NUMBERS)
    text = text.str.replace(f"^({_CLOCK})$", r"1970-01-01 \1", regex=True)
    text = (
        text.map({each: re.sub(_SHORT_YEAR, _with_century, each) for each in text.unique()}).astype(str).where(present)
    )
    parts = text.str.extract(f"^{_YEAR_LAST}$")
    # pandas would swap a day and a month that do not fit the order, so those are refused here.
    month = pd.to_numeric(parts[2 if order == "day_first" else 0])
    shaped = text.str.fullmatch(f"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED})", na=False) & ~(month > 12)
    dates = pd.Series(pd.NaT, cells.index, "datetime64[us, UTC]", cells.name)
    for chosen, day_first in ((shaped & month.isna(), False), (shaped & month.notna(), order == "day_first")):
        if chosen.any():
            parsed = pd.to_datetime(text[chosen], format="mixed", dayfirst=day_first, utc=True, errors="coerce")
            dates[chosen] = parsed.dt.as_unit("us")
    if (stray := present & dates.isna()).any():
        raise ValueError(f"{place(cells, stray)}, which is not a date like the others. {advice}")
    return dates


def _days(dates: pd.Series) -> pd.Series:
    return (dates - _EPOCH) / pd.Timedelta(days=1)


def _cycle(phase: Callable[[pd.Series], pd.Series], wave: np.ufunc) -> Callable[[pd.Series], pd.Series]:
    return lambda dates: wave(2 * math.pi * phase(dates).astype(np.float64))


def _of_year(dates: pd.Series) -> pd.Series:
    return (dates.dt.day_of_year - 1) / 365.25


def _of_day(dates: pd.Series) -> pd.Series:
    return (dates - dates.dt.floor("D")) / pd.Timedelta(days=1)


# Saved models name these. A sine and a cosine put the end of a cycle beside its start.
PARTS: dict[str, Callable[[pd.Series], pd.Series]] = {
    "days": _days,
    "season, sine": _cycle(_of_year, np.sin),
    "season, cosine": _cycle(_of_year, np.cos),
    "weekday": lambda dates: dates.dt.day_name(),
    "time of day, sine": _cycle(_of_day, np.sin),
    "time of day, cosine": _cycle(_of_day, np.cos),
}


def parts_that_vary(dates: pd.Series) -> list[str]:
    dates, parts = dates.dropna(), ["days"]
    if dates.dt.month.nunique() > 1:
        parts += ["season, sine", "season, cosine"]
    if dates.dt.day.nunique() > 4 and dates.dt.day_of_week.nunique() > 1:  # not for the first or last of each month
        parts.append("weekday")
    if _of_day(dates).nunique() > 2:  # summer time alone makes two
        parts += ["time of day, sine", "time of day, cosine"]
    return parts
