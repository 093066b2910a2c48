"""Finding the row counters and the times among the columns of a matrix, which have no names to go by."""

import numpy as np

from torch_noiseinj.samples.repeats.inputs import MOST_TABLE_COLUMNS
from torch_noiseinj.samples.row_order import are_times, is_counter, orders_rows


def candidate_columns(columns: int) -> list[int]:
    """Return those of a matrix's columns that may be a row counter or times: all, or in a wide one two at each end."""
    return list(range(columns)) if columns <= MOST_TABLE_COLUMNS else [0, 1, columns - 2, columns - 1]


def counter_columns(matrix: np.ndarray) -> list[int]:
    """Return the positions of the columns that count the rows."""
    return [column for column in candidate_columns(matrix.shape[1]) if is_counter("", matrix[:, column])]


def time_column(matrix: np.ndarray) -> int | None:
    """Return the position of the first column that holds times which order the rows, if there is one."""
    return next(
        (
            column
            for column in candidate_columns(matrix.shape[1])
            if are_times("", matrix[:, column]) and orders_rows(matrix[:, column])
        ),
        None,
    )
