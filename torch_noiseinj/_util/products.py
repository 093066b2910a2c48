"""The two products in which a fit spends its time.

On the CPU, large products are cut into parts for NumPy's BLAS, which has the symmetric update that torch
lacks and is up to twice as fast on AMD processors.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.threads import in_parallel

_TILED_FROM = 3e7  # multiplications; below this, starting threads costs more than it saves
# A thread that takes whole rows sums a Gram matrix of its own, which pays only if it gets this many.
_LEAST_ROWS_PER_THREAD = 1024
MOST_UNTILED_COLUMNS = 2560  # with whole rows each thread needs a Gram matrix of its own, so wider ones are tiled
_ALIGNMENT = 16  # the tiles' edges are multiples of this, which suits vector instructions
# Without the VNNI instructions torch multiplies int8 matrices in a slow loop.
_FAST_INT8 = hasattr(torch, "_int_mm") and getattr(torch.cpu, "get_capabilities", dict[str, bool])().get("avx512_vnni")


def _is_large_on_cpu(rows: Tensor, columns: int) -> bool:
    """Whether ``rows`` times a matrix of that many ``columns`` is a dense CPU product large enough for NumPy."""
    return rows.device.type == "cpu" and rows.layout == torch.strided and rows.numel() * columns >= _TILED_FROM


def _tile_size(device: torch.device) -> int:
    """Return the side of a tile of a product. Many threads get smaller tiles, so that there is work for each."""
    if device.type != "cpu":
        return 2048
    return 512 if torch.get_num_threads() <= 4 else 256


def _slices(length: int, size: int) -> list[slice]:
    """Cut ``range(length)`` into nearly equal slices of about ``size`` or fewer, with aligned starts."""
    count = math.ceil(length / size)
    step = _ALIGNMENT * math.ceil(length / (count * _ALIGNMENT))
    return [slice(start, start + step) for start in range(0, length, step)]


def _rows_by_thread(rows: int) -> list[slice] | None:
    """Divide that many ``rows`` into a slice for each thread; or return ``None`` if each would get too few."""
    rows_per_thread = math.ceil(rows / torch.get_num_threads())
    is_enough = rows_per_thread >= _LEAST_ROWS_PER_THREAD or rows_per_thread == rows  # or one thread takes them all
    return _slices(rows, rows_per_thread) if is_enough else None


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b, where ``a`` may have leading axes. A large product on the CPU is divided among threads."""
    if not _is_large_on_cpu(a, b.shape[1]):
        return a @ b
    left, right = a.reshape(-1, len(b)).numpy(), b.numpy()
    out = np.empty((len(left), b.shape[1]), left.dtype)
    parts = _slices(len(left), math.ceil(len(left) / torch.get_num_threads()))
    in_parallel(lambda rows: np.matmul(left[rows], right, out=out[rows]), parts)
    return torch.from_numpy(out).view(*a.shape[:-1], -1)


def add_gram(gram: Tensor, rows: Tensor, ternary: bool = False) -> None:
    """Add rowsᵀ·rows to the lower triangle of the float64 ``gram``. The rest of it is undefined.

    The columns are cut into ``bands``, and each band is multiplied only with the columns up to its own end, which skips
    most of the upper triangle. ``ternary`` promises that the rows hold only -1, 0 and 1, whose sums are exact in low
    precision.
    """
    is_large = _is_large_on_cpu(rows, rows.shape[1])
    in_int8 = ternary and is_large and _FAST_INT8
    if ternary:
        rows = rows.to(torch.int8 if in_int8 else torch.float32)
    bands = _slices(len(gram), _tile_size(rows.device))
    if is_large and not in_int8:
        _add_gram_in_threads(gram.numpy(), rows.numpy(), bands)
        return
    multiply = torch._int_mm if in_int8 else torch.mm
    for band in bands:
        gram[band, : band.stop] += multiply(rows[:, band].T, rows[:, : band.stop])


def _add_gram_in_threads(gram: np.ndarray, rows: np.ndarray, bands: list[slice]) -> None:
    """Add rowsᵀ·rows to the lower triangle of ``gram``, in several threads.

    With many rows and few columns, each thread multiplies its share of the rows, and the results are summed. Otherwise
    the threads fill tiles of ``gram``. A tile is a pair of ``bands``, which are slices of the columns.
    """
    if len(gram) <= MOST_UNTILED_COLUMNS and (row_slices := _rows_by_thread(len(rows))):
        for partial_gram in in_parallel(lambda part: rows[part].T @ rows[part], row_slices):
            gram += partial_gram
        return

    def add_tile(tile: tuple[slice, slice]) -> None:
        gram[tile] += rows[:, tile[0]].T @ rows[:, tile[1]]

    # The diagonal tiles cost half as much, so they go last and even out the threads.
    below_diagonal = [(band, earlier) for count, band in enumerate(bands) for earlier in bands[:count]]
    in_parallel(add_tile, below_diagonal + [(band, band) for band in bands])


def symmetrised(lower: Tensor) -> Tensor:
    """Return the symmetric matrix that has the lower triangle of ``lower``."""
    return lower.tril().add_(lower.tril(-1).T)
