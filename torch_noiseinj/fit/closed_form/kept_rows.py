"""Keeping the rows of a wide float64 fit, so that its Gram matrix can be made in float32.

That halves the time on a CPU, and consumer GPUs are up to 64 times as fast in float32 as in float64.
The matrix only guides the solve: the weights are corrected by the residual on these rows, to float64's accuracy.
"""

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.memory import capacity
from torch_noiseinj._util.threads import in_parallel
from torch_noiseinj.fit.memory import MOST_KEPT_BYTES
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.solution import FitRequest

_MOST_MEMORY_FRACTION = 1 / 16  # that the kept rows may take
_ROWS_PER_FEATURE = 4  # with fewer, the Gram matrix is often too ill-conditioned for float32
_FEATURES_PER_COLUMN = 50  # correcting one column of weights costs about what float32 saves on this many features
_LEAST_COLUMNS = 20  # correcting fewer columns at once costs as much as correcting this many
_LEAST_RIDGE = 1e-12  # it must outweigh whatever underflows in float32
_CACHED_ROWS = 128  # which stay in the processor's cache between their two products


def is_worth_keeping(design: Design, requests: set[FitRequest], outputs: int) -> bool:
    """Whether the requests are solved faster by keeping the rows, with a float32 Gram matrix and corrections.

    That needs float64 rows, which are safe to keep and fit in memory. The saving grows with the width, and the
    corrections' cost with the columns of weights. Few rows or a tiny ridge would make float32 too inaccurate.
    """
    if design.dtype != torch.float64 or design.has_ternary_rows or not design.is_stateless:
        return False
    copies, least_ridge = max(request.copies for request in requests), min(request.ridge for request in requests)
    # Requests that differ only in their width are corrected together.
    groups = group_by(requests, lambda request: (request.copies, request.ridge)).values()
    columns = sum(max(len(group) * outputs, _LEAST_COLUMNS) for group in groups)
    if design.width < _FEATURES_PER_COLUMN * columns or len(design.x) * copies < _ROWS_PER_FEATURE * design.width:
        return False
    most_bytes = min(MOST_KEPT_BYTES, _MOST_MEMORY_FRACTION * capacity(design.x.device))
    return least_ridge >= _LEAST_RIDGE and copies * design.bytes_of_one_copy() <= most_bytes


def gram_times(kept_rows: list[Tensor], weights: Tensor) -> Tensor:
    """Return XᵀX·weights in float64, where X is as many leading columns of the ``kept_rows`` as there are weights."""
    if weights.is_cuda:
        leading = [chunk[:, : len(weights)] for chunk in kept_rows]
        return sum((rows.T @ (rows @ weights) for rows in leading), torch.zeros_like(weights))
    transposed = weights.T.contiguous().numpy()

    def product_for(chunk: Tensor) -> np.ndarray:
        total = np.zeros_like(transposed)
        for rows in chunk[:, : len(weights)].split(_CACHED_ROWS):
            total += transposed @ rows.numpy().T @ rows.numpy()
        return total

    return torch.from_numpy(np.sum(in_parallel(product_for, kept_rows), 0)).T
