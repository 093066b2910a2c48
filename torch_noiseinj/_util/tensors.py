"""From the arrays, lists and tensors that users pass to checked tensors."""

from typing import Any

import numpy as np
import scipy.sparse
import torch

from torch_noiseinj._util.checks import Array, check_range


def is_sparse(x: Any) -> bool:
    return scipy.sparse.issparse(x) or (isinstance(x, torch.Tensor) and x.layout != torch.strided)


def real_tensor(name: str, values: Any) -> torch.Tensor:
    """Return tensors, arrays (read-only and reversed ones too) and lists as a tensor of their own dtype."""
    if is_sparse(values):
        raise ValueError(f"{name} is sparse, which only a linear model takes: FrozenFeatures(), or features='identity'")
    if not isinstance(values, torch.Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold real numbers, got dtype {array.dtype}")
        is_known = array.dtype.name in ("bool", "uint8", "int32", "int64", "float16", "float32")
        values = torch.from_numpy(np.array(array, array.dtype.name if is_known else np.float64, order="C"))
    if values.is_complex():
        raise ValueError(f"{name} must hold real numbers, got dtype {values.dtype}")
    return values.detach()


def check_finite(name: str, values: torch.Tensor) -> torch.Tensor:
    if not torch.isfinite(values).all():
        where = f", first in sample {int((~values.isfinite()).nonzero()[0, 0])}" if values.ndim > 1 else ""
        raise ValueError(f"{name} contains NaN or infinity{where}")
    return values


def as_tensor(name: str, values: Any, device: torch.device) -> torch.Tensor:
    """Return tensors, arrays and lists as a finite float64 tensor on ``device``."""
    return check_finite(name, real_tensor(name, values).to(device=device, dtype=torch.float64))


def sample_weights(sample_weight: Any, samples: int) -> Array:
    if sample_weight is None:
        return np.ones(samples)
    given = check_range("sample_weight", as_tensor("sample_weight", sample_weight, torch.device("cpu")))
    if given.shape != (samples,):
        raise ValueError(f"sample_weight must have shape ({samples},), got {given.shape}")
    if not given.any():
        raise ValueError("sample_weight must not be all zero")
    return given
