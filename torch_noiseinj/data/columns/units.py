"""The columns that say which rows belong together: a group, or a time."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from torch_noiseinj.data.columns.dates import PARTS, are_dates
from torch_noiseinj.data.columns.decide import are_numbers, has_id_name
from torch_noiseinj.data.columns.fields import Field, Reader
from torch_noiseinj.data.readers.cells import as_text
from torch_noiseinj.data.readers.names import fold
from torch_noiseinj.samples.row_order import are_times, orders_rows

_ADVICE = "data.time needs dates or numbers. Correct it, or list it in data.missing_values"
_SUBJECT = re.compile(
    r"(?i)(?:subj(?:ect)?|patient|participant|person|speaker|user|customer|animal|session)[\W_]*(?:id|no|num|number)?"
)
_LEAST_SUBJECTS = 10  # fewer are more likely categories, such as the subjects of a school
_LARGEST_SUBJECT = 0.2  # of the rows; a larger one is more likely a placeholder, such as "guest"
_QUARTER_OR_WEEK = r"([12]\d{3})[- ]?[QqWw](\d\d?)"
_GLANCE = 200  # cells that tell whether a column may hold dates


class Found(NamedTuple):
    """Times or groups that the user did not name, and the sentence that tells them so."""

    together: pd.Series
    note: str


def read_groups(cells: pd.Series) -> pd.Series:
    """Text, with NaN for an empty cell. Spellings that differ in case are one group, which can only prevent a leak."""
    text = as_text(cells).str.casefold()
    return text.mask(text == "")


def with_own_groups(groups: pd.Series, part: str) -> pd.Series:
    """Each row without a group becomes a group of its own, which no row of another ``part`` shares."""
    return groups.fillna(pd.Series([f"({part} row {row})" for row in groups.index], groups.index))


def read_times(reader: Reader, name: str) -> pd.Series:
    cells = reader.frame[name]
    if reader.plain(name) is None and are_dates(cells):
        return PARTS["days"](reader.dates(name, _ADVICE)[0]).rename(name)
    if not are_numbers(reader, name):
        raise ValueError(
            f"data.time needs dates or numbers, but column {name!r} begins with {as_text(cells).iloc[0]!r}"
        )
    return reader.numbers(name, _ADVICE)[0].rename(name)


def _times_in(reader: Reader, name: str) -> pd.Series | None:
    if (numbers := reader.plain(name)) is not None:
        return numbers if not has_id_name(name) and are_times(name, numbers.dropna().to_numpy()) else None
    first_cells = reader.frame[name].dropna().head(_GLANCE)
    if len(first_cells) and as_text(first_cells).str.fullmatch(_QUARTER_OR_WEEK).all():
        return as_text(reader.frame[name]).str.extract(_QUARTER_OR_WEEK).astype(float) @ [100, 1]
    if are_dates(first_cells):
        with contextlib.suppress(ValueError):  # if the column is an input, reading it as one has said what is wrong
            return read_times(reader, name)
    return None


def time_note(column: str) -> str:
    return (
        f"The rows are in the order of the times in {column}, so they are split by time. For a random split, set "
        "data.split=random."
    )


def _columns_of_times(columns: dict[str, Reader]) -> Iterator[tuple[str, pd.Series]]:
    """Each with its name. Columns named year, month and perhaps day and hour count as one."""
    for name, reader in columns.items():
        if (times := _times_in(reader, name)) is not None:
            yield name, times
    names, fields = {fold(name): name for name in columns}, {}
    for field in ("year", "month", "day", "hour"):
        if field not in names or (numbers := columns[names[field]].plain(names[field])) is None:
            break
        fields[names[field]] = numbers
    if len(fields) > 1:
        yield ", ".join(fields), pd.DataFrame(fields) @ [100**power for power in reversed(range(len(fields)))]


def find_times(columns: dict[str, Reader]) -> Found | None:
    """The first of the columns whose times order the rows. A row without a time takes that of the row before it."""
    for name, times in _columns_of_times(columns):
        if times.count() > len(times) / 2 and orders_rows(times.dropna().to_numpy()):
            return Found(times.ffill().bfill().rename(name), time_note(repr(name)))
    return None


def find_subjects(columns: dict[str, Reader]) -> Found | None:
    """The first of the columns with a name such as ``patient``, if it has many subjects and some have several rows."""
    for name in filter(_SUBJECT.fullmatch, columns):
        groups = read_groups(columns[name].frame[name])
        counts = groups.value_counts()
        if len(counts) >= _LEAST_SUBJECTS and 1 < counts.max() <= _LARGEST_SUBJECT * len(groups):
            note = (
                f"Rows share a value of {name!r}, so they are split by it, and the scores are for new ones. For a "
                "random split, set data.split=random."
            )
            return Found(with_own_groups(groups, "training"), note)
    return None


def hints(columns: dict[str, pd.Series], fields: list[Field], split_by: object) -> list[str]:
    """Of columns that may call for another split, where only the user can tell. ``split_by`` names the one in use."""
    subjects = [name for name, cells in columns.items() if _SUBJECT.fullmatch(name) and cells.duplicated().any()]
    subjects = [name for name in subjects if name != split_by]
    dates = [field.name for field in fields if field.kind == "date" and split_by is None]
    return [
        *(f"Rows share a value of {name!r}. To score on new ones, set data.group to it." for name in subjects[:1]),
        *(f"Rows have a date, {name!r}. To score on the future, set data.time to it." for name in dates[:1]),
    ]
