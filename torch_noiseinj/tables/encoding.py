"""From columns to a matrix of inputs, by rules learnt from the training rows alone."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from torch_noiseinj.batches import text_rows
from torch_noiseinj.checks import as_tensor, is_sparse
from torch_noiseinj.devices import CPU
from torch_noiseinj.sparse import as_sparse
from torch_noiseinj.tables.cells import is_typed
from torch_noiseinj.tables.words import bags

ROUNDING = 1e-12  # values that differ by less than this share of their size are the same


def is_constant(numbers: pd.Series) -> bool:
    return not numbers.max() - numbers.min() > ROUNDING * numbers.abs().max()


class Column(BaseModel):
    """Numbers become (value - mean)/scale. Text becomes centred indicators of its ``categories``.

    What is missing becomes 0, the training rows' average. So does all of a column whose scale is 0.
    """

    model_config = ConfigDict(extra="forbid")

    name: str
    mean: list[float]
    scale: float = 1.0
    categories: list[str] | None = None
    characters: int | None = None  # of free text, which becomes its code points for a network; 0: as many as needed

    words: list[str] | None = None  # of free text, which becomes a bag of them

    @classmethod
    def learn(cls, cells: pd.Series) -> "Column":
        if not is_typed(cells):
            shares = cells.value_counts(normalize=True).sort_index()
            return cls(name=cells.name, mean=shares.tolist(), categories=shares.index.tolist())
        if is_constant(cells):
            return cls(name=cells.name, mean=[0.0], scale=0.0)
        return cls(name=cells.name, mean=[cells.mean()], scale=cells.std(ddof=0))

    def encode(self, cells: pd.Series) -> Any:
        """A category that was never seen gets the training rows' average."""
        if getattr(self, "characters", None) is not None:  # a pickle in format 1 lacks it
            return text_rows(cells, self.characters).numpy()
        if getattr(self, "words", None) is not None:
            return bags(cells, self.words or [])
        if self.categories is None:
            centred = np.nan_to_num(cells.to_numpy(np.float64)[:, None] - self.mean)
            return centred / self.scale if self.scale else np.zeros_like(centred)
        codes = pd.Index(self.categories).get_indexer(cells)[:, None]
        return ((codes == np.arange(len(self.categories))) - np.array(self.mean)) * (codes >= 0)


def learn_columns(inputs: pd.DataFrame, scaling: str) -> list[Column]:
    """``shared`` gives all number columns one scale, so that a pixel that is rarely lit is not blown up; ``none``
    only centres them.
    """
    columns = [Column.learn(cells) for _, cells in inputs.items()]
    numbers = [column for column in columns if column.categories is None]
    if scaling == "shared" and numbers:
        scale = float(inputs[[column.name for column in numbers]].var(ddof=0).mean()) ** 0.5
        for column in numbers:
            if column.scale:
                column.scale = scale or 1.0
    if scaling == "none":
        for column in numbers:
            column.scale = float(column.scale > 0)
    return columns


def encode(columns: list[Column], inputs: pd.DataFrame, sparse: bool = False) -> Tensor:
    """Bags of words make it sparse, if it may be."""
    parts = [column.encode(inputs[column.name]) for column in columns]
    if sparse and any(map(is_sparse, parts)):
        return as_sparse("x", scipy.sparse.hstack([scipy.sparse.coo_array(part) for part in parts]))
    return as_tensor("x", np.hstack([part.toarray() if is_sparse(part) else part for part in parts]), CPU)
