"""All declared keys in one table."""

from collections.abc import Callable, Iterable

from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.config.key import Effect, Key, declarations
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
