"""How a column of a file becomes inputs. A saved model keeps this, so that new rows are read as the old ones were."""

import functools
from collections.abc import Callable
from typing import Literal

import pandas as pd
from pydantic import BaseModel, ConfigDict

from torch_noiseinj.data.columns.dates import PARTS, as_dates, date_order
from torch_noiseinj.data.columns.numbers import Amounts, check_size, decimal_mark, plain_numbers
from torch_noiseinj.data.readers.cells import MISSING_WORDS, as_text, is_missing, is_typed, place
from torch_noiseinj.data.readers.grids import Cells
from torch_noiseinj.data.readers.options import ReadRequest

RARE = "(rare)"
# pandas.read_csv turns these into NaN, so in a data frame they cannot be told from an empty cell.
_PANDAS_MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "None"}


class Field(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    kind: Literal["number", "date", "category", "text", "words"]  # a network reads text, and else it is words
    decimal: str | None = None  # of a number, where the table showed it
    unit: str = ""
    span: tuple[float, float] | None = None  # its lowest and highest value; for a date, in days
    date_order: str | None = None
    parts: list[str] = []  # of a date
    categories: list[str] = []  # RARE among them stands for all others


class Reader:
    """Reads the columns of one table, which can settle each other's decimal mark."""

    def __init__(self, cells: Cells, request: ReadRequest, numeric: Callable[[], list[str]]) -> None:
        """``numeric`` gives the columns that may hold numbers."""
        self.frame, self.request, self._numeric = cells.frame, request, numeric
        self._doubt_points = cells.delimiter == ";"  # semicolons are usual where the comma marks decimals
        self.plain = functools.cache(lambda name: plain_numbers(self.frame[name]))
        self.amounts = functools.cache(lambda name, unit=None: Amounts.of(self.frame[name], unit))

    @functools.cached_property
    def is_copied_row(self) -> pd.Series:
        """Which rows equal an earlier one in every cell."""
        return self.frame.astype(str).duplicated()

    @functools.cached_property
    def _has_commas(self) -> bool:
        return any("," in self.amounts(name).evidence for name in self._numeric() if self.plain(name) is None)

    @functools.cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the file's columns need."""
        marks = {","} if self._has_commas else set()
        written = (name for name in self._numeric() if not is_typed(self.frame[name]))
        return marks | {"."} if any("." in self.amounts(name).evidence for name in written) else marks

    def numbers(self, name: str, advice: str, known: Field | None = None) -> tuple[pd.Series, str | None, str]:
        """The numbers, their decimal mark if they show one, and their unit. ``known`` settles what they leave open."""
        cells, plain, given = self.frame[name], self.plain(name), self.request.options.decimal_mark
        usual = None if known is None else known.decimal
        doubt = self._doubt_points and known is None
        if plain is not None and cells.dtype.kind in "iufm":
            return check_size(plain, cells), None, ""
        if plain is not None and self._points_are_decimal(given, usual, doubt):
            return check_size(plain, cells), ".", ""
        amounts = self.amounts(name) if known is None else self.amounts(name, known.unit)
        mark = given
        if mark is None:
            elsewhere = set() if amounts.evidence else self._marks or set(usual or "")
            mark = decimal_mark(amounts, elsewhere, doubt, self.request.option("decimal"))
        return check_size(amounts.values(mark, advice), cells), mark, amounts.unit

    def _points_are_decimal(self, given: str | None, usual: str | None, doubt: bool) -> bool:
        if given is not None:
            return given == "."
        return usual != "," and not self._has_commas and (not doubt or "." in self._marks)

    def dates(self, name: str, advice: str, usual: str | None = None) -> tuple[pd.Series, str | None]:
        cells = self.frame[name]
        order = self.request.options.date_order or date_order(cells, usual, self.request.option("date_order"))
        return as_dates(cells, order, advice), order


def date_inputs(field: Field, dates: pd.Series) -> dict[str, pd.Series]:
    return {f"{field.name} ({part})": PARTS[part](dates) for part in field.parts}


def _by_value(field: Field, cells: pd.Series, text: pd.Series) -> pd.Series:
    """The categories that equal the cells as numbers, since a data frame holds the code 02 as 2."""
    values = pd.to_numeric(pd.Series(field.categories, field.categories), errors="coerce").dropna()
    numbers = pd.to_numeric(text, errors="coerce")
    if is_typed(cells) and (unclear := numbers.isin(values[values.duplicated()])).any():
        twins = values.index[values == numbers[unclear].iloc[0]].tolist()
        raise ValueError(f"{place(cells, unclear)}, which could be any of {twins}. Read that column as text")
    values = values.drop_duplicates(keep=False)
    return numbers.map(dict(zip(values, values.index, strict=True)))


def match_categories(field: Field, cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Each cell's category, or NaN; and which cells hold something that the field does not know."""
    text, known = as_text(cells), field.categories
    found = text.where(text.isin(known)).astype(object)
    found = found.fillna(text.str.casefold().map({each.casefold(): each for each in known}))
    by_value = _by_value(field, cells, text)
    found = by_value.astype(object).fillna(found) if is_typed(cells) else found.fillna(by_value)
    missing = found.isna() & is_missing(text, MISSING_WORDS)
    if lost := [each for each in known if each in _PANDAS_MISSING]:
        found = found.mask(missing | text.isin(_PANDAS_MISSING), lost[0])
    unseen = found.isna() & ~missing & ~text.isin(_PANDAS_MISSING)
    if RARE in known:
        found = found.mask(unseen, RARE)
    return found, unseen & found.isna()
