"""Inspecting and calling a user's module, while leaving it and the global random generators as they were."""

import contextlib
import itertools
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_GLOBAL_GENERATORS_LOCK = threading.RLock()  # all threads share those generators, so only one may seed them at a time


def module_of(function: Any) -> nn.Module | None:
    """Return ``function`` if it is a module, the module if it is a bound method of one, and otherwise ``None``."""
    owner = function if isinstance(function, nn.Module) else getattr(function, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def _first_float_tensor(function: Any) -> Tensor | None:
    """Return the first floating-point parameter or buffer of the module behind ``function``, if there is one."""
    module = module_of(function)
    tensors = () if module is None else itertools.chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


def dtype_of(function: Any) -> torch.dtype | None:
    """Return the dtype of the weights of a module or its method, or ``None`` if there are no floating-point weights."""
    return None if (tensor := _first_float_tensor(function)) is None else tensor.dtype


def device_of(function: Any) -> torch.device | None:
    """Return the device of the weights of a module or its method, or ``None`` without floating-point weights."""
    return None if (tensor := _first_float_tensor(function)) is None else tensor.device


def name_of(function: Any) -> str:
    """Return a function's name, or for a callable object the name of its class."""
    return getattr(function, "__name__", type(function).__name__)


@contextlib.contextmanager
def in_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Put ``module`` into training or eval mode for this block, and then give each submodule its former mode back."""
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for submodule, mode in modes:
            submodule.training = mode


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global random generators for this block, and restore their states afterwards.

    These are the generators of Python and NumPy, and those of torch for the CPU and for ``device``.
    """
    gpus = [device] if device.type == "cuda" else []
    with _GLOBAL_GENERATORS_LOCK, torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))  # NumPy takes a large seed only in words of 32 bits
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
