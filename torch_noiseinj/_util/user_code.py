"""Calling a user's function on a batch, on a device and in a dtype that it accepts.

Code that was written on a laptop may call NumPy or make tensors on the CPU, and code that was written for a GPU may
hold tensors there. A function does not say which it is, so each way is tried in turn.
"""

import contextlib
import contextvars
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from torch_noiseinj._util.devices import CPU

Value = TypeVar("Value")

_GIVEN_AS_BYTES = contextvars.ContextVar("given_as_bytes", default=False)


@contextlib.contextmanager
def inputs_given_as_bytes(are_bytes: bool) -> Iterator[None]:
    """Tell the augmentations that run in this block whether their pixels in [0, 1] were given as bytes."""
    token = _GIVEN_AS_BYTES.set(are_bytes)
    try:
        yield
    finally:
        _GIVEN_AS_BYTES.reset(token)


def inputs_were_bytes() -> bool:
    return _GIVEN_AS_BYTES.get()


def on_a_working_device(work: Callable[[Tensor], Value], batch: Tensor) -> Value:
    """Do the ``work`` on a copy of the batch: where the batch is if that works, or else on the CPU or the GPU."""
    try:
        return work(batch.clone())
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:
        if batch.device.type == "cuda":
            other_device = CPU
        elif batch.device == CPU and re.search(r"(?i)cuda|gpu|device", str(error)) and torch.cuda.is_available():
            other_device = torch.device("cuda")
        else:
            raise
    return work(batch.to(other_device))


def on_bytes(work: Callable[[Tensor], Value], pixels: Tensor, dtype: torch.dtype | None) -> Value:
    """Do the ``work`` on pixels of [0, 1] as bytes. If it fails on those, it gets floats from 0 to 255 in ``dtype``."""
    levels = (255 * pixels).round().clamp(0, 255)
    with contextlib.suppress(RuntimeError, TypeError, ValueError, AssertionError):
        return on_a_working_device(work, levels.to(torch.uint8))
    return on_a_working_device(work, levels.to(dtype or torch.float32))
