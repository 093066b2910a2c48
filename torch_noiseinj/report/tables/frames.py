"""The lines of a CSV report as a data frame, which is built from their values and not from the file."""

import enum
import math
from typing import Any

import numpy as np
import pandas as pd

from torch_noiseinj._util.files import cell_text, column_names

CsvLine = dict[str, Any]  # one line of a CSV report, by the names of its columns; it may lack some of them


class Unset(enum.Enum):
    """The value of a swept key that was set to null. A CSV file spells it out, and a data frame has NaN."""

    NULL = "null"

    def __str__(self) -> str:
        return self.value


def _column(cells: list[Any]) -> pd.Series:
    """Return the cells as a column with the dtype and the digits that ``pd.read_csv`` would give them.

    Empty cells become NaN. Unlike in ``read_csv``, text stays as it is even if it reads ``NA`` or looks like a number.
    """
    texts = ["" if cell is Unset.NULL else cell_text(cell) for cell in cells]
    filled = [cell for cell, text in zip(cells, texts, strict=True) if text]
    if filled and all(isinstance(cell, bool | np.bool_) for cell in filled):  # a column of booleans
        return pd.Series([text == "True" if text else math.nan for text in texts])
    values = [text or math.nan for text in texts]
    if any(isinstance(cell, str | bool | np.bool_) for cell in filled):  # of text, or of mixed kinds
        return pd.Series(values)
    return pd.to_numeric(pd.Series(values, dtype=object))


def data_frame(lines: list[CsvLine]) -> pd.DataFrame:
    """Return the lines of a CSV report as a data frame with the columns, dtypes and digits of its file."""
    return pd.DataFrame({name: _column([line.get(name) for line in lines]) for name in column_names(lines)})
