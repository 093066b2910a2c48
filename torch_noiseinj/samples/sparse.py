"""What is done alike to dense rows and to sparse ones, such as bags of words.

Sparse rows are held as coalesced COO tensors, whose entries lie in row order.
"""

import warnings
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.tensors import as_tensor, check_finite, real_tensor
from torch_noiseinj.samples.streamed import Rows, Selection, StreamedRows


def _coalesced_tensor(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Build a sparse COO tensor, without any checks, from ``indices`` that are already sorted and distinct."""
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=True, check_invariants=False
    )


def as_sparse(name: str, x: Any) -> Tensor:
    """Convert any sparse matrix of SciPy or torch to a coalesced float64 COO tensor. NaN and infinity are refused."""
    if len(x.shape) != 2 or not all(x.shape):
        raise ValueError(f"a sparse {name} must have the shape (samples, columns) and not be empty, got {x.shape}")
    if isinstance(x, Tensor):
        x = x.detach().to_sparse_coo().coalesce()
        indices, values = x.indices(), x.values()
    else:
        x = x.tocoo(copy=True)
        x.sum_duplicates()
        indices, values = torch.from_numpy(np.array([x.row, x.col], np.int64)), x.data
    return _coalesced_tensor(indices, check_finite(name, real_tensor(name, values).double()), x.shape)


def checked_rows(name: str, x: Any, device: torch.device) -> Rows:
    """Move the inputs ``x`` to the device. Dense ones must be finite, and become float64 unless they are float32.

    Float32 is kept because images are large. Sparse and streamed inputs were checked when they were made.
    """
    if isinstance(x, StreamedRows) or getattr(x, "is_sparse", False):
        return x.to(device)
    if getattr(x, "dtype", None) == torch.float32:
        return check_finite(name, x.to(device))
    return as_tensor(name, x, device)


def entries(x: Tensor) -> Tensor:
    """Return the stored values of a sparse tensor, or a dense tensor as it is."""
    return x.values() if x.is_sparse else x


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """Return a tensor like ``x`` that holds ``values`` in place of its ``entries``."""
    return _coalesced_tensor(x.indices(), values, x.shape) if x.is_sparse else values


@overload
def take(x: Tensor, rows: Selection) -> Tensor: ...
@overload
def take(x: StreamedRows, rows: Selection) -> StreamedRows: ...
def take(x: Rows, rows: Selection) -> Rows:
    """Return ``x[rows]``, for a dense tensor or a sparse one. Streamed rows are selected, but not read."""
    if isinstance(x, StreamedRows):
        return x.subset(rows)
    if not x.is_sparse:
        return x[rows]
    if isinstance(rows, slice) and rows.indices(len(x)) == (0, len(x), 1):  # all rows
        return x
    rows = torch.arange(len(x), device=x.device)[rows].contiguous()  # as searchsorted wants
    old_rows, columns = x.indices()
    # The entries of each row form one stretch, both in x and in the result.
    old_starts = torch.searchsorted(old_rows, rows)
    counts = torch.searchsorted(old_rows, rows, right=True) - old_starts
    new_starts = counts.cumsum(0) - counts
    new_rows = torch.repeat_interleave(counts)  # for each entry of the result, its row
    # An entry lies as far into its stretch in x as it does in the result.
    old_positions = torch.arange(len(new_rows), device=x.device) + (old_starts - new_starts)[new_rows]
    indices = torch.stack([new_rows, columns[old_positions]])
    return _coalesced_tensor(indices, x.values()[old_positions], (len(rows), x.shape[1]))


def _compressed(x: Tensor) -> Tensor:
    """Convert a sparse matrix to the CSR layout, which multiplies fastest."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch calls that layout a beta
        return x.coalesce().to_sparse_csr()


def squared_norms(rows: Tensor) -> Tensor:
    """Return the squared Euclidean norm of each row, in float64."""
    return rows.square().sum(1).to_dense().double() if rows.is_sparse else rows.norm(dim=-1).double().square()


def column_spreads(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return for each column the sum of its squared deviations from its mean, and how many of its entries are not 0."""
    if not rows.is_sparse:
        # Subtracting the first row makes the variance of a constant column exactly 0.
        return (rows - rows[0]).var(0, correction=0) * len(rows), rows.count_nonzero(0)
    columns, values = rows.indices()[1], rows.values()
    # For each column, sum these three over its entries. Then Σ(x - mean)² = Σx² - (Σx)² / n.
    powers = torch.stack([(values != 0).double(), values, values.square()])
    counts, sums, squares = powers.new_zeros(3, rows.shape[1]).index_add_(1, columns, powers)
    return squares - sums.square() / len(rows), counts


class Matrix:
    """A dense or sparse matrix that multiplies tensors with any trailing axes, as it is or transposed.

    Dense products are written with the thin operand on the left, where they are faster.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._compressed = (_compressed(values), _compressed(values.t())) if values.is_sparse else None

    def times(self, weights: Tensor) -> Tensor:
        """Return matrix @ weights: from (columns, ...) to (rows, ...)."""
        flat = weights.flatten(1).to(self.values.dtype)
        result = (flat.T @ self.values.T).T if self._compressed is None else self._compressed[0] @ flat
        return result.to(weights.dtype).contiguous().view(-1, *weights.shape[1:])

    def transposed_times(self, by_row: Tensor) -> Tensor:
        """Return matrixᵀ @ by_row: from (rows, ...) to (columns, ...)."""
        flat = by_row.flatten(1).to(self.values.dtype)
        result = (flat.T @ self.values).T if self._compressed is None else self._compressed[1] @ flat
        return result.to(by_row.dtype).reshape(-1, *by_row.shape[1:])
