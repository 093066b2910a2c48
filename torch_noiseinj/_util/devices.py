"""Choosing a device that can run the fits, and keeping its arithmetic at full precision."""

import contextlib
import re
import warnings
from collections.abc import Iterator

import torch

from torch_noiseinj.errors import NumericalWarning

CPU = torch.device("cpu")


def is_present(device: torch.device) -> bool:
    """``device_count`` alone would also count GPUs that cannot start."""
    return device.type != "cuda" or (torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count())


def _why_unusable(gpu: torch.device) -> str | None:
    """A build of torch has kernels only for some generations of GPUs, but it sees the others too."""
    try:
        torch.ones(1, device=gpu).add(1).item()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0]
        return f"this build of torch cannot run a kernel on {gpu} ({reason})"
    return None


def _current_gpu() -> torch.device:
    """By its number, since other threads have their own current device."""
    return torch.device("cuda", torch.cuda.current_device())


def _automatic_device() -> torch.device:
    """The current GPU, or else the first other one that works, or else the CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [_current_gpu(), *(torch.device("cuda", index) for index in range(count))] if count else []
    device, reasons = CPU, []
    for gpu in dict.fromkeys(gpus):
        if (reason := _why_unusable(gpu)) is None:
            device = gpu
            break
        reasons.append(reason)
    if not gpus and torch.backends.mps.is_available():
        reasons.append("MPS has no float64")
    if reasons:
        chosen = "the CPU" if device == CPU else device
        warnings.warn(f"device=auto uses {chosen}, because {reasons[0]}", NumericalWarning, stacklevel=3)
    return device


def resolve_device(name: str | torch.device) -> torch.device:
    name = str(name)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError(f"unknown device {name!r}; choose from auto, cpu, cuda, cuda:N")
    if name == "auto":
        return _automatic_device()
    device = torch.device(name)
    if not is_present(device):
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        raise ValueError(f"device={name}, but torch sees {count} GPUs that it can use; use device=cpu or auto")
    if name == "cuda":
        device = _current_gpu()
    if device != CPU and (reason := _why_unusable(device)):
        raise ValueError(f"device={name}, but {reason}. Install a build for this GPU, or use device=cpu")
    return device


@contextlib.contextmanager
def _ieee_products() -> Iterator[None]:
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    saved = [backend.fp32_precision for backend in backends]
    if set(saved) <= {"none", "ieee"}:
        yield
        return
    overall = "highest"
    with contextlib.suppress(RuntimeError):  # torch refuses to say once a back end was set on its own
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, saved, strict=True):
            backend.fp32_precision = "none"  # it reads as the inherited value, which must not be pinned
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off TF32, bfloat16 products and autocast, and restore the caller's settings afterwards."""
    with _ieee_products(), torch.autocast(device.type, enabled=False):
        yield
