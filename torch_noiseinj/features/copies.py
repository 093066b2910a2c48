"""Copies of a user's module on other devices. A copy is made once, and again only when the module has changed."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torch_noiseinj._util.modules import module_of


def _state_of(module: nn.Module) -> list[Any]:
    """What a copy must share with the module: its tensors, its plain settings, and its hooks.

    A tensor's version counts the changes in place. Those made through ``.data`` show only in its sum.
    """
    tensors = itertools.chain(module.parameters(), module.buffers())
    state: list[Any] = [(id(each), each._version, each.detach().sum().tolist()) for each in tensors]
    for part in module.modules():
        settings = {name: value for name, value in vars(part).items() if isinstance(value, int | float | str | tuple)}
        del settings["training"]
        state.append((id(part), repr(settings), [*part._forward_hooks, *part._forward_pre_hooks]))
    return state


class DeviceCopies:
    """It is empty again when it is pickled or copied."""

    def __init__(self) -> None:
        self._copies: dict[torch.device, tuple[list[Any], Callable[[Any], Any]]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def on(self, device: torch.device, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A copy on ``device`` of a module, or of one of its methods."""
        module = module_of(function)
        assert module is not None
        state = [getattr(function, "__func__", None), *_state_of(module)]
        if device not in self._copies or self._copies[device][0] != state:
            duplicate = copy.deepcopy(function)
            getattr(duplicate, "__self__", duplicate).to(device)  # type: ignore[union-attr]
            self._copies[device] = state, duplicate
        return self._copies[device][1]
