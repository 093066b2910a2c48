"""The rows of a given test part. They are read by the rules of the training table, in which they have no say."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj._util.checks import Array
from torch_noiseinj.config.data import DataOptions
from torch_noiseinj.data.columns.fields import Field, match_categories
from torch_noiseinj.data.columns.new_rows import inputs_of, read_new_rows
from torch_noiseinj.data.columns.problems import Problems
from torch_noiseinj.data.columns.understand import UnderstoodTable, check_complete, usable_rows
from torch_noiseinj.data.columns.units import read_groups, with_own_groups
from torch_noiseinj.data.readers.cells import as_text, is_typed, place, without
from torch_noiseinj.data.readers.grids import Cells
from torch_noiseinj.data.readers.limits import check_cells
from torch_noiseinj.data.readers.margins import without_margins
from torch_noiseinj.data.readers.names import Names, listed
from torch_noiseinj.data.readers.options import ReadRequest
from torch_noiseinj.data.target import check_not_hidden
from torch_noiseinj.metrics import class_targets
from torch_noiseinj.samples.partitions import Units


class TrainingTable(NamedTuple):
    table: UnderstoodTable
    target: Field | None  # None for a matrix, whose targets come apart


class HeldOutRows(NamedTuple):
    inputs: pd.DataFrame
    y: Array | None  # None for a matrix
    groups: Units | None  # if the file has their column
    in_training_group: np.ndarray | None  # for each row, whether the training file has its group too
    notes: list[str]


def _targets(cells: Cells, request: ReadRequest, field: Field, missing_values: list[str]) -> pd.Series:
    """Numbers or labels, with NaN where there is none."""
    try:
        name = Names(cells.frame).find(field.name, "the target", False)
    except ValueError as error:
        raise ValueError(f"{error}. For rows without a target, use noiseinj predict after the run") from None
    cells.check_readable([name])
    if field.kind == "number":
        values = inputs_of(cells, request, [field], missing_values, warns_of_gaps=False)[field.name]
        check_not_hidden(values.dropna(), None)
        return values
    column = without(cells.frame[name], missing_values)
    labels, unseen = match_categories(field, column)
    if unseen.all():  # some test files end each line with a full stop
        labels, unseen = match_categories(field, as_text(column).str.removesuffix("."))
    if unseen.any():
        check_not_hidden(pd.to_numeric(as_text(column), errors="coerce"), None)  # a word may be a misspelled class
        raise ValueError(
            f"{place(column, unseen)}, but the training file's classes are {listed(field.categories)}. Correct it, "
            "or leave out such rows by listing it in data.missing_values"
        )
    return labels.mask(as_text(column) == "")


def _groups(cells: Cells, table: UnderstoodTable, options: DataOptions) -> pd.Series | None:
    """The group of each row. The test file need not have that column."""
    if table.together is None or is_typed(table.together):
        return None
    name = Problems().attempt(Names(cells.frame).find, str(table.together.name), "data.group", False)
    if name is None:
        return None
    groups = read_groups(cells.frame[name])
    # If the user did not ask for groups, no row may be left out for lack of one.
    return groups if options.group else with_own_groups(groups, "test")


def _encoded(targets: pd.Series, field: Field) -> Array:
    if field.kind == "number":
        return targets.to_numpy(np.float64)[:, None]
    return class_targets(pd.Index(field.categories).get_indexer(targets), len(field.categories))


def _read(source: Path | pd.DataFrame, training: TrainingTable, options: DataOptions) -> HeldOutRows:
    table, target = training
    needed = tuple(field.name for field in table.fields)
    request = ReadRequest(options, needed[0], "data.", 0, table.layout, needed)
    cells = read_new_rows(
        source, request, table.fields, None if target is None else target.name, options.missing_values
    )
    cells = without_margins(cells._replace(notes=[]))
    check_cells(len(cells.frame), table.inputs.shape[1])
    problems, notes = Problems(), list(cells.notes)
    targets = None if target is None else problems.attempt(_targets, cells, request, target, options.missing_values)
    inputs = problems.attempt(inputs_of, cells, request, table.fields, options.missing_values, False)
    problems.check()
    assert inputs is not None
    if options.missing == "error":
        values = dict(inputs.items()) | ({} if target is None else {target.name: targets})
        check_complete(pd.DataFrame(values), values)
    groups = _groups(cells, table, options)
    rows = usable_rows(inputs.index, targets, groups, dict(inputs.items()), options.missing, notes)
    if rows.sum() < 2:
        raise ValueError(f"the file has {rows.sum()} rows with a target, but testing needs at least 2")
    y = None if targets is None or target is None else _encoded(targets[rows], target)
    if groups is None:
        return HeldOutRows(inputs[rows], y, None, None, notes)
    return HeldOutRows(inputs[rows], y, Units.of(groups[rows]), groups[rows].isin(table.together).to_numpy(), notes)


def read_test_rows(source: Path | pd.DataFrame, training: TrainingTable, options: DataOptions) -> HeldOutRows:
    """What would be a warning in ``predict`` becomes a note here."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            rows = _read(source, training, options)
        except ValueError as error:
            raise ValueError(f"{'data.test_path' if isinstance(source, Path) else 'the test part'}: {error}") from None
    notes = [*rows.notes, *(str(each.message) for each in caught if each.category is UserWarning)]
    return rows._replace(notes=[f"In the test part: {note}" for note in notes])
