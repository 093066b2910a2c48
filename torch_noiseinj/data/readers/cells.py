"""Helpers for one column of cells: a series that is named after the column, and indexed by line or row number."""

from collections.abc import Collection

import pandas as pd

# What stands for a missing value, in lower case. Among numbers more markers do, such as "none" and "-", which among
# words are ordinary categories.
MISSING_WORDS = frozenset({"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?", "--", "–", "—", "."})
MISSING_NUMBERS = MISSING_WORDS | {"none", "-", "..", "...", "missing", "unknown", "#div/0!", "#value!", "#num!"}
_SHOWN_CHARACTERS = 40  # of a cell that a message quotes


def has_number_dtype(cells: pd.Series) -> bool:
    """Return whether the cells are stored as integers or floats, rather than as text."""
    return cells.dtype.kind in "iuf"


def as_text(cells: pd.Series) -> pd.Series:
    """Return the cells as trimmed text in Unicode's composed form, with "" for a missing value."""
    text = cells.map("{:.15g}".format, na_action="ignore") if cells.dtype.kind == "f" else cells
    return text.astype(str).where(cells.notna(), "").str.strip().str.normalize("NFC")


def is_missing(text: pd.Series, markers: Collection[str]) -> pd.Series:
    """Return a mask of the cells that, in lower case, are among the ``markers``."""
    return text.str.lower().isin(markers)


def mask_missing_values(cells: pd.Series, markers: Collection[str]) -> pd.Series:
    """Return the cells with NaN wherever they hold one of the user's ``markers`` of a missing value.

    Case is ignored, and numbers are compared by value: -999 also matches -999.0 and -999,0.
    """
    if not markers:
        return cells
    text = as_text(cells)
    matches_as_text = is_missing(text, {marker.lower() for marker in markers})
    numeric_markers = pd.to_numeric(pd.Series(list(markers)), errors="coerce").dropna()
    with_points = text.str.replace(r",(?!\d{3}$)", ".", regex=True)  # before three digits, a comma may mark thousands
    return cells.mask(matches_as_text | pd.to_numeric(with_points, errors="coerce").isin(numeric_markers))


def describe_first_cell(cells: pd.Series, mask: pd.Series) -> str:
    """Describe the first cell that ``mask`` selects, for a message: "column 'age' has 'ten' in line 7"."""
    first = mask.idxmax()
    shown = "" if pd.isna(cells[first]) else str(cells[first])[:_SHOWN_CHARACTERS]
    return f"column {cells.name!r} has {shown!r} in {cells.index.name} {first}"


def mask_missing_in_table(frame: pd.DataFrame, markers: Collection[str]) -> pd.DataFrame:
    return pd.DataFrame({name: mask_missing_values(cells, markers) for name, cells in frame.items()})
