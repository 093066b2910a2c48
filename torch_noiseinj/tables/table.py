"""A table understood: inputs, a target and a task, with an account of what was decided."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from torch_noiseinj.checks import Array
from torch_noiseinj.metrics import class_targets
from torch_noiseinj.tables.columns import MISSING, as_numbers, as_text, decimal_mark, is_typed, place
from torch_noiseinj.tables.read import check_cells, find_column, fold, numbered, read_table

MIN_ROWS = 10
MAX_CATEGORIES = 200
MOST_INTEGER_CLASSES = 20

Names = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class TableOptions(BaseModel):
    """The ``data`` group of the configuration."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: str
    path: str | None = None
    target: str | None = None
    task: Literal["auto", "classification", "regression"] = "auto"
    delimiter: str | None = None
    decimal: Literal["point", "comma", ".", ","] | None = None
    encoding: str = "utf-8-sig"
    drop: Names = []
    categorical: Names = []
    missing: Literal["error", "drop"] = "error"
    scaling: Literal["each", "shared"] = "each"
    test_fraction: float = Field(0.25, gt=0, lt=1)


@dataclass(frozen=True)
class Table:
    inputs: pd.DataFrame  # columns of floats or of text, with nothing missing
    target: str
    y: Array  # (rows, outputs): the values, or ±1 targets
    classes: list[str] | None
    description: list[str]

    @property
    def width(self) -> int:
        """The number of inputs once text is one-hot encoded."""
        return sum(1 if is_typed(cells) else cells.nunique() for _, cells in self.inputs.items())

    @property
    def digest(self) -> str:
        """Identifies the contents, whatever file they came from."""
        digest = hashlib.sha256(self.y.tobytes() + repr([[*map(fold, self.inputs)], self.classes]).encode())
        for _, cells in self.inputs.items():
            digest.update(cells.to_numpy().tobytes() if is_typed(cells) else "\0".join(cells).encode())
        return digest.hexdigest()[:16]


def _read(options: TableOptions) -> tuple[pd.DataFrame, str]:
    if options.name != "table":
        from sklearn import datasets  # slow to import

        return numbered(getattr(datasets, f"load_{options.name}")(as_frame=True).frame), options.target or "target"
    if options.path is None:
        raise ValueError("data=table needs data.path=FILE")
    path = Path(options.path).expanduser()
    target = options.target or ("y" if path.suffix.lower() == ".npz" else None)
    if target is None:
        raise ValueError("data=table needs data.target=COLUMN, the column to predict")
    return read_table(path, target, options.delimiter, options.encoding, "data."), target


def _listed(names: Any, most: int = 8) -> str:
    names = list(names)
    return ", ".join(repr(name[:30]) for name in names[:most]) + ", ..." * (len(names) > most)


def _counts_rows(cells: pd.Series) -> bool:
    return is_typed(cells) and bool((np.diff(np.sort(cells)) == 1).all())


def _are_labels(cells: pd.Series) -> bool:
    """A few values of which none is a plain number, even if they look like amounts: <=50K and >50K.

    Values that differ only in a number, such as $10 and $20, are amounts.
    """
    forms = as_text(cells.drop_duplicates()).str.replace(r"-?\d[\d.,]*", "0", n=1, regex=True)
    if len(forms) > MOST_INTEGER_CLASSES or forms[~forms.str.lower().isin(MISSING)].nunique() == 1:
        return False
    return bool(pd.to_numeric(as_text(cells).str.replace(",", "."), errors="coerce").isna().all())


def _without_missing(
    parsed: pd.DataFrame, cells: pd.DataFrame, options: TableOptions, notes: list[str]
) -> pd.DataFrame:
    missing = parsed.isna()
    rows = missing.any(axis=1)
    if rows.any() and options.missing == "error":
        name = missing.sum().idxmax()
        raise ValueError(
            f"{rows.sum()} of {len(rows)} rows have missing values: {place(cells[name], missing[name])}. Fill them "
            "in, or leave out those rows with data.missing=drop or that column with data.drop"
        )
    if rows.any():
        notes.append(f"Left out {rows.sum()} rows with missing values.")
    return parsed[~rows]


def _check_text(cells: pd.Series, advice: str, declared: bool, notes: list[str]) -> None:
    values = pd.Series(cells.unique())
    if len(values) > MAX_CATEGORIES or (not declared and len(values) > len(cells) / 2):
        raise ValueError(
            f"column {cells.name!r} has {len(values)} different values in {len(cells)} rows, like an ID or free "
            f"text (the limit is {MAX_CATEGORIES}, and half the rows). {advice}"
        )
    if (twins := values.str.casefold().duplicated(keep=False)).any():
        notes.append(
            f"Column {cells.name!r} has values that differ only in case, kept apart: {_listed(values[twins])}."
        )


def _targets(cells: pd.Series, task: str, notes: list[str]) -> tuple[Array, list[str] | None]:
    values, index = np.unique(cells.to_numpy(), return_inverse=True)
    if len(values) < 2:
        raise ValueError(f"data.target: column {cells.name!r} has a single class or value, {as_text(cells).iloc[0]!r}")
    few = len(values) <= max(2, min(MOST_INTEGER_CLASSES, len(cells) / 5))
    if is_typed(cells) and task != "classification" and not (task == "auto" and few and (values % 1 == 0).all()):
        return cells.to_numpy()[:, None], None
    _check_text(as_text(cells), "It cannot be a class; check data.target and data.task.", False, notes)
    return class_targets(index, len(values)), as_text(pd.Series(values)).tolist()


def load_table(options: TableOptions) -> Table:
    cells, target = _read(options)
    target = find_column(cells, target, "data.target")
    dropped = {find_column(cells, name, "data.drop") for name in options.drop}
    categorical = {find_column(cells, name, "data.categorical") for name in options.categorical}
    if target in dropped:
        raise ValueError(f"data.drop lists the target, {target!r}")
    cells, notes = cells.drop(columns=list(dropped)), []
    check_cells(*cells.shape)
    if options.task != "regression" and _are_labels(cells[target]):
        categorical.add(target)
    decimal = decimal_mark((cells[name] for name in cells if name not in categorical), options.decimal, "data.")
    if decimal == ",":
        notes.append("Read commas as decimal marks.")

    def parse(name: str) -> pd.Series:
        or_text = name != target or options.task != "regression"
        numbers = None if name in categorical else as_numbers(cells[name], decimal, "data.", or_text=or_text)
        if numbers is not None:
            return numbers
        text = as_text(cells[name])
        # Among words, "none" and "-" are ordinary categories.
        return text.mask(text.str.lower().isin(MISSING - {"none", "-"} if name == target else {""}))

    parsed = pd.DataFrame({name: parse(name) for name in cells})
    counters = [name for name in parsed if name != target and _counts_rows(parsed[name])]
    parsed = _without_missing(parsed, cells, options, notes)
    if len(parsed) < MIN_ROWS:
        raise ValueError(f"the table has {len(parsed)} usable rows, but needs at least {MIN_ROWS}")
    y, classes = _targets(parsed.pop(target), options.task, notes)
    for name in counters:
        if name.casefold().startswith("unnamed"):
            del parsed[name]
            notes.append("Left out a column of row numbers that has no name.")
        else:
            notes.append(f"Column {name!r} counts the rows. If it is an ID, leave it out with data.drop.")
    if parsed.shape[1] == 0:
        raise ValueError(f"the table has no input column besides the target {target!r}; check data.delimiter")
    texts = [name for name in parsed if not is_typed(parsed[name])]
    for name in texts:
        _check_text(parsed[name], f'Leave it out with "data.drop=[{name!r}]".', name in categorical, notes)
    task = "regression" if classes is None else f"classification into {len(classes)} classes ({_listed(classes, 10)})"
    description = [
        f"{len(parsed):,} rows, {parsed.shape[1]} input columns: {parsed.shape[1] - len(texts)} of numbers"
        + (f", {len(texts)} of text, one-hot encoded ({_listed(texts)})." if texts else "."),
        f"Target {target!r}: {task}." + " Set data.task if that is wrong." * (options.task == "auto"),
    ]
    table = Table(parsed, target, y, classes, description + notes)
    check_cells(len(parsed), table.width)
    return table
