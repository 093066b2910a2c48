"""The columns of a matrix that are more than inputs: row counters, and times. They have no names to go by."""

import numpy as np

from torch_noiseinj.samples.repeats.inputs import MOST_TABLE_COLUMNS
from torch_noiseinj.samples.row_order import are_times, is_counter, orders_rows


def _searched(matrix: np.ndarray) -> list[int]:
    """In a wide matrix, such a column can only have been put before or after the others."""
    columns = matrix.shape[1]
    return list(range(columns)) if columns <= MOST_TABLE_COLUMNS else [0, 1, columns - 2, columns - 1]


def counter_columns(matrix: np.ndarray) -> list[int]:
    """The columns that count the rows. A matrix never loses all of its columns."""
    counters = [column for column in _searched(matrix) if is_counter("", matrix[:, column])]
    return counters if len(counters) < matrix.shape[1] else []


def time_column(matrix: np.ndarray) -> int | None:
    """The first column whose times order the rows."""
    return next(
        (each for each in _searched(matrix) if are_times("", matrix[:, each]) and orders_rows(matrix[:, each])), None
    )
