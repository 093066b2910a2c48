"""What every reader of a file takes and gives, and how a bare grid of cells gets its names."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj.tables.names import by_position
from torch_noiseinj.tables.options import FileOptions

HEADER_WITHIN = 50  # lines


class Request(NamedTuple):
    """What a caller wants of a file."""

    options: FileOptions
    anchor: str  # a column that the table has: its name, or its position from 1
    prefix: str  # how the caller's options start: "data." or "--"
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
    index_dates: pd.Series | None = None  # of a data frame whose index holds dates


def named_grid(grid: pd.DataFrame, has_header: bool, notes: list[str]) -> Cells:
    """Name the columns, and leave out the rows and columns that are wholly empty."""
    used = (grid != "").to_numpy(bool)
    if not has_header:
        grid = grid.set_axis([by_position(number + 1) for number in range(grid.shape[1])], axis=1)
        grid = grid.iloc[used.any(1), : used.any(0).nonzero()[0][-1] + 1]
        return Cells(grid, notes, False, int(np.ptp(used.any(1).nonzero()[0])) + 1 - len(grid))
    grid = grid.iloc[used.any(1), used.any(0)]
    rows = grid.iloc[1:].set_axis(grid.iloc[0].tolist(), axis=1)
    return Cells(rows, notes, True, int(used.any(1).nonzero()[0][-1]) - len(rows))
