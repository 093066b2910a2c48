"""Sparse inputs, such as bags of words. They are held as coalesced COO tensors, whose entries lie in row order."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.tensors import check_finite, real_tensor


def _made(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=True, check_invariants=False
    )


def as_sparse(name: str, x: Any) -> Tensor:
    """Any of SciPy's or torch's sparse matrices, as finite float64."""
    if len(x.shape) != 2 or not all(x.shape):
        raise ValueError(f"a sparse {name} must have the shape (samples, columns) and not be empty, got {x.shape}")
    if isinstance(x, Tensor):
        x = x.detach().to_sparse_coo().coalesce()
        indices, values = x.indices(), x.values()
    else:
        x = x.tocoo(copy=True)
        x.sum_duplicates()
        indices, values = torch.from_numpy(np.array([x.row, x.col], np.int64)), x.data
    return _made(indices, check_finite(name, real_tensor(name, values).double()), x.shape)


def entries(x: Tensor) -> Tensor:
    return x.values() if x.is_sparse else x


def with_values(x: Tensor, values: Tensor) -> Tensor:
    """Other values in the same places."""
    return _made(x.indices(), values, x.shape)


def take(x: Tensor, rows: Tensor | np.ndarray | slice) -> Tensor:
    """x[rows], whether it is sparse or not."""
    if not x.is_sparse:
        return x[rows]
    rows = torch.arange(len(x), device=x.device)[rows]
    own_rows, columns = x.indices()
    starts = torch.searchsorted(own_rows, rows)
    counts = torch.searchsorted(own_rows, rows, right=True) - starts
    new_rows = torch.repeat_interleave(counts)
    entries = torch.arange(len(new_rows), device=x.device) + (starts + counts - counts.cumsum(0))[new_rows]
    return _made(torch.stack([new_rows, columns[entries]]), x.values()[entries], (len(rows), x.shape[1]))


def compressed(x: Tensor) -> Tensor:
    """In the layout that multiplies fastest."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch calls that layout a beta
        return x.coalesce().to_sparse_csr()
