"""Finding out which members a subclass or an instance overrides.

Some members describe what a class does, so that a faster computation can replace the class's own code. An
augmentation's ``law`` is one. A subclass that changes the behaviour still inherits such a description, which is then
wrong. So before it relies on one, the package checks that nothing relevant is overridden below the class that gave it.
"""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn


def class_of(instance_or_class: Any) -> type:
    """Return a class as it is, and for an instance its class."""
    return instance_or_class if isinstance(instance_or_class, type) else type(instance_or_class)


def owner(instance_or_class: Any, member: str) -> type:
    """Return the class that defines the attribute ``member`` of an instance or a class. It may be an ancestor."""
    return next(ancestor for ancestor in class_of(instance_or_class).__mro__ if member in vars(ancestor))


def overridden(instance_or_class: Any, base: type, members: Iterable[str]) -> list[str]:
    """Return the names of those ``members`` that an instance or a class defines differently from the class ``base``.

    A forward hook on a module counts as an override of ``forward``, and is listed as "forward (by a hook)".
    """
    members = list(members)
    look_up = inspect.getattr_static  # which does not run properties
    changed = [name for name in members if look_up(instance_or_class, name, None) != look_up(base, name, None)]
    if "forward" in members and _has_forward_hooks(instance_or_class):
        changed.append("forward (by a hook)")
    return changed


def _has_forward_hooks(module: Any) -> bool:
    return isinstance(module, nn.Module) and bool(module._forward_hooks or module._forward_pre_hooks)
