"""All declared keys in one table."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

import pydantic

from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.config.key import Effect, Key, Swept, declarations
from torch_noiseinj.config.mistyped import unknown_key
from torch_noiseinj.config.points import SWEPT_KEYS, key_of
from torch_noiseinj.config.run import Diagnostics, Layout, Reporting, Schedule
from torch_noiseinj.config.training import Training
from torch_noiseinj.config.user_code import UserCode

_MODELS = SourceOptions, Training, Layout, Diagnostics, Schedule, Reporting, UserCode

# The strengths, such as noise.std, are not among these: each augmentation declares its own.
KEYS: dict[str, Key] = {
    "methods": Key(effect=Effect.POINTS),
    **{key_of(field): key for field, key in SWEPT_KEYS.items()},
    "panels": Key(effect=Effect.POINTS, elsewhere="refused"),
    **{name: key for model in _MODELS for name, key in declarations(model).items()},
}


def keys_where(condition: Callable[[Key], object]) -> set[str]:
    """Return the names of the keys whose declarations meet the condition."""
    return {name for name, key in KEYS.items() if condition(key)}


def keys_with(*effects: Effect) -> set[str]:
    """Return the names of the keys that are declared with any of these effects."""
    return keys_where(lambda key: key.effect in effects)


def is_under(key: str, groups: Iterable[str]) -> bool:
    """Whether a dotted key is one of the ``groups``, or lies within one."""
    return any(key == group or key.startswith(f"{group}.") for group in groups)


def declared_type(key: str) -> Any:
    """Return the type that validates a dotted key on its own, or ``None`` if no model here declares one.

    A group of keys, such as ``tuning``, gives ``None`` too. The type carries the field's validators and bounds.
    """
    if isinstance(declaration := KEYS.get(key), Swept):
        return declaration.values
    fields = {name: field for model in _MODELS for name, field in model.model_fields.items()}
    for name in key.split("."):  # walk down through the groups, each of which is a model with fields of its own
        if name not in fields:
            return None
        field = fields[name]
        fields = getattr(field.annotation, "model_fields", {})
    is_group = bool(fields)
    return None if is_group else Annotated[field.annotation, key, *field.metadata]


def error_message(errors: pydantic.ValidationError, prefix: str = "") -> str:
    """Word the first of pydantic's errors as a message that names the key by its whole dotted name.

    ``prefix`` is the start of that name, if only a part of the keys was validated.
    """
    error = errors.errors()[0]
    key = prefix + ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        return unknown_key(key)
    if error["type"] != "value_error":
        value = "" if error["type"] == "missing" else f"={error['input']}"
        return f"{key}{value}: {error['msg']}"
    # The package's own checks know only the last part of the name, so the whole name replaces that.
    return str(error["ctx"]["error"]).replace(key.rpartition(".")[2], key, 1)
