"""Copies of a user's module on other devices. A copy is made once, and again only when the module has changed."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torch_noiseinj._util.modules import module_of


def _snapshot(module: nn.Module) -> list[Any]:
    """Return a cheap summary of a module's tensors, plain attributes and hooks, which changes when they do.

    A tensor's version counts its changes in place. Changes made through ``.data`` are not counted, so its sum is
    included too.
    """
    tensors = itertools.chain(module.parameters(), module.buffers())
    state: list[Any] = [(id(tensor), tensor._version, tensor.detach().sum().tolist()) for tensor in tensors]
    for layer in module.modules():
        settings = {name: value for name, value in vars(layer).items() if isinstance(value, int | float | str | tuple)}
        del settings["training"]  # the network always runs in eval mode
        hook_ids = [*layer._forward_hooks, *layer._forward_pre_hooks]
        state.append((id(layer), repr(settings), hook_ids))
    return state


class DeviceCopies:
    """A cache of copies of a user's module on other devices, so that the module itself never has to be moved."""

    def __init__(self) -> None:
        # For each device: a snapshot of the original at the time of copying, and the copy.
        self._copies: dict[torch.device, tuple[list[Any], Callable[[Any], Any]]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle or copy this as an empty cache, so that a saved model holds no duplicates of the network."""
        return type(self), ()

    def on(self, device: torch.device, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return a copy on ``device`` of ``function``, which is a module or a bound method of one.

        The copy is cached, and made anew only if the module has changed since.
        """
        module = module_of(function)
        assert module is not None
        snapshot = [getattr(function, "__func__", None), *_snapshot(module)]  # which method it is, and the state
        if device not in self._copies or self._copies[device][0] != snapshot:
            duplicate = copy.deepcopy(function)
            getattr(duplicate, "__self__", duplicate).to(device)  # type: ignore[union-attr]
            self._copies[device] = snapshot, duplicate
        return self._copies[device][1]
