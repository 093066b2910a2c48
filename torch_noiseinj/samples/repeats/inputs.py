"""Any kind of samples, in the one form in which they are compared."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from torch import Tensor

from torch_noiseinj.samples.batches import are_texts

MOST_TABLE_COLUMNS = 512  # a wider matrix holds pixels, embeddings or words, and no one-hot encoded categories
_WORD_COLUMNS = 2**16  # into which words are hashed


class Comparable(NamedTuple):
    """Each part has a row for each sample, and may have no columns."""

    numbers: np.ndarray
    categories: np.ndarray  # as codes from 0
    sparse: scipy.sparse.csr_array  # bags of words, or other sparse inputs

    @classmethod
    def of(cls, x: Any) -> "Comparable":
        """From texts, a sparse matrix, or an array or tensor of samples of any shape."""
        if are_texts(x):
            return cls.of_table(pd.DataFrame({"text": np.asarray(x, object)}), ["text"])
        if isinstance(x, Tensor) and x.is_sparse:
            x = x.coalesce()
            x = scipy.sparse.coo_array((x.values().numpy(), tuple(x.indices().numpy())), x.shape)
        samples = x.shape[0]
        no_columns = np.empty((samples, 0), int)
        if scipy.sparse.issparse(x):
            if x.shape[1] > MOST_TABLE_COLUMNS:
                return cls(no_columns, no_columns, _tidy(x))
            x = x.toarray()
        numbers = np.asarray(x).reshape(samples, -1)
        numbers = numbers.astype(np.result_type(numbers, np.float32), copy=False)
        return cls(*_without_one_hot(numbers), scipy.sparse.csr_array((samples, 0)))

    @classmethod
    def of_table(cls, table: pd.DataFrame, texts: Sequence[str]) -> "Comparable":
        """From columns of numbers, of categories, and of the free text that ``texts`` names."""
        others = table.drop(columns=texts)
        numbers = others.select_dtypes("number")
        numbers, one_hot = _without_one_hot(numbers.fillna(numbers.mean()).fillna(0).to_numpy(np.float64))
        codes = [
            pd.factorize(cells, use_na_sentinel=False)[0] for _, cells in others.select_dtypes(exclude="number").items()
        ]
        bags = [scipy.sparse.csr_array((len(table), 0)), *(_bags_of_words(table[name]) for name in texts)]
        return cls(numbers, np.column_stack([one_hot, *codes]), _tidy(scipy.sparse.hstack(bags)))

    @property
    def samples(self) -> int:
        return len(self.numbers)

    def select(self, rows: np.ndarray) -> "Comparable":
        """``rows`` must be ascending and distinct. If they are all rows, nothing is copied."""
        return (
            self
            if len(rows) == self.samples
            else Comparable(self.numbers[rows], self.categories[rows], self.sparse[rows])
        )

    def with_numbers(self, columns: np.ndarray) -> "Comparable":
        return self._replace(numbers=np.hstack([self.numbers, columns]))

    def shuffled(self, rng: np.random.Generator) -> "Comparable":
        """With each column in an order of its own, so that rows resemble each other only by chance."""
        entries = self.sparse.tocoo()
        sparse = scipy.sparse.coo_array((entries.data, (rng.permutation(entries.row), entries.col)), entries.shape)
        return Comparable(rng.permuted(self.numbers, axis=0), rng.permuted(self.categories, axis=0), _tidy(sparse))


def _tidy(matrix: Any) -> scipy.sparse.csr_array:
    """A copy in which equal rows are stored alike."""
    matrix = scipy.sparse.csr_array(matrix, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def _bags_of_words(texts: Iterable[str]) -> Any:
    """Case and punctuation do not count. A text without any word counts as one word."""
    from sklearn.feature_extraction.text import HashingVectorizer  # slow to import

    def words(text: str) -> list[str]:
        return re.findall(r"\w+", text.casefold()) or [text]

    return HashingVectorizer(analyzer=words, n_features=_WORD_COLUMNS, binary=True, norm=None).transform(texts)


def _without_one_hot(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The other columns, and the codes of the categories that runs of two-valued columns encode.

    Taken one by one, such columns would seem to have far more combinations than they do, and equal rows would seem to
    be no chance. The columns may have been standardised.
    """
    if numbers.shape[1] > MOST_TABLE_COLUMNS:
        return numbers, np.empty((len(numbers), 0), int)
    is_high, is_low = numbers == numbers.max(0), numbers == numbers.min(0)
    runs: list[list[int]] = []
    for column in np.flatnonzero((is_high != is_low).all(0)).tolist():
        if runs and runs[-1][-1] == column - 1 and not is_high[is_high[:, column]][:, runs[-1]].any():
            runs[-1].append(column)
        else:
            runs.append([column])
    runs = [run for run in runs if len(run) > 1]
    codes = np.array([is_high[:, run] @ np.arange(1, len(run) + 1) for run in runs], int).reshape(-1, len(numbers))
    return (np.delete(numbers, np.concatenate(runs), 1) if runs else numbers), codes.T
