"""The columns that say which rows belong together: a group, or a time."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj.data.columns.dates import DATE_PARTS, are_dates
from torch_noiseinj.data.columns.decide import are_numbers
from torch_noiseinj.data.columns.fields import ColumnParser
from torch_noiseinj.data.readers.cells import as_text
from torch_noiseinj.data.readers.names import normalize_name
from torch_noiseinj.samples.row_order import are_dates_as_numbers, has_id_name, orders_rows

_ADVICE = "data.time needs dates or numbers. Correct it, or list it in data.missing_values"
# Names that leave no doubt that the rows of one value must stay together, such as "patient" or "subject_id".
_CERTAIN_SUBJECT_NAME = re.compile(
    r"(?i)(?:patient|participant)[\W_]*(?:id|no|num|number)?|subj(?:ect)?[\W_]*(?:id|no|num|number)"
)
# Under these names, and under those of IDs, a column is tested as groups however few values it has.
_POSSIBLE_SUBJECT_NAME = re.compile(
    r"(?i)(?:subj(?:ect)?|patient|participant|person|speaker|user|customer|animal|session)[\W_]*(?:id|no|num|number)?"
)
_MIN_SUBJECTS = 10  # with fewer, a test part would have too few to be chosen without asking
_MIN_POSSIBLE_GROUPS = 15  # under any other name, a column with fewer values is taken for an ordinary input
_MIN_ROWS_PER_VALUE = 1.5  # on average, in a column that is tested as groups
_MAX_SUBJECT_SHARE = 0.2  # of the rows; a larger one is more likely a placeholder, such as "guest" or 0
_PILED_UP = 3  # times the rows of a typical value
_QUARTER_OR_WEEK = r"([12]\d{3})[- ]?[QqWw](\d\d?)"  # such as 2014Q3 or 2014-W07
_SAMPLED_CELLS = 200  # how many cells are looked at to tell whether a column may hold dates
_DIGITS_BASE = 100  # joins the parts of a time into one number that sorts alike: 2014, 8 and 19 become 20140819


class DetectedUnits(NamedTuple):
    """Times or groups to split by that the user did not name, with the note that tells them so."""

    groups_or_times: pd.Series
    note: str


def read_groups(cells: pd.Series) -> pd.Series:
    """Return each row's group as text in lower case, with NaN for an empty cell.

    Taking spellings that differ in case for one group can only prevent a leak.
    """
    text = as_text(cells).str.casefold()
    return text.mask(text == "")


def fill_missing_groups(groups: pd.Series, part: str) -> pd.Series:
    """Give each row without a group a group of its own.

    Its name includes ``part``, such as "training" or "test", so that no row of another part shares it.
    """
    return groups.fillna(pd.Series([f"({part} row {row})" for row in groups.index], groups.index))


def _are_quarters_or_weeks(cells: pd.Series) -> bool:
    first_cells = cells.dropna().head(_SAMPLED_CELLS)
    return len(first_cells) > 0 and bool(as_text(first_cells).str.fullmatch(_QUARTER_OR_WEEK).all())


def read_times(parser: ColumnParser, name: str) -> pd.Series:
    """Parse the column of ``data.time`` as numbers. Dates become days since 1970, and 2014Q3 becomes 201403."""
    cells = parser.frame[name]
    if parser.plain_numbers(name) is None and are_dates(cells):
        dates, _ = parser.dates(name, _ADVICE)
        return DATE_PARTS["days"](dates).rename(name)
    if _are_quarters_or_weeks(cells):
        year_and_period = as_text(cells).str.extract(_QUARTER_OR_WEEK).astype(float)
        return (year_and_period @ [_DIGITS_BASE, 1]).rename(name)
    if not are_numbers(parser, name):
        raise ValueError(
            f"data.time needs dates or numbers, but column {name!r} begins with {as_text(cells).iloc[0]!r}"
        )
    return parser.numbers(name, _ADVICE)[0].rename(name)


def _times_in(parser: ColumnParser, name: str) -> pd.Series | None:
    """Return a column as numbers that sort by time, or ``None`` if it does not look like times."""
    if (numbers := parser.plain_numbers(name)) is not None:
        return numbers if are_dates_as_numbers(name, numbers.dropna().to_numpy()) else None
    first_cells = parser.frame[name].dropna().head(_SAMPLED_CELLS)
    if are_dates(first_cells) or _are_quarters_or_weeks(first_cells):
        with contextlib.suppress(ValueError):  # if the column is an input, reading it as one has said what is wrong
            return read_times(parser, name)
    return None


def _columns_of_times(parsers: dict[str, ColumnParser]) -> Iterator[tuple[str, pd.Series]]:
    """Yield the name and the times of each column that looks like times.

    If the table has columns named year and month, and perhaps day and hour, those come last. They are joined into one
    number for each row that sorts by time: 2014, 8 and 19 become 20140819.
    """
    for name, parser in parsers.items():
        if (times := _times_in(parser, name)) is not None:
            yield name, times
    by_normal_name = {normalize_name(name): name for name in parsers}
    calendar_columns = {}
    for part in ("year", "month", "day", "hour"):
        column = by_normal_name.get(part)
        if column is None or (numbers := parsers[column].plain_numbers(column)) is None:
            break
        calendar_columns[column] = numbers
    if len(calendar_columns) > 1:
        place_values = [_DIGITS_BASE**power for power in reversed(range(len(calendar_columns)))]
        yield ", ".join(calendar_columns), pd.DataFrame(calendar_columns) @ place_values


def find_times(parsers: dict[str, ColumnParser]) -> DetectedUnits | None:
    """Return the first column of times that orders the rows, if there is one.

    ``parsers`` has the parser of each column to search. A row without a time takes that of the row before it.
    """
    for name, times in _columns_of_times(parsers):
        if times.count() > len(times) / 2 and orders_rows(times.dropna().to_numpy()):
            note = (
                f"The rows are in the order of the times in {name!r}, so they are split by time. For a random split, "
                "set data.split=random."
            )
            return DetectedUnits(times.ffill().bfill().rename(name), note)
    return None


def find_subjects(parsers: dict[str, ColumnParser]) -> DetectedUnits | None:
    """Return as groups the first column with a name such as ``patient``, many subjects, and several rows for some.

    ``parsers`` has the parser of each column to search. The result is ``None`` if no column qualifies.
    """
    for name in filter(_CERTAIN_SUBJECT_NAME.fullmatch, parsers):
        groups = read_groups(parsers[name].frame[name])
        counts = groups.value_counts()
        if len(counts) >= _MIN_SUBJECTS and 1 < counts.max() <= _MAX_SUBJECT_SHARE * len(groups):
            note = (
                f"Rows share a value of {name!r}, so they are split by it, and the scores are for new ones. For a "
                "random split, set data.split=random."
            )
            return DetectedUnits(fill_missing_groups(groups, "training"), note)
    return None


def _as_groups(parser: ColumnParser, name: str) -> np.ndarray | None:
    """Return a group's number for each row if a column could name groups, and otherwise ``None``.

    Such a column holds text or whole numbers. It has many different values, or a name such as "user_id", and its values
    repeat. A value that is far too common, such as "guest" or 0, is taken for a placeholder. A row with a placeholder,
    or without a value, gets a group of its own.
    """
    numbers = parser.plain_numbers(name)
    if numbers is not None and (numbers.dropna() % 1).any():
        return None
    cells = read_groups(parser.frame[name]) if numbers is None else numbers
    labels, values = pd.factorize(cells)  # a missing value gets the label -1
    is_named_like_id = _POSSIBLE_SUBJECT_NAME.fullmatch(name) or has_id_name(name)
    if len(values) < (2 if is_named_like_id else _MIN_POSSIBLE_GROUPS):
        return None

    rows_per_value = np.bincount(labels[labels >= 0])
    is_placeholder = (rows_per_value > _MAX_SUBJECT_SHARE * len(labels)) & (len(values) >= _MIN_POSSIBLE_GROUPS)
    if numbers is not None and not is_named_like_id:  # a measurement piles up at values such as 0, and an ID does not
        is_placeholder |= rows_per_value > _PILED_UP * np.median(rows_per_value)
    is_alone = (labels < 0) | is_placeholder[labels]

    grouped = labels[~is_alone]
    if not len(grouped) or len(grouped) < _MIN_ROWS_PER_VALUE * len(np.unique(grouped)):
        return None
    labels_of_their_own = len(values) + np.arange(len(labels))
    return np.where(is_alone, labels_of_their_own, labels)


def possible_groups(parsers: dict[str, ColumnParser]) -> dict[str, np.ndarray]:
    """Return a label for each row, for each of the columns that could name groups such as subjects or places."""
    return {name: labels for name, parser in parsers.items() if (labels := _as_groups(parser, name)) is not None}


def unordered_dates(parsers: dict[str, ColumnParser]) -> dict[str, np.ndarray]:
    """Return as numbers the columns of dates that ``data.time`` could name. This is for a table that no dates order.

    A column counts if most rows have a date, and many dates differ. A row without a date takes that of the row before
    it.
    """
    found = {name: _times_in(parser, name) for name, parser in parsers.items()}
    return {
        name: times.ffill().bfill().to_numpy()
        for name, times in found.items()
        if times is not None and times.count() > len(times) / 2 and times.nunique() >= _MIN_POSSIBLE_GROUPS
    }
