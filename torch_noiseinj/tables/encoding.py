"""From columns to a matrix of inputs, by rules learnt from the training rows alone."""

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

from torch_noiseinj.checks import Array
from torch_noiseinj.tables.columns import is_typed


class Column(BaseModel):
    """Numbers become (value - mean)/scale. Text becomes centred indicators of its ``categories``."""

    model_config = ConfigDict(extra="forbid")

    name: str
    mean: list[float]
    scale: float = 1.0
    categories: list[str] | None = None

    @classmethod
    def learn(cls, cells: pd.Series) -> "Column":
        if not is_typed(cells):
            shares = cells.value_counts(normalize=True).sort_index()
            return cls(name=cells.name, mean=shares.tolist(), categories=shares.index.tolist())
        constant = cells.min() == cells.max()
        return cls(name=cells.name, mean=[cells.mean()], scale=1.0 if constant else cells.std(ddof=0))

    def encode(self, cells: pd.Series) -> Array:
        """A category that was never seen gets the training rows' average."""
        if self.categories is None:
            return (cells.to_numpy(np.float64)[:, None] - self.mean) / self.scale
        codes = pd.Index(self.categories).get_indexer(cells)[:, None]
        return ((codes == np.arange(len(self.categories))) - np.array(self.mean)) * (codes >= 0)


def learn_columns(inputs: pd.DataFrame, scaling: str) -> list[Column]:
    """``shared`` gives all number columns one scale, so that a pixel that is rarely lit is not blown up."""
    columns = [Column.learn(cells) for _, cells in inputs.items()]
    numbers = [column for column in columns if column.categories is None]
    if scaling == "shared" and numbers:
        scale = float(inputs[[column.name for column in numbers]].var(ddof=0).mean()) ** 0.5
        for column in numbers:
            column.scale = scale or 1.0
    return columns


def encode(columns: list[Column], inputs: pd.DataFrame) -> Array:
    return np.hstack([column.encode(inputs[column.name]) for column in columns])
