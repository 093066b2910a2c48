"""From the name of a device to one that can run the fits."""

import re
import warnings

import torch

from torch_noiseinj.errors import NumericalWarning


def resolve_device(name: str | torch.device) -> torch.device:
    name = str(name)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError(f"unknown device {name!r}; choose from auto, cpu, cuda, cuda:N")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and torch.backends.mps.is_available():
            warnings.warn("device=auto uses the CPU, because MPS has no float64", NumericalWarning, stacklevel=2)
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={name}, but torch sees {torch.cuda.device_count()} GPUs; use device=cpu or auto")
    return device
