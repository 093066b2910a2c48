"""What each column of a table is: numbers, dates, categories, the values or classes to predict, or nothing of use."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from torch_noiseinj.data.columns.dates import are_dates, parts_that_vary
from torch_noiseinj.data.columns.encoding import is_constant
from torch_noiseinj.data.columns.fields import RARE, ColumnParser, Field, date_inputs
from torch_noiseinj.data.readers.cells import MISSING_WORDS, as_text, describe_first_cell, is_missing
from torch_noiseinj.data.readers.names import listed
from torch_noiseinj.data.target import FEW_CLASSES, Target, decide_target
from torch_noiseinj.samples.row_order import has_id_name, is_certain_counter

MAX_CATEGORIES = 200
# A category is rare if it has fewer than RARE_ROWS rows, and at most RARE_SHARE of all rows.
RARE_ROWS = 5
RARE_SHARE = 0.02
FEW_VALUES = 10  # a column with at most this many distinct values is no ID, and may be a scale such as 2, 4, "5more"
_NUMBERS_PER_MISTAKE = 9  # with this many numbers for each other cell, those others are taken for mistakes
_FEW_STRAY_WORDS = 3  # so few distinct words among many distinct numbers are taken for mistakes, however frequent
_SPACES_IN_FREE_TEXT = 3  # on average for a cell; with fewer, the column may as well hold names or IDs
_SHOWN_SPELLINGS = 4  # in the note on merged spellings
# Ends the message about a cell that does not fit its column.
_ADVICE = (
    "Correct it, or list it in data.missing_values, or set data.decimal, or list the column in data.categorical or "
    "data.drop"
)
AS_FREE_TEXT = "as free text (data.text makes bags of words of a column)"
_CONSTANT = "Constant, and so without an effect"
AS_ROW_NUMBERS = "as IDs or row numbers (data.numeric keeps a column)"
_ADVICE_FOR_TARGET = "Correct it, or list it in data.missing_values, or set data.decimal or data.task"


class Decision(NamedTuple):
    """What one column of a table becomes: its inputs, the rules that made them, and notes for the user."""

    field: Field | None  # None if the column is left out
    inputs: dict[str, pd.Series]  # floats or text, with NaN where a value is missing
    notes: list[str]  # each is said once, of all the columns that share it


def left_out(why: str, *notes: str) -> Decision:
    """Return the decision to leave a column out. ``why`` completes the note "Left out, ..."."""
    return Decision(None, {}, [*notes, f"Left out, {why}"])


def _are_whole(numbers: pd.Series) -> bool:
    return bool((numbers.dropna() % 1 == 0).all())


def _has_codes(cells: pd.Series, numbers: pd.Series) -> bool:
    """Return whether a column's whole numbers are codes: some have leading zeros, or more digits than a float holds."""
    if cells.dtype.kind == "f" or not _are_whole(numbers):
        return False
    return bool(as_text(cells).str.fullmatch(r"0\d+|\d{16,}").any())


def are_numbers(parser: ColumnParser, name: str) -> bool:
    """Return whether a column is meant as numbers, so that any other cell in it is a mistake and not a category.

    If the column mixes numbers and words, the words must be rare. Among a few distinct numbers only a single cell may
    be a word, since a word that repeats is then a step of a scale, as in 2, 3, 4 and "5more". Among many distinct
    numbers, the words must be few in kind, or few in comparison with the numbers.
    """
    if parser.plain_numbers(name) is not None:
        return True
    amounts = parser.amounts(name)
    words = as_text(amounts.cells[amounts.present & ~amounts.is_number])
    numbers = amounts.digits[amounts.is_number]
    if words.empty or numbers.empty:
        return not numbers.empty
    if numbers.nunique() <= FEW_VALUES:
        return len(words) == 1 and len(numbers) >= _NUMBERS_PER_MISTAKE
    return words.nunique() <= _FEW_STRAY_WORDS or len(words) <= len(numbers) / _NUMBERS_PER_MISTAKE


def _counts_by_frequency(text: pd.Series) -> pd.Series:
    """Count each value. The most common comes first, and equally common ones in alphabetical order."""
    return text.value_counts().sort_index().sort_values(ascending=False, kind="stable")


def _merge_spellings(text: pd.Series) -> tuple[pd.Series, list[str]]:
    """Give values that differ only in case their most common spelling. Return the result and the replaced spellings."""
    values = _counts_by_frequency(text).index
    most_common = {value.casefold(): value for value in reversed(values)}  # a more common value overwrites a rarer one
    spellings = {value: most_common[value.casefold()] for value in values}
    return text.map(spellings), [value for value, spelling in spellings.items() if spelling != value]


def _pool_rare(text: pd.Series, verbatim: bool) -> tuple[pd.Series, int]:
    """Replace the rare categories by ``RARE``, if there are at least two. Return the result, and how many there were.

    A category is rare if it has few rows, or if there is no room for it among the ``MAX_CATEGORIES`` most common ones.
    ``verbatim`` means that the user listed the column in ``data.categorical``. Then few rows do not make a category
    rare.
    """
    counts = _counts_by_frequency(text)
    least_rows = 0 if verbatim else RARE_ROWS
    is_rare = (counts < least_rows) & (counts <= RARE_SHARE * len(text))
    if len(counts) > MAX_CATEGORIES:
        is_rare.iloc[MAX_CATEGORIES - 1 :] = True  # RARE itself takes the last place
    if is_rare.sum() <= 1:
        return text, 0
    return text.mask(text.isin(counts.index[is_rare]), RARE), int(is_rare.sum())


def _decide_categories(cells: pd.Series, verbatim: bool, notes: list[str]) -> Decision:
    """Make a column an input of categories, or leave it out if it is empty or differs in most rows.

    With ``verbatim``, which ``data.categorical`` asks for, values keep their spelling, only empty cells are missing,
    and many distinct values are no reason to leave it out. ``notes`` are those already made on the column.
    """
    name, text = str(cells.name), as_text(cells)
    text = text.mask(is_missing(text, {""} if verbatim else MISSING_WORDS))
    if text.isna().all():
        return left_out("as empty")
    if not verbatim:
        text, merged = _merge_spellings(text)
        if text.nunique() > max(text.count() / 2, FEW_VALUES):
            if text.dropna().str.count(r"\s+").mean() >= _SPACES_IN_FREE_TEXT:
                return left_out(AS_FREE_TEXT, *notes)
            return left_out("as IDs, names or free text (data.categorical keeps a column)", *notes)
        if merged:
            shown = listed(merged, _SHOWN_SPELLINGS)
            notes.append(f"Merged {shown} with spellings that differ only in case (data.categorical does not)")
    text, pooled = _pool_rare(text, verbatim)
    if pooled:
        notes.append(f"Pooled {pooled} rare categories (data.categorical keeps up to {MAX_CATEGORIES})")
    if text.nunique() == 1:
        notes.append(f"{_CONSTANT} (data.categorical makes NA a value)" if text.hasnans else _CONSTANT)
    field = Field(name=name, kind="category", categories=sorted(text.dropna().unique()))
    return Decision(field, {name: text}, notes)


def _decide_identifiers(parser: ColumnParser, name: str, numbers: pd.Series) -> Decision | None:
    """Decide on a column of ``numbers`` that only identify things. Return ``None`` for ordinary numbers.

    A column that counts the rows is left out. Codes, such as postcodes or a shop's ID, become categories, unless they
    differ in most rows.
    """
    if is_certain_counter(name, numbers.dropna().to_numpy()):
        return left_out(AS_ROW_NUMBERS)
    cells = parser.frame[name]
    is_named_like_id = _are_whole(numbers) and has_id_name(name)
    if not (is_named_like_id or _has_codes(cells, numbers)):
        return None
    note = "Read as codes, and so as categories (data.numeric reads numbers)"
    decision = _decide_categories(cells, verbatim=False, notes=[note])
    return decision if decision.field else left_out("as codes that differ in most rows (data.numeric keeps a column)")


def _decide_numbers(parser: ColumnParser, name: str, declared: bool) -> Decision:
    """Make a column an input of numbers, unless it is empty or turns out to hold IDs or codes.

    ``declared`` says that the user listed the column in ``data.numeric``. Such a column is never taken for IDs or
    codes, and neither are durations, or amounts with a unit of measurement such as "$".
    """
    numbers, decimal_mark, unit = parser.numbers(name, _ADVICE)
    if numbers.isna().all():
        return left_out("as empty")
    notes = []
    is_duration = parser.frame[name].dtype.kind == "m"
    if not (declared or unit or is_duration) and (decision := _decide_identifiers(parser, name, numbers)):
        return decision
    if unit:
        notes.append("Read as percentages, so that 5% is 0.05" if unit == "%" else f"Read as amounts in {unit!r}")
    if decimal_mark == "," and parser.amounts(name).digits.str.contains("[.,]").any():
        notes.append("Read with a decimal comma (data.decimal)")
    if is_constant(numbers):
        numbers = numbers.mask(numbers.notna(), numbers.median())  # removes differences that are only rounding
        notes.append(_CONSTANT)
    field = Field(name=name, kind="number", decimal=decimal_mark, unit=unit, span=(numbers.min(), numbers.max()))
    return Decision(field, {name: numbers}, notes)


def _decide_dates(parser: ColumnParser, name: str) -> Decision:
    """Turn a column of dates into inputs: the days since 1970, and season, weekday and time of day where they vary."""
    dates, order = parser.dates(name, _ADVICE)
    if dates.isna().all():
        return left_out("as empty")
    field = Field(name=name, kind="date", date_order=order, parts=parts_that_vary(dates))
    inputs = date_inputs(field, dates)
    days = inputs[field.first_input]
    field = field.model_copy(update={"span": (days.min(), days.max())})
    part_names = dict.fromkeys(part.partition(",")[0] for part in field.parts)  # "season" for its sine and its cosine
    on_order = "" if order is None else f"; {order} (data.date_order)"
    return Decision(field, inputs, [f"Read as dates, giving {', '.join(part_names)}{on_order}"])


def decide_column(parser: ColumnParser, name: str, categorical: bool, numeric: bool) -> Decision:
    """Decide whether a column holds categories, dates or numbers, or is left out, and parse it accordingly.

    ``categorical`` and ``numeric`` say whether the user listed it in ``data.categorical`` or ``data.numeric``.
    """
    cells = parser.frame[name]
    if categorical:
        return _decide_categories(cells, verbatim=True, notes=[])
    if numeric:
        return _decide_numbers(parser, name, declared=True)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return _decide_categories(cells, verbatim=False, notes=[])
    if parser.plain_numbers(name) is None and are_dates(cells):
        return _decide_dates(parser, name)
    if are_numbers(parser, name):
        return _decide_numbers(parser, name, declared=False)
    amounts, notes = parser.amounts(name), []
    if amounts.is_number.sum() > amounts.present.sum() / 2:
        first_word = describe_first_cell(cells, amounts.present & ~amounts.is_number)
        notes.append(f"Not read as numbers, since {first_word} (data.numeric and data.missing_values change that)")
    return _decide_categories(cells, verbatim=False, notes=notes)


class TargetColumn(NamedTuple):
    """A target column read as numbers, as class labels, or both ways while the task is open. NaN is missing."""

    numbers: pd.Series | None
    labels: pd.Series | None
    notes: list[str]
    decimal: str | None = None  # of the numbers, where they show it
    unit: str = ""

    @property
    def values(self) -> pd.Series:
        """The numbers if the column has any, and otherwise the labels."""
        return self.labels if self.numbers is None else self.numbers

    def of_rows(self, rows: pd.Series) -> Self:
        """Return the target for only the rows that the mask ``rows`` selects."""
        numbers = None if self.numbers is None else self.numbers[rows]
        labels = None if self.labels is None else self.labels[rows]
        return self._replace(numbers=numbers, labels=labels)

    def encoded(self, task: str, numeric_inputs: Callable[[], np.ndarray], has_test: bool) -> Target:
        """Settle the task, and return the targets as a readout is fitted to them. See ``decide_target``."""
        numbers = None if self.numbers is None else self.numbers.to_numpy()
        labels = None if self.labels is None else self.labels.to_numpy()
        name = f"data.target: column {self.values.name!r}"
        return decide_target(numbers, labels, task, numeric_inputs, name, has_test=has_test)

    def field(self, classes: list[str] | None) -> Field:
        """Return the rules for reading this target in a test file: as those ``classes``, or else as numbers."""
        name = str(self.values.name)
        if classes is None:
            return Field(name=name, kind="number", decimal=self.decimal, unit=self.unit)
        return Field(name=name, kind="category", categories=classes)


def _missing_marker_notes(missing_cells: pd.Series) -> list[str]:
    """Return a note if words such as "NA" in the target were taken for missing values, since they may be classes."""
    markers = [marker for marker in missing_cells.unique() if marker]
    if not markers:
        return []
    return [f"Took {listed(markers)} in the target for missing; if it is a class, list the target in data.categorical."]


def _read_labels(cells: pd.Series, verbatim: bool) -> TargetColumn:
    """Read a target as class labels. Unless ``verbatim``, words such as "NA" are missing, and case is ignored."""
    text = as_text(cells)
    missing = is_missing(text, {""} if verbatim else MISSING_WORDS)
    notes = _missing_marker_notes(text[missing])
    text = text.mask(missing)
    if not verbatim:
        text, merged = _merge_spellings(text)
        if merged:
            notes.append(f"Merged the labels {listed(merged)} with spellings that differ only in case.")
    return TargetColumn(None, text, notes)


def read_target(parser: ColumnParser, name: str, task: str, categorical: bool) -> TargetColumn:
    """Read the target column as labels or as numbers, or as both if its numbers may yet turn out to be classes.

    ``task`` is the key ``data.task``, and ``categorical`` says whether ``data.categorical`` lists the column. With the
    task "auto", words are labels, and so are a few codes such as 01 and 02. Numbers with a unit of measurement, such as
    "$", are never classes.
    """
    cells = parser.frame[name]
    if categorical:
        return _read_labels(cells, verbatim=True)
    if task == "classification" or (task == "auto" and isinstance(cells.dtype, pd.CategoricalDtype)):
        return _read_labels(cells, verbatim=False)
    if task == "auto" and not are_numbers(parser, name):
        if are_dates(cells):
            raise ValueError(
                f"data.target: column {name!r} holds dates. Choose another column, or set data.task=classification to "
                "take each date for a class"
            )
        return _read_labels(cells, verbatim=False)
    numbers, decimal_mark, unit = parser.numbers(name, _ADVICE_FOR_TARGET)
    notes = []
    if unit:
        notes.append(f"Read the target in {unit!r}" + (", so that 5% is 0.05." if unit == "%" else "."))
    notes += _missing_marker_notes(as_text(cells)[numbers.isna()])
    if task == "regression" or unit:
        return TargetColumn(numbers, None, notes, decimal_mark, unit)
    if _has_codes(cells, numbers) and numbers.nunique() <= FEW_CLASSES:
        return _read_labels(cells, verbatim=False)
    labels = as_text(cells).groupby(numbers).transform("first")  # 1 and 1.0 are one class, spelled as it comes first
    return TargetColumn(numbers, labels, notes, decimal_mark)
