"""The named arrays in a file: NPY, NPZ, torch's own, safetensors, MATLAB's, or IDX."""

import gzip
import math
import pickle
import re
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import scipy.io
import torch

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.files import DAMAGE
from torch_noiseinj._util.memory import check_memory

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
# A pixel is held once as a byte, and in float32 three times: among all rows, in a split, and with the test's noise.
BYTES_PER_ENTRY = 1 + 3 * 4


def is_idx(path: Path) -> bool:
    return bool(re.search(r"(idx\d|\.idx|ubyte)(\.gz)?$", path.name.lower()))


def _check_size(size: int, path: Path) -> None:
    check_memory(size, CPU, f"{path.name} is too large; save a part of it")


def _read_idx(path: Path) -> dict[str, np.ndarray]:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        zero, kind, axes = struct.unpack(">HBB", file.read(4))
        if zero or kind not in _IDX_TYPES:
            raise ValueError("it does not begin as an IDX file does")
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        _check_size(BYTES_PER_ENTRY * math.prod(shape), path)
        return {"x": np.frombuffer(file.read(), _IDX_TYPES[kind]).reshape(shape)}


def _as_arrays(tensors: dict[str, Any]) -> dict[str, np.ndarray]:
    """NumPy has no bfloat16."""
    floats = {name: each.float() for name, each in tensors.items() if getattr(each, "dtype", None) == torch.bfloat16}
    return {
        name: np.asarray(each.detach() if torch.is_tensor(each) else each) for name, each in (tensors | floats).items()
    }


def _read_torch(path: Path) -> dict[str, np.ndarray]:
    """A tensor, a pair of inputs and targets, or a dict."""
    try:
        stored = torch.load(path, CPU, weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it must hold only tensors, in a dict or a pair; other objects are not unpickled") from None
    if not isinstance(stored, dict):
        stored = dict(zip("xy", stored if isinstance(stored, list | tuple) else [stored], strict=False))
    return _as_arrays(stored)


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    return _as_arrays(safetensors.torch.load_file(path))


def _read_matlab(path: Path) -> dict[str, Any]:
    """MATLAB stores a vector as a matrix with one row or one column, and text in cells. A matrix may be sparse."""
    if scipy.io.matlab.matfile_version(path)[0] == 2:
        raise ValueError("it is in MATLAB's format 7.3; save it again with the option -v7")
    _check_size(24 * sum(math.prod(shape) for _, shape, kind in scipy.io.whosmat(path) if kind != "sparse"), path)
    stored = scipy.io.loadmat(path, simplify_cells=True)
    return {name: each for name, each in stored.items() if not name.startswith("__") and np.ndim(each) > 0}


def _read_numpy(path: Path) -> dict[str, np.ndarray]:
    if path.suffix.lower() == ".npy":
        return {"x": np.load(path, allow_pickle=False)}
    with zipfile.ZipFile(path) as archive:
        _check_size(3 * sum(member.file_size for member in archive.infolist()), path)
    with np.load(path, allow_pickle=False) as stored:
        return dict(stored)


_READERS = {
    **dict.fromkeys((".npy", ".npz"), _read_numpy),
    **dict.fromkeys((".pt", ".pth"), _read_torch),
    ".safetensors": _read_safetensors,
    ".mat": _read_matlab,
}
SUFFIXES = tuple(_READERS)


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in _READERS or is_idx(path)


def read_arrays(path: Path) -> dict[str, Any]:
    """By their names. A lone array without one is named x."""
    if not path.is_file():
        raise ValueError(f"there is no file {str(path)!r}")
    if not is_array_file(path):
        raise ValueError(
            f"{path.name} is not an NPY, NPZ, .pt, safetensors, MATLAB, LIBSVM or IDX file; for a table, set data=table"
        )
    reader = _READERS.get(path.suffix.lower(), _read_idx)
    _check_size(3 * path.stat().st_size, path)
    try:
        return reader(path)
    except (*DAMAGE, IndexError, struct.error, safetensors.SafetensorError, scipy.io.matlab.MatReadError) as error:
        raise ValueError(f"cannot read {path.name}: {error}") from error
