"""Rows at the top and the bottom of a table that are no samples: units, totals and notes."""

import re

import pandas as pd

from torch_noiseinj.data.readers.grids import Cells
from torch_noiseinj.data.readers.header import TextRow, is_note, is_second_header

_SUMMARY_LABEL = re.compile(r"(?i)(?:(?:grand )?totals?|sum|average|mean)(?: ?[:(].*)?")
_MAX_FOOTER_ROWS = 10
_SAMPLED_ROWS = 20  # how many rows are looked at to tell what a column holds
_SAMPLED_COLUMNS = 200  # how many columns are looked at
_LABEL_COLUMNS = 3  # a label such as "Total" is sought in this many first columns


def _text_rows(frame: pd.DataFrame) -> list[TextRow]:
    """Return the rows of the frame's first columns as lists of text, with "" for a missing value."""
    rows = frame.iloc[:, :_SAMPLED_COLUMNS].to_numpy(object)
    return [["" if pd.isna(cell) else str(cell) for cell in row] for row in rows]


def _ends_in_footer(frame: pd.DataFrame) -> bool:
    """Return whether the last row is a note, or has a label such as "Total" that no other row has in that column."""
    (row,) = _text_rows(frame.iloc[-1:])
    if is_note(row):
        return True
    label_columns = [column for column, cell in enumerate(row[:_LABEL_COLUMNS]) if _SUMMARY_LABEL.fullmatch(cell)]
    return any((frame.iloc[:, column] == row[column]).sum() == 1 for column in label_columns)


def _without_row_of_units(cells: Cells) -> Cells:
    """Drop a first row that has words above columns of numbers, such as their units, and add a note."""
    frame = cells.frame
    if len(frame) < 2 or not is_second_header(
        _text_rows(frame.iloc[:1])[0], _text_rows(frame.iloc[1 : _SAMPLED_ROWS + 1])
    ):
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
