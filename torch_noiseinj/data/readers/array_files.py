"""The named arrays in a file: NPY, NPZ, torch's own, safetensors, MATLAB's, or IDX."""

import contextlib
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
from torch_noiseinj._util.tensors import as_numpy_if_tensor, is_sparse

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}  # NumPy's type for each type code
# A pixel is held once as a byte, and in float32 three times: among all rows, in a split, and with the test's noise.
BYTES_PER_ENTRY = 1 + 3 * 4
# Estimates of the memory that reading a file needs: for each byte that it stores, and for each entry of a MATLAB array.
_MEMORY_PER_STORED_BYTE = 3
_MEMORY_PER_MATLAB_ENTRY = 24


def as_dense(x: Any) -> Any:
    """Return a sparse matrix of SciPy as an array, a sparse tensor as a dense one, and anything else as it is."""
    if not is_sparse(x):
        return x
    return x.to_dense() if torch.is_tensor(x) else x.toarray()


def is_idx(path: Path) -> bool:
    """Return whether a file is named like one in MNIST's IDX format, gzipped or not."""
    return bool(re.search(r"(idx\d|\.idx|ubyte)(\.gz)?$", path.name.lower()))


def _check_fits_in_memory(size: int, path: Path) -> None:
    check_memory(size, CPU, f"{path.name} is too large; save its inputs as an NPY file, which is read piece by piece")


def _read_idx(path: Path) -> dict[str, np.ndarray]:
    """Read the one array in an IDX file, and return it under the name x.

    The file begins with two zero bytes, a byte for the type of the entries, and a byte for the number of axes. Then
    come four bytes for the length of each axis, and the entries.
    """
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with open_file(path, "rb") as file:
        zeros, type_code, axes = struct.unpack(">HBB", file.read(4))
        if zeros != 0 or type_code not in _IDX_TYPES:
            raise ValueError("it does not begin as an IDX file does")
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        _check_fits_in_memory(BYTES_PER_ENTRY * math.prod(shape), path)
        return {"x": np.frombuffer(file.read(), _IDX_TYPES[type_code]).reshape(shape)}


def _as_arrays(tensors: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.asarray(as_numpy_if_tensor(tensor)) for name, tensor in tensors.items()}


def _read_torch(path: Path) -> dict[str, np.ndarray]:
    """Read a file from ``torch.save`` that holds a dict of tensors, a pair (named x and y) or one tensor (x)."""
    try:
        stored = torch.load(path, CPU, weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it must hold only tensors, in a dict or a pair; other objects are not unpickled") from None
    if isinstance(stored, list | tuple):
        stored = dict(zip(("x", "y"), stored, strict=False))
    return _as_arrays(stored if isinstance(stored, dict) else {"x": stored})


def _read_matlab(path: Path) -> dict[str, Any]:
    """Read the arrays in a MATLAB file, without its scalars and objects. A single row or column becomes a vector."""
    if scipy.io.matlab.matfile_version(path)[0] == 2:  # SciPy's number for the format 7.3
        raise ValueError("it is in MATLAB's format 7.3; save it again with the option -v7")
    with contextlib.suppress(TypeError):  # SciPy cannot list a file with an object in it, but can read its arrays
        dense_entries = sum(math.prod(shape) for _, shape, kind in scipy.io.whosmat(path) if kind != "sparse")
        _check_fits_in_memory(_MEMORY_PER_MATLAB_ENTRY * dense_entries, path)
    stored = scipy.io.loadmat(path, simplify_cells=True)
    return {
        name: array
        for name, array in stored.items()
        if not name.startswith("__") and np.ndim(array) > 0 and not isinstance(array, scipy.io.matlab.MatlabOpaque)
    }


def _read_numpy(path: Path) -> dict[str, np.ndarray]:
    """Read the arrays in an NPZ file, or map the one in an NPY file into memory, under the name x."""
    if path.suffix.lower() == ".npy":
        return {"x": np.load(path, mmap_mode="r", allow_pickle=False)}
    with zipfile.ZipFile(path) as archive:
        _check_fits_in_memory(_MEMORY_PER_STORED_BYTE * sum(member.file_size for member in archive.infolist()), path)
    with np.load(path, allow_pickle=False) as stored:
        return dict(stored)


_READERS = {
    **dict.fromkeys((".npy", ".npz"), _read_numpy),
    **dict.fromkeys((".pt", ".pth"), _read_torch),
    ".safetensors": lambda path: _as_arrays(safetensors.torch.load_file(path)),
    ".mat": _read_matlab,
}
SUFFIXES = tuple(_READERS)


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in _READERS or is_idx(path)


def read_arrays(path: Path) -> dict[str, Any]:
    """Return the arrays in a file by their names. A lone array without a name is called x."""
    if not path.is_file():
        raise ValueError(f"there is no file {str(path)!r}")
    if not is_array_file(path):
        raise ValueError(
            f"{path.name} is not an NPY, NPZ, .pt, safetensors, MATLAB, LIBSVM or IDX file; for a table, set data=table"
        )
    reader = _READERS.get(path.suffix.lower(), _read_idx)
    if path.suffix.lower() != ".npy":
        _check_fits_in_memory(_MEMORY_PER_STORED_BYTE * path.stat().st_size, path)
    try:
        return reader(path)
    except (*DAMAGE, IndexError, struct.error, safetensors.SafetensorError, scipy.io.matlab.MatReadError) as error:
        raise ValueError(f"cannot read {path.name}: {error}") from error
