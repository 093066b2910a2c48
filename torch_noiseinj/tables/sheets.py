"""Spreadsheets in the xlsx format."""

import warnings
from pathlib import Path

import pandas as pd

from torch_noiseinj.tables.grids import HEADER_WITHIN, Cells, Request, named_grid
from torch_noiseinj.tables.header import Record, filled, find_start
from torch_noiseinj.tables.limits import check_archive, check_cells
from torch_noiseinj.tables.names import Names, listed


def _choose_sheet(book: pd.ExcelFile, request: Request) -> tuple[str, list[Record]]:
    """The sheet that was asked for, or else the first that shows the anchor, or else the first with cells."""
    names, asked = list(map(str, book.sheet_names)), request.options.sheet
    if asked is not None and asked not in names:
        raise ValueError(f"{request.option('sheet')}: there is no sheet {asked!r}. The sheets are {listed(names)}")
    heads = {}
    for name in names if asked is None else [asked]:
        sheet = book.book[name]
        size = sheet.max_row or 0, (sheet.max_column or 0) - request.dropped  # pandas clears these as it reads
        head = (
            pd.read_excel(book, name, header=None, dtype=str, na_filter=False, nrows=HEADER_WITHIN).to_numpy().tolist()
        )
        if any(map(filled, head)):
            heads[name] = head, size
    if not heads:
        raise ValueError("it is empty")

    def shows_anchor(name: str) -> bool:
        start = find_start(heads[name][0], request.anchor, request.options.header)
        return start.has_header and request.anchor in Names(heads[name][0][start.above])

    name = max(heads, key=shows_anchor)
    check_cells(*heads[name][1])
    return name, heads[name][0]


def _spelled(cell: object) -> str:
    """Among text, 1.234 could be read as a thousand, which 1.2340 cannot."""
    text = str(cell)
    return f"{text}0" if type(cell) is float and len(text.partition(".")[2]) == 3 else text


def _typed(cells: pd.Series) -> pd.Series:
    """A spreadsheet's numbers need no decimal mark, so they do not go through text."""
    if all(cell == "" or type(cell) in (int, float) for cell in cells):
        return pd.to_numeric(cells.mask(cells == ""))
    return cells.map(_spelled)


def read_spreadsheet(path: Path, request: Request) -> Cells:
    check_archive(path)
    quiet = warnings.catch_warnings(action="ignore", category=UserWarning)  # openpyxl on styles that it skips
    with quiet, pd.ExcelFile(path, engine="openpyxl") as book:
        name, head = _choose_sheet(book, request)
        grid = pd.read_excel(book, name, header=None, dtype=object, na_filter=False).fillna("")
        several = len(book.sheet_names) > 1
    start = find_start([[str(cell) for cell in record] for record in head], request.anchor, request.options.header)
    grid = grid.set_axis(pd.RangeIndex(1, len(grid) + 1, name="row")).iloc[start.above :]
    cells = named_grid(
        grid, start.has_header, [f"Read the sheet {name!r} ({request.option('sheet')})."] if several else []
    )
    columns = [_typed(cells.frame.iloc[:, number]) for number in range(cells.frame.shape[1])]
    return cells._replace(frame=pd.concat(columns, axis=1))
