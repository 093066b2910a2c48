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
    texts = [("" if cell is Unset.NULL else cell_text(cell)) or math.nan for cell in cells]
    kinds = {type(cell) for cell, text in zip(cells, texts, strict=True) if isinstance(text, str)}
    if kinds and kinds <= {bool, np.bool_}:
        return pd.Series(
            [bool(cell) if isinstance(text, str) else math.nan for cell, text in zip(cells, texts, strict=True)]
        )
    if any(issubclass(kind, str | bool | np.bool_) for kind in kinds):
        return pd.Series(texts)
    return pd.to_numeric(pd.Series(texts, dtype=object))


def data_frame(lines: list[CsvLine]) -> pd.DataFrame:
    """Return the lines of a CSV report as a data frame with the columns, dtypes and digits of its file."""
    return pd.DataFrame({name: _column([line.get(name) for line in lines]) for name in column_names(lines)})
