"""Delimited text: finding its delimiter, and cutting it into cells."""

import csv
import gzip
import io
import itertools
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from torch_noiseinj.tables.grids import HEADER_WITHIN, Cells, Request, named_grid
from torch_noiseinj.tables.header import Record, Start, filled, find_start, usual_width
from torch_noiseinj.tables.limits import check_bytes, check_cells
from torch_noiseinj.tables.names import Names

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
_TEXT = "string[pyarrow]"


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


def _records(head: str, delimiter: str) -> list[Record]:
    if delimiter == " ":  # any run of blanks counts
        head = "\n".join(line.replace("\t", " ").strip() for line in head.split("\n"))
    limit = csv.field_size_limit(max(len(head), csv.field_size_limit()))  # a cell may hold a whole document
    try:
        return list(csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True))
    finally:
        csv.field_size_limit(limit)


def _split(head: str, request: Request) -> tuple[str, list[Record]]:
    """The delimiter, and the first records. It is the one that shows the anchor, and cuts most lines alike."""
    given = _DELIMITERS.get(request.options.delimiter or "", request.options.delimiter)
    if given is not None and len(given) != 1:
        raise ValueError(f"{request.option('delimiter')} must be one character, or one of {', '.join(_DELIMITERS)}")
    if given is not None:
        return given, _records(head, given)
    splits = {delimiter: _records(head, delimiter) for delimiter in "\t;|, "}

    def merit(delimiter: str) -> tuple[bool, ...]:
        records = [record for record in splits[delimiter] if filled(record)]
        width = usual_width(records)
        named = any(len(record) > 1 and request.anchor in Names(record) for record in records)
        even = width > 1 and sum(len(record) == width for record in records) > 0.7 * len(records)
        if delimiter == " ":  # words have spaces too
            alone = any(request.anchor in Names(record) for record in splits.get(",", []))
            return False, even and not alone, False
        return named and not request.anchor.isdecimal(), even, True

    delimiter = max(splits, key=merit)
    return delimiter, splits[delimiter]


def _number_lines(grid: pd.DataFrame, first: int, breaks: np.ndarray, notes: list[str]) -> None:
    """A quoted cell can hold line breaks, which move the lines below it."""
    lengths = 1 + breaks.sum(1)
    grid.index = pd.Index(first + lengths.cumsum() - lengths, name="line")
    if breaks.any():
        row = int(breaks.max(1).argmax())
        notes.append(
            f"A cell spans lines {grid.index[row]} to {grid.index[row] + lengths[row] - 1}. If those are rows of their "
            "own, a stray quote has swallowed them: remove it."
        )


def _header_cells(names: Record, first: pd.Series, last: pd.Series, width: int, notes: list[str]) -> Record:
    """The names, each above its own column. ``first`` and ``last`` are the outer columns of the rows below."""
    if len(names) == width + 1 and names[0] == "#":
        return [*names[1:], ""]
    if len(names) != width - 1:
        return names
    if not (last != "").any():  # each row ends in a delimiter
        return [*names, ""]
    if not first[first != ""].is_unique:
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
        outer = text.iloc[1:rows], text.iloc[len(text) - rows + 1 :]
        text.iloc[::rows] = _header_cells([name.strip() for name in first], *outer, width, notes)
    grid = pd.DataFrame({number: text.array[number * rows : (number + 1) * rows] for number in range(columns)})
    above = start.above + sum(cell.count("\n") for record in records[: start.above] for cell in record)
    _number_lines(grid, above + 1, breaks, notes)
    if not breaks.any() and delimiter != " " and (line := _first_short_line(file, delimiter, above + 1, width)):
        notes.append(f"Line {line} has fewer cells than the others, so its last ones count as missing. Check it.")
    return grid, notes


def read_text(path: Path, request: Request) -> Cells:
    delimiter = request.options.delimiter
    try:
        with open_text(path, request.options.encoding) as file:
            head = "".join(itertools.islice(file, HEADER_WITHIN))
            if "\0" in head:
                raise UnicodeError
            delimiter, records = _split(head, request)
            if not any(map(filled, records)):
                raise ValueError(f"{path.name} is empty")
            start = find_start(records, request.anchor, request.options.header)
            file.seek(0)
            check_lines(file, len(records[start.above]) - request.dropped)
            grid, notes = _parse(file, delimiter, records, start)
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(
            f"{path.name} does not split evenly at {delimiter!r} ({str(error).split('C error: ')[-1].strip()}). "
            f"Look for an unquoted decimal comma or a stray quote there, "
            f"or for more than {HEADER_WITHIN} lines above the header, or set {request.option('delimiter')}"
        ) from error
    return named_grid(grid, start.has_header, notes)._replace(semicolons=delimiter == ";")
