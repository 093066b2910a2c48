"""Augmentations: modules that perturb a tensor in training mode and do nothing in eval mode.

Released pickles look for the classes in this module.
"""

from torch_noiseinj.augment.base import Augmentation, Law
from torch_noiseinj.augment.methods import (
    AUGMENTATIONS,
    METHODS,
    Dropout,
    GaussianNoise,
    InputDropout,
    InvertedDropout,
    check_augmentation,
    make_augmentation,
)

__all__ = [
    "AUGMENTATIONS",
    "METHODS",
    "Augmentation",
    "Dropout",
    "GaussianNoise",
    "InputDropout",
    "InvertedDropout",
    "Law",
    "check_augmentation",
    "make_augmentation",
]
