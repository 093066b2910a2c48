"""Reading a test table that the user gave, by the rules of the training table. It does not influence those rules."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torch_noiseinj.config.data import DataOptions
from torch_noiseinj.data.columns.fields import Field, match_categories
from torch_noiseinj.data.columns.new_rows import TableReading, inputs_of, read_new_rows
from torch_noiseinj.data.columns.problems import Problems
from torch_noiseinj.data.columns.understand import UnderstoodTable, check_complete, usable_rows
from torch_noiseinj.data.columns.units import fill_missing_groups, read_groups
from torch_noiseinj.data.dataset import HeldOutPart
from torch_noiseinj.data.readers.cells import as_text, describe_first_cell, has_number_dtype, mask_missing_values
from torch_noiseinj.data.readers.grids import Cells, ReadRequest
from torch_noiseinj.data.readers.header import without_margins
from torch_noiseinj.data.readers.limits import check_cells
from torch_noiseinj.data.readers.names import ColumnFinder, listed
from torch_noiseinj.data.target import check_not_hidden
from torch_noiseinj.metrics import class_targets
from torch_noiseinj.samples.partitions import Units


def _read_targets(cells: Cells, request: ReadRequest, field: Field, missing_values: list[str]) -> pd.Series:
    """Read a test table's target as numbers or as the training classes, with NaN where it is missing.

    An unknown class is an error. So is a single value in all rows that looks like a placeholder for hidden targets.
    """
    try:
        name = ColumnFinder(cells.frame).find(field.name, "the target", False)
    except ValueError as error:
        raise ValueError(f"{error}. For rows without a target, use noiseinj predict after the run") from None
    cells.check_readable([name])
    if field.kind == "number":
        values = inputs_of(cells, request, [field], missing_values)[field.name]
        check_not_hidden(values.dropna(), None)
        return values
    column = mask_missing_values(cells.frame[name], missing_values)
    labels, unseen = match_categories(field, column)
    if unseen.all():  # some test files end each line with a full stop
        labels, unseen = match_categories(field, as_text(column).str.removesuffix("."))
    if unseen.any():
        check_not_hidden(pd.to_numeric(as_text(column), errors="coerce"), None)  # a word may be a misspelled class
        raise ValueError(
            f"{describe_first_cell(column, unseen)}, but the training file's classes are {listed(field.categories)}. "
            "Correct it, or leave out such rows by listing it in data.missing_values"
        )
    return labels.mask(as_text(column) == "")


def _read_test_groups(cells: Cells, table: UnderstoodTable, options: DataOptions) -> pd.Series | None:
    """Return the group of each test row, or ``None`` if the run has no groups or the test table lacks their column."""
    if table.groups_or_times is None or has_number_dtype(table.groups_or_times):
        return None
    name = Problems().attempt(ColumnFinder(cells.frame).find, str(table.groups_or_times.name), "data.group", False)
    if name is None:
        return None
    groups = read_groups(cells.frame[name])
    # If the user did not ask for groups, no row may be left out for lack of one.
    return groups if options.group else fill_missing_groups(groups, "test")


def _check_no_gaps(cells: Cells, inputs: pd.DataFrame, targets: pd.Series | None, reading: TableReading) -> None:
    """Raise the error of ``data.missing=error`` if a test row lacks an input or its target."""
    values = {field.name: inputs[field.first_input] for field in reading.fields}
    if reading.target is not None:
        values[reading.target] = targets
    finder = ColumnFinder(cells.frame)
    check_complete({name: cells.frame[finder.find(name, "data.missing")] for name in values}, values)


def _read_rows(
    source: Path | pd.DataFrame, table: UnderstoodTable, reading: TableReading, classes: Any, options: DataOptions
) -> HeldOutPart:
    """Read the inputs, targets and groups of a test table, and keep the rows that can be used."""
    request = reading.request(options, "data.")
    cells = read_new_rows(source, request, reading)
    cells = without_margins(cells._replace(notes=[]))  # the notes so far have been issued as warnings
    check_cells(len(cells.frame), table.inputs.shape[1])

    problems, targets = Problems(), None
    if table.target is not None:
        targets = problems.attempt(_read_targets, cells, request, table.target.field(classes), options.missing_values)
    inputs = problems.attempt(inputs_of, cells, request, reading.fields, options.missing_values)
    problems.raise_if_any()
    assert inputs is not None
    if options.missing == "error":
        _check_no_gaps(cells, inputs, targets, reading)

    groups = _read_test_groups(cells, table, options)
    is_usable, row_notes = usable_rows(inputs.index, targets, groups, dict(inputs.items()), options.missing)
    if is_usable.sum() < 2:
        raise ValueError(f"the file has {is_usable.sum()} rows with a target, but testing needs at least 2")
    if targets is None:
        y = np.empty((is_usable.sum(), 0))
    elif classes is None:
        y = targets[is_usable].to_numpy(np.float64)[:, None]
    else:
        y = class_targets(pd.Index(classes).get_indexer(targets[is_usable]), len(classes))
    part = HeldOutPart(inputs[is_usable], y, notes=[*cells.notes, *row_notes])
    if groups is None:
        return part
    groups = groups[is_usable]
    return part._replace(groups=Units.of(groups), in_training_group=groups.isin(table.groups_or_times).to_numpy())


def read_test_part(
    source: Path | pd.DataFrame, table: UnderstoodTable, reading: TableReading, classes: Any, options: DataOptions
) -> HeldOutPart:
    """Read a test table by the rules of the training ``table``, whose target has those ``classes``.

    The part's inputs are a data frame. For a matrix, whose targets come apart, its ``y`` has no columns.
    What would be a warning in ``predict`` becomes a note here. Notes and errors say that they concern the test part.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            part = _read_rows(source, table, reading, classes, options)
        except ValueError as error:
            raise ValueError(f"{'data.test_path' if isinstance(source, Path) else 'the test part'}: {error}") from None
    notes = [*part.notes, *(str(warning.message) for warning in caught if warning.category is UserWarning)]
    return part._replace(notes=[f"In the test part: {note}" for note in notes])
