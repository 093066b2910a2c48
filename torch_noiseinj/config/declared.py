"""All declared keys in one table, and the refusal of a key that is not among them."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.config.files import defaults
from torch_noiseinj.config.key import Effect, Key, declarations
from torch_noiseinj.config.points import SWEPT_KEYS, key_of
from torch_noiseinj.config.run import Diagnostics, Layout, Reporting, Schedule
from torch_noiseinj.config.training import Training
from torch_noiseinj.config.user_code import UserCode

_MODELS = SourceOptions, Training, Layout, Diagnostics, Schedule, Reporting, UserCode
_OPEN_GROUPS = ("custom", "network", "panels", "tuning", "hydra")  # to which users or augmentations add keys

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


def known_keys() -> list[str]:
    """Every key and group that has a default."""
    tree = defaults()
    groups = {name: keys for name, keys in tree.items() if isinstance(keys, Mapping)}
    return [*tree, *(f"{name}.{key}" for name, keys in groups.items() for key in keys)]


def unknown_key(key: str) -> str:
    """The message that refuses a key, with the nearest known one."""
    known = ["experiment", *known_keys()]
    close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
    return f"unknown key {key}; " + (f"did you mean {close[0]}?" if close else "noiseinj --help lists the keys")


def refuse_mistyped_keys(overrides: Sequence[str]) -> None:
    """Refuse, before torch is imported, those keys of a command that are surely wrong.

    An augmentation that is not imported yet may bring a group of its own, so an unknown group passes.
    """
    known = ["experiment", *known_keys()]
    for override in overrides:
        key, _, value = override.lstrip("+~").partition("=")
        group = key.partition(".")[0]
        if key in known or group in _OPEN_GROUPS or not key.replace(".", "_").isidentifier():
            continue
        if isinstance(defaults().get(group), Mapping) or not ("." in key or value.startswith("{")):
            raise ValueError(unknown_key(key))
