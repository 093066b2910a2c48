"""A column of cells, as read. Its name is the column's, and its index says where each cell stands in the file."""

from collections.abc import Collection

import pandas as pd

# Among words, "none" and the dashes are ordinary categories.
MISSING_WORDS = frozenset({"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?", "--", "–", "—", "."})
MISSING_NUMBERS = MISSING_WORDS | {"none", "-", "..", "...", "missing", "unknown", "#div/0!", "#value!", "#num!"}


def is_typed(cells: pd.Series) -> bool:
    """Whether the cells are numbers already, rather than text."""
    return cells.dtype.kind in "iuf"


def as_text(cells: pd.Series) -> pd.Series:
    """Trimmed text, which is empty for an empty cell."""
    text = cells.map("{:.15g}".format, na_action="ignore") if cells.dtype.kind == "f" else cells
    return text.astype(str).where(cells.notna(), "").str.strip().str.normalize("NFC")


def is_missing(text: pd.Series, markers: Collection[str]) -> pd.Series:
    return text.str.lower().isin(markers)


def without(cells: pd.Series, markers: Collection[str]) -> pd.Series:
    """With the user's own ``markers`` of a missing value made empty. -999 also matches -999.0 and -999,0."""
    if not markers:
        return cells
    text, numbers = as_text(cells), pd.to_numeric(pd.Series(list(markers)), errors="coerce").dropna()
    marked = is_missing(text, {marker.lower() for marker in markers})
    pointed = text.str.replace(r",(?!\d{3}$)", ".", regex=True)  # before three digits, a comma may mark thousands
    return cells.mask(marked | pd.to_numeric(pointed, errors="coerce").isin(numbers))


def place(cells: pd.Series, wrong: pd.Series) -> str:
    """Where the first wrong cell is, and what it holds."""
    first = wrong.idxmax()
    shown = "" if pd.isna(cells[first]) else str(cells[first])[:40]
    return f"column {cells.name!r} has {shown!r} in {cells.index.name} {first}"
