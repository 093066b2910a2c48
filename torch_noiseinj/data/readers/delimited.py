"""Delimited text: finding its delimiter, and cutting it into cells.

A ``ReadRequest`` says what is known of the table beforehand. Its ``known_column`` is the name or the position of a
column that the table must have. If the file holds new rows for a fitted model, its ``layout`` describes the table that
the model was fitted on, which is called the model's table.
"""

import csv
import io
import itertools
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd
import pyarrow.csv

from torch_noiseinj.data.readers.grids import HEAD_LINES, Cells, ReadRequest, cells_of_grid
from torch_noiseinj.data.readers.header import TableStart, TextRow, count_filled, find_start, has_name, usual_width
from torch_noiseinj.data.readers.limits import check_cells, count_lines, open_text
from torch_noiseinj.data.readers.quotes import without_stray_quotes

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
_GUESSED_DELIMITERS = "\t;|, "  # of those that fit a file equally well, the first is taken
_EVEN_SHARE = 0.7  # a delimiter splits a file evenly if more than this share of the rows get the same number of cells
_ROW_NAMES_NOTE = (
    "The rows have one cell more than the header, so the first was taken for the row's name, as R writes it."
)


def _split_rows(head: str, delimiter: str) -> list[TextRow]:
    """Cut the text ``head`` into rows of cells by the rules of CSV."""
    if delimiter == " ":  # any run of blanks counts
        head = "\n".join(line.replace("\t", " ").strip() for line in head.split("\n"))
    former_limit = csv.field_size_limit(max(len(head), csv.field_size_limit()))  # a cell may hold a whole document
    try:
        return list(csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True))
    finally:
        csv.field_size_limit(former_limit)


def _is_even(rows: list[TextRow]) -> bool:
    """Return whether most rows have the same number of cells, and more than one."""
    rows = [row for row in rows if count_filled(row)]
    width = usual_width(rows)
    return width > 1 and sum(len(row) == width for row in rows) > _EVEN_SHARE * len(rows)


class _DelimiterScore(NamedTuple):
    """How well a delimiter fits the first lines of a file. Scores compare as tuples, so earlier fields count more."""

    shows_known_column: bool = False  # some cell is the name of the column that the table must have
    matches_model: bool = False  # it is the delimiter of the model's table, and gives as many columns
    gives_model_width: bool = False  # it splits evenly into as many columns as the model's table had
    is_even: bool = False
    is_preferred: bool = False  # false only for a space, unless the model's table had that delimiter


def _score_delimiter(delimiter: str, head: str, request: ReadRequest) -> _DelimiterScore:
    """Score how well ``delimiter`` cuts ``head``, the first lines of a file, into the table that is asked for.

    A delimiter is good if it cuts out the name of the known column, gives as many columns as the model's table had, and
    gives most rows the same number of cells, which is called even.
    """
    layout, known_column = request.layout, request.known_column
    is_model_delimiter = layout is not None and delimiter == layout.delimiter
    rows = _split_rows(head, delimiter)
    # A stray quote joins many lines into one row, so each line is also cut alone.
    is_even = _is_even(rows) or _is_even([row for line in head.split("\n") for row in _split_rows(line, delimiter)])
    if delimiter == " " and not is_model_delimiter:  # texts have spaces too, so this is the last resort
        commas_show_known_column = any(has_name(row, known_column) for row in _split_rows(head, ","))
        return _DelimiterScore(is_even=is_even and not commas_show_known_column)

    is_known_by_name = layout.has_header if layout else not known_column.isdecimal()  # and not by its position
    # If the model's table had no header, new rows must have the same columns, with or without the target.
    model_widths = () if layout is None or layout.has_header else (len(layout.names), len(layout.names) - 1)
    has_model_width = usual_width(rows) in model_widths
    return _DelimiterScore(
        shows_known_column=is_known_by_name and any(len(row) > 1 and has_name(row, known_column) for row in rows),
        matches_model=has_model_width and is_model_delimiter,
        gives_model_width=has_model_width and is_even,
        is_even=is_even,
        is_preferred=True,
    )


def _find_delimiter(head: str, request: ReadRequest) -> str:
    """Return the delimiter that the user set, or else the one that best fits ``head``, the file's first lines."""
    if (setting := request.options.delimiter) is not None:
        delimiter = _DELIMITERS.get(setting, setting)
        if len(delimiter) != 1:
            raise ValueError(f"{request.option('delimiter')} must be one character, or one of {', '.join(_DELIMITERS)}")
        return delimiter
    layout, first_line = request.layout, head.partition("\n")[0]
    if layout is not None and has_name([first_line.strip('"')], request.known_column):
        return "\t"  # the header is a single name, so the file has one column, whose texts may well hold commas
    model_delimiter = layout.delimiter if layout is not None and layout.delimiter else ""
    candidates = dict.fromkeys(model_delimiter + _GUESSED_DELIMITERS)  # each character once; the first wins a tie
    return max(candidates, key=lambda delimiter: _score_delimiter(delimiter, head, request))


def _check_row_names(cells: pd.Series, file: TextIO, start: TableStart, delimiter: str) -> None:
    """Raise an error unless ``cells``, a first column that the header does not name, can be row names as R writes them.

    Row names all differ, and none is a fraction. If the delimiter is a comma or a semicolon, they must also count the
    rows, or be quoted. Otherwise the extra cell more likely comes from a delimiter inside a text.
    """
    file.seek(0)
    lines_below_header = itertools.islice(file, start.rows_above + 1, None)
    are_quoted = next(lines_below_header, "").startswith('"')
    cells = cells[cells != ""]
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    are_names = cells.is_unique and not (numbers.dropna() % 1).any()
    count_the_rows = numbers.iloc[0] in (0, 1) and (numbers.diff().iloc[1:] == 1).all()
    if not are_names or (delimiter in ",;" and not (are_quoted or count_the_rows)):
        raise csv.Error("its rows have one cell more than its header")


def _first_short_line(file: TextIO, delimiter: str, skipped_lines: int, width: int) -> int | None:
    """Return the number of the first line that has some delimiters but fewer than ``width`` cells, if there is one."""
    file.seek(0)
    for number, line in enumerate(itertools.islice(file, skipped_lines, None), skipped_lines + 1):
        if 0 < line.count(delimiter) < width - 1 and line.replace(delimiter, "").strip():
            return number
    return None


def _read_plain_cells(file: TextIO, delimiter: str, skipped_rows: int, columns: int) -> pd.Series | None:
    """Return the cells of a file without quotes in which no row is short, column after column; or else ``None``.

    Arrow reads those without making a Python string of each, which is most of what pandas spends its time on.
    """
    text = file.read()
    file.seek(0)
    if delimiter == " " or not delimiter.isascii() or '"' in text:
        return None
    names = list(map(str, range(columns)))
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(text.split("\n", skipped_rows)[-1].encode()),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.large_string())),
        )
    except pyarrow.ArrowInvalid:
        return None
    cells = pyarrow.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
    return pd.Series(cells, dtype="string[pyarrow]")


def _read_all_cells(file: TextIO, delimiter: str, skipped_rows: int, columns: int) -> tuple[pd.Series, np.ndarray]:
    """Return all cells as one series of trimmed text, column after column, and the line breaks within each row.

    With a single series, each string operation runs once, however many columns there are.
    """
    if (text := _read_plain_cells(file, delimiter, skipped_rows, columns)) is not None:
        return text.str.strip(), np.zeros(len(text) // columns, np.int32)
    grid = pd.read_csv(
        file,
        sep=r"\s+" if delimiter == " " else delimiter,
        names=range(columns),
        skiprows=skipped_rows,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    text = pd.Series(grid.to_numpy().ravel("F"), dtype="string[pyarrow]")
    breaks_per_cell = text.str.count("\n").to_numpy(np.int32).reshape(grid.shape, order="F")
    return text.str.strip(), breaks_per_cell.sum(1)


def _line_numbers(lines_above: int, breaks_per_row: np.ndarray) -> pd.Index:
    """Return the line on which each row starts, from 1. A line break in a quoted cell moves the rows below it."""
    lines_per_row = 1 + breaks_per_row
    return pd.Index(lines_above + 1 + lines_per_row.cumsum() - lines_per_row, name="line")


def _read_grid(file: TextIO, delimiter: str, head: list[TextRow], start: TableStart) -> tuple[pd.DataFrame, list[str]]:
    """Read the file from ``start`` on into a grid of text, indexed by line number. Return it with notes on odd rows.

    A header stays the grid's first row. ``head`` has the file's first rows, which tell how many columns it has. A
    header may have one cell more or fewer than the other rows. It is then shifted or padded, so that each name stands
    above its own column.
    """
    top_row, width = head[start.rows_above], usual_width(head[start.rows_above :])
    header_is_short = len(top_row) == width - 1
    columns = len(top_row) if start.has_header and not header_is_short else max(width, len(top_row))
    text, breaks_per_row = _read_all_cells(file, delimiter, start.rows_above, columns)
    row_count = len(breaks_per_row)  # ``text`` holds column after column, each of so many cells with the header
    notes = []
    if start.has_header:
        names = [name.strip() for name in top_row]
        first_column, last_column = text.iloc[1:row_count], text.iloc[len(text) - row_count + 1 :]  # without names
        if len(names) == width + 1 and names[0] == "#":  # NumPy writes its header as a comment
            names = [*names[1:], ""]
        elif header_is_short and (last_column == "").all():  # each row ends in a delimiter
            names = [*names, ""]
        elif header_is_short:
            _check_row_names(first_column, file, start, delimiter)
            names, notes = ["", *names], [_ROW_NAMES_NOTE]
        text.iloc[::row_count] = names  # the first cell of each column

    grid = pd.DataFrame({index: text.array[index * row_count : (index + 1) * row_count] for index in range(columns)})
    lines_above = start.rows_above + sum(cell.count("\n") for row in head[: start.rows_above] for cell in row)
    grid.index = _line_numbers(lines_above, breaks_per_row)
    if breaks_per_row.any():
        first = grid.index[breaks_per_row.argmax()]
        last = first + breaks_per_row.max()
        notes.append(f"Quoted cells hold line breaks. The longest row spans lines {first} to {last}.")
    elif delimiter != " " and (line := _first_short_line(file, delimiter, lines_above + 1, width)):
        notes.append(f"Line {line} has fewer cells than the others, so its last ones count as missing. Check it.")
    return grid, notes


def _without_empty_lines(grid: pd.DataFrame, file: TextIO) -> pd.DataFrame:
    """Drop the rows of the grid whose line in the file is empty, without even a delimiter.

    In a table of a single column such a line is a missing value, so only those at the end of the file are dropped.
    """
    file.seek(0)
    line_has_text = np.array([bool(line.strip(" \n")) for line in file])
    row_has_text = line_has_text[grid.index - 1]  # the grid's index has the line numbers, from 1
    if grid.shape[1] > 1:
        return grid[row_has_text]
    has_text_here_or_below = np.logical_or.accumulate(row_has_text[::-1])[::-1]
    return grid[has_text_here_or_below]


def _read_head(file: TextIO) -> str:
    """Return the first lines of a file, and rewind it."""
    file.seek(0)
    head = "".join(itertools.islice(file, HEAD_LINES))
    file.seek(0)
    return head


def read_delimited(path: Path, request: ReadRequest) -> Cells:
    """Read a file such as CSV or TSV into named columns of text, finding its delimiter and its header."""
    delimiter = request.options.delimiter
    try:
        with open_text(path, request.options.encoding) as file:
            line_count, head = count_lines(file), _read_head(file)
            if "\0" in head:
                raise UnicodeError  # null characters mean a wrong encoding, which the caller reports
            delimiter = _find_delimiter(head, request)
            check_cells(line_count - 1, usual_width(_split_rows(head, delimiter)) - request.dropped)
            text, quote_notes = file.read(), list[str]()
            if has_quotes := '"' in text:  # the rest is then read from a copy in which stray quotes are escaped
                text, quote_notes = without_stray_quotes(text, delimiter, request)
                file = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")
            del text  # to free its memory
            rows = _split_rows(_read_head(file), delimiter)
            if not any(map(count_filled, rows)):
                raise ValueError(f"{path.name} is empty")
            start = find_start(rows, request)
            grid, notes = _read_grid(file, delimiter, rows, start)
            has_line_breaks = has_quotes and any(cells.str.contains("\n").any() for _, cells in grid.items())
            if request.keeps_blank_rows:
                grid = _without_empty_lines(grid, file)
    except (pd.errors.ParserError, csv.Error) as error:
        cause = str(error).split("C error: ")[-1].strip()
        raise ValueError(
            f"{path.name} does not split evenly at {delimiter!r} ({cause}). "
            "Look for an unquoted decimal comma or an unquoted text that holds the delimiter, "
            f"or for more than {HEAD_LINES} lines above the header, or set {request.option('delimiter')}"
        ) from error
    cells = cells_of_grid(grid, start.has_header, request, [*quote_notes, *notes])
    return cells._replace(delimiter=delimiter, has_line_breaks=has_line_breaks)
