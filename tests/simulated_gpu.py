"""A stand-in for a GPU, which computes on the CPU. It shows nothing about CUDA's speed or rounding.

Its tensors say that they are on ``cuda:0``. Like CUDA, it refuses to mix them with those of the CPU, to give them to
NumPy, and to draw them from a generator of the CPU. It counts the calls that launch a kernel, and those that make the
host wait for the device.
"""

import contextlib
from collections import Counter
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda:0")
_WAITS = {
    *("item", "tolist", "__float__", "__int__", "__index__", "__bool__", "__format__", "equal", "nonzero", "unique"),
    *("linalg_solve", "linalg_eigh", "linalg_cholesky", "linalg_svd", "linalg_inv", "coalesce", "bincount"),
}
_MAY_MIX = {"copy_", "expand_as", "view_as", "reshape_as", "new_tensor", "_has_compatible_shallow_copy_type", "__set__"}


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = torch.device(device).type == "cuda"


def _holder(tensor):
    """Views share their storage, and so their device."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _on_gpu(tensor):
    return getattr(_holder(tensor), "on_gpu", False)


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class SimulatedGPU(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.launches, self.waits = Counter(), Counter()

    def _moved(self, tensor, to_gpu):
        if to_gpu == _on_gpu(tensor):
            return tensor
        self.waits["copy"] += 1
        copy = tensor.clone()
        _holder(copy).on_gpu = to_gpu
        return copy

    def _to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = GPU if _on_gpu(args[0]) else "cpu", args[0].dtype
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        result = tensor.to(dtype or tensor.dtype, copy=copy)
        _holder(result).on_gpu = _on_gpu(tensor)
        return result if device is None else self._moved(result, device.type == "cuda")

    def _check(self, name, args, kwargs, on_gpu):
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("NumPy cannot read a tensor on the GPU")
        if (generator := kwargs.get("generator")) is not None and getattr(generator, "on_gpu", False) != on_gpu:
            raise RuntimeError(f"{name} got a generator of another device")
        on_cpu = [each for each in _tensors((args, kwargs)) if each.ndim and not _on_gpu(each)]
        is_indexed_gpu = name in ("__getitem__", "__setitem__") and _on_gpu(args[0])
        if on_gpu and on_cpu and not (is_indexed_gpu or name in _MAY_MIX):
            raise RuntimeError(f"{name} got tensors on both the GPU and the CPU")
        is_masked = is_indexed_gpu and any(each.dtype == torch.bool for each in _tensors(args[1]))
        if on_gpu and (name in _WAITS or name == "new_tensor" or is_masked or (is_indexed_gpu and on_cpu)):
            self.waits[name] += 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        given = _tensors((args, kwargs))
        on_gpu = any(map(_on_gpu, given))
        if name == "__get__" and on_gpu and func.__self__.__name__ in ("device", "is_cuda"):
            return GPU if func.__self__.__name__ == "device" else True
        if name == "to":
            return self._to(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return self._moved(args[0], name == "cuda")
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
            if name in ("tensor", "as_tensor"):
                result = func(*args, **kwargs)
                _holder(result).on_gpu = any(map(_on_gpu, given))
                return self._moved(result, on_gpu)
        kwargs.pop("driver", None)  # which only CUDA takes
        self._check(name, args, kwargs, on_gpu)
        result = func(*args, **kwargs)
        new = [each for each in _tensors(result) if not any(_holder(each) is _holder(old) for old in given)]
        if on_gpu:
            for each in new:
                _holder(each).on_gpu = True
            if new or (name.endswith("_") and not name.endswith("__")) or name.startswith(("__i", "__set")):
                self.launches[name] += 1
        return result


@contextlib.contextmanager
def simulated_gpu():
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "simulated",
        "mem_get_info": (2**36, 2**36),
        "memory_reserved": 0,
        "device": contextlib.nullcontext(),
        "is_current_stream_capturing": False,
        **dict.fromkeys(("get_rng_state", "set_rng_state", "manual_seed")),
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(mock.patch.object(torch, "Generator", _Generator))
        yield stack.enter_context(SimulatedGPU())
