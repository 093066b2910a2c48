"""The rows of a wide float64 fit, kept so that its Gram matrix can be made in float32, in half the time.

That matrix only guides the solve: the weights are corrected by the residual on these rows, to float64's accuracy.
"""

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.memory import capacity
from torch_noiseinj._util.threads import in_parallel
from torch_noiseinj.fit.design import Design

_MOST_BYTES = 4e8
_ROWS_PER_FEATURE = 4  # with fewer, the Gram matrix is often too ill-conditioned for float32
# Correcting a column of weights costs about what float32 saves on this many features, and few cost as much as 20.
_FEATURES_PER_COLUMN, _LEAST_COLUMNS = 50, 20
_LEAST_RIDGE = 1e-12  # it must outweigh whatever underflows in float32
_CACHED_ROWS = 128  # which stay in the processor's cache between their two products


def is_worth_keeping(design: Design, copies: float, solves: list[tuple[float, int]]) -> bool:
    """``solves`` has the ridge and the number of columns of each system that will be solved."""
    if design.x.device.type != "cpu" or design.dtype != torch.float64 or design.ternary or not design.is_stateless:
        return False
    rows, columns = len(design.x) * copies, sum(max(count, _LEAST_COLUMNS) for _, count in solves)
    if design.width < _FEATURES_PER_COLUMN * columns or rows < _ROWS_PER_FEATURE * design.width:
        return False
    least_ridge, most_bytes = min(ridge for ridge, _ in solves), min(_MOST_BYTES, capacity(design.x.device) / 16)
    return least_ridge >= _LEAST_RIDGE and 8 * rows * design.width <= most_bytes


def gram_times(kept: list[Tensor], weights: Tensor) -> Tensor:
    """XᵀX·weights, for the leading columns X of all the ``kept`` rows."""
    left = weights.T.contiguous().numpy()

    def of_chunk(chunk: Tensor) -> np.ndarray:
        total = np.zeros_like(left)
        for rows in chunk[:, : len(weights)].split(_CACHED_ROWS):
            total += left @ rows.numpy().T @ rows.numpy()
        return total

    return torch.from_numpy(np.sum(in_parallel(of_chunk, kept), 0)).T
