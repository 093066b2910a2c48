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
from torch_noiseinj.data.columns.words import bags_of_words
from torch_noiseinj.data.readers.cells import has_number_dtype
from torch_noiseinj.data.scaling import ROUNDING, Scaling
from torch_noiseinj.samples.batches import text_rows
from torch_noiseinj.samples.sparse import as_sparse


def is_constant(numbers: pd.Series) -> bool:
    """Return whether the numbers are all equal up to rounding, or all missing."""
    return not numbers.max() - numbers.min() > ROUNDING * numbers.abs().max()


class Column(BaseModel):
    """How one input is encoded as columns of the matrix, with the statistics of the training rows.

    A number becomes (value - mean)/scale, or 0 if the scale is 0. A category becomes centred one-hot indicators. What
    is missing becomes the training rows' average.
    """

    model_config = ConfigDict(extra="forbid")

    name: str
    mean: list[float]  # of a number; or for categories, the share of each
    scale: float = 1.0
    missing: float = 0.0  # what a missing number becomes, which is 0 unless the column is not centred
    categories: list[str] | None = None
    characters: int | None = None  # of free text, which becomes its code points for a network; 0: as many as needed
    words: list[str] | None = None  # of free text, which becomes a bag of them

    def encode(self, cells: pd.Series) -> Any:
        """Return the cells as a matrix with a row for each. An unknown category gets the training rows' average."""
        if self.characters is not None:
            return text_rows(cells, self.characters).numpy()
        if self.words is not None:
            return bags_of_words(cells, self.words)
        if self.categories is None:
            centred = np.nan_to_num(cells.to_numpy(np.float64)[:, None] - self.mean, nan=self.missing)
            return centred / self.scale if self.scale else np.zeros_like(centred)
        codes = pd.Index(self.categories).get_indexer(cells)[:, None]
        return ((codes == np.arange(len(self.categories))) - np.array(self.mean)) * (codes >= 0)


def _learn_numbers(numbers: pd.DataFrame, scaling: str) -> dict[str, Column]:
    """Learn the mean and the scale of each column of numbers. ``scaling`` is the key ``data.scaling``."""
    if not numbers.shape[1]:
        return {}
    learnt = Scaling.learn(torch.from_numpy(numbers.to_numpy(np.float64, copy=True)), scaling)
    means, gains = (statistic.expand(numbers.shape[1]).tolist() for statistic in learnt)
    fill_values = numbers.mean().fillna(0) if scaling == "none" else {}  # once centred, the average is 0
    return {
        name: Column(name=name, mean=[mean], scale=1 / gain if gain else 0.0, missing=fill_values.get(name, 0))
        for name, mean, gain in zip(numbers, means, gains, strict=True)
    }


def learn_columns(inputs: pd.DataFrame, scaling: str) -> list[Column]:
    """Learn from the training rows how to encode each column of numbers or of categories, under ``data.scaling``."""
    number_names = [name for name, cells in inputs.items() if has_number_dtype(cells)]
    columns = _learn_numbers(inputs[number_names], scaling)
    for name, cells in inputs.drop(columns=number_names).items():
        shares = cells.value_counts(normalize=True).sort_index()
        columns[name] = Column(name=name, mean=shares.tolist(), categories=shares.index.tolist())
    return [columns[name] for name in inputs]


def encode(columns: list[Column], inputs: pd.DataFrame, sparse: bool = False) -> Tensor:
    """Encode a table's inputs as one matrix. It is sparse if ``sparse`` allows that and it has a bag of words."""
    parts = [column.encode(inputs[column.name]) for column in columns]
    if sparse and any(map(is_sparse, parts)):
        return as_sparse("x", scipy.sparse.hstack([scipy.sparse.coo_array(part) for part in parts]))
    return as_tensor("x", np.hstack([part.toarray() if is_sparse(part) else part for part in parts]), CPU)
