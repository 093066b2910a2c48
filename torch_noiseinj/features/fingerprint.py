"""Telling whether a user's code is still the one behind a stored result.

That of an activation goes into a state dict's metadata, so that its keys remain the model's parameters and buffers.
"""

import contextlib
import hashlib
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_noiseinj._util.modules import in_mode, seeded
from torch_noiseinj.activations import Activation, unwrapped

# A user's function has no reliable name, so its values at these points count. Stored state dicts depend on them.
_PROBES = (-9.7, -2.9, -1.1, -0.3, 0.2, 0.7, 1.9, 9.3)


def state_hash(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for value in module.state_dict().values():
        if isinstance(value, Tensor):
            digest.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def behaviour(output: Tensor) -> str:
    """A few digits of what some code made of fixed inputs, which rounding is unlikely to change."""
    values = output.double().flatten().cpu()
    weights = torch.from_numpy(np.random.default_rng(0).standard_normal(len(values)))
    return f"{values.norm():.4g} {values @ weights:.3g}"


def fingerprint(activation: Activation, matrix: Tensor) -> dict[str, Any]:
    """``matrix`` is the model's F. The values are ``None`` where they cannot be had, as on the meta device."""
    function, values = unwrapped(activation), None
    mode = in_mode(function, training=False) if isinstance(function, nn.Module) else contextlib.nullcontext()
    with contextlib.suppress(RuntimeError), mode, seeded(matrix.device, 0), torch.no_grad():
        h = matrix.new_tensor(_PROBES)[:, None].repeat(1, matrix.shape[1])  # it may treat each feature differently
        values = activation(h)[:, 0].tolist()
    return {"name": activation.name, "values": values}


def _may_have_state(activation: Activation) -> bool:
    """Such a function may get its parameters from the very state dict that is being loaded."""
    function = unwrapped(activation)
    if isinstance(function, nn.Module):
        return bool(function.state_dict())
    return inspect.ismethod(function) or bool(getattr(function, "__closure__", None))


def check_fingerprint(stored: dict[str, Any], activation: Activation, matrix: Tensor) -> None:
    own = fingerprint(activation, matrix)
    if (
        own["values"] is None
        or stored["values"] is None
        or (own["name"] == stored["name"] and _may_have_state(activation))
    ):
        return
    if not np.allclose(
        stored["values"], own["values"], rtol=1e-2, atol=1e-4, equal_nan=True
    ):  # either may be in half precision
        theirs = "another function of that name" if own["name"] == stored["name"] else f"activation={stored['name']}"
        raise ValueError(
            f"this model has activation={own['name']}, but the state dict is of one with {theirs}; build the model "
            "with the same activation"
        )
