"""Merging and flattening nested settings."""

from collections.abc import Mapping
from typing import Any

import mergedeep

Tree = dict[str, Any]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """Return the values of a nested dict by their dotted keys, such as ``tuning.ridge``."""
    flat: Tree = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def merged(*trees: Mapping[str, Any]) -> Tree:
    """Return a new nested dict, in which the later ones override the earlier ones at any depth."""
    return dict(mergedeep.merge({}, *trees))


def nested(key: str, value: Any) -> Tree:
    """Return the tree that has only this value, under a dotted key."""
    group, _, rest = key.partition(".")
    return {group: nested(rest, value) if rest else value}
