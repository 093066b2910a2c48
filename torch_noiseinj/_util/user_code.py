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
    """Record, for this block, whether the user gave the images as uint8.

    The package holds such images as floats in [0, 1]. Augmentations ask ``inputs_were_bytes`` so that they can hand a
    user's code bytes again.
    """
    token = _GIVEN_AS_BYTES.set(are_bytes)
    try:
        yield
    finally:
        _GIVEN_AS_BYTES.reset(token)


def inputs_were_bytes() -> bool:
    """Return whether the user gave the current images as uint8, as recorded by ``inputs_given_as_bytes``."""
    return _GIVEN_AS_BYTES.get()


def on_a_working_device(work: Callable[[Tensor], Value], batch: Tensor) -> Value:
    """Return ``work`` of a copy of ``batch``, and try the other kind of device if it fails on the batch's own.

    After a failure on a GPU it is tried on the CPU. After a failure on the CPU it is tried on the GPU, if there is one
    and the error mentions devices. Running out of memory is not retried.
    """
    try:
        return work(batch.clone())
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:
        blames_the_device = re.search(r"(?i)cuda|gpu|device", str(error))
        if batch.device.type == "cuda":
            other_device = CPU
        elif batch.device == CPU and blames_the_device and torch.cuda.is_available():
            other_device = torch.device("cuda")
        else:
            raise
    return work(batch.to(other_device))


def on_bytes(work: Callable[[Tensor], Value], pixels: Tensor, dtype: torch.dtype | None) -> Value:
    """Scale ``pixels`` from [0, 1] to whole numbers from 0 to 255, and return ``work`` of those.

    ``work`` gets them as uint8 first. If it fails on that, it gets the same values in ``dtype``, by default float32.
    """
    brightness = (255 * pixels).round().clamp(0, 255)
    with contextlib.suppress(RuntimeError, TypeError, ValueError, AssertionError):
        return on_a_working_device(work, brightness.to(torch.uint8))
    return on_a_working_device(work, brightness.to(dtype or torch.float32))
