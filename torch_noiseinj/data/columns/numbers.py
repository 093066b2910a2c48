"""Numbers as people write them: with thousands separators, a decimal comma, a currency, a percent sign or a unit."""

import contextlib
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj.data.readers.cells import MISSING_NUMBERS, as_text, is_missing, is_typed, place

_SPACES = " \u00a0\u202f\u2009"
_CURRENCY = r"[A-Z]{0,2}\$|[€£¥₹₩₽₺]|(?:USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|INR|BRL|SEK|NOK|DKK|PLN|RUB|MXN|ZAR)"
_PARTS = (
    rf"^(?P<open>\()?(?P<sign>[-+])?(?:(?P<currency>{_CURRENCY})[{_SPACES}]*)?(?P<inner>[-+(])?"
    rf"(?P<digits>[.,]?\d(?:[\d.,'’{_SPACES}]*\d)?(?:[eE][-+]?\d+)?|\d+[.,]$)[{_SPACES}]*"
    r"(?P<unit>%|[^\d\s()+.,:<>=-][^\d\s()]{0,11}[23]?)?(?P<close>\))?$"
)
_USUAL_SIGNS = str.maketrans("−–０１２３４５６７８９．，％", "--0123456789.,%")
_SAME_UNIT = 0.9  # of the cells; otherwise the words after the digits are part of a label, as in 1st and 2nd


def _grammar(decimal: str) -> str:
    other = "," if decimal == "." else "."
    groups = [rf"[1-9]\d{{0,2}}(?:{each}\d{{3}})+" for each in (f"[{other}]", f"[{_SPACES}]", "['’]")]
    if decimal == ".":
        groups.append(r"[1-9]\d?(?:,\d\d)+,\d{3}")  # lakhs and crores
    return rf"(?:(?:\d+|{'|'.join(groups)})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


def plain_numbers(cells: pd.Series) -> pd.Series | None:
    """The numbers, if the column holds nothing but plain ones with a decimal point. This is the fast and usual case."""
    if is_typed(cells):
        return cells.astype(np.float64)
    if cells.dtype.kind == "m":
        return cells.dt.total_seconds()
    if pd.api.types.is_string_dtype(cells):
        with contextlib.suppress(ValueError):
            return cells.astype("float64[pyarrow]").astype(np.float64)
    return None


class Amounts(NamedTuple):
    """A column of text, taken apart."""

    cells: pd.Series
    present: pd.Series
    digits: pd.Series
    factor: pd.Series  # the sign, and a hundredth for a percentage
    units: pd.Series  # currency, percent sign or unit; empty for a bare number
    readable: dict[str, pd.Series]  # for each decimal mark, the cells that are numbers with it

    @classmethod
    def of(cls, cells: pd.Series, unit: str | None = None) -> "Amounts":
        """A word after the digits counts as a unit if it is ``unit``, or by default if nearly all cells share it."""
        text = as_text(cells)
        present = ~is_missing(text, MISSING_NUMBERS)
        codes, distinct = pd.factorize(text)
        usual = pd.Series(distinct).str.translate(_USUAL_SIGNS).str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)
        parts = usual.str.extract(_PARTS).fillna("").iloc[codes].set_axis(cells.index)
        if unit is None:
            shares = parts.unit[present].value_counts(normalize=True)
            unit = shares.index[0] if len(shares) and shares.iloc[0] >= _SAME_UNIT else ""
        bracketed = (parts.open == "(") | (parts.inner == "(")  # how accountants write a loss
        whole = present & (bracketed == (parts.close == ")")) & ((parts.sign == "") | (parts.inner == ""))
        whole &= parts.unit.isin(["", "%", unit]) | parts.unit.str.fullmatch(_CURRENCY)
        negative = bracketed | (parts.sign == "-") | (parts.inner == "-")
        factor = pd.Series(np.where(negative, -1.0, 1.0) / np.where(parts.unit == "%", 100, 1), cells.index)
        readable = {mark: whole & parts.digits.str.fullmatch(_grammar(mark)) for mark in ".,"}
        return cls(cells, present, parts.digits, factor, parts.currency + parts.unit, readable)

    @property
    def numeric(self) -> pd.Series:
        return self.readable["."] | self.readable[","]

    @property
    def evidence(self) -> set[str]:
        """The decimal marks that some cell needs."""
        return {mark for mark in ".," if (self.readable[mark] & ~self.readable["," if mark == "." else "."]).any()}

    def ambiguous(self, separator: str) -> pd.Series:
        """The cells, such as 1,234, whose ``separator`` may mark decimals or thousands."""
        return self.readable["."] & self.readable[","] & self.digits.str.contains(separator, regex=False)

    @property
    def unit(self) -> str:
        units = self.units[self.numeric & (self.units != "")]
        return units.mode()[0] if len(units) else ""

    def values(self, decimal: str, advice: str) -> pd.Series:
        """The numbers, with NaN where one is missing."""
        valid, unit = self.readable[decimal], self.unit
        if (stray := self.present & ~valid).any():
            mark = "comma" if decimal == "," else "point"
            in_unit = f" in {unit!r}" if unit else ""
            raise ValueError(
                f"{place(self.cells, stray)}, which is not a number{in_unit} with a decimal {mark}. {advice}"
            )
        digits = self.digits.where(valid, "nan").str.replace(rf"[^\w+\-{decimal}]", "", regex=True)
        numbers = digits.str.replace(",", ".").astype(np.float64) * self.factor
        # A bare 5 among percentages could be 5% or 500%.
        bare = (self.units == "") & ((numbers == 0) | (unit != "%"))
        if (other := valid & (self.units != unit) & ~bare).any():
            raise ValueError(f"{place(self.cells, other)}, but its other cells are in {unit!r}. Use one unit")
        return numbers.rename(self.cells.name)


def decimal_mark(amounts: Amounts, elsewhere: set[str], doubt_points: bool, option: str) -> str:
    """The mark that a column's own cells need, or else the file's other columns. Where neither tells, ask."""
    own = amounts.evidence
    if len(own) == 2:  # the rarer spelling is then reported as a stray
        return max(".,", key=lambda mark: amounts.readable[mark].sum())
    if len(known := own or elsewhere) == 1:
        return next(iter(known))
    for separator, name in ((",", "comma"), (".", "point")):
        if (separator == "," or doubt_points or known) and (unclear := amounts.ambiguous(separator)).any():
            raise ValueError(
                f"{place(amounts.cells, unclear)}, where the {name} may mark decimals or thousands. Set {option}=point "
                f"or {option}=comma"
            )
    return "."


def check_size(numbers: pd.Series, cells: pd.Series) -> pd.Series:
    if (infinite := numbers.abs() > 1e150).any():
        raise ValueError(f"{place(cells, infinite)}, which is too large to compute with")
    return numbers
