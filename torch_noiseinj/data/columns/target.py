"""The column to predict: values, or classes with the labels that the file gives them."""

from typing import NamedTuple, Self

import pandas as pd

from torch_noiseinj.data.columns.dates import are_dates
from torch_noiseinj.data.columns.decide import are_numbers, has_codes, merge_spellings
from torch_noiseinj.data.columns.fields import Field, Reader
from torch_noiseinj.data.readers.cells import MISSING_WORDS, as_text, is_missing
from torch_noiseinj.data.readers.names import listed
from torch_noiseinj.data.target import FEW_CLASSES

_ADVICE = "Correct it, or list it in data.missing_values, or set data.decimal or data.task"


class TargetColumn(NamedTuple):
    """Either or both of the ways to read the column, with NaN where it is missing."""

    numbers: pd.Series | None
    labels: pd.Series | None
    notes: list[str]
    decimal: str | None = None  # of the numbers, where they show it
    unit: str = ""

    @property
    def values(self) -> pd.Series:
        return self.labels if self.numbers is None else self.numbers

    def of_rows(self, rows: pd.Series) -> Self:
        numbers, labels = (None if each is None else each[rows] for each in (self.numbers, self.labels))
        return self._replace(numbers=numbers, labels=labels)

    def field(self, classes: list[str] | None) -> Field:
        """How to read the same column in another file."""
        name = str(self.values.name)
        if classes is None:
            return Field(name=name, kind="number", decimal=self.decimal, unit=self.unit)
        return Field(name=name, kind="category", categories=classes)


def _taken_for_missing(text: pd.Series) -> list[str]:
    marks = [mark for mark in text.unique() if mark]
    return (
        [f"Took {listed(marks)} in the target for missing; if it is a class, list the target in data.categorical."]
        if marks
        else []
    )


def _labels(cells: pd.Series, exact: bool) -> TargetColumn:
    text = as_text(cells)
    missing = is_missing(text, {""} if exact else MISSING_WORDS)
    notes = _taken_for_missing(text[missing])
    text = text.mask(missing)
    if not exact:
        text, merged = merge_spellings(text)
        if merged:
            notes.append(f"Merged the labels {listed(merged)} with spellings that differ only in case.")
    return TargetColumn(None, text, notes)


def read_target(reader: Reader, name: str, task: str, categorical: bool) -> TargetColumn:
    cells = reader.frame[name]
    declared = task == "classification" or isinstance(cells.dtype, pd.CategoricalDtype)
    if categorical or (task != "regression" and (declared or not are_numbers(reader, name))):
        if not (categorical or declared) and are_dates(cells):
            raise ValueError(f"data.target: column {name!r} holds dates. Set data.task=classification for classes")
        return _labels(cells, categorical)
    numbers, mark, unit = reader.numbers(name, _ADVICE)
    notes = [f"Read the target in {unit!r}" + (", so that 5% is 0.05." if unit == "%" else ".")] if unit else []
    notes += _taken_for_missing(as_text(cells)[numbers.isna()])
    if task == "regression" or unit:
        return TargetColumn(numbers, None, notes, mark, unit)
    if has_codes(cells, numbers) and numbers.nunique() <= FEW_CLASSES:
        return _labels(cells, False)
    # 1 and 1.0 are one class, under the spelling that comes first.
    return TargetColumn(numbers, as_text(cells).groupby(numbers).transform("first"), notes, mark)
