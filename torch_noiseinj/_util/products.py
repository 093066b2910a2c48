"""The two products in which a fit spends its time.

On the CPU, large products are cut into tiles for NumPy's BLAS, which has the symmetric update that torch
lacks and is up to twice as fast on AMD processors.
"""

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.threads import in_parallel

_TILED_FROM = 3e7  # multiplications; below this, starting threads costs more than it saves
# BLAS is fastest on whole rows, if each thread has this many. It then needs a Gram matrix for each thread.
_LEAST_SHARE = 1024
MOST_WHOLE = 2560  # columns
# Without the VNNI instructions torch multiplies int8 matrices in a slow loop.
_FAST_INT8 = hasattr(torch, "_int_mm") and getattr(torch.cpu, "get_capabilities", dict[str, bool])().get("avx512_vnni")


def _is_tiled(rows: Tensor, columns: int) -> bool:
    return rows.device.type == "cpu" and rows.numel() * columns >= _TILED_FROM


def _tile_size(device: torch.device) -> int:
    if device.type != "cpu":
        return 2048
    return 512 if torch.get_num_threads() <= 4 else 256


def _slices(length: int, size: int) -> list[slice]:
    """Near-equal parts of at most ``size``, whose ends are aligned for vector instructions."""
    step = -(-length // (16 * -(-length // size))) * 16
    return [slice(start, start + step) for start in range(0, length, step)]


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where ``a`` may have leading axes."""
    if not _is_tiled(a, b.shape[1]):
        return a @ b
    left, right = a.reshape(-1, len(b)).numpy(), b.numpy()
    out = np.empty((len(left), b.shape[1]), left.dtype)
    share = -(-len(left) // torch.get_num_threads())
    if share >= _LEAST_SHARE or share == len(left):
        tiles = [(i, slice(None)) for i in _slices(len(left), share)]
    else:
        size = _tile_size(a.device)
        tiles = [(i, j) for i in _slices(len(left), 2 * size) for j in _slices(b.shape[1], size)]
    in_parallel(lambda tile: np.matmul(left[tile[0]], right[:, tile[1]], out=out[tile]), tiles)
    return torch.from_numpy(out).view(*a.shape[:-1], -1)


def add_gram(gram: Tensor, rows: Tensor, ternary: bool = False) -> None:
    """Add rowsᵀ·rows to the lower triangle of the float64 ``gram``. The rest of it is undefined.

    ``ternary`` promises that the rows hold only -1, 0 and 1, whose sums are exact in low precision.
    """
    tiled, parts = _is_tiled(rows, rows.shape[1]), _slices(len(gram), _tile_size(rows.device))
    in_int8 = ternary and tiled and _FAST_INT8
    rows = rows.to(torch.int8 if in_int8 else torch.float32) if ternary else rows
    if in_int8 or not tiled:
        multiply = torch._int_mm if in_int8 else torch.mm
        for part in parts:
            gram[part, : part.stop] += multiply(rows[:, part].T, rows[:, : part.stop])
        return
    x, total = rows.numpy(), gram.numpy()

    share = -(-len(x) // torch.get_num_threads())
    if len(gram) <= MOST_WHOLE and (share >= _LEAST_SHARE or share == len(x)):
        for each in in_parallel(lambda part: x[part].T @ x[part], _slices(len(x), share)):
            total += each
        return

    def add(tile: tuple[slice, slice]) -> None:
        total[tile] += x[:, tile[0]].T @ x[:, tile[1]]

    # The diagonal tiles cost half as much, so they go last and even out the threads.
    in_parallel(add, [(i, j) for count, i in enumerate(parts) for j in parts[:count]] + [(i, i) for i in parts])


def symmetrised(lower: Tensor) -> Tensor:
    return lower.tril().add_(lower.tril(-1).T)
