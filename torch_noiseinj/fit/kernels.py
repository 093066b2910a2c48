"""The two products in which a fit spends its time, and the only place that asks which device it is on.

On the CPU large products go through SciPy's BLAS, which has the symmetric update that torch lacks.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from scipy.linalg.blas import get_blas_funcs
from torch import Tensor

_BLAS_FROM = 3e7  # multiplications; below this, waking a second thread pool costs more than it saves
_PANEL = 512
# Without the VNNI instructions torch multiplies int8 matrices in a slow loop.
_FAST_INT8 = hasattr(torch, "_int_mm") and getattr(torch.cpu, "get_capabilities", dict)().get("avx512_vnni")


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off TF32, bfloat16 products and autocast, and restore the caller's settings afterwards."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    saved = [backend.fp32_precision for backend in backends]
    overall = "highest"
    with contextlib.suppress(RuntimeError):  # torch refuses to say once a back end was set on its own
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, saved, strict=True):
            backend.fp32_precision = precision


def _use_blas(rows: Tensor, columns: int) -> bool:
    return rows.device.type == "cpu" and rows.numel() * columns >= _BLAS_FROM


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where ``a`` may have leading axes."""
    if not _use_blas(a, b.shape[1]):
        return a @ b
    left, right = a.reshape(-1, len(b)).numpy(), b.numpy()
    out = a.new_empty(len(left), b.shape[1])
    get_blas_funcs("gemm", (left, right))(1.0, right.T, left.T, c=out.numpy().T, overwrite_c=True)
    return out.view(*a.shape[:-1], -1)


def add_gram(gram: Tensor, rows: Tensor, ternary: bool = False) -> None:
    """Add rowsᵀ·rows to the lower triangle of the contiguous float64 ``gram``. The rest is undefined.

    ``ternary`` promises that the rows hold only -1, 0 and 1, whose sums are exact in low precision.
    """
    on_cpu = _use_blas(rows, rows.shape[1])
    if ternary and on_cpu and _FAST_INT8:
        _add_by_panels(gram, rows.to(torch.int8), torch._int_mm)
        return
    rows = rows.float() if ternary else rows
    if not on_cpu:
        _add_by_panels(gram, rows, torch.mm)
        return
    columns = rows.numpy().T
    syrk = get_blas_funcs("syrk", (columns,))
    if rows.dtype == gram.dtype:
        syrk(1.0, columns, beta=1.0, c=gram.numpy().T, overwrite_c=True)
        return
    update = torch.from_numpy(syrk(1.0, columns).T)
    for start in range(0, len(gram), _PANEL):
        stop = start + _PANEL
        gram[start:stop, :stop] += update[start:stop, :stop]


def _add_by_panels(gram: Tensor, rows: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
    columns = rows.T.contiguous()
    for start in range(0, len(gram), _PANEL):
        stop = start + _PANEL
        gram[start:stop, :stop] += multiply(columns[start:stop], columns[:stop].T)


def symmetrised(lower: Tensor) -> Tensor:
    return lower.tril().add_(lower.tril(-1).T)
