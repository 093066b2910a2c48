"""Sparse inputs, such as bags of words. They are held as coalesced COO tensors, whose entries lie in row order."""

import warnings
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.tensors import check_finite, real_tensor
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


def entries(x: Tensor) -> Tensor:
    """Return the stored values of a sparse tensor, or a dense tensor as it is."""
    return x.values() if x.is_sparse else x


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """Return a sparse tensor with the shape and the filled positions of ``x``, which holds ``values`` instead."""
    return _coalesced_tensor(x.indices(), values, x.shape)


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
    rows = torch.arange(len(x), device=x.device)[rows].contiguous()  # as searchsorted wants
    old_rows, columns = x.indices()
    # The entries of each row form one stretch, both in x and in the result.
    old_starts = torch.searchsorted(old_rows, rows)
    counts = torch.searchsorted(old_rows, rows, right=True) - old_starts
    new_starts = counts.cumsum(0) - counts
    new_rows = torch.repeat_interleave(counts)
    old_positions = torch.arange(len(new_rows), device=x.device) + (old_starts - new_starts)[new_rows]
    indices = torch.stack([new_rows, columns[old_positions]])
    return _coalesced_tensor(indices, x.values()[old_positions], (len(rows), x.shape[1]))


def compressed(x: Tensor) -> Tensor:
    """Convert a sparse matrix to the CSR layout, which multiplies fastest."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch calls that layout a beta
        return x.coalesce().to_sparse_csr()
