"""When a shortcut may stand in for an object's own code.

A class claims a shortcut by defining a member, such as an augmentation's ``law``. The claim describes the behaviour
that this class has, so a subclass or an instance that changes the behaviour does not inherit it.
"""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn


def class_of(thing: Any) -> type:
    return thing if isinstance(thing, type) else type(thing)


def owner(thing: Any, member: str) -> type:
    """The class from which an object or a class has ``member``."""
    return next(kind for kind in class_of(thing).__mro__ if member in vars(kind))


def overridden(thing: Any, base: type, members: Iterable[str]) -> list[str]:
    """The ``members`` in which an object or a class differs from ``base``. A hook changes a module's ``forward``."""
    members = list(members)
    changed = [
        member
        for member in members
        if inspect.getattr_static(thing, member, None) != inspect.getattr_static(base, member, None)
    ]
    if "forward" in members and isinstance(thing, nn.Module) and (thing._forward_hooks or thing._forward_pre_hooks):
        changed.append("forward (by a hook)")
    return changed
