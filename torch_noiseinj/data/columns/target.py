"""The column to predict: values, or classes with the labels that the file gives them."""

from typing import NamedTuple, Self

import pandas as pd

from torch_noiseinj.data.columns.dates import are_dates
from torch_noiseinj.data.columns.decide import are_numbers, has_codes, merge_spellings
from torch_noiseinj.data.columns.fields import ColumnParser, Field
from torch_noiseinj.data.readers.cells import MISSING_WORDS, as_text, is_missing
from torch_noiseinj.data.readers.names import listed
from torch_noiseinj.data.target import FEW_CLASSES

_ADVICE = "Correct it, or list it in data.missing_values, or set data.decimal or data.task"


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
        numbers, labels = (None if column is None else column[rows] for column in (self.numbers, self.labels))
        return self._replace(numbers=numbers, labels=labels)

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


def _read_labels(cells: pd.Series, exact: bool) -> TargetColumn:
    """Read a target as class labels. Unless ``exact``, words such as "NA" are missing, and case is ignored."""
    text = as_text(cells)
    missing = is_missing(text, {""} if exact else MISSING_WORDS)
    notes = _missing_marker_notes(text[missing])
    text = text.mask(missing)
    if not exact:
        text, merged = merge_spellings(text)
        if merged:
            notes.append(f"Merged the labels {listed(merged)} with spellings that differ only in case.")
    return TargetColumn(None, text, notes)


def read_target(parser: ColumnParser, name: str, task: str, categorical: bool) -> TargetColumn:
    """Read the target column as labels or as numbers, or as both if its numbers may yet turn out to be classes.

    ``task`` is the key ``data.task``, and ``categorical`` says whether ``data.categorical`` lists the column.
    """
    cells = parser.frame[name]
    if categorical:
        return _read_labels(cells, exact=True)
    if task != "regression":
        if task == "classification" or isinstance(cells.dtype, pd.CategoricalDtype):
            return _read_labels(cells, exact=False)
        if not are_numbers(parser, name):
            if are_dates(cells):
                raise ValueError(
                    f"data.target: column {name!r} holds dates. Choose another column, or set "
                    "data.task=classification to take each date for a class"
                )
            return _read_labels(cells, exact=False)
    numbers, mark, unit = parser.numbers(name, _ADVICE)
    notes = []
    if unit:
        notes.append(f"Read the target in {unit!r}" + (", so that 5% is 0.05." if unit == "%" else "."))
    notes += _missing_marker_notes(as_text(cells)[numbers.isna()])
    if task == "regression" or unit:
        return TargetColumn(numbers, None, notes, mark, unit)
    if has_codes(cells, numbers) and numbers.nunique() <= FEW_CLASSES:
        return _read_labels(cells, exact=False)
    labels = as_text(cells).groupby(numbers).transform("first")  # 1 and 1.0 are one class, spelled as it comes first
    return TargetColumn(numbers, labels, notes, mark)
