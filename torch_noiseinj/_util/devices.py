"""Choosing a device that can run the fits, and keeping its arithmetic at full precision."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from torch_noiseinj.errors import NumericalWarning

CPU = torch.device("cpu")


def is_present(device: torch.device) -> bool:
    """Return whether this machine has ``device``. Any device other than a CUDA one counts as present."""
    return device.type != "cuda" or (device.index or 0) < _gpu_count()


def _why_unusable(gpu: torch.device) -> str | None:
    """Run a tiny kernel on ``gpu``, and return the reason why that failed, or ``None`` if it worked.

    A build of torch has kernels only for some generations of GPUs, but it lists the others too.
    """
    try:
        torch.ones(1, device=gpu).add(1).item()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0]
        return f"this build of torch cannot run a kernel on {gpu} ({reason})"
    return None


def _current_gpu() -> torch.device:
    """Return this thread's current GPU with its index, so that it means the same GPU in other threads."""
    return torch.device("cuda", torch.cuda.current_device())


def _gpu_count() -> int:
    """Return the number of GPUs. It is 0 if CUDA cannot start, where ``device_count`` may still be positive."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _advice_for_unseen_gpu() -> str:
    """Say why torch may see no GPU on a machine that has one."""
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return (
        f"This torch {build}, and nvidia-smi shows the newest CUDA that your driver supports. Update the driver, "
        "install a torch that suits it, or use device=cpu"
    )


def _automatic_device() -> torch.device:
    """Choose the current GPU if it works, or else the first other GPU that works, or else the CPU.

    A warning gives the reason if a GPU had to be passed over.
    """
    count = _gpu_count()
    gpus = [_current_gpu(), *(torch.device("cuda", index) for index in range(count))] if count else []
    device, reasons = CPU, []
    for gpu in dict.fromkeys(gpus):  # each once, with the current one first
        if (reason := _why_unusable(gpu)) is None:
            device = gpu
            break
        reasons.append(reason)
    if not gpus and torch.backends.mps.is_available():
        reasons.append("Apple's GPU back end MPS has no float64, which the fits need")
    if reasons:
        chosen = "the CPU" if device == CPU else device
        warnings.warn(f"device=auto uses {chosen}, because {reasons[0]}", NumericalWarning, stacklevel=3)
    return device


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device that ``auto``, ``cpu``, ``cuda`` or ``cuda:N`` stands for.

    A GPU that is absent, or cannot run this build of torch, is refused.
    """
    name = str(name)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError(f"unknown device {name!r}; choose from auto, cpu, cuda, cuda:N")
    if name == "auto":
        return _automatic_device()
    device = torch.device(name)
    if not is_present(device):
        advice = "Use device=cpu or device=auto" if _gpu_count() else _advice_for_unseen_gpu()
        raise ValueError(f"you set device={name}, but torch sees {_gpu_count()} GPUs. {advice}")
    if name == "cuda":
        device = _current_gpu()
    if device != CPU and (reason := _why_unusable(device)):
        raise ValueError(
            f"you set device={name}, but {reason}. Install a build of torch for this GPU, or use device=cpu"
        )
    return device


def _restore_precisions(saved: list[tuple[Any, str]]) -> None:
    """Give each of torch's back ends its ``fp32_precision`` back.

    One that is set to "none" reports the value that it inherits. Writing that value back would stop it from inheriting,
    so "none" is tried first.
    """
    for backend, precision in saved:
        backend.fp32_precision = "none"
        if backend.fp32_precision != precision:
            backend.fp32_precision = precision


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off TF32, bfloat16 products and autocast, and restore the caller's settings afterwards.

    torch has an older setting beside each newer one, and its getter raises once the two disagree. So both are set.
    """
    backends: Any = torch.backends
    products = [backends.cuda.matmul, backends.mkldnn.matmul]
    convolutions = [backends.cudnn.conv, backends.cudnn.rnn] if device.type == "cuda" else [backends.mkldnn.conv]
    saved = [(backend, backend.fp32_precision) for backend in (*products, *convolutions)]
    with contextlib.ExitStack() as stack:
        if not {precision for _, precision in saved} <= {"none", "ieee"}:  # both mean full precision
            stack.callback(_restore_precisions, saved)
            with contextlib.suppress(RuntimeError):
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            if device.type == "cuda":
                with contextlib.suppress(RuntimeError):
                    stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
                    backends.cudnn.allow_tf32 = False
            for backend in convolutions:
                backend.fp32_precision = "ieee"
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
