"""Files that are a grid of cells with the names somewhere among them: delimited text, and spreadsheets."""

import csv
import gzip
import io
import itertools
import warnings
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

from torch_noiseinj.tables.header import Record, Start, filled, find_start, usual_width, widest_naming
from torch_noiseinj.tables.limits import check_archive, check_bytes, check_cells
from torch_noiseinj.tables.names import Names, by_position, listed
from torch_noiseinj.tables.options import FileOptions

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
_HEADER_WITHIN = 50  # lines
_MANY_LINES = 3
_TEXT = "string[pyarrow]"


class Request(NamedTuple):
    """What a caller wants of a file."""

    options: FileOptions
    anchor: str  # a column that the table has: its name, or its position from 1
    prefix: str  # how the caller's options start: "data." or "--"
    literal: bool = False  # rules 1
    dropped: int = 0  # columns that do not count towards the limit

    def option(self, name: str) -> str:
        return self.prefix + (name.replace("_", "-") if self.prefix == "--" else name)


class Cells(NamedTuple):
    """Named columns of cells. The index holds the line or row numbers, for messages."""

    frame: pd.DataFrame
    notes: list[str]
    has_header: bool = True
    blank_rows: int = 0  # left out, between the header and the last row
    semicolons: bool = False  # they separate cells where the comma marks decimals


def open_text(path: Path, encoding: str) -> TextIO:
    return gzip.open(path, "rt", encoding=encoding) if path.suffix.lower() == ".gz" else open(path, encoding=encoding)


def check_lines(file: TextIO, columns: int) -> None:
    """Refuse a long file as soon as that shows, and go back to its start."""
    rows = size = 0
    while lines := file.readlines(2**20):
        rows, size = rows + len(lines) - lines.count("\n"), size + sum(map(len, lines))
        check_cells(rows - 1, columns)
        check_bytes(size, "unpacked, the file")
    file.seek(0)


def _start(records: list[Record], request: Request) -> Start:
    old = widest_naming(records, request.anchor) if request.literal else None
    return old or find_start(records, request.anchor, request.options.header)


def _split(head: str, request: Request) -> tuple[str, list[Record]]:
    """The delimiter, and the first records. It is the one that shows the anchor, and cuts most lines alike."""
    given = _DELIMITERS.get(request.options.delimiter or "", request.options.delimiter)
    if given is not None and len(given) != 1:
        raise ValueError(f"{request.option('delimiter')} must be one character, or one of {', '.join(_DELIMITERS)}")
    splits = {
        delimiter: list(csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True))
        for delimiter in given or "\t;|, "
    }

    def merit(delimiter: str) -> tuple[bool, ...]:
        records = [record for record in splits[delimiter] if filled(record)]
        width = usual_width(records)
        named = any(len(record) > 1 and request.anchor in Names(record) for record in records)
        even = width > 1 and sum(len(record) == width for record in records) > 0.7 * len(records)
        if delimiter == " ":  # words have spaces too
            alone = any(request.anchor in Names(record) for record in splits[","])
            return False, even and not alone, False
        return named and not request.anchor.isdecimal(), even, True

    delimiter = max(splits, key=merit)
    return delimiter, splits[delimiter]


def _table(grid: pd.DataFrame, has_header: bool, notes: list[str]) -> Cells:
    """Name the columns, and leave out the rows and columns that are wholly empty."""
    used = (grid != "").to_numpy(bool)
    if not has_header:
        grid = grid.set_axis([by_position(number + 1) for number in range(grid.shape[1])], axis=1)
        grid = grid.iloc[used.any(1), : used.any(0).nonzero()[0][-1] + 1]
        return Cells(grid, notes, False, int(np.ptp(used.any(1).nonzero()[0])) + 1 - len(grid))
    grid = grid.iloc[used.any(1), used.any(0)]
    rows = grid.iloc[1:].set_axis(grid.iloc[0].tolist(), axis=1)
    return Cells(rows, notes, True, int(used.any(1).nonzero()[0][-1]) - len(rows))


def _number_lines(grid: pd.DataFrame, first: int, breaks: np.ndarray, notes: list[str]) -> None:
    """A quoted cell can hold line breaks, which move the lines below it."""
    lengths = 1 + breaks.sum(1)
    grid.index = pd.Index(first + lengths.cumsum() - lengths, name="line")
    if breaks.max() + 1 >= _MANY_LINES:
        row = int(breaks.max(1).argmax())
        notes.append(
            f"A cell spans lines {grid.index[row]} to {grid.index[row] + lengths[row] - 1}. If those are rows of their "
            "own, a stray quote has swallowed them: remove it."
        )


def _parse(file: TextIO, delimiter: str, records: list[Record], start: Start) -> tuple[pd.DataFrame, list[str]]:
    first, width = records[start.above], usual_width(records[start.above :])
    shifted = start.has_header and len(first) == width - 1  # R leaves the column of row names without a cell
    grid = pd.read_csv(
        file,
        sep=delimiter,
        names=range(max(width, len(first)) if shifted or not start.has_header else len(first)),
        skiprows=start.above,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    # All cells at once, however many columns there are.
    text = pd.Series(grid.to_numpy().ravel("F"), dtype=_TEXT)
    rows, breaks = len(grid), text.str.count("\n").to_numpy(np.int32).reshape(grid.shape, order="F")
    cells = text.str.strip().array
    if shifted and (cells[len(cells) - rows + 1 :] != "").any():
        cells[::rows] = np.roll(cells[::rows].to_numpy(), 1)
    grid = pd.DataFrame({number: cells[number * rows : (number + 1) * rows] for number in range(grid.shape[1])})
    notes: list[str] = []
    above = start.above + sum(cell.count("\n") for record in records[: start.above] for cell in record)
    _number_lines(grid, above + 1, breaks, notes)
    return grid, notes


def read_text(path: Path, request: Request) -> Cells:
    delimiter = request.options.delimiter
    try:
        with open_text(path, request.options.encoding) as file:
            head = "".join(itertools.islice(file, _HEADER_WITHIN))
            if "\0" in head:
                raise UnicodeError
            delimiter, records = _split(head, request)
            if not any(map(filled, records)):
                raise ValueError(f"{path.name} is empty")
            start = _start(records, request)
            file.seek(0)
            check_lines(file, len(records[start.above]) - request.dropped)
            grid, notes = _parse(file, delimiter, records, start)
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(
            f"{path.name} does not split evenly at {delimiter!r} ({str(error).split('C error: ')[-1].strip()}). "
            f"Look for an unquoted decimal comma or a stray quote there, or set {request.option('delimiter')}"
        ) from error
    return _table(grid, start.has_header, notes)._replace(semicolons=delimiter == ";")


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
            pd.read_excel(book, name, header=None, dtype=str, na_filter=False, nrows=_HEADER_WITHIN).to_numpy().tolist()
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


def _typed(cells: pd.Series) -> pd.Series:
    """A spreadsheet's numbers need no decimal mark, so they do not go through text."""
    if all(cell == "" or type(cell) in (int, float) for cell in cells):
        return pd.to_numeric(cells.mask(cells == ""))
    return cells.map(str)


def read_spreadsheet(path: Path, request: Request) -> Cells:
    check_archive(path)
    quiet = warnings.catch_warnings(action="ignore", category=UserWarning)  # openpyxl on styles that it skips
    with quiet, pd.ExcelFile(path, engine="openpyxl") as book:
        name, head = _choose_sheet(book, request)
        grid = pd.read_excel(book, name, header=None, dtype=object, na_filter=False).fillna("")
        several = len(book.sheet_names) > 1
    start = find_start([[str(cell) for cell in record] for record in head], request.anchor, request.options.header)
    grid = grid.set_axis(pd.RangeIndex(1, len(grid) + 1, name="row")).iloc[start.above :]
    cells = _table(grid, start.has_header, [f"Read the sheet {name!r} ({request.option('sheet')})."] if several else [])
    columns = [_typed(cells.frame.iloc[:, number]) for number in range(cells.frame.shape[1])]
    return cells._replace(frame=pd.concat(columns, axis=1))
