"""What each column of a table is: numbers, dates, categories, or something to leave out."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj.data.columns.dates import are_dates, parts_that_vary
from torch_noiseinj.data.columns.encoding import is_constant
from torch_noiseinj.data.columns.fields import RARE, Field, Reader, date_inputs
from torch_noiseinj.data.readers.cells import MISSING_WORDS, as_text, is_missing, place
from torch_noiseinj.data.readers.names import listed
from torch_noiseinj.samples.repeats.exact import FEW_SETTINGS
from torch_noiseinj.samples.row_order import are_times, is_counter

MAX_CATEGORIES = 200
RARE_ROWS, RARE_SHARE = 5, 0.02  # a category is rare below the first and up to the second
FEW_NUMBERS = 10  # different ones; beside a repeated word, so few are the levels of a scale
ADVICE = (
    "Correct it, or list it in data.missing_values, or set data.decimal, or list the column in data.categorical or "
    "data.drop"
)
_ID_NAME = re.compile(
    r"(?i:(?:.*[\W_])?(?:id|uuid|guid)|id[\W_].*|index|idx|row ?_?(?:names?|number|num)?|#)|[Nn]o\.?|.*[a-z]I[dD]"
)
FREE_TEXT = "as free text (data.text makes bags of words of a column)"
_CONSTANT = "Constant, and so without an effect"
_UNNAMED = re.compile(r"(?i)unnamed:? \d+.*")


class Decision(NamedTuple):
    """``field`` is ``None`` for a column that is left out."""

    field: Field | None
    inputs: dict[str, pd.Series]  # floats or text, with NaN where a value is missing
    notes: list[str]  # each is said once, of all the columns that share it


def left_out(why: str, *notes: str) -> Decision:
    return Decision(None, {}, [*notes, f"Left out, {why}"])


def has_codes(cells: pd.Series, numbers: pd.Series) -> bool:
    """Whole numbers whose text says more than their value: 007, or more digits than a float holds."""
    if not (numbers.dropna() % 1 == 0).all():
        return False
    return bool(cells.dtype.kind != "f" and as_text(cells).str.fullmatch(r"0\d+|\d{16,}").any())


def are_numbers(reader: Reader, name: str) -> bool:
    """Whether a column is meant as numbers, so that a cell which is none must be a mistake."""
    if reader.plain(name) is not None:
        return True
    amounts = reader.amounts(name)
    strays = as_text(amounts.cells[amounts.present & ~amounts.numeric])
    numbers = amounts.digits[amounts.numeric]
    if strays.empty or numbers.empty:
        return not numbers.empty
    if numbers.nunique() <= FEW_NUMBERS:  # such as 2, 3, 4 and 5more
        return len(strays) == 1 and len(numbers) >= 9
    return strays.nunique() <= 3 or len(strays) <= len(numbers) / 9


def _counts(text: pd.Series) -> pd.Series:
    """The most common value first, and equally common ones in alphabetical order."""
    return text.value_counts().sort_index().sort_values(ascending=False, kind="stable")


def merge_spellings(text: pd.Series) -> tuple[pd.Series, list[str]]:
    """Give values that differ only in case their most common spelling. Return the others too."""
    usual: dict[str, str] = {}
    spelling = {each: usual.setdefault(each.casefold(), each) for each in _counts(text).index}
    return text.map(spelling), [each for each in spelling if spelling[each] != each]


def _pooled(text: pd.Series, exact: bool) -> tuple[pd.Series, int]:
    counts = _counts(text)
    rare = (counts < RARE_ROWS) & (counts <= RARE_SHARE * len(text)) & (not exact)
    if len(counts) > MAX_CATEGORIES:
        rare.iloc[MAX_CATEGORIES - 1 :] = True
    return (text.mask(text.isin(counts.index[rare]), RARE), int(rare.sum())) if rare.sum() > 1 else (text, 0)


def _categories(cells: pd.Series, exact: bool, notes: list[str]) -> Decision:
    """With ``exact``, the column is kept, with its values as they are spelled."""
    name, text = str(cells.name), as_text(cells)
    text = text.mask(is_missing(text, {""} if exact else MISSING_WORDS))
    if text.isna().all():
        return left_out("as empty")
    if not exact:
        text, merged = merge_spellings(text)
        if text.nunique() > max(text.count() / 2, FEW_NUMBERS):
            if text.dropna().str.count(r"\s+").mean() >= 3:
                return left_out(FREE_TEXT, *notes)
            return left_out("as IDs, names or free text (data.categorical keeps a column)", *notes)
        if merged:
            notes.append(
                f"Merged {listed(merged, 4)} with spellings that differ only in case (data.categorical does not)"
            )
    text, pooled = _pooled(text, exact)
    if pooled:
        notes.append(f"Pooled {pooled} rare categories (data.categorical keeps up to {MAX_CATEGORIES})")
    if text.nunique() == 1:
        notes.append(f"{_CONSTANT} (data.categorical makes NA a value)" if text.hasnans else _CONSTANT)
    field = Field(name=name, kind="category", categories=sorted(text.dropna().unique()))
    return Decision(field, {name: text}, notes)


def has_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def _is_id(reader: Reader, name: str, numbers: pd.Series) -> bool:
    """Whether a column counts the rows, or has different whole numbers under the name of an ID or under none."""
    values = numbers.dropna().to_numpy()
    if (values % 1 != 0).any():
        return False
    distinct = len(np.unique(values))
    if is_counter(name, values) or (distinct > len(values) / 2 and (has_id_name(name) or _UNNAMED.fullmatch(name))):
        return True
    # Rows may have been copied after they were counted. In a table of a few settings, equal rows are no copies.
    may_be_copied = FEW_SETTINGS < distinct < len(values) and is_counter(name, pd.unique(values))
    return may_be_copied and is_counter(name, numbers[~reader.is_copied_row].dropna().to_numpy())


def _numbers(reader: Reader, name: str, declared: bool) -> Decision:
    cells = reader.frame[name]
    numbers, mark, unit = reader.numbers(name, ADVICE)
    if numbers.isna().all():
        return left_out("as empty")
    notes = []
    if not declared and not unit and cells.dtype.kind != "m":  # durations are neither IDs nor codes
        if _is_id(reader, name, numbers):
            return left_out("as IDs or row numbers (data.numeric keeps a column)")
        whole = (numbers.dropna() % 1 == 0).all()
        if has_codes(cells, numbers) or (whole and has_id_name(name)):
            codes = _categories(cells, False, ["Read as codes, and so as categories (data.numeric reads numbers)"])
            return codes if codes.field else left_out("as codes that differ in most rows (data.numeric keeps a column)")
        may_be_ids = whole and numbers.min() >= 10**4 and numbers.is_unique and name == reader.frame.columns[0]
        if may_be_ids and not are_times(name, numbers.dropna().to_numpy()):
            notes.append("Kept as numbers, but may be IDs (data.drop leaves a column out)")
    if unit:
        notes.append("Read as percentages, so that 5% is 0.05" if unit == "%" else f"Read as amounts in {unit!r}")
    if mark == "," and reader.amounts(name).digits.str.contains("[.,]").any():
        notes.append("Read with a decimal comma (data.decimal)")
    if is_constant(numbers):
        numbers = numbers.mask(numbers.notna(), numbers.median())
        notes.append(_CONSTANT)
    field = Field(name=name, kind="number", decimal=mark, unit=unit, span=(numbers.min(), numbers.max()))
    return Decision(field, {name: numbers}, notes)


def _dates(reader: Reader, name: str) -> Decision:
    dates, order = reader.dates(name, ADVICE)
    if dates.isna().all():
        return left_out("as empty")
    field = Field(name=name, kind="date", date_order=order, parts=parts_that_vary(dates))
    inputs = date_inputs(field, dates)
    days = next(iter(inputs.values()))
    parts = ", ".join(dict.fromkeys(part.partition(",")[0] for part in field.parts))
    how = "" if order is None else f"; {order} (data.date_order)"
    return Decision(
        field.model_copy(update={"span": (days.min(), days.max())}), inputs, [f"Read as dates, giving {parts}{how}"]
    )


def decide(reader: Reader, name: str, categorical: bool, numeric: bool) -> Decision:
    """``categorical`` and ``numeric`` say what the user has declared the column to be."""
    cells = reader.frame[name]
    if categorical:
        return _categories(cells, True, [])
    if isinstance(cells.dtype, pd.CategoricalDtype) and not numeric:
        return _categories(cells, False, [])
    if not numeric and reader.plain(name) is None and are_dates(cells):
        return _dates(reader, name)
    if numeric or are_numbers(reader, name):
        return _numbers(reader, name, numeric)
    amounts, notes = reader.amounts(name), []
    if amounts.numeric.sum() > amounts.present.sum() / 2:
        where = place(cells, amounts.present & ~amounts.numeric)
        notes.append(f"Not read as numbers, since {where} (data.numeric and data.missing_values change that)")
    return _categories(cells, False, notes)
