"""A user's activation in a saved model, whose file holds only its name and its values at a few inputs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from torch_noiseinj._util.instantiation import import_function
from torch_noiseinj.activations import ACTIVATIONS, Activation, get_activation
from torch_noiseinj.features.fingerprint import fingerprint

# How far the values may differ from the stored ones. Both are in float64, but the function may compute in float32.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-5, 1e-6


def is_built_in(activation: Activation) -> bool:
    """Return whether this is one of the package's activations. A user's function may have the name of one."""
    return ACTIVATIONS.get(activation.name) == activation


def name_to_import(name: str) -> str:
    """Return what a command must give as ``--activation``: the name if it is a dotted one, and else a placeholder."""
    return name if "." in name and all(map(str.isidentifier, name.split("."))) else "MODULE.FUNCTION"


@dataclass(frozen=True)
class MissingFunction:
    """Stands in for a user's activation in a loaded model, until the user gives that function again."""

    name: str
    values: list[float] | None  # of the function, as ``fingerprint`` gives them

    def __call__(self, h: Tensor) -> Tensor:
        raise ValueError(
            f"the saved model does not include its activation, {self.name}, and for safety does not import it by "
            f"itself. If you trust that code, name it: --activation {name_to_import(self.name)}, or in Python "
            "load_model(path, activation=...)"
        )


def stored_activation(activation: Activation, matrix: Tensor) -> Any:
    """Return what a model's file holds of an activation: a built-in one's name, and for any other its fingerprint."""
    if isinstance(activation.function, MissingFunction):
        return vars(activation.function)
    return activation.name if is_built_in(activation) else fingerprint(activation, matrix)


def restored_activation(stored: Any) -> Activation:
    """Rebuild an activation from the result of ``stored_activation``, without importing anything."""
    return get_activation(stored) if isinstance(stored, str) else Activation(stored["name"], MissingFunction(**stored))


def checked_activation(given: Any, saved: Activation, matrix: Tensor) -> Activation:
    """Return the activation ``given`` as a function or a name, if it has the values of the ``saved`` one.

    The values are those at a few fixed inputs, and ``None`` where they could not be computed. ``matrix`` is the model's
    F, which gives their width and dtype.
    """
    if is_built_in(saved):
        raise ValueError(f"this model includes its activation, {saved.name}, and takes no other")
    is_dotted = isinstance(given, str) and "." in given
    function = import_function("activation", given) if is_dotted else given
    activation = replace(get_activation(function), name=saved.name)
    expected, actual = stored_activation(saved, matrix)["values"], fingerprint(activation, matrix)["values"]
    tolerances = {"rtol": _RELATIVE_TOLERANCE, "atol": _ABSOLUTE_TOLERANCE}
    if expected is not None and (actual is None or not np.allclose(actual, expected, equal_nan=True, **tolerances)):
        raise ValueError(
            f"the given activation has other values than {saved.name} had when the model was fitted. Give that same "
            "function, or fit the model again"
        )
    return activation
