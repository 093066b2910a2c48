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

from torch_noiseinj.data.readers.grids import HEADER_WITHIN, Cells, named_grid
from torch_noiseinj.data.readers.header import Record, find_start
from torch_noiseinj.data.readers.limits import check_archive, check_cells
from torch_noiseinj.data.readers.names import Names, listed
from torch_noiseinj.data.readers.options import ReadRequest

Values = dict[int, dict[int, Any]]  # of the cells that are not empty, by their row and their column, counted from 1


class _Uncomputed(str):
    """The address of a formula whose value the file does not hold."""


@contextlib.contextmanager
def _opened(path: Path, *, formulas: bool) -> Iterator[Any]:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # openpyxl warns of styles that it skips
        book = openpyxl.load_workbook(path, read_only=True, data_only=not formulas, keep_links=False)
        with contextlib.closing(book):
            yield book


def _stored_cells(sheet: Any, last_row: int | None = None) -> Iterator[Any]:
    sheet.reset_dimensions()  # the size that a sheet declares counts empty cells with a style, or is simply wrong
    return (cell for row in itertools.islice(sheet.rows, last_row) for cell in row if cell is not EMPTY_CELL)


def _values(sheet: Any, request: ReadRequest, last_row: int | None = None) -> tuple[Values, set[str]]:
    """The sheet's values, and the addresses of the cells that are stored without any. Those may hold formulas."""
    values: Values = {}
    columns, valueless = set(), set()
    for cell in _stored_cells(sheet, last_row):
        if cell.value is None and cell.data_type == "n":
            valueless.add(cell.coordinate)
        elif cell.value not in (None, "") and cell.data_type != "e":  # an error such as #DIV/0! is a missing value
            is_whole = isinstance(cell.value, float) and cell.value.is_integer()
            values.setdefault(cell.row, {})[cell.column] = int(cell.value) if is_whole else cell.value
            columns.add(cell.column)
            check_cells(len(values) - 1, len(columns) - request.dropped)
    return values, valueless


def _head(values: Values) -> list[Record]:
    """The first rows as text, all of one length."""
    rows = [values.get(number, {}) for number in range(1, min(max(values), HEADER_WITHIN) + 1)]
    width = max(max(row, default=0) for row in rows)
    return [[str(row.get(column, "")) for column in range(1, width + 1)] for row in rows]


def _choose_sheet(book: Any, request: ReadRequest) -> Any:
    """The sheet that was asked for, or else the first visible one that shows the anchor, or else that has cells."""
    sheets, asked = book.worksheets, request.options.sheet
    if asked is not None:
        names = [sheet.title for sheet in sheets]
        if asked not in names:
            raise ValueError(f"{request.option('sheet')}: there is no sheet {asked!r}. The sheets are {listed(names)}")
        sheets = [book[asked]]
    heads = {sheet: _head(values) for sheet in sheets if (values := _values(sheet, request, HEADER_WITHIN)[0])}
    if not heads:
        raise ValueError("it is empty")

    def merit(sheet: Any) -> tuple[bool, bool]:
        start = find_start(heads[sheet], request)
        return sheet.sheet_state == "visible", start.has_header and request.anchor in Names(heads[sheet][start.above])

    return max(heads, key=merit)


def _grid(values: Values, first_row: int, request: ReadRequest) -> pd.DataFrame:
    rows = sorted(number for number in values if number >= first_row)
    if request.keeps_blank_rows:
        rows = list(range(first_row, rows[-1] + 1))
    columns = range(1, max(max(values[number], default=0) for number in rows if number in values) + 1)
    check_cells(len(rows) - 1, len(columns) - request.dropped)
    grid = [[values.get(number, {}).get(column, "") for column in columns] for number in rows]
    return pd.DataFrame(grid, pd.Index(rows, name="row"), dtype=object)


def _is_long_duration(cell: Any) -> bool:
    """Depending on its format, a duration above 24 hours comes as a ``timedelta`` or as a date early in 1900."""
    return isinstance(cell, datetime.timedelta) or (isinstance(cell, datetime.datetime) and cell.year == 1900)


def _spelled(cell: object) -> str:
    """Among text, 1.234 could be read as a thousand, which 1.2340 cannot."""
    text = str(cell)
    return f"{text}0" if type(cell) is float and len(text.partition(".")[2]) == 3 else text


def _typed(cells: pd.Series) -> pd.Series:
    """A column of numbers or of durations keeps its type. Any other becomes text."""
    filled = cells[cells != ""]
    if all(type(cell) in (int, float) for cell in filled):
        return pd.to_numeric(cells.mask(cells == ""))
    durations = filled[[_is_long_duration(cell) or isinstance(cell, datetime.time) for cell in filled]]
    if len(durations) > len(filled) / 2 and any(map(_is_long_duration, durations)):
        seconds = durations.map(lambda cell: round(86400 * to_excel(cell), 3))
        if len(durations) == len(filled):
            return pd.to_timedelta(seconds.astype(float).reindex(cells.index), "s")
        cells = cells.mask(cells.index.isin(seconds.index), seconds)  # beside words such as n/a
    return cells.map(_spelled)


def _formula_problems(frame: pd.DataFrame) -> dict[str, str]:
    problems = {}
    for name, column in frame.items():
        if address := next((cell for cell in column if isinstance(cell, _Uncomputed)), None):
            problems[name] = (
                f"column {name!r} has a formula in {address}, but the file does not hold its value. Open the file in a "
                "spreadsheet program and save it again, or leave the column out"
            )
    return problems


def read_spreadsheet(path: Path, request: ReadRequest) -> Cells:
    check_archive(path)
    with _opened(path, formulas=False) as book:
        sheet = _choose_sheet(book, request)
        values, valueless = _values(sheet, request)
        notes = [f"Read the sheet {sheet.title!r} ({request.option('sheet')})."] if len(book.sheetnames) > 1 else []
    start = find_start(_head(values), request)
    if valueless:
        with _opened(path, formulas=True) as book:
            for cell in _stored_cells(book[sheet.title]):
                # A row of nothing but such formulas is a total, or a template that was filled down too far.
                if cell.data_type == "f" and cell.coordinate in valueless and cell.row in values:
                    values[cell.row][cell.column] = _Uncomputed(cell.coordinate)
    cells = named_grid(_grid(values, start.above + 1, request), start.has_header, request, notes)
    frame = pd.DataFrame({name: _typed(column) for name, column in cells.frame.items()})
    return cells._replace(frame=frame, unreadable=_formula_problems(cells.frame))
