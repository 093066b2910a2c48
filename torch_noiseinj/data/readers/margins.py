"""Rows at the top and the bottom of a table that are no samples: units, totals and notes."""

import re

import pandas as pd

from torch_noiseinj.data.readers.grids import Cells
from torch_noiseinj.data.readers.header import Record, is_note, is_second_header

_SUMMARY = re.compile(r"(?i)(?:(?:grand )?totals?|sum|average|mean)(?: ?[:(].*)?")
_MOST_BELOW = 10
_SAMPLE = 20  # rows that show what a column holds


def _records(frame: pd.DataFrame) -> list[Record]:
    return [["" if pd.isna(cell) else str(cell) for cell in row] for row in frame.iloc[:, :200].to_numpy(object)]


def _is_footer(frame: pd.DataFrame) -> bool:
    (record,) = _records(frame.iloc[-1:])
    if is_note(record):
        return True
    labels = [number for number, cell in enumerate(record[:3]) if _SUMMARY.fullmatch(cell)]
    return any((frame.iloc[:, number] == record[number]).sum() == 1 for number in labels)


def without_units(cells: Cells) -> Cells:
    """Without a first row that has words above columns of numbers, such as their units."""
    frame = cells.frame
    if len(frame) < 2 or not is_second_header(_records(frame.iloc[:1])[0], _records(frame.iloc[1 : _SAMPLE + 1])):
        return cells
    note = f"Left out {frame.index.name} {frame.index[0]}, which has words above the numbers, like units or more names."
    return cells._replace(frame=frame.iloc[1:], notes=[*cells.notes, note])


def without_margins(cells: Cells) -> Cells:
    """Without a row of units at the top, and without totals and notes at the bottom."""
    cells = without_units(cells)
    frame, notes, unit = cells.frame, list(cells.notes), cells.frame.index.name
    for _ in range(_MOST_BELOW):
        if frame.empty or not _is_footer(frame):
            break
        notes.append(f"Left out {unit} {frame.index[-1]}, a total or a note.")
        frame = frame.iloc[:-1]
    return cells._replace(frame=frame, notes=notes)
