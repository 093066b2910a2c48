"""Numbers as people write them: with thousands separators, a decimal comma, a currency, a percent sign or a unit.

A *unit* is one of measurement here, such as "$", "%" or "months". A *mark* is a decimal mark: a point or a comma.
"""

import contextlib
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj.data.readers.cells import (
    MISSING_NUMBERS,
    as_text,
    describe_first_cell,
    has_number_dtype,
    is_missing,
)

_SPACES = " \u00a0\u202f\u2009"  # the ordinary, no-break and thin spaces that may separate thousands
_CURRENCY = r"[A-Z]{0,2}\$|[€£¥₹₩₽₺]|(?:USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|INR|BRL|SEK|NOK|DKK|PLN|RUB|MXN|ZAR)"
# Takes apart a cell such as "-$1,234.5", "(12)", "5%" or "36 months". ``inner`` is a sign after the currency.
_AMOUNT = (
    rf"^(?P<open>\()?(?P<sign>[-+])?(?:(?P<currency>{_CURRENCY})[{_SPACES}]*)?(?P<inner>[-+(])?"
    rf"(?P<digits>[.,]?\d(?:[\d.,'’{_SPACES}]*\d)?(?:[eE][-+]?\d+)?|\d+[.,]$)[{_SPACES}]*"
    r"(?P<unit>%|[^\d\s()+.,:<>=-][^\d\s()]{0,11}[23]?)?(?P<close>\))?$"
)
# For typographic minus signs, and for the full-width digits and marks of East Asian text.
_TO_ASCII = str.maketrans("−–０１２３４５６７８９．，％", "--0123456789.,%")
# A word after the digits is a unit if this share of the cells has it. Otherwise it is part of a label: 1st, 2nd.
_UNIT_SHARE = 0.9
_MAX_MAGNITUDE = 1e150  # squares of much larger numbers overflow float64


def _number_pattern(decimal: str) -> str:
    """Return a regular expression for an unsigned number with that decimal mark, and any thousands separators."""
    thousands_mark = "," if decimal == "." else "."
    separators = (f"[{thousands_mark}]", f"[{_SPACES}]", "['’]")
    groupings = [rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+" for separator in separators]  # 1,234 or 1 234 or 1'234
    if decimal == ".":
        groupings.append(r"[1-9]\d?(?:,\d\d)+,\d{3}")  # 12,34,567, as written in India
    whole_part = rf"(?:\d+|{'|'.join(groupings)})"
    return rf"(?:{whole_part}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"  # 12, 12.5 or .5, and any exponent


def plain_numbers(cells: pd.Series) -> pd.Series | None:
    """Return a column as floats if it holds only plain numbers with a decimal point, and otherwise ``None``.

    Durations become seconds. This is the usual case, and much faster than parsing ``Amounts``.
    """
    if has_number_dtype(cells):
        return cells.astype(np.float64)
    if cells.dtype.kind == "m":
        return cells.dt.total_seconds()
    if pd.api.types.is_string_dtype(cells):
        with contextlib.suppress(ValueError):
            return cells.astype("float64[pyarrow]").astype(np.float64)
    return None


class Amounts(NamedTuple):
    """A column of text whose cells are split into sign, digits and unit, before the decimal mark is known."""

    cells: pd.Series
    present: pd.Series  # a mask of the cells that are not missing
    digits: pd.Series  # as text, with their separators
    factor: pd.Series  # the sign, and a hundredth for a percentage
    units: pd.Series  # currency, percent sign or unit; empty for a bare number
    readable: dict[str, pd.Series]  # for each decimal mark, the cells that are numbers with it

    @classmethod
    def of(cls, cells: pd.Series, unit: str | None = None) -> "Amounts":
        """Split each cell into its parts, which are the named groups of the pattern ``_AMOUNT``.

        In "-$12" the minus is the ``sign``. In "$-12" and "$(12)", the minus or the bracket is the ``inner`` sign. A
        word after the digits counts as a unit if it is ``unit``, or by default if nearly all cells share it.
        """
        text = as_text(cells)
        present = ~is_missing(text, MISSING_NUMBERS)
        codes, distinct = pd.factorize(text)  # each distinct text is parsed only once
        normalized = pd.Series(distinct).str.translate(_TO_ASCII)
        normalized = normalized.str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)  # 12- means -12
        parts = normalized.str.extract(_AMOUNT).fillna("").iloc[codes].set_axis(cells.index)
        if unit is None:
            shares = parts.unit[present].value_counts(normalize=True)
            unit = shares.index[0] if len(shares) and shares.iloc[0] >= _UNIT_SHARE else ""
        is_bracketed = (parts.open == "(") | (parts.inner == "(")  # how accountants write a loss
        brackets_match = is_bracketed == (parts.close == ")")
        has_one_sign_at_most = (parts.sign == "") | (parts.inner == "")
        has_known_unit = parts.unit.isin(["", "%", unit]) | parts.unit.str.fullmatch(_CURRENCY)
        is_well_formed = present & brackets_match & has_one_sign_at_most & has_known_unit
        is_negative = is_bracketed | (parts.sign == "-") | (parts.inner == "-")
        factor = pd.Series(np.where(is_negative, -1.0, 1.0) / np.where(parts.unit == "%", 100, 1), cells.index)
        readable = {mark: is_well_formed & parts.digits.str.fullmatch(_number_pattern(mark)) for mark in ".,"}
        return cls(cells, present, parts.digits, factor, parts.currency + parts.unit, readable)

    @property
    def is_number(self) -> pd.Series:
        """A mask of the cells that are numbers with either decimal mark."""
        return self.readable["."] | self.readable[","]

    @property
    def required_marks(self) -> set[str]:
        """The decimal marks for which some cell is a number with that mark, but not with the other."""
        return {mark for mark, other in (".,", ",.") if (self.readable[mark] & ~self.readable[other]).any()}

    def ambiguous(self, separator: str) -> pd.Series:
        """Return a mask of the cells, such as 1,234, whose ``separator`` may mark decimals or thousands."""
        return self.readable["."] & self.readable[","] & self.digits.str.contains(separator, regex=False)

    @property
    def unit(self) -> str:
        """The most common unit among the numbers, or "" if none has any."""
        units = self.units[self.is_number & (self.units != "")]
        return units.mode()[0] if len(units) else ""

    def values(self, decimal: str, advice: str) -> pd.Series:
        """Return the numbers as read with the mark ``decimal``, with NaN where one is missing.

        A cell that is no such number raises an error that ends with ``advice``. Mixed units raise one too.
        """
        valid, unit = self.readable[decimal], self.unit
        if (stray := self.present & ~valid).any():
            mark = "comma" if decimal == "," else "point"
            in_unit = f" in {unit!r}" if unit else ""
            raise ValueError(
                f"{describe_first_cell(self.cells, stray)}, which is not a number{in_unit} with a decimal {mark}. "
                f"{advice}"
            )
        thousands_separators = rf"[^\w+\-{decimal}]"  # all but the digits, an exponent and the decimal mark
        digits = self.digits.where(valid, "nan").str.replace(thousands_separators, "", regex=True)
        numbers = digits.str.replace(",", ".").astype(np.float64) * self.factor
        # A cell may omit the column's unit, except among percentages, where a bare 5 could be 5% or 500%.
        needs_no_unit = (self.units == "") & ((numbers == 0) | (unit != "%"))
        if (has_other_unit := valid & (self.units != unit) & ~needs_no_unit).any():
            raise ValueError(
                f"{describe_first_cell(self.cells, has_other_unit)}, but its other cells are in {unit!r}. Use one unit"
            )
        return numbers.rename(self.cells.name)


def decimal_mark(amounts: Amounts, required_marks: set[str], points_may_mark_thousands: bool, option: str) -> str:
    """Return a column's decimal mark, or raise an error that asks the user to set ``option``.

    A mark is required if some cell is a number only with that mark, as "1,5" requires the comma. ``required_marks``
    are those that this column requires or, if it requires none, those that the rest of the table does. If exactly one
    mark is required, that is the result. Otherwise the result is the point, unless a cell such as 1,234 is ambiguous.
    """
    if len(amounts.required_marks) == 2:  # the column itself mixes both, and the rarer one is reported as a mistake
        return max(".,", key=lambda mark: amounts.readable[mark].sum())
    if len(required_marks) == 1:
        return next(iter(required_marks))
    doubtful_separators = {",": "comma"}
    if points_may_mark_thousands or len(required_marks) == 2:  # otherwise 1.234 is taken for a fraction
        doubtful_separators["."] = "point"
    for separator, name in doubtful_separators.items():
        if (is_ambiguous := amounts.ambiguous(separator)).any():
            raise ValueError(
                f"{describe_first_cell(amounts.cells, is_ambiguous)}, where the {name} may mark decimals or thousands. "
                f"Set {option}=point or {option}=comma"
            )
    return "."


def check_magnitude(numbers: pd.Series, cells: pd.Series) -> pd.Series:
    """Return the ``numbers`` unchanged, or raise an error that quotes the cell if one is infinite or too large."""
    if (is_too_large := numbers.abs() > _MAX_MAGNITUDE).any():
        raise ValueError(f"{describe_first_cell(cells, is_too_large)}, which is too large to compute with. Correct it")
    return numbers
