"""Spreadsheets in the xlsx format."""

import contextlib
import datetime
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl
import pandas as pd
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.datetime import to_excel

from torch_noiseinj.data.readers.grids import HEAD_LINES, Cells, ReadRequest, cells_of_grid
from torch_noiseinj.data.readers.header import TextRow, find_start, has_name
from torch_noiseinj.data.readers.limits import check_archive, check_cells
from torch_noiseinj.data.readers.names import listed

SheetValues = dict[int, dict[int, Any]]  # the cells that are not empty, by their row and their column, counted from 1
_SECONDS_PER_DAY = 86400  # a spreadsheet counts time in days


class _UncomputedFormula(str):
    """The address of a formula whose value the file does not hold."""


@contextlib.contextmanager
def _open_workbook(path: Path, *, formulas: bool) -> Iterator[Any]:
    """Open a workbook for reading. A cell with a formula gives the formula if ``formulas``, and else its value."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # openpyxl warns of styles that it skips
        book = openpyxl.load_workbook(path, read_only=True, data_only=not formulas, keep_links=False)
        with contextlib.closing(book):
            yield book


def _stored_cells(sheet: Any, last_row: int | None = None) -> Iterator[Any]:
    """Iterate over the cells that the file stores for a sheet, up to ``last_row``."""
    sheet.reset_dimensions()  # the size that a sheet declares counts empty cells with a style, or is simply wrong
    return (cell for row in itertools.islice(sheet.rows, last_row) for cell in row if cell is not EMPTY_CELL)


def _read_values(sheet: Any, request: ReadRequest, last_row: int | None = None) -> tuple[SheetValues, set[str]]:
    """Return a sheet's values, and the addresses of the cells stored without a value, which may hold formulas."""
    values: SheetValues = {}
    columns, valueless = set(), set()
    for cell in _stored_cells(sheet, last_row):
        if cell.value is None and cell.data_type == "n":  # openpyxl's default type, "number"
            valueless.add(cell.coordinate)
        elif cell.value not in (None, "") and cell.data_type != "e":  # an error such as #DIV/0! is a missing value
            is_whole = isinstance(cell.value, float) and cell.value.is_integer()
            values.setdefault(cell.row, {})[cell.column] = int(cell.value) if is_whole else cell.value
            columns.add(cell.column)
            check_cells(rows=len(values) - 1, columns=len(columns) - request.dropped)  # stops a huge sheet early
    return values, valueless


def _first_rows(values: SheetValues) -> list[TextRow]:
    """Return the rows of a sheet in which the header is sought, as text and all of one length."""
    rows = [values.get(number, {}) for number in range(1, min(max(values), HEAD_LINES) + 1)]
    width = max(max(row, default=0) for row in rows)
    return [[str(row.get(column, "")) for column in range(1, width + 1)] for row in rows]


def _choose_sheet(book: Any, request: ReadRequest) -> Any:
    """Return the sheet that the user named, or else the best one that has cells.

    New rows for a fitted model are read from the sheet with the same name as in training, if the file has one.
    Otherwise visible sheets are preferred. Among those, the first is taken whose header names ``request.known_column``,
    a column that the table must have.
    """
    sheets, sheet_name = book.worksheets, request.options.sheet
    if sheet_name is None and request.layout is not None and request.layout.sheet in book.sheetnames:
        sheet_name = request.layout.sheet
    if sheet_name is not None:
        if sheet_name not in (names := [sheet.title for sheet in sheets]):
            option = request.option("sheet")
            raise ValueError(f"{option}: there is no sheet {sheet_name!r}. The sheets are {listed(names)}")
        sheets = [book[sheet_name]]
    first_values = {sheet: _read_values(sheet, request, last_row=HEAD_LINES)[0] for sheet in sheets}
    heads = {sheet: _first_rows(values) for sheet, values in first_values.items() if values}
    if not heads:
        raise ValueError("it is empty")

    def preference(sheet: Any) -> tuple[bool, bool]:
        start = find_start(heads[sheet], request)
        has_known_column = start.has_header and has_name(heads[sheet][start.rows_above], request.known_column)
        return sheet.sheet_state == "visible", has_known_column

    return max(heads, key=preference)


def _grid(values: SheetValues, first_row: int, request: ReadRequest) -> pd.DataFrame:
    """Arrange a sheet's values from ``first_row`` on as a frame that is indexed by row number, with "" for gaps."""
    rows = sorted(number for number in values if number >= first_row)
    if request.keeps_blank_rows:
        rows = list(range(first_row, rows[-1] + 1))
    last_column = max(max(values[number], default=0) for number in rows if number in values)
    columns = range(1, last_column + 1)
    check_cells(len(rows) - 1, len(columns) - request.dropped)
    grid = [[values.get(number, {}).get(column, "") for column in columns] for number in rows]
    return pd.DataFrame(grid, pd.Index(rows, name="row"), dtype=object)


def _is_long_duration(cell: Any) -> bool:
    """Return whether a cell is a duration that may exceed 24 hours.

    Depending on the cell's format, openpyxl gives that as a ``timedelta`` or as a date in 1900.
    """
    return isinstance(cell, datetime.timedelta) or (isinstance(cell, datetime.datetime) and cell.year == 1900)


def _cell_text(cell: object) -> str:
    """Return a cell as text. A float with three decimals gets a fourth, so that 1.234 is not read as 1234."""
    text = str(cell)
    return f"{text}0" if type(cell) is float and len(text.partition(".")[2]) == 3 else text


def _with_column_type(cells: pd.Series) -> pd.Series:
    """Return a column as numbers or as durations if all its filled cells are such, and otherwise as text.

    openpyxl may give a duration under 24 hours as a time of day. So times of day count as durations if the column also
    has a long duration. If most cells are durations and the others are words, the durations are written as seconds.
    """
    filled = cells[cells != ""]
    if all(type(cell) in (int, float) for cell in filled):
        return pd.to_numeric(cells.mask(cells == ""))
    durations = filled[[_is_long_duration(cell) or isinstance(cell, datetime.time) for cell in filled]]
    if len(durations) > len(filled) / 2 and any(map(_is_long_duration, durations)):
        seconds = durations.map(lambda cell: round(_SECONDS_PER_DAY * to_excel(cell), 3))
        if len(durations) == len(filled):
            return pd.to_timedelta(seconds.astype(float).reindex(cells.index), "s")
        cells = cells.mask(cells.index.isin(seconds.index), seconds)  # beside words such as n/a
    return cells.map(_cell_text)


def _formula_problems(frame: pd.DataFrame) -> dict[str, str]:
    """Return an error message for each column that has a formula whose value the file does not hold."""
    problems = {}
    for name, column in frame.items():
        if address := next((cell for cell in column if isinstance(cell, _UncomputedFormula)), None):
            problems[name] = (
                f"column {name!r} has a formula in {address}, but the file does not hold its value. Open the file in a "
                "spreadsheet program and save it again, or leave the column out"
            )
    return problems


def _mark_uncomputed_formulas(path: Path, sheet_title: str, values: SheetValues, valueless: set[str]) -> None:
    """Put a marker into ``values`` for each of the cells at the addresses ``valueless`` that holds a formula."""
    with _open_workbook(path, formulas=True) as book:
        for cell in _stored_cells(book[sheet_title]):
            # A row of nothing but such formulas is skipped: it is a total, or a template filled down too far.
            if cell.data_type == "f" and cell.coordinate in valueless and cell.row in values:
                values[cell.row][cell.column] = _UncomputedFormula(cell.coordinate)


def read_spreadsheet(path: Path, request: ReadRequest) -> Cells:
    """Read one sheet of an xlsx file into named columns. One with an uncomputed formula is marked as unreadable."""
    check_archive(path)
    with _open_workbook(path, formulas=False) as book:
        sheet = _choose_sheet(book, request)
        values, valueless = _read_values(sheet, request)
        notes = [f"Read the sheet {sheet.title!r} ({request.option('sheet')})."] if len(book.sheetnames) > 1 else []
    start = find_start(_first_rows(values), request)
    if valueless:
        _mark_uncomputed_formulas(path, sheet.title, values, valueless)
    cells = cells_of_grid(_grid(values, start.rows_above + 1, request), start.has_header, request, notes)
    frame = pd.DataFrame({name: _with_column_type(column) for name, column in cells.frame.items()})
    return cells._replace(frame=frame, unreadable=_formula_problems(cells.frame))
