"""The cells that every reader of a table returns, and how a bare grid of them gets its column names."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj.data.readers.names import by_position
from torch_noiseinj.data.readers.options import ReadRequest

HEADER_WITHIN = 50  # the header must be among so many first lines
_PLAIN_KINDS = ("string", "empty", "floating", "integer", "mixed-integer-float", "boolean", "decimal")


class Cells(NamedTuple):
    """Named columns of cells. The frame's index holds the line or row numbers, for messages."""

    frame: pd.DataFrame
    notes: list[str]
    has_header: bool = True
    delimiter: str | None = None
    has_line_breaks: bool = False  # in quoted cells
    index_dates: pd.Series | None = None  # of a data frame whose index holds dates
    nested: frozenset[str] = frozenset()  # columns that held lists, maps or bytes, which are now spelled out as text
    unreadable: Mapping[str, str] = {}  # for each column that cannot be used, the message that says why

    def check_readable(self, names: Iterable[str]) -> None:
        if problems := [self.unreadable[name] for name in names if name in self.unreadable]:
            raise ValueError(problems[0])


def column_names(header: Iterable[Any]) -> list[str]:
    """A distinct name for every column. One without any becomes ``unnamed N``."""
    names = [str(name).strip() or f"unnamed {number}" for number, name in enumerate(header, 1)]
    if repeated := sorted(name for name, count in collections.Counter(names).items() if count > 1):
        raise ValueError(f"the header repeats {', '.join(map(repr, repeated))}; give each column its own name")
    return names


def by_positions(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with its columns named as in a file without a header."""
    return frame.set_axis([by_position(number + 1) for number in range(frame.shape[1])], axis=1)


def named_grid(grid: pd.DataFrame, has_header: bool, request: ReadRequest, notes: list[str]) -> Cells:
    """Name the columns of a grid of text, and leave out the rows and the columns that are wholly empty."""
    is_filled = (grid != "").to_numpy(bool)
    rows = is_filled.any(1) | request.keeps_blank_rows
    if has_header:
        grid = grid.iloc[rows, is_filled.any(0)]
        return Cells(grid.iloc[1:].set_axis(column_names(grid.iloc[0]), axis=1), notes)
    # Empty columns at the end come from a delimiter that ends each line, unless a fitted model expects them.
    width = int(is_filled.any(0).nonzero()[0][-1]) + 1
    width = max(width, 0 if request.layout is None else len(request.layout.names))
    return Cells(by_positions(grid.iloc[rows, :width]), notes, has_header=False)


def _decoded(cell: Any) -> Any:
    """Some programs store text as bytes."""
    try:
        return cell.decode() if isinstance(cell, bytes) and b"\0" not in cell else cell
    except UnicodeDecodeError:
        return cell


def _is_nested(cell: Any) -> bool:
    return isinstance(cell, bytes | list | tuple | set | dict | np.ndarray)


def _spelled_out(cell: Any) -> Any:
    return repr(cell.tolist() if isinstance(cell, np.ndarray) else cell) if _is_nested(cell) else cell


def cells_of(frame: pd.DataFrame) -> Cells:
    """The cells of a data frame. An index with a name is a column like any other.

    An index of dates without a name is no column, but it is kept because it may show that the rows are a series.
    """
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    rows = frame.reset_index(levels) if levels else frame
    rows = rows.set_axis(pd.RangeIndex(1, len(rows) + 1, name="row")).set_axis(column_names(rows.columns), axis=1)
    nested = set()
    for name, dtype in rows.dtypes.items():
        may_be_nested = dtype.kind in "OSV" and not isinstance(dtype, pd.StringDtype | pd.CategoricalDtype)
        if may_be_nested and pd.api.types.infer_dtype(column := rows[name].astype(object)) not in _PLAIN_KINDS:
            column = column.map(_decoded)
            if column.map(_is_nested).any():
                nested.add(name)
            rows[name] = column.map(_spelled_out)
    index = frame.index.to_timestamp() if isinstance(frame.index, pd.PeriodIndex) else frame.index
    dates = pd.Series(index, rows.index) if isinstance(index, pd.DatetimeIndex) else None
    return Cells(rows, [], index_dates=dates, nested=frozenset(nested))
