"""Calling a user's module, and leaving it and the global generators as they were."""

import contextlib
import itertools
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_GLOBAL_GENERATORS = threading.RLock()


def module_of(function: Any) -> nn.Module | None:
    """The function if it is a module, or the module whose method it is."""
    owner = function if isinstance(function, nn.Module) else getattr(function, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def _floats(function: Any) -> Tensor | None:
    module = module_of(function)
    tensors = () if module is None else itertools.chain(module.parameters(), module.buffers())
    return next((each for each in tensors if each.is_floating_point()), None)


def dtype_of(function: Any) -> torch.dtype | None:
    return None if (tensor := _floats(function)) is None else tensor.dtype


def device_of(function: Any) -> torch.device | None:
    return None if (tensor := _floats(function)) is None else tensor.device


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


@contextlib.contextmanager
def in_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    modes = [(each, each.training) for each in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for each, mode in modes:
            each.training = mode


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global generators of Python, of NumPy, and of torch for the CPU and for ``device``."""
    gpus = [device] if device.type == "cuda" else []
    with _GLOBAL_GENERATORS, torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
