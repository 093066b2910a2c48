"""Building a user's objects from configurations that name their code with Hydra's ``_target_``.

Importing a target runs its code. For safety, a target that only a stored run or model names is never imported: the user
must name it again.
"""

import os
import pkgutil
import sys
from collections.abc import Collection, Mapping
from typing import Any

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import seeded

TARGET = "_target_"


def targets_in(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Return every ``_target_`` in nested dicts and lists, as {dotted key: target}. The keys begin with ``prefix``."""
    if isinstance(tree, list):
        tree = dict(enumerate(tree))
    if not isinstance(tree, Mapping):
        return {}
    targets: dict[str, Any] = {}
    for name, value in tree.items():
        if name == TARGET and value is not None:
            targets[f"{prefix}{name}"] = value
        targets |= targets_in(value, f"{prefix}{name}.")
    return targets


def unnamed_targets(tree: Any, named: Collection[Any]) -> dict[str, Any]:
    """Return the ``_target_`` entries of ``tree``, by dotted key, that are not among those which the user ``named``."""
    return {key: value for key, value in targets_in(tree).items() if value not in named}


def _root_cause(error: BaseException) -> BaseException:
    """Follow the chain of ``raise ... from`` back to the exception that started it, and return that."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _search_working_folder() -> None:
    """Let the Python modules in the working folder be imported, as they are by ``python -m``."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_function(key: str, dotted_name: str) -> Any:
    """Import the function with that name, such as ``torch.tanh``, which the user gave as the value of ``key``.

    A class, such as ``torch.nn.Mish``, is instantiated without arguments.
    """
    _search_working_folder()
    try:
        function = pkgutil.resolve_name(dotted_name)
        with seeded(CPU, 0):
            function = function() if isinstance(function, type) else function
    except Exception as error:  # importing runs the user's code, which can raise anything
        raise ValueError(f"{key}={dotted_name} cannot be imported: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise ValueError(f"{key}={dotted_name} must name a function, but it is a {type(function).__name__}")
    return function


def instantiate(key: str, recipe: Mapping[str, Any]) -> Any:
    """Build the module or function that ``recipe``, a ``_target_`` with its arguments, describes.

    The global generators are seeded, so random initial weights are the same each time. Python modules in the working
    folder can be imported too. ``key`` is the recipe's place in the configuration, for messages.
    """
    from hydra.errors import InstantiationException  # slow to import
    from hydra.utils import instantiate as hydra_instantiate

    if not recipe.get(TARGET):
        raise ValueError(f"{key} needs a {TARGET} that names your code, such as my_module.MyClass")
    if "${" in repr(recipe):  # Hydra would resolve that, perhaps to a hidden ``_target_``
        raise ValueError(
            f"{key} holds an unresolved interpolation, ${{...}}. For safety it is not evaluated, since it could name "
            "code to import. Write the value itself"
        )
    _search_working_folder()
    try:
        with seeded(CPU, 0):
            instance = hydra_instantiate(dict(recipe), _convert_="all")
    except InstantiationException as error:
        cause, hint = _root_cause(error), ""
        if "positional argument" in str(cause):
            hint = f". If it is a function that should be called on each batch, add +{key}._partial_=true"
        raise ValueError(f"{key}: cannot make {recipe[TARGET]}: {type(cause).__name__}: {cause}{hint}") from error
    if not callable(instance):
        raise ValueError(
            f"{key}: {recipe[TARGET]} must return a module or a function, but it gave a {type(instance).__name__}"
        )
    return instance
