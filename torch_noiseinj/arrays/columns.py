"""The columns of a matrix that are more than inputs: row counters, and times. They have no names to go by."""

from collections.abc import Sequence

import numpy as np

from torch_noiseinj.repeats.inputs import MOST_TABLE_COLUMNS
from torch_noiseinj.row_order import are_times, is_counter, orders_rows
from torch_noiseinj.tables.names import as_position


def _searched(matrix: np.ndarray) -> list[int]:
    """In a wide matrix, such a column can only have been put before or after the others."""
    columns = matrix.shape[1]
    return list(range(columns)) if columns <= MOST_TABLE_COLUMNS else [0, 1, columns - 2, columns - 1]


def counter_columns(matrix: np.ndarray, kept: Sequence[str]) -> list[int]:
    """Those that count the rows, except at the positions ``kept``, which count from 1. A lone input always stays."""
    positions = [as_position(each, matrix.shape[1]) for each in kept]
    if None in positions:
        raise ValueError(f"data.numeric takes the positions of a matrix's columns, from 1 to {matrix.shape[1]}")
    counters = [each for each in _searched(matrix) if each + 1 not in positions and is_counter("", matrix[:, each])]
    return counters if len(counters) < matrix.shape[1] else []


def time_column(matrix: np.ndarray) -> int | None:
    """The first one whose times order the rows."""
    return next(
        (each for each in _searched(matrix) if are_times("", matrix[:, each]) and orders_rows(matrix[:, each])), None
    )
