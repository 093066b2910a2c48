"""The column to predict: values, or classes with the labels that the file gives them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj.checks import Array
from torch_noiseinj.metrics import class_targets
from torch_noiseinj.tables.cells import MISSING_WORDS, as_text, is_missing
from torch_noiseinj.tables.dates import are_dates
from torch_noiseinj.tables.decide import MAX_CATEGORIES, are_numbers, has_codes, merge_spellings
from torch_noiseinj.tables.fields import Field, Reader
from torch_noiseinj.tables.names import listed

MOST_INTEGER_CLASSES = 20
_ADVICE = "Correct it, or list it in data.missing_values, or set data.decimal or data.task"


class Target(NamedTuple):
    """Either or both of the ways to read the column, with NaN where it is missing."""

    numbers: pd.Series | None
    labels: pd.Series | None
    notes: list[str]
    decimal: str | None = None  # of the numbers, where they show it
    unit: str = ""

    @property
    def values(self) -> pd.Series:
        return self.labels if self.numbers is None else self.numbers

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


def _labels(cells: pd.Series, exact: bool) -> Target:
    text = as_text(cells)
    missing = is_missing(text, {""} if exact else MISSING_WORDS)
    notes = _taken_for_missing(text[missing])
    text = text.mask(missing)
    if not exact:
        text, merged = merge_spellings(text)
        if merged:
            notes.append(f"Merged the labels {listed(merged)} with spellings that differ only in case.")
    return Target(None, text, notes)


def read_target(reader: Reader, name: str, task: str, categorical: bool) -> Target:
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
        return Target(numbers, None, notes, mark, unit)
    if has_codes(cells, numbers) and numbers.nunique() <= MOST_INTEGER_CLASSES:
        return _labels(cells, False)
    # 1 and 1.0 are one class, under the spelling that comes first.
    return Target(numbers, as_text(cells).groupby(numbers).transform("first"), notes, mark)


def _in_order(labels: pd.Series) -> list[str]:
    classes = sorted(labels.unique())
    values = pd.to_numeric(pd.Series(classes), errors="coerce")
    return classes if values.isna().any() else [classes[i] for i in np.argsort(values, kind="stable")]


def encode_target(target: Target, rows: pd.Series, task: str) -> tuple[Array, list[str] | None]:
    """y of the chosen ``rows`` as (rows, outputs), and the classes if there are any."""
    values = target.values[rows]
    distinct = values.nunique()
    if distinct < 2:
        raise ValueError(
            f"data.target: column {values.name!r} has a single class or value, {as_text(values).iloc[0]!r}"
        )
    few = distinct <= max(2, min(MOST_INTEGER_CLASSES, len(values) / 5))
    if target.labels is None or (
        target.numbers is not None and task == "auto" and not (few and (values % 1 == 0).all())
    ):
        return values.to_numpy(np.float64)[:, None], None
    if distinct > min(MAX_CATEGORIES, len(values) / 2):
        raise ValueError(
            f"column {values.name!r} has {distinct} different values in {len(values)} rows, like an ID or free text "
            f"(the limit is {MAX_CATEGORIES}, and half the rows). It cannot be a class; check data.target, "
            "data.task and data.delimiter"
        )
    labels = target.labels[rows]
    classes = _in_order(labels)
    return class_targets(pd.Index(classes).get_indexer(labels), len(classes)), classes
