"""How a column of a file becomes inputs. A saved model keeps this, so that new rows are read as the old ones were."""

import functools
from collections.abc import Sequence
from typing import Literal

import pandas as pd

from torch_noiseinj._util.schema import Model
from torch_noiseinj.data.columns.dates import DATE_PARTS, as_dates, date_order
from torch_noiseinj.data.columns.numbers import Amounts, check_magnitude, decimal_mark, plain_numbers
from torch_noiseinj.data.readers.cells import MISSING_WORDS, as_text, describe_first_cell, has_number_dtype, is_missing
from torch_noiseinj.data.readers.grids import Cells, ReadRequest

RARE = "(rare)"  # the one category into which rare ones are pooled
# pandas.read_csv turns these into NaN, so in a data frame they cannot be told from an empty cell.
_PANDAS_MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "None"}


class Field(Model):
    """The rules by which one column of a table is parsed into inputs. A saved model applies them to new rows."""

    name: str
    # "text" is free text that a network reads, and "words" is free text that becomes a bag of words.
    kind: Literal["number", "date", "category", "text", "words"]
    decimal: str | None = None  # the decimal mark of a number, if the table showed it
    unit: str = ""  # of a number, such as "$", "%" or "months"
    span: tuple[float, float] | None = None  # its lowest and highest value; for a date, in days
    date_order: str | None = None  # "day_first" or "month_first", if the dates need one
    parts: list[str] = []  # the inputs that a date gives, as keys of DATE_PARTS
    categories: list[str] = []  # RARE among them stands for all others

    @property
    def first_input(self) -> str:
        """The name of the column's first input. Only a date gives several, which are all missing together."""
        return f"{self.name} (days)" if self.kind == "date" else self.name


class ColumnParser:
    """Parses the columns of one table into numbers and dates.

    The parser sees the whole table because a column such as "1,234" takes its decimal mark from the other columns. A
    mark is *required* if some cell is a number only with that mark, as "1,5" requires the comma. *Plain* numbers are
    those that ``float`` reads. A *unit* is one of measurement here, such as "$", "%" or "months".
    """

    def __init__(self, cells: Cells, request: ReadRequest, number_columns: Sequence[str]) -> None:
        """``number_columns`` are the columns that may hold numbers, and so may show the table's decimal mark."""
        self.frame = cells.frame
        self.request = request
        self._number_columns = number_columns
        # Semicolons are usual where the comma marks decimals, and there a point may mark thousands.
        self._has_semicolons = cells.delimiter == ";"
        # Many decisions look at the same column, and parsing it is slow.
        self.plain_numbers = functools.cache(lambda name: plain_numbers(cells.frame[name]))
        self.amounts = functools.cache(lambda name, unit=None: Amounts.of(cells.frame[name], unit))

    @functools.cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether some cell of the table is a number only if the comma marks decimals."""
        not_plain = (name for name in self._number_columns if self.plain_numbers(name) is None)
        return any("," in self.amounts(name).required_marks for name in not_plain)

    @functools.cached_property
    def _required_marks(self) -> set[str]:
        """The decimal marks without which some cell of the table would not be a number."""
        marks = {","} if self._has_decimal_commas else set()
        text_columns = (name for name in self._number_columns if not has_number_dtype(self.frame[name]))
        if any("." in self.amounts(name).required_marks for name in text_columns):
            marks.add(".")
        return marks

    def numbers(self, name: str, advice: str, trained: Field | None = None) -> tuple[pd.Series, str | None, str]:
        """Parse a column as numbers. Return them, their decimal mark (``None`` if they were not text), and their unit.

        For new rows, ``trained`` says how the training table's column was read, and settles what is ambiguous here.
        ``advice`` ends the error message for a cell that is not a number.

        The decimal mark is the first of these that is known: the user's setting, the mark that this column requires,
        the one that the other columns require, and that of the training table.
        """
        cells, plain = self.frame[name], self.plain_numbers(name)
        if plain is not None and cells.dtype.kind in "iufm":  # stored as numbers or as durations
            return check_magnitude(plain, cells), None, ""

        mark = self.request.options.decimal_mark
        trained_mark = None if trained is None else trained.decimal
        points_may_mark_thousands = self._has_semicolons and trained is None
        if plain is not None and self._points_are_decimal(mark, trained_mark, points_may_mark_thousands):
            return check_magnitude(plain, cells), ".", ""

        # The slow way, for text such as "1.234,5" or "$12".
        amounts = self.amounts(name) if trained is None else self.amounts(name, trained.unit)
        if mark is None:
            required_marks = amounts.required_marks or self._required_marks
            if not required_marks and trained_mark:
                required_marks = {trained_mark}
            mark = decimal_mark(amounts, required_marks, points_may_mark_thousands, self.request.option("decimal"))
        return check_magnitude(amounts.values(mark, advice), cells), mark, amounts.unit

    def _points_are_decimal(
        self, user_mark: str | None, trained_mark: str | None, points_may_mark_thousands: bool
    ) -> bool:
        """Return whether a point can be taken for the decimal mark without a closer look at the column.

        The user's setting decides. Without a setting, neither the training table nor this one may have decimal commas.
        If ``points_may_mark_thousands``, some cell such as "1.5" must also prove that points mark decimals.
        """
        if user_mark is not None:
            return user_mark == "."
        if trained_mark == "," or self._has_decimal_commas:
            return False
        return not points_may_mark_thousands or "." in self._required_marks

    def dates(self, name: str, advice: str, trained_order: str | None = None) -> tuple[pd.Series, str | None]:
        """Parse a column as dates. Return them, and the order of day and month that was used, if one was needed.

        ``trained_order`` is that of the training table. ``advice`` ends the error message for a cell that is no date.
        """
        cells = self.frame[name]
        order = self.request.options.date_order or date_order(cells, trained_order, self.request.option("date_order"))
        return as_dates(cells, order, advice), order


def date_inputs(field: Field, dates: pd.Series) -> dict[str, pd.Series]:
    """Return the inputs that a column of dates gives, under names such as "sold (days)" and "sold (weekday)"."""
    return {f"{field.name} ({part})": DATE_PARTS[part](dates) for part in field.parts}


def _match_by_number(field: Field, cells: pd.Series, text: pd.Series) -> pd.Series:
    """Return for each cell the one category that equals it as a number, or NaN. ``text`` is the cells as text.

    This is needed because a data frame holds the code 02 as 2. If the categories include both "2" and "02", a cell that
    is stored as the number 2 is an error.
    """
    categories = pd.Series(field.categories, index=field.categories)
    number_by_category = pd.to_numeric(categories, errors="coerce").dropna()
    numbers = pd.to_numeric(text, errors="coerce")
    is_ambiguous = numbers.isin(number_by_category[number_by_category.duplicated()])
    if has_number_dtype(cells) and is_ambiguous.any():
        equal_categories = number_by_category.index[number_by_category == numbers[is_ambiguous].iloc[0]].tolist()
        raise ValueError(
            f"{describe_first_cell(cells, is_ambiguous)}, which could be any of {equal_categories}. Read that column "
            "as text"
        )
    unambiguous = number_by_category.drop_duplicates(keep=False)
    return numbers.map({number: category for category, number in unambiguous.items()})


def match_categories(field: Field, cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Match new cells to the categories of the training table: exactly, regardless of case, or as numbers.

    Return each cell's category or NaN, and a mask of the cells that are neither missing nor matched. If the field has
    the category ``RARE``, it takes all unknown values, and the mask is empty.
    """
    text, categories = as_text(cells), field.categories
    matched = text.where(text.isin(categories)).astype(object)
    matched = matched.fillna(text.str.casefold().map({category.casefold(): category for category in categories}))
    by_number = _match_by_number(field, cells, text)
    # Cells that are stored as numbers have lost their spelling, so for them the match by number counts first.
    matched = by_number.astype(object).fillna(matched) if has_number_dtype(cells) else matched.fillna(by_number)
    is_missing_value = (matched.isna() & is_missing(text, MISSING_WORDS)) | text.isin(_PANDAS_MISSING)
    # pandas.read_csv turns a category such as "None" into NaN. So if there is such a category, missing values get it,
    # and a file gives the same predictions as the data frame that was read from it.
    if lost_categories := [category for category in categories if category in _PANDAS_MISSING]:
        matched = matched.mask(is_missing_value, lost_categories[0])
    is_unseen = matched.isna() & ~is_missing_value
    if RARE in categories:
        matched = matched.mask(is_unseen, RARE)
    return matched, is_unseen & matched.isna()
