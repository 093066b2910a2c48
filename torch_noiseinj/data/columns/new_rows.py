"""Reading the rows that a saved model is to predict, by the rules of the table that it was fitted on."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from torch_noiseinj.data.columns.dates import are_dates
from torch_noiseinj.data.columns.fields import RARE, Field, Reader, date_inputs, match_categories
from torch_noiseinj.data.columns.problems import Problems
from torch_noiseinj.data.readers.cells import MISSING_NUMBERS, as_text, is_missing, is_typed, place, without
from torch_noiseinj.data.readers.grids import Cells, cells_of
from torch_noiseinj.data.readers.header import counts_columns
from torch_noiseinj.data.readers.names import Names, listed
from torch_noiseinj.data.readers.options import Layout, ReadRequest
from torch_noiseinj.data.readers.table_files import read_table


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def _by_positions(cells: Cells, layout: Layout, target: str | None) -> Cells | None:
    """The cells with the names of the model's own table, if they have its columns with or without the target."""
    for names in (layout.names, [name for name in layout.names if name != target]):
        if len(names) == cells.frame.shape[1]:
            renamed = dict(zip(cells.frame, names, strict=True))
            unreadable = {renamed[name]: problem for name, problem in cells.unreadable.items()}
            return cells._replace(frame=cells.frame.set_axis(names, axis=1), unreadable=unreadable)
    return None


def _fits(field: Field, cell: pd.Series) -> bool | None:
    """Whether one cell could be a value of the field; ``None`` if that cannot be told."""
    text = as_text(cell)
    if field.kind in ("text", "words") or RARE in field.categories or is_missing(text, MISSING_NUMBERS).all():
        return None
    if field.kind == "category":
        return not match_categories(field, cell)[1].any()
    return are_dates(cell) if field.kind == "date" else bool(text.str.match(r"[^\w]*[A-Z]{0,3}\W*\d").all())


def _without_heading(cells: Cells, fields: Sequence[Field], missing_values: Sequence[str]) -> Cells:
    """Without a first row that holds names or units, and no values. A row of unknown categories alone is a sample."""
    if len(cells.frame) < 2:
        return cells
    names, first = Names(cells.frame), cells.frame.iloc[:1]
    present = [(field, first[names.find(field.name, "", False)]) for field in fields if field.name in names]
    verdicts = [(field, _fits(field, without(cell, missing_values))) for field, cell in present]
    misfits = [field for field, fits in verdicts if fits is False]
    # Below a header, a word in a lone column of numbers is more likely a mistake than a unit.
    is_heading = sum(field.kind != "category" for field in misfits) > int(cells.has_header and len(verdicts) < 2)
    head = cells.frame.iloc[:20].astype(str).to_numpy().tolist()
    if (is_heading and not any(fits for _, fits in verdicts)) or (
        not cells.has_header and counts_columns(head[0], head[1:])
    ):
        note = f"The first row was taken for a header or for units, and left out: {first.index.name} {first.index[0]}."
        return cells._replace(frame=cells.frame.iloc[1:], notes=[*cells.notes, note])
    return cells


def _with_model_names(cells: Cells, request: ReadRequest, target: str | None) -> Cells:
    """The cells under the names by which the model knows its columns."""
    layout = request.layout
    assert layout is not None
    if cells.has_header and (layout.has_header or all(name in cells.frame for name in request.needed)):
        return cells
    frame = cells.frame
    may_lack_target = cells.delimiter and frame.shape[1] == len(layout.names) and target in layout.names[:-1]
    if may_lack_target and len(frame) > 1 and (as_text(frame.iloc[:, -1]) == "").all():
        raise ValueError(
            f"the last column is empty. Either {layout.names[-1]!r} is missing in every row, or the table lacks the "
            "target and its lines end in a delimiter. Give it a header, or remove those delimiters"
        )
    if (renamed := _by_positions(cells, layout, target)) is not None:
        note = "The table has no header, so its columns were taken to be those of the model's table, in their order."
        return renamed._replace(notes=[*cells.notes, note]) if layout.has_header else renamed
    if layout.has_header:
        raise ValueError(
            f"the table needs a header that names the model's inputs, such as {request.anchor!r}; if it has one, set "
            f"{request.switch('header', True)}"
        )
    count = len(layout.names)
    without_target = "" if target is None else f", or {count - 1} without the target"
    raise ValueError(
        f"the model was fitted on {'a matrix' if target is None else 'a file without a header'}, so it needs the same "
        f"{count} columns{without_target}; this table has {cells.frame.shape[1]}"
    )


def read_new_rows(
    table: pd.DataFrame | str | Path,
    request: ReadRequest,
    fields: Sequence[Field],
    target: str | None,
    missing_values: Sequence[str],
) -> Cells:
    """The cells of a data frame or a file, for a model that reads those ``fields``. Notes become warnings."""
    if isinstance(table, pd.DataFrame):
        cells = _with_model_names(cells_of(table), request, target)
    elif isinstance(table, str | os.PathLike):
        cells = _with_model_names(read_table(Path(table).expanduser(), request), request, target)
        if cells.has_header or request.options.header is None:
            cells = _without_heading(cells, fields, missing_values)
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
    """Far is further outside the range of the model's table than that range is wide."""
    if field.span is not None and field.span[0] < field.span[1]:
        low, high = field.span
        if (far := (values < 2 * low - high) | (values > 2 * high - low)).any():
            others = f", like {far.sum() - 1} more rows" if far.sum() > 1 else ""
            _warn(f"{place(cells, far)}, far outside what the model saw{others}; do not trust that prediction")


def _warn_if_thousands(field: Field, cells: pd.Series, values: pd.Series) -> None:
    """pandas reads 1.234 as a fraction, where the model's table meant a thousand."""
    if field.decimal == "," and is_typed(cells) and field.span is not None:
        lost = ~values.between(*field.span) & (1000 * values).between(*field.span) & (values % 1 != 0)
        if lost.any():
            _warn(f"{place(cells, lost)}, whose point may have marked thousands; read the table with thousands='.'")


def _inputs(reader: Reader, field: Field) -> dict[str, pd.Series]:
    cells, option = reader.frame[field.name], reader.request.option
    advice = f"Correct it, or set {option('decimal')} or {option('date_order')}"
    if field.kind in ("text", "words"):
        return {field.name: as_text(cells)}
    if field.kind == "category":
        values, unseen = match_categories(field, cells)
        if unseen.any():
            _warn(f"{place(cells, unseen)}, which the model never saw; it counts as the average")
        return {field.name: values.mask(unseen, "")}
    if field.kind == "date":
        inputs = date_inputs(field, reader.dates(field.name, advice, field.date_order)[0])
    else:
        values, _, unit = reader.numbers(field.name, advice, field)
        if unit not in ("", field.unit) and field.unit:
            raise ValueError(f"column {field.name!r} is in {unit!r}, but the model's was in {field.unit!r}")
        if unit and not field.unit:
            _warn(f"column {field.name!r} is in {unit!r}, but the model's had no unit")
        _warn_if_thousands(field, cells, values)
        inputs = {field.name: values}
    _warn_if_far(field, cells, next(iter(inputs.values())))
    return inputs


def inputs_of(
    cells: Cells,
    request: ReadRequest,
    fields: Sequence[Field],
    missing_values: Sequence[str],
    warns_of_gaps: bool = True,
) -> pd.DataFrame:
    names, problems = Names(cells.frame), Problems()
    found = {field.name: problems.attempt(names.find, field.name, "the model's input", False) for field in fields}
    problems.check()
    cells.check_readable(filter(None, found.values()))
    frame = pd.DataFrame({name: without(cells.frame[own], missing_values) for name, own in found.items()})
    reader = Reader(
        cells._replace(frame=frame), request, lambda: [each.name for each in fields if each.kind == "number"]
    )
    parts = {field.name: problems.attempt(_inputs, reader, field) or {} for field in fields}
    problems.check()
    if gaps := [name for name, inputs in parts.items() if warns_of_gaps and next(iter(inputs.values())).hasnans]:
        _warn(f"missing values count as the average, in {listed(gaps)}")
    return pd.DataFrame({name: values for inputs in parts.values() for name, values in inputs.items()})


def kept_columns(cells: Cells, names: Sequence[str]) -> pd.DataFrame:
    """Columns to show beside the predictions, as text."""
    finder = Names(cells.frame)
    found = [finder.find(name, "--keep") for name in names]
    return pd.DataFrame({name: as_text(cells.frame[name]) for name in found}, index=cells.frame.index)
