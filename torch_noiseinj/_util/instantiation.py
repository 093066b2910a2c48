"""Making a user's objects from Hydra's ``_target_``. What a stored run or model names is never imported on its word."""

import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import seeded

TARGET = "_target_"


def targets_in(tree: Any, key: str = "") -> dict[str, Any]:
    """Each ``_target_`` at any depth, by its dotted key."""
    if isinstance(tree, list):
        tree = dict(enumerate(tree))
    found: dict[str, Any] = {}
    for name, value in tree.items() if isinstance(tree, Mapping) else ():
        if name == TARGET and value is not None:
            found[f"{key}{name}"] = value
        found |= targets_in(value, f"{key}{name}.")
    return found


def unnamed_targets(tree: Any, named: Collection[Any]) -> dict[str, Any]:
    return {key: value for key, value in targets_in(tree).items() if value not in named}


def has_interpolation(tree: Any) -> bool:
    """Hydra would resolve it, and so could make a ``_target_`` of text."""
    return "${" in repr(tree)


def instantiate(key: str, recipe: Mapping[str, Any]) -> Any:
    """Random weights are the same each time. A module in the working folder is found too."""
    from hydra.errors import InstantiationException  # slow to import
    from hydra.utils import instantiate as make

    if not recipe.get(TARGET):
        raise ValueError(f"{key} needs a {TARGET}, such as my_module.MyClass")
    if has_interpolation(recipe):
        raise ValueError(f"{key} must not hold an interpolation, ${{...}}, once the command's own are resolved")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with seeded(CPU, 0):
            made = make(dict(recipe), _convert_="all")
    except InstantiationException as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        hint = f". For a function of a batch, add +{key}._partial_=true" if "positional argument" in str(cause) else ""
        raise ValueError(f"{key}: cannot make {recipe[TARGET]}: {type(cause).__name__}: {cause}{hint}") from error
    if not callable(made):
        raise ValueError(f"{key}: {recipe[TARGET]} gave a {type(made).__name__}, not a module or a function")
    return made
