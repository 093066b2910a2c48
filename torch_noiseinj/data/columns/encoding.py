"""From columns to a matrix of inputs, by rules learnt from the training rows alone.

Numbers are scaled, categories are one-hot encoded, and free text becomes a bag of words: 1 for each word that it holds.
"""

import functools
import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.schema import Model
from torch_noiseinj._util.tensors import as_tensor
from torch_noiseinj.data.readers.array_files import as_dense
from torch_noiseinj.data.readers.cells import has_number_dtype
from torch_noiseinj.data.scaling import ROUNDING, Scaling
from torch_noiseinj.samples.batches import text_rows
from torch_noiseinj.samples.sparse import as_sparse

MIN_TEXTS_PER_WORD = 2  # a word that occurs in fewer texts is left out of the vocabulary
MAX_WORDS = 100_000  # in the vocabulary of one column
_IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff]")


@functools.cache
def _word_pattern() -> re.Pattern[str]:
    """Return the pattern of a word. It adds the combining marks, which are vowels in Hindi and other scripts."""
    marks = "".join(chr(code) for code in range(0x10000) if unicodedata.category(chr(code)) in ("Mn", "Mc"))
    return re.compile(rf"\w[\w{marks}]*")


def _words_in(text: str) -> list[str]:
    """Return the words of a text in lower case.

    Chinese and Japanese are written without spaces, so each of their ideographs counts as a word too.
    """
    text = unicodedata.normalize("NFC", text).lower()
    return _word_pattern().findall(text) + _IDEOGRAPH.findall(text)


def _vectoriser(**settings: Any) -> Any:
    """Return scikit-learn's vectoriser, set to record only whether a text holds each word."""
    from sklearn.feature_extraction.text import CountVectorizer  # slow to import

    return CountVectorizer(binary=True, analyzer=_words_in, **settings)


def bag_of_words_overrides(classes: list[str] | None) -> str:
    """Return the command-line overrides that suit bags of words, for messages that suggest them."""
    loss = "loss=logistic " if classes is not None and len(classes) == 2 else ""
    return f"features=identity {loss}copies=inf 'methods=[none,input_dropout]'"


def learn_words(texts: pd.Series) -> list[str]:
    """Return the vocabulary of these texts: the most common words among those that occur in several of them."""
    try:
        vectoriser = _vectoriser(min_df=MIN_TEXTS_PER_WORD, max_features=MAX_WORDS).fit(texts)
    except ValueError:  # no word is left
        return []
    return vectoriser.get_feature_names_out().tolist()


def _bags_of_words(texts: pd.Series, words: list[str]) -> Any:
    """Return a sparse matrix with a 1 wherever a text (row) holds one of the ``words`` (column)."""
    return _vectoriser(vocabulary=words).transform(texts) if words else scipy.sparse.csr_array((len(texts), 0))


def is_constant(numbers: pd.Series) -> bool:
    """Return whether the numbers are all equal up to rounding, or all missing."""
    return not numbers.max() - numbers.min() > ROUNDING * numbers.abs().max()


class Column(Model):
    """How one input is encoded as columns of the matrix, with the statistics of the training rows.

    A number becomes (value - mean)/scale, or 0 if the scale is 0. A category becomes centred one-hot indicators. What
    is missing becomes the training rows' average.
    """

    name: str
    mean: list[float]  # of a number; or for categories, the share of each
    scale: float = 1.0
    missing: float = 0.0  # what a missing number becomes, which is 0 unless the column is not centred
    categories: list[str] | None = None
    characters: int | None = None  # of free text, which becomes its code points for a network; 0: as many as needed
    words: list[str] | None = None  # of free text, which becomes a bag of them

    def encode(self, cells: pd.Series) -> Any:
        """Return the cells as a matrix with a row for each. An unknown category gets the training rows' average."""
        if self.characters is not None:  # text for a network
            return text_rows(cells, self.characters).numpy()
        if self.words is not None:
            return _bags_of_words(cells, self.words)
        if self.categories is None:  # numbers
            centred = np.nan_to_num(cells.to_numpy(np.float64)[:, None] - self.mean, nan=self.missing)
            return centred / self.scale if self.scale else np.zeros_like(centred)
        codes = pd.Index(self.categories).get_indexer(cells)[:, None]  # -1 for an unknown category
        one_hot = codes == np.arange(len(self.categories))
        return (one_hot - np.array(self.mean)) * (codes >= 0)  # an unknown category becomes 0, the centred average


def _learn_numbers(numbers: pd.DataFrame, scaling: str) -> dict[str, Column]:
    """Learn the mean and the scale of each column of numbers. ``scaling`` is the key ``data.scaling``.

    A ``Scaling`` multiplies by a factor, which is 0 for a constant column. A ``Column`` stores its inverse.
    """
    if not (column_count := numbers.shape[1]):
        return {}
    means, factors = Scaling.learn(torch.from_numpy(numbers.to_numpy(np.float64, copy=True)), scaling)
    means, factors = means.expand(column_count), factors.expand(column_count)  # one value may stand for all columns
    # A missing number becomes the column's average. That is 0 under any scaling that centres the column.
    fill_values = numbers.mean().fillna(0) if scaling == "none" else {}
    return {
        name: Column(name=name, mean=[mean], scale=1 / factor if factor else 0.0, missing=fill_values.get(name, 0))
        for name, mean, factor in zip(numbers, means.tolist(), factors.tolist(), strict=True)
    }


def learn_columns(inputs: pd.DataFrame, scaling: str) -> list[Column]:
    """Learn from the training rows how to encode each column of numbers or of categories, under ``data.scaling``."""
    number_names = [name for name, cells in inputs.items() if has_number_dtype(cells)]
    columns = _learn_numbers(inputs[number_names], scaling)
    for name, cells in inputs.drop(columns=number_names).items():
        shares = cells.value_counts(normalize=True).sort_index()
        columns[name] = Column(name=name, mean=shares.tolist(), categories=shares.index.tolist())
    return [columns[name] for name in inputs]


def encode(columns: list[Column], inputs: pd.DataFrame, may_be_sparse: bool = False) -> Tensor:
    """Encode a table's inputs as one matrix. It is sparse if ``may_be_sparse`` and some column is a bag of words."""
    parts = [column.encode(inputs[column.name]) for column in columns]
    if may_be_sparse and any(column.words is not None for column in columns):
        return as_sparse("x", scipy.sparse.hstack([scipy.sparse.coo_array(part) for part in parts]))
    return as_tensor("x", np.hstack([as_dense(part) for part in parts]), CPU)
