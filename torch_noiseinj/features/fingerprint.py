"""Fingerprints that tell whether a user's code is still the same as when a result or a model was stored.

An activation's fingerprint goes into the metadata of a state dict, and not among its keys, so that those remain the
model's parameters and buffers.
"""

import contextlib
import hashlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import in_mode, seeded
from torch_noiseinj.activations import Activation, unwrapped

# A user's activation has no reliable name, so it is recognised by its values at these inputs. Stored state dicts hold
# those values, so the inputs must never change.
_PROBE_INPUTS = (-9.7, -2.9, -1.1, -0.3, 0.2, 0.7, 1.9, 9.3)
# How far the values may differ. This is loose, because either model may be in half precision.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-2, 1e-4
# How far the numbers of two fingerprints may differ. Stored ones may have only three digits.
_SHARE_OF_NUMBER, _SHARE_OF_NORM = 5e-3, 1e-3


def state_hash(module: nn.Module) -> str:
    """Return 16 hexadecimal digits that depend on the exact bytes of all tensors in the module's state dict."""
    digest = hashlib.sha256()
    for value in module.state_dict().values():
        if isinstance(value, Tensor):
            digest.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def behaviour(output: Tensor) -> str:
    """Summarise the ``output`` of a user's code as short text, by which a change in that code can be noticed.

    The text holds the output's norm and its projection on a fixed random direction. ``Fingerprint`` compares them.
    """
    values = output.double().flatten().cpu()
    direction = torch.from_numpy(np.random.default_rng(0).standard_normal(len(values)))
    return f"{values.norm():.6g} {values @ direction:.6g}"


def function_fingerprint(function: Callable[[Tensor], Tensor]) -> str:
    """Return a summary of an elementwise function's values, by which a later command sees that it has changed."""
    with seeded(CPU, 0):
        return behaviour(function(torch.linspace(-4, 4, 100, dtype=torch.float64, device=CPU)))


class Fingerprint(str):
    """Text that may hold the numbers of ``behaviour``, and equals another if those differ only by rounding."""

    def _parts(self) -> tuple[str, list[float]]:
        """Return the text without those two numbers, and the numbers."""
        found = re.fullmatch(r"(\S+ )?(\d[\d.e+-]*) (-?\d[\d.e+-]*)(,.*)?", self)
        return (f"{found[1]}{found[4]}", [float(found[2]), float(found[3])]) if found else (str(self), [])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str):
            return False
        (text, numbers), (other_text, other_numbers) = self._parts(), Fingerprint(other)._parts()
        if text != other_text or not numbers:
            return text == other_text
        return np.allclose(numbers, other_numbers, _SHARE_OF_NUMBER, _SHARE_OF_NORM * numbers[0])

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._parts()[0])


def fingerprint(activation: Activation, matrix: Tensor) -> dict[str, Any]:
    """Return the name of ``activation`` and its values at a few fixed inputs, by which it can be recognised later.

    ``matrix`` is the model's feature matrix F, which gives the width, the dtype and the device. The values are ``None``
    if they cannot be computed, as on the meta device.
    """
    function, values = unwrapped(activation), None
    mode = in_mode(function, training=False) if isinstance(function, nn.Module) else contextlib.nullcontext()
    with contextlib.suppress(RuntimeError), mode, seeded(matrix.device, 0), torch.no_grad():
        # Give it the model's full width, since it may have a parameter for each feature.
        preactivations = matrix.new_tensor(_PROBE_INPUTS)[:, None].repeat(1, matrix.shape[1])
        values = activation(preactivations)[:, 0].tolist()
    return {"name": activation.name, "values": values}


def _may_have_state(activation: Activation) -> bool:
    """Return whether the activation may depend on parameters: a module that has some, a bound method or a closure."""
    function = unwrapped(activation)
    if isinstance(function, nn.Module):
        return bool(function.state_dict())
    return inspect.ismethod(function) or bool(getattr(function, "__closure__", None))


def check_fingerprint(stored: dict[str, Any], activation: Activation, matrix: Tensor) -> None:
    """Raise a ``ValueError`` if ``activation`` computes other values than the one whose fingerprint was ``stored``."""
    current = fingerprint(activation, matrix)
    has_same_name = current["name"] == stored["name"]
    if current["values"] is None or stored["values"] is None:
        return
    if has_same_name and _may_have_state(activation):  # its values may change once the state dict is loaded
        return
    if not np.allclose(stored["values"], current["values"], _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True):
        stored_activation = "another function of that name" if has_same_name else f"activation={stored['name']}"
        raise ValueError(
            f"this model has activation={current['name']}, but the state dict comes from a model with "
            f"{stored_activation}. Build the model with the same activation before you load the state dict"
        )
