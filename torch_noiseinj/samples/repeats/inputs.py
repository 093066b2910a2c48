"""Bringing any kind of samples into the one form in which they are searched for repeats."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from torch import Tensor

from torch_noiseinj.samples.batches import are_texts

MOST_TABLE_COLUMNS = 512  # a wider matrix holds pixels, embeddings or words, and no one-hot encoded categories
_MANY_CATEGORIES = 10  # a column with more may well name places or things, which other columns describe
_WORD_COLUMNS = 2**16  # the number of columns into which words are hashed


class Comparable(NamedTuple):
    """Samples divided into numeric, categorical and sparse columns, so that they can be compared with each other.

    Each of the three parts has a row for each sample, and may have no columns.
    """

    numbers: np.ndarray
    categories: np.ndarray  # as codes from 0
    sparse: scipy.sparse.csr_array  # bags of words, or other sparse inputs

    @classmethod
    def of(cls, x: Any) -> "Comparable":
        """Build this from texts, a sparse matrix, or an array or tensor of samples of any shape."""
        if are_texts(x):
            return cls.of_table(pd.DataFrame({"text": np.asarray(x, object)}), ["text"])
        if isinstance(x, Tensor) and x.is_sparse:
            x = x.coalesce()
            x = scipy.sparse.coo_array((x.values().numpy(), tuple(x.indices().numpy())), x.shape)
        samples = x.shape[0]
        if scipy.sparse.issparse(x):
            if x.shape[1] > MOST_TABLE_COLUMNS:
                return cls.of_numbers(np.empty((samples, 0), int))._replace(sparse=_canonical_csr(x))
            x = x.toarray()
        numbers = np.asarray(x).reshape(samples, -1)
        numbers, codes = _split_off_one_hot(numbers.astype(np.result_type(numbers, np.float32), copy=False))
        return cls.of_numbers(numbers)._replace(categories=codes)

    @classmethod
    def of_numbers(cls, numbers: np.ndarray) -> "Comparable":
        """Build this from a matrix whose columns are all taken for numbers."""
        return cls(numbers, np.empty((len(numbers), 0), int), scipy.sparse.csr_array((len(numbers), 0)))

    @classmethod
    def of_table(cls, table: pd.DataFrame, texts: Sequence[str]) -> "Comparable":
        """Build this from a data frame, in which ``texts`` names the columns of free text.

        Those become bags of words, and the other non-numeric columns categories. A missing number gets its column's
        mean.
        """
        without_texts = table.drop(columns=texts)
        numeric, categorical = without_texts.select_dtypes("number"), without_texts.select_dtypes(exclude="number")
        filled = numeric.fillna(numeric.mean()).fillna(0)  # an empty column has no mean
        numbers, one_hot_codes = _split_off_one_hot(filled.to_numpy(np.float64))
        codes = [pd.factorize(cells, use_na_sentinel=False)[0] for _, cells in categorical.items()]
        bags = [scipy.sparse.csr_array((len(table), 0)), *(_bags_of_words(table[name]) for name in texts)]
        return cls(numbers, np.column_stack([one_hot_codes, *codes]), _canonical_csr(scipy.sparse.hstack(bags)))

    @property
    def samples(self) -> int:
        return len(self.numbers)

    def select(self, rows: np.ndarray) -> "Comparable":
        """Return the samples at ``rows``, which must be ascending and distinct. Selecting all copies nothing."""
        if len(rows) == self.samples:
            return self
        return Comparable(self.numbers[rows], self.categories[rows], self.sparse[rows])

    def with_numbers(self, columns: np.ndarray) -> "Comparable":
        """Return these samples with further numeric ``columns`` appended."""
        return self._replace(numbers=np.hstack([self.numbers, columns]))

    def without_implied_categories(self) -> "Comparable":
        """Return these samples without each column of categories that another one implies, as a city implies its state.

        Such a column makes no two rows more alike, but it makes their likeness seem too unlikely for chance.
        """
        is_kept = np.ones(self.categories.shape[1], bool)
        for column, codes in enumerate(self.categories.T):
            if is_kept[column] and codes.max() >= _MANY_CATEGORIES:
                # Another column is implied if each row agrees in it with the first row that has the same code here.
                _, first_rows, value_numbers = np.unique(codes, return_index=True, return_inverse=True)
                is_kept &= (self.categories != self.categories[first_rows[value_numbers]]).any(0)
                is_kept[column] = True
        return self._replace(categories=self.categories[:, is_kept])

    def have_most_values_in_common(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return, for each pair of the rows ``first`` and ``second``, whether at least half of their cells are equal.

        The sparse part counts as one cell. Of very many columns of numbers, only some are looked at.
        """
        numbers = self.numbers[:, :: 1 + self.numbers.shape[1] // MOST_TABLE_COLUMNS]
        are_equal = [column[first] == column[second] for column in (*numbers.T, *self.categories.T)]
        if self.sparse.nnz:
            are_equal.append((self.sparse[first] != self.sparse[second]).sum(1) == 0)
        equal_cells = np.count_nonzero(np.reshape(are_equal, (len(are_equal), len(first))), axis=0)
        return equal_cells >= len(are_equal) / 2

    def shuffled(self, rng: np.random.Generator) -> "Comparable":
        """Return these samples with each column shuffled separately, so that rows are alike only by chance."""
        entries = self.sparse.tocoo()
        sparse = scipy.sparse.coo_array((entries.data, (rng.permutation(entries.row), entries.col)), entries.shape)
        numbers, categories = rng.permuted(self.numbers, axis=0), rng.permuted(self.categories, axis=0)
        return Comparable(numbers, categories, _canonical_csr(sparse))


def _canonical_csr(matrix: Any) -> scipy.sparse.csr_array:
    """Return a float64 CSR copy of ``matrix`` without duplicate or zero entries, so that equal rows look alike."""
    matrix = scipy.sparse.csr_array(matrix, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def _bags_of_words(texts: Iterable[str]) -> Any:
    """Return a sparse 0/1 matrix that says which words, hashed to columns, occur in each text.

    Case and punctuation are ignored. A text without any word counts as one word.
    """
    from sklearn.feature_extraction.text import HashingVectorizer  # slow to import

    def words(text: str) -> list[str]:
        return re.findall(r"\w+", text.casefold()) or [text]

    return HashingVectorizer(analyzer=words, n_features=_WORD_COLUMNS, binary=True, norm=None).transform(texts)


def _split_off_one_hot(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the runs of one-hot columns. Return the other columns, and one column of category codes for each run.

    Taken one by one, such columns would seem to allow far more combinations than they do, and equal rows would be
    mistaken for repeats. The columns may have been standardised, so any two values will do.
    """
    if numbers.shape[1] > MOST_TABLE_COLUMNS:
        return numbers, np.empty((len(numbers), 0), int)
    is_high, is_low = numbers == numbers.max(0), numbers == numbers.min(0)
    two_valued_columns = np.flatnonzero((is_high != is_low).all(0)).tolist()
    runs: list[list[int]] = []
    for column in two_valued_columns:
        # A column continues a run if it comes right after it, and is never high in the same row as one of its columns.
        if runs and runs[-1][-1] == column - 1 and not is_high[is_high[:, column]][:, runs[-1]].any():
            runs[-1].append(column)
        else:
            runs.append([column])
    runs = [run for run in runs if len(run) > 1]
    # A row's code is the position of its high column in the run, counted from 1, or 0 if none is high.
    codes = np.array([is_high[:, run] @ np.arange(1, len(run) + 1) for run in runs], int).reshape(-1, len(numbers))
    other_columns = np.delete(numbers, np.concatenate(runs), 1) if runs else numbers
    return other_columns, codes.T
