"""Expanding an augmentation with a list of strengths into the candidates that tuning chooses from."""

import copy
from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj.augment.base import Augmentation
from torch_noiseinj.augment.composed import OnInputs, Wrapper, as_augmentation
from torch_noiseinj.augment.layers import AtLayer
from torch_noiseinj.config.user_code import NO_LEVEL


class Family(NamedTuple):
    """Versions of one augmentation that differ only in their strength."""

    level_name: str | None  # what that strength is called, or None if there is no single strength
    members: dict[float, Augmentation]  # by their strength; the only key is NO_LEVEL if there is none


def _parts_with_choices(augmentation: Augmentation) -> list[Augmentation]:
    """Return the parts of an augmentation, itself included, that have several strengths to choose from.

    For Gaussian noise only a Python list or tuple is such a choice, because an array has a strength for each column.
    """
    parts = []
    for part in augmentation.modules():
        if isinstance(part, Augmentation) and not isinstance(part, Wrapper):  # whose strength is in its parts
            has_several_strengths = np.ndim(part.level) > 0
            they_are_for_columns = part.allows_column_strengths and not part.has_candidates
            if has_several_strengths and not they_are_for_columns:
                parts.append(part)
    return parts


def family_of(augmentation: Any) -> Family:
    """Expand an augmentation with a list of strengths, such as ``Dropout([0.1, 0.5])``, into one for each strength.

    The list may be in one part of a chain. An augmentation without a list, or a plain function, is a family of one.
    """
    augmentation = as_augmentation(augmentation)
    parts = _parts_with_choices(augmentation)
    if not parts:
        has_no_strength = augmentation.level_name == OnInputs.level_name  # the placeholder of functions and chains
        if isinstance(augmentation, AtLayer) and (inner := family_of(augmentation.inner)).level_name:
            return Family(inner.level_name, dict.fromkeys(inner.members, augmentation))
        if has_no_strength or augmentation.per_column:
            return Family(None, {NO_LEVEL: augmentation})
        return Family(augmentation.level_name, {augmentation.strength: augmentation})
    levels = parts[0].level
    if len(parts) > 1 or np.ndim(levels) > 1 or not np.size(levels):
        raise ValueError(
            f"{augmentation.title} can have only one list of strengths to choose from, and that list must be flat and "
            "not empty. Give any other part of it a single strength"
        )
    members = {}
    for level in np.ravel(levels).tolist():
        members[level] = copy.deepcopy(augmentation)
        _parts_with_choices(members[level])[0].level = level
    return Family(parts[0].level_name, members)
