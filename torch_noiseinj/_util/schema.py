"""Nested settings: the base of their validated models, and merging and flattening them."""

from collections.abc import Mapping
from typing import Any

import mergedeep
import pydantic

Tree = dict[str, Any]


class Model(pydantic.BaseModel):
    """It cannot be changed, refuses fields that it does not know, and writes infinity to JSON as text."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="strings")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """The values by their dotted keys, such as ``tuning.ridge``."""
    flat: Tree = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def merged(*trees: Mapping[str, Any]) -> Tree:
    """A new tree, in which the later ones override the earlier ones at any depth."""
    return dict(mergedeep.merge({}, *trees))


def unknown_fields(error: pydantic.ValidationError) -> list[str]:
    return [".".join(map(str, each["loc"])) for each in error.errors() if each["type"] == "extra_forbidden"]
