"""A user's augmentation with a list of strengths, as one augmentation for each of them."""

import copy
from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj.augment.base import Augmentation
from torch_noiseinj.augment.composed import OnInputs, as_augmentation
from torch_noiseinj.config.user_code import NO_LEVEL


class Family(NamedTuple):
    level_name: str | None
    members: dict[float, Augmentation]


def _listed_parts(augmentation: Augmentation) -> list[Augmentation]:
    """An array of noise levels has one for each column, so only a list of them is a choice."""
    parts = [each for each in augmentation.modules() if isinstance(each, Augmentation) and each.per_column]
    return [each for each in parts if each.is_listed or not each.takes_columns]


def family_of(given: Any) -> Family:
    augmentation = as_augmentation(given)
    parts = _listed_parts(augmentation)
    if not parts:
        if augmentation.per_column or augmentation.level_name == OnInputs.level_name:
            return Family(None, {NO_LEVEL: augmentation})
        return Family(augmentation.level_name, {augmentation.strength: augmentation})
    if len(parts) > 1 or np.ndim(parts[0].level) > 1 or not np.size(parts[0].level):
        raise ValueError(f"{augmentation.title} can have one list of strengths to choose from, which is not empty")
    members = {}
    for level in np.ravel(parts[0].level).tolist():
        members[level] = copy.deepcopy(augmentation)
        _listed_parts(members[level])[0].level = level
    return Family(parts[0].level_name, members)
