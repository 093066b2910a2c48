"""Delimited text: finding its delimiter, and cutting it into cells."""

import csv
import functools
import io
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from torch_noiseinj.data.readers.grids import HEADER_WITHIN, Cells, named_grid
from torch_noiseinj.data.readers.header import Record, Start, filled, find_start, usual_width
from torch_noiseinj.data.readers.limits import check_cells
from torch_noiseinj.data.readers.names import Names
from torch_noiseinj.data.readers.options import ReadRequest
from torch_noiseinj.data.readers.quotes import without_stray_quotes
from torch_noiseinj.data.readers.text_files import measure, open_text

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
_TEXT = "string[pyarrow]"


def _records(head: str, delimiter: str) -> list[Record]:
    if delimiter == " ":  # any run of blanks counts
        head = "\n".join(line.replace("\t", " ").strip() for line in head.split("\n"))
    limit = csv.field_size_limit(max(len(head), csv.field_size_limit()))  # a cell may hold a whole document
    try:
        return list(csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True))
    finally:
        csv.field_size_limit(limit)


def _is_even(records: list[Record]) -> bool:
    """Whether most records have the same number of cells, and more than one."""
    records = [record for record in records if filled(record)]
    width = usual_width(records)
    return width > 1 and sum(len(record) == width for record in records) > 0.7 * len(records)


def _find_delimiter(head: str, request: ReadRequest) -> str:
    """The one that shows the anchor column, and cuts most of the first lines alike."""
    given = _DELIMITERS.get(request.options.delimiter or "", request.options.delimiter)
    if given is not None and len(given) != 1:
        raise ValueError(f"{request.option('delimiter')} must be one character, or one of {', '.join(_DELIMITERS)}")
    if given is not None:
        return given
    layout = request.layout
    if layout is not None and request.anchor in Names([head.partition("\n")[0].strip('"')]):
        return "\t"  # there is a single column, whose texts may well hold commas
    known = layout.delimiter if layout is not None and layout.delimiter else ""
    splits = {delimiter: _records(head, delimiter) for delimiter in known + "\t;|, "}
    # Rows for a model of a file without a header have that file's columns, with or without the target.
    widths = () if layout is None or layout.has_header else (len(layout.names), len(layout.names) - 1)
    is_named = layout.has_header if layout else not request.anchor.isdecimal()  # or else the anchor is a position

    def merit(delimiter: str) -> tuple[bool, ...]:
        records = splits[delimiter]
        shows_anchor = any(len(record) > 1 and request.anchor in Names(record) for record in records)
        # A stray quote joins many lines to one record, so each line is also cut alone.
        is_even = _is_even(records) or _is_even([r for line in head.split("\n") for r in _records(line, delimiter)])
        if delimiter == " " != known:  # words have spaces too
            is_alone = any(request.anchor in Names(record) for record in splits[","])
            return False, False, False, is_even and not is_alone, False
        has_width = usual_width(records) in widths
        return shows_anchor and is_named, has_width and delimiter == known, has_width and is_even, is_even, True

    return max(splits, key=merit)


def _are_row_names(cells: pd.Series, first_row: str, delimiter: str) -> bool:
    """Whether a first column without a name in the header can hold the names of the rows, as R and pandas write them.

    Between commas or semicolons they must be quoted or count the rows, since an extra cell there is more likely a
    delimiter inside a text.
    """
    cells = cells[cells != ""]
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    if not cells.is_unique or (numbers.dropna() % 1).any():
        return False
    counts_rows = numbers.iloc[0] in (0, 1) and (numbers.diff().iloc[1:] == 1).all()
    return delimiter not in ",;" or first_row.startswith('"') or counts_rows


def _header_cells(
    names: Record, has_row_names: Callable[[], bool], last: pd.Series, width: int, notes: list[str]
) -> Record:
    """The names, each above its own column. ``last`` is the last column of the rows below."""
    if len(names) == width + 1 and names[0] == "#":
        return [*names[1:], ""]
    if len(names) != width - 1:
        return names
    if not (last != "").any():  # each row ends in a delimiter
        return [*names, ""]
    if not has_row_names():
        raise csv.Error("its rows have one cell more than its header")
    notes.append(
        "The rows have one cell more than the header, so the first was taken for the row's name, as R writes it."
    )
    return ["", *names]


def _first_short_line(file: TextIO, delimiter: str, above: int, width: int) -> int | None:
    file.seek(0)
    for number, line in enumerate(itertools.islice(file, above, None), above + 1):
        if 0 < line.count(delimiter) < width - 1 and line.replace(delimiter, "").strip():
            return number
    return None


def _parse(file: TextIO, delimiter: str, records: list[Record], start: Start) -> tuple[pd.DataFrame, list[str]]:
    first, width = records[start.above], usual_width(records[start.above :])
    columns = max(width, len(first)) if len(first) == width - 1 or not start.has_header else len(first)
    grid = pd.read_csv(
        file,
        sep=r"\s+" if delimiter == " " else delimiter,
        names=range(columns),
        skiprows=start.above,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    # All cells at once, however many columns there are.
    text = pd.Series(grid.to_numpy().ravel("F"), dtype=_TEXT)
    rows, breaks = len(grid), text.str.count("\n").to_numpy(np.int32).reshape(grid.shape, order="F")
    text = text.str.strip()
    notes: list[str] = []
    if start.has_header:
        file.seek(0)
        first_row = next(itertools.islice(file, start.above + 1, None), "")
        has_row_names = functools.partial(_are_row_names, text.iloc[1:rows], first_row, delimiter)
        names, last = [name.strip() for name in first], text.iloc[len(text) - rows + 1 :]
        text.iloc[::rows] = _header_cells(names, has_row_names, last, width, notes)
    grid = pd.DataFrame({number: text.array[number * rows : (number + 1) * rows] for number in range(columns)})
    above = start.above + sum(cell.count("\n") for record in records[: start.above] for cell in record)
    lengths = 1 + breaks.sum(1)  # a quoted cell can hold line breaks, which move the lines below it
    grid.index = pd.Index(above + 1 + lengths.cumsum() - lengths, name="line")
    if breaks.any():
        first_line = grid.index[lengths.argmax()]
        last_line = first_line + lengths.max() - 1
        notes.append(f"Quoted cells hold line breaks. The longest row spans lines {first_line} to {last_line}.")
    if not breaks.any() and delimiter != " " and (line := _first_short_line(file, delimiter, above + 1, width)):
        notes.append(f"Line {line} has fewer cells than the others, so its last ones count as missing. Check it.")
    return grid, notes


def _without_empty_lines(grid: pd.DataFrame, file: TextIO) -> pd.DataFrame:
    """A line without even a delimiter is no row. But in a single column it is a missing value, unless at the end."""
    file.seek(0)
    is_written = np.array([bool(line.strip(" \n")) for line in file])[grid.index - 1]
    return grid[np.logical_or.accumulate(is_written[::-1])[::-1] if grid.shape[1] == 1 else is_written]


def _head(file: TextIO) -> str:
    head = "".join(itertools.islice(file, HEADER_WITHIN))
    file.seek(0)
    return head


def read_delimited(path: Path, request: ReadRequest) -> Cells:
    delimiter = request.options.delimiter
    try:
        with open_text(path, request.options.encoding) as file:
            size, head = measure(file), _head(file)
            if "\0" in head:
                raise UnicodeError
            delimiter, quote_notes = _find_delimiter(head, request), list[str]()
            check_cells(size.lines - 1, usual_width(_records(head, delimiter)) - request.dropped)
            if size.has_quotes:
                text, quote_notes = without_stray_quotes(file.read(), delimiter, request)
                file = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")
                del text
            records = _records(_head(file), delimiter)
            if not any(map(filled, records)):
                raise ValueError(f"{path.name} is empty")
            start = find_start(records, request)
            grid, notes = _parse(file, delimiter, records, start)
            has_line_breaks = size.has_quotes and any(cells.str.contains("\n").any() for _, cells in grid.items())
            if request.keeps_blank_rows:
                grid = _without_empty_lines(grid, file)
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(
            f"{path.name} does not split evenly at {delimiter!r} ({str(error).split('C error: ')[-1].strip()}). "
            f"Look for an unquoted decimal comma, or such a delimiter in a text, "
            f"or for more than {HEADER_WITHIN} lines above the header, or set {request.option('delimiter')}"
        ) from error
    return named_grid(grid, start.has_header, request, [*quote_notes, *notes])._replace(
        delimiter=delimiter, has_line_breaks=has_line_breaks
    )
