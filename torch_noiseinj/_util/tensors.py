"""Turning the arrays, lists and tensors that users pass into checked tensors."""

from typing import Any

import numpy as np
import scipy.sparse
import torch

from torch_noiseinj._util.checks import Array, check_range

# NumPy arrays of these dtypes keep them as tensors. All others become float64.
_KEPT_DTYPES = ("bool", "uint8", "int32", "int64", "float16", "float32")


def is_sparse(x: Any) -> bool:
    """Return whether ``x`` is a sparse matrix of SciPy or a sparse tensor of any layout."""
    return scipy.sparse.issparse(x) or (isinstance(x, torch.Tensor) and x.layout != torch.strided)


def as_numpy_if_tensor(values: Any) -> Any:
    """Return a dense tensor as an array, and anything else as it is. bfloat16, which NumPy lacks, becomes float32."""
    if not isinstance(values, torch.Tensor) or is_sparse(values):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def real_tensor(name: str, values: Any) -> torch.Tensor:
    """Return a tensor, an array or a list as a detached tensor. Sparse, complex and non-numeric input is refused.

    A tensor keeps its dtype, and so does an array with a common one. Other arrays become float64.
    """
    if is_sparse(values):
        raise ValueError(
            f"{name} is sparse, and only a linear model takes sparse inputs. Make it dense, or use FrozenFeatures() "
            "or features='identity'"
        )
    if not isinstance(values, torch.Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold real numbers, got dtype {array.dtype}")
        dtype = array.dtype.name if array.dtype.name in _KEPT_DTYPES else "float64"
        values = torch.from_numpy(np.array(array, dtype, order="C"))  # a copy, as the array may be read-only
    if values.is_complex():
        raise ValueError(f"{name} must hold real numbers, got dtype {values.dtype}")
    return values.detach()


def check_finite(name: str, values: torch.Tensor) -> torch.Tensor:
    """Return ``values``, or raise a ``ValueError`` if they hold NaN or infinity."""
    if not values.sum().isfinite() and not values.isfinite().all():  # the sum is far quicker, but may overflow
        where = f", first in sample {int((~values.isfinite()).nonzero()[0, 0])}" if values.ndim > 1 else ""
        raise ValueError(f"{name} contains NaN or infinity{where}")
    return values


def as_tensor(name: str, values: Any, device: torch.device) -> torch.Tensor:
    """Return tensors, arrays and lists as a finite float64 tensor on ``device``."""
    return check_finite(name, real_tensor(name, values).to(device=device, dtype=torch.float64))


def sample_weights(sample_weight: Any, samples: int) -> Array:
    """Return the checked ``sample_weight`` of ``samples`` samples as a float64 array, or ones if it is ``None``."""
    if sample_weight is None:
        return np.ones(samples)
    weights = check_range("sample_weight", as_tensor("sample_weight", sample_weight, torch.device("cpu")))
    if weights.shape != (samples,):
        raise ValueError(f"sample_weight must have shape ({samples},), one weight for each sample; got {weights.shape}")
    if not weights.any():
        raise ValueError("sample_weight must not be all zero")
    return weights
