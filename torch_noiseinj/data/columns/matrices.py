"""Finding the row counters and the times among the columns of a matrix, which have no names to go by."""

import numpy as np

from torch_noiseinj.samples.repeats.inputs import MOST_TABLE_COLUMNS
from torch_noiseinj.samples.row_order import are_times, is_counter, orders_rows


def _candidate_columns(matrix: np.ndarray) -> list[int]:
    """Return the columns that may be a row counter or times: all, or in a wide matrix two at each end."""
    columns = matrix.shape[1]
    return list(range(columns)) if columns <= MOST_TABLE_COLUMNS else [0, 1, columns - 2, columns - 1]


def counter_columns(matrix: np.ndarray) -> list[int]:
    """Return the positions of the columns that count the rows, or none if every column does."""
    counters = [column for column in _candidate_columns(matrix) if is_counter("", matrix[:, column])]
    return counters if len(counters) < matrix.shape[1] else []


def time_column(matrix: np.ndarray) -> int | None:
    """Return the position of the first column that holds times which order the rows, if there is one."""
    return next(
        (
            column
            for column in _candidate_columns(matrix)
            if are_times("", matrix[:, column]) and orders_rows(matrix[:, column])
        ),
        None,
    )
