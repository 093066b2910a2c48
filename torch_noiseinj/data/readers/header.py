"""Telling a file's rows of samples from the rest: the titles, header and units above them, and the totals below.

A *unit* is one of measurement here, such as "kg". The *width* of a row is its number of cells, and a cell is *filled*
if it is not blank.
"""

import collections
import itertools
import re
import statistics
from typing import NamedTuple

import pandas as pd

from torch_noiseinj.data.readers.cells import MISSING_NUMBERS
from torch_noiseinj.data.readers.grids import Cells, ReadRequest
from torch_noiseinj.data.readers.names import ColumnFinder, as_position

TextRow = list[str]  # the cells of one row, as text

_NUMERIC = re.compile(r"[-+−(\s$€£¥₹]*[.,]?\d[-\d.,:/'’\s]*(?:[eE][-+]?\d+)?[\s%$€£)]*")  # amounts and dates


_SAMPLED_CELLS = 20  # how many cells of a column are looked at to tell what it holds
_SUMMARY_LABEL = re.compile(r"(?i)(?:(?:grand )?totals?|sum|average|mean)(?: ?[:(].*)?")
_MAX_FOOTER_ROWS = 10
_SAMPLED_COLUMNS = 200  # how many columns are looked at
_LABEL_COLUMNS = 3  # a label such as "Total" is sought in this many first columns


class TableStart(NamedTuple):
    """Where a table begins in its file, and whether its first row holds the names of the columns."""

    rows_above: int  # the number of titles, notes and blank rows to skip
    has_header: bool


def count_filled(row: TextRow) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in row)


def usual_width(rows: list[TextRow]) -> int:
    """Return the most common number of cells among the rows that are not blank; in a tie, the largest."""
    return max(statistics.multimode([len(row) for row in rows if count_filled(row)]), default=0)


def is_number(cell: str) -> bool:
    """Return whether a cell looks like a number, an amount of money, or a date or time in digits."""
    return bool(_NUMERIC.fullmatch(cell))


class _Comparison(NamedTuple):
    """How many cells of a row relate in each way to the column below them."""

    numbers: int = 0
    repeated_words: int = 0  # words that occur again in their column
    words_above_numbers: int = 0
    new_words: int = 0  # words that do not occur again, although their column has few distinct values


def _compare_with_columns(row: TextRow, rows_below: list[TextRow]) -> _Comparison:
    """Count the cells of a row by how they relate to the columns below them. Missing values are not counted."""
    counts = collections.Counter[str]()
    columns_below = itertools.zip_longest(*rows_below, fillvalue="")
    for cell, column in zip(row, columns_below, strict=False):
        cell, column = cell.strip(), tuple(entry.strip() for entry in column)
        values = [entry for entry in column[:_SAMPLED_CELLS] if entry.lower() not in MISSING_NUMBERS]
        if cell.lower() in MISSING_NUMBERS or not values:
            continue
        if is_number(cell):
            counts["numbers"] += 1
        elif cell in column:
            counts["repeated_words"] += 1
        elif sum(map(is_number, values)) > len(values) / 2:
            counts["words_above_numbers"] += 1
        elif len(set(values)) <= len(values) / 2:  # in a column of names or of free text, every word is new
            counts["new_words"] += 1
    return _Comparison(**counts)


def _looks_like_data(row: TextRow, rows_below: list[TextRow]) -> bool:
    """Return whether a row is a sample like those below it, rather than a header.

    A number speaks for a sample, and a word above a column of numbers speaks for a header. If the row has neither, its
    other words decide: a word that occurs again in its column speaks for a sample, and a new word for a header.
    """
    counts = _compare_with_columns(row, rows_below)
    if counts.numbers or counts.words_above_numbers:
        return counts.numbers > counts.words_above_numbers
    return counts.repeated_words > counts.new_words


def _is_second_header(row: TextRow, rows_below: list[TextRow]) -> bool:
    """Return whether a row holds units or further names: it has words above columns of numbers, and no numbers.

    A single such word is enough only if the row holds nothing else, and has at least three cells.
    """
    counts = _compare_with_columns(row, rows_below)
    if counts == _Comparison(words_above_numbers=1):
        return len(row) > 2
    return counts.words_above_numbers > 1 and not counts.numbers


def is_numbered_header(row: TextRow, rows_below: list[TextRow]) -> bool:
    """Return whether a row is the header 0, 1, 2, ... that pandas writes for columns without names."""
    cells = [cell.strip() for cell in row if cell.strip()]
    return len(cells) > 2 and cells == [str(number) for number in range(len(cells))] and row not in rows_below


def has_name(row: TextRow, name: str) -> bool:
    """Return whether one of the row's cells is that column name, whatever its case and spacing."""
    return name in ColumnFinder(row)


def _is_note(row: TextRow) -> bool:
    """Return whether a row of three or more cells has text in its first cell only, as a title or a footnote does."""
    return len(row) > 2 and count_filled(row) == 1 and bool(row[0]) and not is_number(row[0])


def _start_from_layout(rows: list[TextRow], request: ReadRequest) -> TableStart | None:
    """Find the start of new rows for a fitted model, from the ``request.layout`` of the table that it was fitted on.

    If that table had a header, the start is the first row that names all the columns which the model needs. If it had
    none, the start is the first row of full width that is no note. Return ``None`` if there is no layout, or if it does
    not settle the question, so that the start must be guessed. ``request.options.header`` is the user's setting, or
    ``None``.
    """
    if request.layout is None or request.options.header is False:
        return None
    if request.layout.has_header:
        for position, row in enumerate(rows):
            names = ColumnFinder(row)
            if all(name in names for name in request.needed):
                return TableStart(position, has_header=True)
        # A guess compares a row with those below it. A lone row has none, and is taken for a sample.
        is_lone_row = len(rows) == 1 and not request.options.header
        return TableStart(0, has_header=False) if is_lone_row else None
    width = max(usual_width(rows), 1)
    full_rows = (position for position, row in enumerate(rows) if len(row) >= width and not _is_note(row))
    return TableStart(next(full_rows, 0), has_header=bool(request.options.header))


class _FirstRows:
    """The first rows of a file, with the questions that locate its header. Positions count from 0."""

    def __init__(self, rows: list[TextRow]) -> None:
        """Measure the usual row: its ``width`` in cells, and how many of those are ``usually_filled``."""
        self.rows = rows
        self.width = usual_width(rows)
        self.nonblank = [position for position, row in enumerate(rows) if count_filled(row)]
        self.usually_filled = statistics.median_high(count_filled(rows[position]) for position in self.nonblank)
        # The positions of the rows that may be the header or samples, unlike titles and notes.
        self.table_rows = [position for position in self.nonblank if self._is_wide(rows[position])] or self.nonblank

    def _is_wide(self, row: TextRow) -> bool:
        """Return whether a row has about the usual number of cells, and fills at least half as many as is usual.

        It must also fill two cells, unless the usual row fills only one.
        """
        least_filled = max(self.usually_filled / 2, min(self.usually_filled, 2))
        return count_filled(row) >= least_filled and len(row) >= self.width - 1

    def _below(self, position: int) -> list[TextRow]:
        return [self.rows[later] for later in self.table_rows if later > position]

    def first_sample(self) -> int:
        """Return the position of the first row that looks like data, or the number of rows if none does."""
        for position in self.table_rows:
            row, rows_below = self.rows[position], self._below(position)
            if _looks_like_data(row, rows_below) and not is_numbered_header(row, rows_below):
                return position
        return len(self.rows)

    def header_with_name(self, name: str, before: int) -> int | None:
        """Return the position of a header that has the column ``name`` and lies above ``before``, if there is one.

        A title may hold that name too, so this takes the first such row that is about as full as the fullest.
        """
        filled_counts = {
            position: count_filled(self.rows[position])
            for position in self.nonblank
            if position < before and has_name(self.rows[position], name)
        }
        if not filled_counts:
            return None
        most = max(filled_counts.values())
        enough = most - 1 if most > 2 else most  # a row of one filled cell, such as a title, never ties with a fuller
        return next(position for position, count in filled_counts.items() if count >= enough)

    def is_header_despite_numbers(self, position: int, name: str) -> bool:
        """Return whether a row that looks like data is a header all the same, such as one whose names are years.

        The row is a header if one of its cells is the column name ``name``, and that text does not recur below that
        cell. A ``name`` that could be a column's position, such as "3", proves nothing.
        """
        row = self.rows[position] if position < len(self.rows) else []
        if not has_name(row, name) or as_position(name, self.width):
            return False
        column = next(index for index, cell in enumerate(row) if has_name([cell], name))
        return not any(later[column : column + 1] == [row[column]] for later in self._below(position))

    def fullest_row(self, before: int) -> int | None:
        """Return the position of the fullest row of the table above ``before``, or ``None`` if it has none there.

        Rows that fill at most one cell fewer than is usual count as equally full, and the first of them is taken.
        """
        return max(
            (position for position in self.table_rows if position < before),
            key=lambda position: min(count_filled(self.rows[position]), self.usually_filled - 1),
            default=None,
        )

    def start_without_header(self, first_sample: int, keeps_blank_rows: bool) -> TableStart:
        """Start a table without a header at ``first_sample``, or earlier if samples with gaps stand right above it.

        The start moves up over each row of full width that looks like data, or that is blank and is to be kept.
        """
        start = first_sample
        while start > 0 and len(row_above := self.rows[start - 1]) >= self.width:
            is_kept_blank = keeps_blank_rows and not count_filled(row_above)
            if not (is_kept_blank or _looks_like_data(row_above, self._below(start - 1))):
                break
            start -= 1
        return TableStart(start, has_header=False)


def find_start(rows: list[TextRow], request: ReadRequest) -> TableStart:
    """Find the row at which the table starts among the first ``rows`` of a file, and whether that row is a header.

    Titles and notes may stand above the header, but data never does. So the header is sought above the first row that
    looks like data. A row is preferred if it names ``request.known_column``, a column that the table must have, such as
    the target. ``request.options.header`` is the user's setting, or ``None``.
    """
    if start := _start_from_layout(rows, request):
        return start
    head = _FirstRows(rows)
    if request.options.header is False:
        return head.start_without_header(head.table_rows[0], request.keeps_blank_rows)
    first_sample = head.first_sample()
    if (header := head.header_with_name(request.known_column, before=first_sample)) is not None:
        return TableStart(header, has_header=True)
    if head.is_header_despite_numbers(first_sample, request.known_column):
        return TableStart(first_sample, has_header=True)
    if (header := head.fullest_row(before=first_sample)) is not None:
        return TableStart(header, has_header=True)
    if request.options.header:
        return TableStart(first_sample, has_header=True)
    return head.start_without_header(first_sample, request.keeps_blank_rows)


def _text_rows(frame: pd.DataFrame) -> list[TextRow]:
    """Return the rows of the frame's first columns as lists of text, with "" for a missing value."""
    rows = frame.iloc[:, :_SAMPLED_COLUMNS].to_numpy(object)
    return [["" if pd.isna(cell) else str(cell) for cell in row] for row in rows]


def _ends_in_footer(frame: pd.DataFrame) -> bool:
    """Return whether the last row is a note, or has a label such as "Total" that no other row has in that column."""
    (row,) = _text_rows(frame.iloc[-1:])
    if _is_note(row):
        return True
    label_columns = [column for column, cell in enumerate(row[:_LABEL_COLUMNS]) if _SUMMARY_LABEL.fullmatch(cell)]
    return any((frame.iloc[:, column] == row[column]).sum() == 1 for column in label_columns)


def _without_row_of_units(cells: Cells) -> Cells:
    """Drop a first row that has words above columns of numbers, such as their units, and add a note."""
    frame = cells.frame
    rows = _text_rows(frame.iloc[: _SAMPLED_CELLS + 1])
    if len(rows) < 2 or not _is_second_header(rows[0], rows[1:]):
        return cells
    note = f"Left out {frame.index.name} {frame.index[0]}, which has words above the numbers, like units or more names."
    return cells._replace(frame=frame.iloc[1:], notes=[*cells.notes, note])


def without_margins(cells: Cells) -> Cells:
    """Drop a row of units at the top of a table, and totals and notes at its bottom. Add a note on each."""
    cells = _without_row_of_units(cells)
    frame, notes, line_or_row = cells.frame, list(cells.notes), cells.frame.index.name
    for _ in range(_MAX_FOOTER_ROWS):
        if frame.empty or not _ends_in_footer(frame):
            break
        notes.append(f"Left out {line_or_row} {frame.index[-1]}, a total or a note.")
        frame = frame.iloc[:-1]
    return cells._replace(frame=frame, notes=notes)
