"""Reading further rows by the rules of the training table: those that a saved model is to predict, or a test table.

The new rows do not influence those rules. "The model's table" is the training table, and a ``TableReading`` holds its
rules: a ``Field`` for each input column, and the ``layout`` of its file. A *unit* is one of measurement here, such as
"kg" or "$".
"""

import functools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from torch_noiseinj._util.schema import Model
from torch_noiseinj.config.data import DataOptions, FileOptions
from torch_noiseinj.data.columns.dates import are_dates
from torch_noiseinj.data.columns.fields import RARE, ColumnParser, Field, date_inputs, match_categories
from torch_noiseinj.data.columns.problems import Problems
from torch_noiseinj.data.columns.understand import UnderstoodTable, check_complete, usable_rows
from torch_noiseinj.data.columns.units import fill_missing_groups, read_groups
from torch_noiseinj.data.dataset import HeldOutPart
from torch_noiseinj.data.readers.cells import (
    MISSING_NUMBERS,
    as_text,
    describe_first_cell,
    has_number_dtype,
    is_missing,
    mask_missing_in_table,
    mask_missing_values,
)
from torch_noiseinj.data.readers.grids import Cells, ReadRequest, TableLayout, cells_of
from torch_noiseinj.data.readers.header import is_numbered_header, without_margins
from torch_noiseinj.data.readers.limits import check_cells
from torch_noiseinj.data.readers.names import ColumnFinder, errors_about, listed
from torch_noiseinj.data.readers.table_files import read_table
from torch_noiseinj.data.target import check_not_hidden
from torch_noiseinj.metrics import class_targets
from torch_noiseinj.samples.partitions import Units

_STARTS_LIKE_NUMBER = r"[^\w]*[A-Z]{0,3}\W*\d"  # a digit, perhaps after a sign or a currency such as USD
_SAMPLED_ROWS = 20  # how many first rows are looked at to recognise a header of column numbers


class TableReading(Model):
    """How the columns of a table become inputs, before any scaling. New rows are read by the same rules."""

    fields: list[Field]
    layout: TableLayout
    target: str | None  # the name of its column; None if the table was a matrix, whose targets came apart
    missing_values: list[str] = []

    def names_of(self, *kinds: str) -> list[str]:
        """Return the names of the input columns of those kinds, such as "number" or "words"."""
        return [field.name for field in self.fields if field.kind in kinds]

    def request(self, options: FileOptions, prefix: str) -> ReadRequest:
        """Return the request for a table of further rows. ``prefix`` is how messages name an option."""
        needed = tuple(field.name for field in self.fields)
        return ReadRequest(options, known_column=needed[0], prefix=prefix, layout=self.layout, needed=needed)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _named_by_position(cells: Cells, layout: TableLayout, target: str | None) -> Cells | None:
    """Give the columns the names of the model's own table, in order, with or without its target.

    Return ``None`` if the number of columns fits neither case.
    """
    names_without_target = [name for name in layout.names if name != target]
    for names in (layout.names, names_without_target):
        if len(names) == cells.frame.shape[1]:
            renamed = dict(zip(cells.frame, names, strict=True))
            unreadable = {renamed[name]: problem for name, problem in cells.unreadable.items()}
            return cells._replace(frame=cells.frame.set_axis(names, axis=1), unreadable=unreadable)
    return None


def _could_be_value(field: Field, cell: pd.Series) -> bool | None:
    """Return whether ``cell``, a series of one entry, could be a value of the field, or ``None`` if unclear.

    It is unclear if the cell is missing, or if the field takes any text, as free text and pooled rare categories do.
    """
    text = as_text(cell)
    if field.kind in ("text", "words") or RARE in field.categories or is_missing(text, MISSING_NUMBERS).all():
        return None
    if field.kind == "category":
        _, is_unknown = match_categories(field, cell)
        return not is_unknown.any()
    return are_dates(cell) if field.kind == "date" else bool(text.str.match(_STARTS_LIKE_NUMBER).all())


def _first_row_is_heading(cells: Cells, reading: TableReading) -> bool:
    """Return whether the first of the new rows holds names or units, and no values.

    That is so if no cell of the row fits its column, and some cell is a word where a number or a date belongs. Unknown
    categories alone are not enough. It is also so if the row numbers the columns: 0, 1, 2, ...
    """
    finder, first_row = ColumnFinder(cells.frame), cells.frame.iloc[:1]
    fields = [field for field in reading.fields if field.name in finder]
    some_cell_fits = has_word_for_number = False
    for field in fields:
        cell = first_row[finder.find(field.name, asked_by="", or_position=False)]
        fits = _could_be_value(field, mask_missing_values(cell, reading.missing_values))  # None if unclear
        some_cell_fits |= fits is True
        has_word_for_number |= fits is False and field.kind in ("number", "date")
    # Below a header, a word in a lone column of numbers is more likely a mistake than a unit.
    is_lone_column = cells.has_header and len(fields) < 2
    if has_word_for_number and not some_cell_fits and not is_lone_column:
        return True
    top_row, *rows_below = cells.frame.iloc[:_SAMPLED_ROWS].astype(str).to_numpy().tolist()
    return not cells.has_header and is_numbered_header(top_row, rows_below)


def _without_heading(cells: Cells, reading: TableReading) -> Cells:
    """Drop the first of several new rows if it holds names or units rather than values, and add a note."""
    frame = cells.frame
    if len(frame) < 2 or not _first_row_is_heading(cells, reading):
        return cells
    note = f"The first row was taken for a header or for units, and left out: {frame.index.name} {frame.index[0]}."
    return cells._replace(frame=frame.iloc[1:], notes=[*cells.notes, note])


def _with_model_names(cells: Cells, request: ReadRequest, reading: TableReading) -> Cells:
    """Return the new rows with the column names that the model knows, matching by position if there is no header.

    Raise an error if the columns cannot be matched, or if an empty last column makes the match ambiguous.
    """
    layout, target = reading.layout, reading.target
    if cells.has_header and (layout.has_header or all(name in cells.frame for name in request.needed)):
        return cells
    frame = cells.frame
    # Rows without the target that end in a delimiter look like complete rows whose last column is empty.
    may_lack_target = cells.delimiter and frame.shape[1] == len(layout.names) and target in layout.names[:-1]
    if may_lack_target and len(frame) > 1 and (as_text(frame.iloc[:, -1]) == "").all():
        raise ValueError(
            f"the last column is empty. Either {layout.names[-1]!r} is missing in every row, or the table lacks the "
            "target and its lines end in a delimiter. Give it a header, or remove those delimiters"
        )
    if (renamed := _named_by_position(cells, layout, target)) is not None:
        note = "The table has no header, so its columns were taken to be those of the model's table, in their order."
        return renamed._replace(notes=[*cells.notes, note]) if layout.has_header else renamed
    if layout.has_header:
        raise ValueError(
            f"the table needs a header that names the model's inputs, such as {request.known_column!r}; if it has "
            f"one, set {request.switch('header', True)}"
        )
    count = len(layout.names)
    without_target = "" if target is None else f", or {count - 1} without the target"
    raise ValueError(
        f"the model was fitted on {'a matrix' if target is None else 'a file without a header'}, so it needs the same "
        f"{count} columns{without_target}; this table has {cells.frame.shape[1]}"
    )


def _read_file(path: Path, request: ReadRequest) -> Cells:
    """Read a file of new rows. Unless the user names an encoding, it is in UTF-8 or in that of the model's own table.

    UTF-8 comes first, because an encoding such as cp1252 would read it without an error, and garble its accents.
    """
    training_encoding = None if request.layout is None else request.layout.encoding
    try:
        return read_table(path, request)
    except ValueError as error:
        user_named_encoding = "encoding" in request.options.model_fields_set
        if user_named_encoding or not training_encoding or not isinstance(error.__cause__, UnicodeError):
            raise
    options = request.options.model_copy(update={"encoding": training_encoding})
    return read_table(path, request._replace(options=options))


def read_new_rows(table: pd.DataFrame | str | Path, request: ReadRequest, reading: TableReading) -> Cells:
    """Read a data frame or a file into cells for a model with that ``reading``. Notes become warnings."""
    if isinstance(table, pd.DataFrame):
        cells = _with_model_names(cells_of(table), request, reading)
    elif isinstance(table, str | os.PathLike):
        cells = _with_model_names(_read_file(Path(table).expanduser(), request), request, reading)
        if cells.has_header or request.options.header is None:  # with --no-header, the first row is surely a sample
            cells = _without_heading(cells, reading)
    else:
        raise TypeError(
            f"predict takes a data frame or a path, not {type(table).__name__}; for one row use frame.iloc[[0]]"
        )
    if cells.frame.empty:
        raise ValueError("the table has no rows")
    for note in cells.notes:
        _warn(note)
    return cells


def _warn_if_far(field: Field, cells: pd.Series, values: pd.Series) -> None:
    """Warn if a value lies further outside the training table's range than that range is wide."""
    if field.span is None:
        return
    low, high = field.span
    is_far = (values < 2 * low - high) | (values > 2 * high - low)  # more than high - low below low, or above high
    if low < high and is_far.any():
        cell = describe_first_cell(cells, is_far)
        others = f", like {is_far.sum() - 1} more rows" if is_far.sum() > 1 else ""
        _warn(f"{cell}, far outside what the model saw{others}; do not trust that prediction")


def _warn_if_thousands(field: Field, cells: pd.Series, values: pd.Series) -> None:
    """Warn if pandas seems to have read 1.234 as a fraction, where the training table meant 1234.

    That can happen if the training table had decimal commas. A value is suspect if it is a fraction outside the
    training range, ``field.span``, and a thousand times the value lies inside.
    """
    if field.decimal == "," and has_number_dtype(cells) and field.span is not None:
        is_suspect = ~values.between(*field.span) & (1000 * values).between(*field.span) & (values % 1 != 0)
        if is_suspect.any():
            cell = describe_first_cell(cells, is_suspect)
            _warn(f"{cell}, whose point may have marked thousands; read the table with thousands='.'")


def _parse_field(parser: ColumnParser, field: Field) -> dict[str, pd.Series]:
    """Parse one column of new rows into its inputs by the rules in ``field``, and warn of doubtful values."""
    cells, option = parser.frame[field.name], parser.request.option
    advice = f"Correct it, or set {option('decimal')} or {option('date_order')}"
    if field.kind in ("text", "words"):
        return {field.name: as_text(cells)}
    if field.kind == "category":
        values, unseen = match_categories(field, cells)
        if unseen.any():
            _warn(f"{describe_first_cell(cells, unseen)}, which the model never saw; it counts as the average")
        return {field.name: values.mask(unseen, "")}  # "" is no category, and unlike NaN does not count as missing
    if field.kind == "date":
        dates, _ = parser.dates(field.name, advice, trained_order=field.date_order)
        inputs = date_inputs(field, dates)
    else:
        values, _, unit = parser.numbers(field.name, advice, trained=field)
        if unit and field.unit and unit != field.unit:
            raise ValueError(f"column {field.name!r} is in {unit!r}, but the model's was in {field.unit!r}. Convert it")
        if unit and not field.unit:
            _warn(f"column {field.name!r} is in {unit!r}, but the model's had no unit")
        _warn_if_thousands(field, cells, values)
        inputs = {field.name: values}
    _warn_if_far(field, cells, inputs[field.first_input])
    return inputs


def parse_inputs(cells: Cells, request: ReadRequest, fields: list[Field], missing_values: list[str]) -> pd.DataFrame:
    """Parse new rows into a model's inputs, before scaling, by the rules in ``fields``.

    Columns that are absent or cannot be parsed are reported together, in one ``ValueError``.
    """
    finder, problems = ColumnFinder(cells.frame), Problems()
    find = functools.partial(finder.find, asked_by="the model's input", or_position=False)
    column_of = {field.name: problems.attempt(find, field.name) for field in fields}
    problems.raise_if_any()
    cells.check_readable(filter(None, column_of.values()))
    frame = pd.DataFrame({name: cells.frame[column] for name, column in column_of.items()})
    frame = mask_missing_in_table(frame, missing_values)
    number_columns = [field.name for field in fields if field.kind == "number"]
    parser = ColumnParser(cells._replace(frame=frame), request, number_columns)
    inputs: dict[str, pd.Series] = {}
    for field in fields:
        inputs |= problems.attempt(_parse_field, parser, field) or {}
    problems.raise_if_any()
    return pd.DataFrame(inputs)


def warn_of_gaps(inputs: pd.DataFrame, fields: list[Field]) -> None:
    """Warn if some of the parsed new rows lack an input, which the model then fills in."""
    if with_gaps := [field.name for field in fields if inputs[field.first_input].hasnans]:
        _warn(f"missing values count as the average, in {listed(with_gaps)}")


def kept_columns(cells: Cells, names: Sequence[str]) -> pd.DataFrame:
    """Return as text the columns that ``--keep`` names, to show beside the predictions."""
    finder = ColumnFinder(cells.frame)
    columns = [finder.find(name, "--keep") for name in names]
    return pd.DataFrame({name: as_text(cells.frame[name]) for name in columns}, index=cells.frame.index)


def _read_test_targets(cells: Cells, request: ReadRequest, field: Field, missing_values: list[str]) -> pd.Series:
    """Read a test table's target as numbers or as the training classes, with NaN where it is missing.

    An unknown class is an error. So is a single value in all rows that looks like a placeholder for hidden targets.
    """
    try:
        name = ColumnFinder(cells.frame).find(field.name, "the target", or_position=False)
    except ValueError as error:
        raise ValueError(f"{error}. For rows without a target, use noiseinj predict after the run") from None
    cells.check_readable([name])
    if field.kind == "number":
        values = parse_inputs(cells, request, [field], missing_values)[field.name]
        check_not_hidden(values.dropna(), classes=None)
        return values
    column = mask_missing_values(cells.frame[name], missing_values)
    labels, unseen = match_categories(field, column)
    if unseen.all():  # some test files end each line with a full stop
        labels, unseen = match_categories(field, as_text(column).str.removesuffix("."))
    if unseen.any():
        # Only a number such as -1 is taken for a placeholder. A word may be a misspelled class.
        check_not_hidden(pd.to_numeric(as_text(column), errors="coerce"), classes=None)
        raise ValueError(
            f"{describe_first_cell(column, unseen)}, but the training file's classes are {listed(field.categories)}. "
            "Correct it, or leave out such rows by listing it in data.missing_values"
        )
    return labels.mask(as_text(column) == "")


def _read_test_groups(cells: Cells, table: UnderstoodTable, options: DataOptions) -> pd.Series | None:
    """Return the group of each test row, or ``None`` if the run has no groups or the test table lacks their column."""
    if table.groups_or_times is None or table.has_times:
        return None
    try:
        name = ColumnFinder(cells.frame).find(str(table.groups_or_times.name), "data.group", or_position=False)
    except ValueError:
        return None
    groups = read_groups(cells.frame[name])
    # A row without a group is left out later. That must not happen if the groups were detected, and not asked for.
    return groups if options.group else fill_missing_groups(groups, "test")


def _check_no_gaps(cells: Cells, inputs: pd.DataFrame, targets: pd.Series | None, reading: TableReading) -> None:
    """Raise the error of ``data.missing=error`` if a test row lacks an input or its target."""
    values = {field.name: inputs[field.first_input] for field in reading.fields}
    if reading.target is not None:
        values[reading.target] = targets
    finder = ColumnFinder(cells.frame)
    check_complete({name: cells.frame[finder.find(name, "data.missing")] for name in values}, values)


def _read_test_rows(
    source: Path | pd.DataFrame,
    table: UnderstoodTable,
    reading: TableReading,
    classes: list | None,
    options: DataOptions,
) -> HeldOutPart:
    """Read the inputs, targets and groups of a test table, and keep the rows that can be used."""
    request = reading.request(options, prefix="data.")
    cells = read_new_rows(source, request, reading)
    cells = without_margins(cells._replace(notes=[]))  # the notes so far have been issued as warnings
    check_cells(len(cells.frame), table.inputs.shape[1])

    problems, targets = Problems(), None
    if table.target is not None:
        targets = problems.attempt(
            _read_test_targets, cells, request, table.target.field(classes), options.missing_values
        )
    inputs = problems.attempt(parse_inputs, cells, request, reading.fields, options.missing_values)
    problems.raise_if_any()
    assert inputs is not None
    if options.missing == "error":
        _check_no_gaps(cells, inputs, targets, reading)

    groups = _read_test_groups(cells, table, options)
    is_usable, row_notes = usable_rows(inputs.index, targets, groups, dict(inputs.items()), options.missing)
    if is_usable.sum() < 2:
        raise ValueError(f"the file has {is_usable.sum()} rows with a target, but testing needs at least 2")
    if targets is None:
        y = np.empty((is_usable.sum(), 0))  # the table is a matrix, and the caller has its targets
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
    source: Path | pd.DataFrame,
    table: UnderstoodTable,
    reading: TableReading,
    classes: list | None,
    options: DataOptions,
) -> HeldOutPart:
    """Read a test table by the rules of the training ``table``, whose target has those ``classes``.

    The result's inputs are a data frame. If the table is a matrix, its targets are given separately, and the result's
    ``y`` has no columns. What would be a warning in ``predict`` becomes a note here. Notes and errors say that they
    concern the test part.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        with errors_about("data.test_path" if isinstance(source, Path) else "the test part"):
            part = _read_test_rows(source, table, reading, classes, options)
    notes = [*part.notes, *(str(warning.message) for warning in caught if warning.category is UserWarning)]
    return part._replace(notes=[f"In the test part: {note}" for note in notes])
