"""From cells to numbers and categories. Where a cell could mean two things, it stops and says which."""

import contextlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

MISSING = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", "--", "–", "—", "."}
_NUMBER = r"[+-]?(?:\d+{0}?\d*|{0}\d+)(?:[eE][+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{0,2},\d{3}"  # 1,234 could be either of two numbers
# Amounts, percentages, measures, dates and times: meant as quantities, but not plain numbers.
_BEFORE = "(?:[A-Z]{3} |[A-Z]{1,2}\\$)?[-+(<>~'=\"$€£¥₹\\s\u00a0]*"
_DIGITS = "\\d[-\\d.,:/'’T+\\s\u00a0\u202f]*"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_QUANTITY = f"(?:{_BEFORE}{_DIGITS}(?:[^\\d\\s]{{0,4}}| [^\\d\\s]+[23]?)|(?:{_DIGITS})?{_MONTH}[-. /]+{_DIGITS})"


def is_typed(cells: pd.Series) -> bool:
    return cells.dtype.kind in "iuf"


def as_text(cells: pd.Series) -> pd.Series:
    """Trimmed text, which is empty for an empty cell."""
    text = cells.map("{:.15g}".format, na_action="ignore") if is_typed(cells) else cells
    return text.astype(str).where(cells.notna(), "").str.strip().str.normalize("NFC")


def place(cells: pd.Series, wrong: pd.Series) -> str:
    """Where the first wrong cell is, and what it holds."""
    first = wrong.idxmax()
    return f"column {cells.name!r} has {str(cells[first])[:40]!r} in {cells.index.name} {first}"


def _plain(cells: pd.Series) -> pd.Series | None:
    """The numbers, if the column holds nothing else. This is the fast and the usual case."""
    if is_typed(cells):
        return cells.astype(np.float64)
    if pd.api.types.is_string_dtype(cells):
        with contextlib.suppress(ValueError):
            return cells.astype("float64[pyarrow]").astype(np.float64)
    return None


def decimal_mark(columns: Iterable[pd.Series], given: str | None, prefix: str) -> str:
    """The mark given, or a comma if some cell can only be a number with a decimal comma."""
    if given is not None:
        return "," if given in ("comma", ",") else "."
    ambiguous = None
    for cells in columns:
        if _plain(cells) is None:
            text = as_text(cells)
            commas = text.str.fullmatch(_NUMBER.format(",")) & text.str.contains(",", regex=False)
            if (commas & ~text.str.fullmatch(_GROUPED)).any():
                return ","
            ambiguous = ambiguous or (place(cells, commas) if commas.any() else None)
    if ambiguous:
        raise ValueError(
            f"{ambiguous}, where the comma may mark decimals or thousands. Set {prefix}decimal=comma, or remove "
            "the thousands separators"
        )
    return "."


def as_numbers(cells: pd.Series, decimal: str, prefix: str, *, or_text: bool = False) -> pd.Series | None:
    """The numbers, with NaN where one is missing. With ``or_text``, ``None`` for a column of words."""
    numbers = _plain(cells) if decimal == "." or is_typed(cells) else None
    if numbers is None:
        text = as_text(cells).str.replace("−", "-")
        present = ~text.str.lower().isin(MISSING)
        valid = text.str.fullmatch(_NUMBER.format("\\" + decimal))
        quantities = valid | text.str.fullmatch(_QUANTITY) | text.str.fullmatch(_NUMBER.format("[.,]"))
        distinct = present & ~text.duplicated()  # a few numbers among many cells that all say "missing"
        if or_text and quantities.sum() < 0.2 * present.sum() and quantities[distinct].mean() <= 0.5:
            return None
        if (stray := present & ~valid).any():
            mark = "comma" if decimal == "," else "point"
            others = ", or list the column in data.categorical or data.drop" * or_text
            raise ValueError(
                f"{place(cells, stray)}, which is not a plain number with a decimal {mark}. Correct it, or set "
                f"{prefix}decimal{others}"
            )
        numbers = text.where(valid, "nan").str.replace(",", ".").astype(np.float64)
    if (infinite := numbers.abs() > 1e150).any():
        raise ValueError(f"{place(cells, infinite)}, which is too large to compute with")
    return numbers
