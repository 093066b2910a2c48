"""Calling a user's function on a batch, on a device and in a dtype that it accepts.

Code that was written on a laptop may call NumPy or make tensors on the CPU, and code that was written for a GPU may
hold tensors there. A function does not say which it is, so each way is tried in turn, once.
"""

import contextlib
import contextvars
import re
import warnings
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


class Caller:
    """Calls one function of the user's, which messages call ``name``, on batches in a form that it accepts.

    The first batch shows which form that is. All later ones get the same, so an error on one of them is an error.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        # For the device of a batch, and for whether it holds bytes: the device and the dtype that have worked.
        self._forms: dict[tuple[torch.device, bool], tuple[torch.device, torch.dtype | None]] = {}

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Pickle or copy this without what it has found out, which may not hold on another machine."""
        return type(self), (self.name,)

    def __call__(self, work: Callable[[Tensor], Value], batch: Tensor) -> Value:
        """Return ``work`` of a copy of ``batch``: on its own device if that works, and else on the other kind."""
        return self._call(work, batch, [None])

    def on_bytes(self, work: Callable[[Tensor], Value], pixels: Tensor, dtype: torch.dtype | None) -> Value:
        """Scale ``pixels`` from [0, 1] to whole numbers from 0 to 255, and return ``work`` of those.

        ``work`` gets them as uint8 if it accepts that, and else in ``dtype``, by default float32.
        """
        return self._call(work, (255 * pixels).round().clamp(0, 255), [torch.uint8, dtype or torch.float32])

    def _call(self, work: Callable[[Tensor], Value], batch: Tensor, dtypes: list[torch.dtype | None]) -> Value:
        """Call ``work`` in the form that is known to work, or else try the ``dtypes`` on one device after another."""
        kind = batch.device, torch.uint8 in dtypes
        if kind in self._forms:
            return work(batch.to(*self._forms[kind], copy=True))
        untried = [(batch.device, dtype) for dtype in dtypes]
        while True:
            device, dtype = untried.pop(0)
            try:
                result = work(batch.to(device, dtype, copy=True))
                break
            except (RuntimeError, TypeError, ValueError, AssertionError) as error:
                if not untried and device == batch.device and (other := _other_device(device, error)):
                    untried = [(other, dtype) for dtype in dtypes]
                if not untried or is_out_of_memory(error):
                    raise
        self._forms[kind] = device, dtype
        if device == CPU != batch.device:
            warnings.warn(f"{self.name} fails on {batch.device}, so it runs on the CPU, which is slower", stacklevel=2)
        return result


def is_out_of_memory(error: Exception) -> bool:
    """Whether the memory has run out. On the CPU, torch says so by a plain ``RuntimeError``."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("out of memory|allocate memory", str(error)))


def _other_device(device: torch.device, error: Exception) -> torch.device | None:
    """Return where to try next: on the CPU after a GPU, and on a GPU if the ``error`` blames the device."""
    if not isinstance(error, RuntimeError | TypeError):
        return None
    if device.type == "cuda":
        return CPU
    blames_the_device = device == CPU and re.search(r"(?i)cuda|gpu|device", str(error))
    return torch.device("cuda") if blames_the_device and torch.cuda.is_available() else None
