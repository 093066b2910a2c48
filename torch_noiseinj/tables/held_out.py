"""The rows of ``data.test_path``, read by the rules of the training table, in which they have no say."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj.checks import Array
from torch_noiseinj.metrics import class_targets
from torch_noiseinj.partitions import Units
from torch_noiseinj.tables.cells import as_text, is_typed, place, without
from torch_noiseinj.tables.fields import match_categories
from torch_noiseinj.tables.grids import Cells, Request
from torch_noiseinj.tables.limits import check_cells
from torch_noiseinj.tables.margins import without_margins
from torch_noiseinj.tables.names import Names, listed
from torch_noiseinj.tables.new_rows import inputs_of, read_rows
from torch_noiseinj.tables.options import TableOptions
from torch_noiseinj.tables.table import Problems, Table, check_complete, usable_rows
from torch_noiseinj.tables.units import read_groups, with_own_groups


class TestRows(NamedTuple):
    inputs: pd.DataFrame
    y: Array
    groups: Units | None  # if the file has their column
    in_training_group: np.ndarray | None  # for each row, whether the training file has its group too
    digest: str
    description: list[str]


def _targets(cells: Cells, request: Request, table: Table, missing_values: list[str]) -> pd.Series:
    """Numbers or labels, with NaN where there is none."""
    field = table.target
    try:
        column = without(cells.frame[Names(cells.frame).find(field.name, "the target", False)], missing_values)
    except ValueError as error:
        raise ValueError(f"{error}. For rows without a target, use noiseinj predict after the run") from None
    if field.kind == "number":
        return inputs_of(cells, request, [field], missing_values, warns_of_gaps=False)[field.name]
    labels, unseen = match_categories(field, column)
    if unseen.all():  # some test files end each line with a full stop
        labels, unseen = match_categories(field, as_text(column).str.removesuffix("."))
    if unseen.any():
        raise ValueError(
            f"{place(column, unseen)}, but the training file's classes are {listed(field.categories)}. Correct it, "
            "or leave out such rows by listing it in data.missing_values"
        )
    return labels.mask(as_text(column) == "")


def _groups(cells: Cells, table: Table) -> pd.Series | None:
    """The file need not have the column."""
    if table.together is None or is_typed(table.together):
        return None
    name = Problems().attempt(Names(cells.frame).find, str(table.together.name), "data.group", False)
    return None if name is None else read_groups(cells.frame[name])


def _load(path: Path | pd.DataFrame, table: Table, options: TableOptions) -> TestRows:
    cells, request = read_rows(path, options, table.fields[0].name, table.positions, table.target.name, "data.")
    cells = without_margins(cells._replace(notes=[]))
    check_cells(len(cells.frame), table.width)
    problems, notes = Problems(), list(cells.notes)
    targets = problems.attempt(_targets, cells, request, table, options.missing_values)
    inputs = problems.attempt(inputs_of, cells, request, table.fields, options.missing_values, False)
    problems.check()
    assert targets is not None and inputs is not None
    if options.missing == "error":
        check_complete(inputs.assign(**{table.target.name: targets}), {**inputs, table.target.name: targets})
    groups = _groups(cells, table)
    if (
        groups is not None and options.group is None
    ):  # the user did not ask for groups, so no row may go for lack of one
        groups = with_own_groups(groups, "test")
    rows = usable_rows(targets, groups, dict(inputs.items()), options.missing, notes)
    if rows.sum() < 2:
        raise ValueError(f"the file has {rows.sum()} rows with a target, but testing needs at least 2")
    if table.classes is None:
        y = targets[rows].to_numpy(np.float64)[:, None]
    else:
        y = class_targets(pd.Index(table.classes).get_indexer(targets[rows]), len(table.classes))
    units = None if groups is None else Units.of(groups[rows])
    shared = None if groups is None else groups[rows].isin(table.together).to_numpy()
    digest = replace(table, inputs=inputs[rows], y=y, together=None if groups is None else groups[rows]).digest
    return TestRows(inputs[rows], y, units, shared, digest, notes)


def load_test_rows(path: Path | pd.DataFrame, table: Table, options: TableOptions) -> TestRows:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            found = _load(path, table, options)
        except ValueError as error:
            raise ValueError(f"data.test_path: {error}") from None
    notes = [*found.description, *(str(each.message) for each in caught if each.category is UserWarning)]
    return found._replace(description=[f"In the test part: {note}" for note in notes])
