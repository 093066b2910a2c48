"""From columns to a matrix of inputs, by rules learnt from the training rows alone."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.tensors import as_tensor, is_sparse
from torch_noiseinj.data.columns.words import bags
from torch_noiseinj.data.readers.cells import is_typed
from torch_noiseinj.data.scaling import ROUNDING, Scaling
from torch_noiseinj.samples.batches import text_rows
from torch_noiseinj.samples.sparse import as_sparse


def is_constant(numbers: pd.Series) -> bool:
    return not numbers.max() - numbers.min() > ROUNDING * numbers.abs().max()


class Column(BaseModel):
    """Numbers become (value - mean)/scale. Text becomes centred indicators of its ``categories``.

    What is missing becomes the training rows' average. A column whose scale is 0 becomes 0.
    """

    model_config = ConfigDict(extra="forbid")

    name: str
    mean: list[float]
    scale: float = 1.0
    missing: float = 0.0  # what a missing number becomes, which is 0 unless the column is not centred
    categories: list[str] | None = None
    characters: int | None = None  # of free text, which becomes its code points for a network; 0: as many as needed
    words: list[str] | None = None  # of free text, which becomes a bag of them

    def encode(self, cells: pd.Series) -> Any:
        """A category that was never seen gets the training rows' average."""
        if self.characters is not None:
            return text_rows(cells, self.characters).numpy()
        if self.words is not None:
            return bags(cells, self.words)
        if self.categories is None:
            centred = np.nan_to_num(cells.to_numpy(np.float64)[:, None] - self.mean, nan=self.missing)
            return centred / self.scale if self.scale else np.zeros_like(centred)
        codes = pd.Index(self.categories).get_indexer(cells)[:, None]
        return ((codes == np.arange(len(self.categories))) - np.array(self.mean)) * (codes >= 0)


def learn_columns(inputs: pd.DataFrame, scaling: str) -> list[Column]:
    """How to encode each column of numbers or of categories, under the key ``data.scaling``."""
    numbers, columns = inputs[[name for name, cells in inputs.items() if is_typed(cells)]], {}
    if numbers.shape[1]:
        learnt = Scaling.learn(torch.from_numpy(numbers.to_numpy(np.float64, copy=True)), scaling)
        means, gains = (each.expand(numbers.shape[1]).tolist() for each in learnt)
        missing = numbers.mean().fillna(0) if scaling == "none" else {}
        for name, mean, gain in zip(numbers, means, gains, strict=True):
            columns[name] = Column(name=name, mean=[mean], scale=gain and 1 / gain, missing=missing.get(name, 0))
    for name, cells in inputs.drop(columns=list(numbers)).items():
        shares = cells.value_counts(normalize=True).sort_index()
        columns[name] = Column(name=name, mean=shares.tolist(), categories=shares.index.tolist())
    return [columns[name] for name in inputs]


def encode(columns: list[Column], inputs: pd.DataFrame, sparse: bool = False) -> Tensor:
    """Bags of words make it sparse, if it may be."""
    parts = [column.encode(inputs[column.name]) for column in columns]
    if sparse and any(map(is_sparse, parts)):
        return as_sparse("x", scipy.sparse.hstack([scipy.sparse.coo_array(part) for part in parts]))
    return as_tensor("x", np.hstack([part.toarray() if is_sparse(part) else part for part in parts]), CPU)
