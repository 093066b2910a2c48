"""Refusing a key that does not exist. It needs only the files in ``conf/``, so that the refusal comes at once."""

import difflib
from collections.abc import Mapping, Sequence

from torch_noiseinj.config.files import defaults

_OPEN_GROUPS = ("custom", "network", "panels", "tuning", "hydra")  # to which users or augmentations add keys


def known_keys() -> list[str]:
    """Every key and group that has a default."""
    tree = defaults()
    groups = {name: keys for name, keys in tree.items() if isinstance(keys, Mapping)}
    return [*tree, *(f"{name}.{key}" for name, keys in groups.items() for key in keys)]


def unknown_key(key: str) -> str:
    """The message that refuses a key, with the nearest known one."""
    known = ["experiment", *known_keys()]
    close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
    return f"unknown key {key}; " + (f"did you mean {close[0]}?" if close else "noiseinj keys lists the keys")


def refuse_mistyped_keys(overrides: Sequence[str]) -> None:
    """Refuse, before torch is imported, those keys of a command that are surely wrong.

    Such a key is unknown, and lies either at the top level or in a known group. A key in an unknown group passes, since
    an augmentation that is not imported yet may bring that group. So do Hydra's flags and its own overrides.
    """
    known = ["experiment", *known_keys()]
    for override in overrides:
        key, _, value = override.lstrip("+~").partition("=")
        group = key.partition(".")[0]
        if key in known or group in _OPEN_GROUPS or not key.replace(".", "_").isidentifier():
            continue
        is_in_known_group = isinstance(defaults().get(group), Mapping)
        names_a_group = "." in key or value.startswith("{")
        if is_in_known_group or not names_a_group:
            raise ValueError(unknown_key(key))
