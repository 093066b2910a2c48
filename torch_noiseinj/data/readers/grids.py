"""What every reader of a table is told, the cells that it returns, and how a bare grid gets its column names."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj._util.schema import Model
from torch_noiseinj.config.data import FileOptions
from torch_noiseinj.data.readers.names import positional_name

HEAD_LINES = 50  # the delimiter and the header are sought in this many first lines of a file
# The types that pandas infers for a column which cannot hold lists, maps or bytes.
_PLAIN_KINDS = ("string", "empty", "floating", "integer", "mixed-integer-float", "boolean", "decimal")


class TableLayout(Model):
    """The layout of the table that a model was fitted on. New rows are expected to look the same."""

    names: list[str] = []  # of all its columns, in their order; empty if the saved model does not record them
    has_header: bool = True
    delimiter: str | None = None
    has_line_breaks: bool = False  # in some of its cells
    encoding: str | None = None  # these two if the user named them
    sheet: str | None = None


class ReadRequest(NamedTuple):
    """What a caller knows about a table, and wants from it."""

    options: FileOptions
    # A column that the table must have, by name or by position from 1. It helps to find the header and the delimiter.
    # In a run it is the target, and for new rows the model's first input.
    known_column: str
    prefix: str  # how messages name an option: "data." in a run, and "--" in predict
    dropped: int = 0  # the number of columns that will be left out, and so do not count towards the size limit
    layout: TableLayout | None = None  # that of the model's table, if the rows are for a fitted model
    needed: tuple[str, ...] = ()  # the columns that such a model reads
    keeps_blank_rows: bool = False  # whether a row of empty cells counts as a row

    def option(self, name: str) -> str:
        """Return an option as the user would type it: ``data.date_order`` in a run, ``--date-order`` in predict."""
        return self.prefix + (name.replace("_", "-") if self.prefix == "--" else name)

    def switch(self, name: str, value: bool) -> str:
        """Return what the user would type to turn an option on or off: ``data.header=false``, or ``--no-header``."""
        if self.prefix == "--":
            return f"--{name}" if value else f"--no-{name}"
        return f"{self.prefix}{name}={str(value).lower()}"


class Cells(NamedTuple):
    """A table as it was read: named columns of cells, not yet interpreted, and what the reader saw of the file."""

    frame: pd.DataFrame  # its index holds the line or row numbers, for messages
    notes: list[str]  # sentences that tell the user how the file was read
    has_header: bool = True
    delimiter: str | None = None
    has_line_breaks: bool = False  # in quoted cells
    index_dates: pd.Series | None = None  # of a data frame whose index holds dates
    nested: frozenset[str] = frozenset()  # columns that held lists, maps or bytes, which are now spelled out as text
    unreadable: Mapping[str, str] = {}  # for each column that cannot be used, the message that says why

    @property
    def is_from_text_file(self) -> bool:
        """Whether the rows are lines of text, as in CSV. The readers of such files name the index "line"."""
        return self.frame.index.name == "line"

    def check_readable(self, names: Iterable[str]) -> None:
        """Raise the stored error of the first of those columns that is unreadable, if any is."""
        if problems := [self.unreadable[name] for name in names if name in self.unreadable]:
            raise ValueError(problems[0])


def column_names(header: Iterable[Any]) -> list[str]:
    """Return the header's names as trimmed text, with ``unnamed N`` for a blank one. Refuse repeated names."""
    names = [str(name).strip() or f"unnamed {number}" for number, name in enumerate(header, 1)]
    if repeated := sorted(name for name, count in collections.Counter(names).items() if count > 1):
        raise ValueError(f"the header repeats {', '.join(map(repr, repeated))}; give each column its own name")
    return names


def with_positional_names(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame with its columns named "column 1", "column 2", ..., as in a file without a header."""
    return frame.set_axis([positional_name(number + 1) for number in range(frame.shape[1])], axis=1)


def cells_of_grid(grid: pd.DataFrame, has_header: bool, request: ReadRequest, notes: list[str]) -> Cells:
    """Turn a grid of raw cells into a table whose columns are named by its first row, or else by position.

    Empty rows are dropped, unless the request keeps them. So are empty columns; without a header, only those at the
    end.
    """
    is_filled = (grid != "").to_numpy(bool)
    kept_rows = slice(None) if request.keeps_blank_rows else is_filled.any(axis=1)
    if has_header:
        grid = grid.iloc[kept_rows, is_filled.any(axis=0)]
        return Cells(grid.iloc[1:].set_axis(column_names(grid.iloc[0]), axis=1), notes)
    # Empty columns at the end come from a delimiter that ends each line, unless a fitted model expects them.
    last_filled_column = int(np.flatnonzero(is_filled.any(axis=0))[-1])
    expected_columns = 0 if request.layout is None else len(request.layout.names)
    width = max(last_filled_column + 1, expected_columns)
    return Cells(with_positional_names(grid.iloc[kept_rows, :width]), notes, has_header=False)


def _decoded(cell: Any) -> Any:
    """Return a cell of bytes as text if it is UTF-8, as some programs store text. Return any other cell as it is."""
    try:
        return cell.decode() if isinstance(cell, bytes) and b"\0" not in cell else cell
    except UnicodeDecodeError:
        return cell


def _is_nested(cell: Any) -> bool:
    return isinstance(cell, bytes | list | tuple | set | dict | np.ndarray)


def _spelled_out(cell: Any) -> Any:
    """Return a list, map, array or bytes as its ``repr``, and any other cell as it is."""
    return repr(cell.tolist() if isinstance(cell, np.ndarray) else cell) if _is_nested(cell) else cell


def _spell_out_nested(frame: pd.DataFrame) -> frozenset[str]:
    """Replace the lists, maps and bytes in a frame by text, in place. Return the names of the columns that had any.

    Bytes that spell text are decoded, and do not count.
    """
    nested = set()
    for name, dtype in frame.dtypes.items():
        # The kinds O, S and V are Python's objects, bytes and records.
        may_be_nested = dtype.kind in "OSV" and not isinstance(dtype, pd.StringDtype | pd.CategoricalDtype)
        if may_be_nested and pd.api.types.infer_dtype(column := frame[name].astype(object)) not in _PLAIN_KINDS:
            column = column.map(_decoded)
            if column.map(_is_nested).any():
                nested.add(name)
            frame[name] = column.map(_spelled_out)
    return frozenset(nested)


def cells_of(frame: pd.DataFrame) -> Cells:
    """Return a data frame as ``Cells``, with its rows numbered from 1. An index with a name becomes a column.

    An index of dates is also kept apart, even without a name, because it may show that the rows are a time series.
    """
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    table = frame.reset_index(index_names) if index_names else frame
    table = table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))
    table = table.set_axis(column_names(table.columns), axis=1)
    nested = _spell_out_nested(table)
    index = frame.index.to_timestamp() if isinstance(frame.index, pd.PeriodIndex) else frame.index
    dates = pd.Series(index, table.index) if isinstance(index, pd.DatetimeIndex) else None
    return Cells(table, [], index_dates=dates, nested=nested)
