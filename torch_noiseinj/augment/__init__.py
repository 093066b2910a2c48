"""Augmentations: modules that perturb a tensor in training mode and do nothing in eval mode.

Pickles from earlier releases look for the classes in this module, so they must stay importable from here.
"""

from torch_noiseinj.augment.base import Augmentation, Law
from torch_noiseinj.augment.class_noise import ClassNoise
from torch_noiseinj.augment.composed import Chain, OnFeatures, Sometimes, check_augmentation
from torch_noiseinj.augment.coverage import why_no_theory_for
from torch_noiseinj.augment.images import Flip, Shift
from torch_noiseinj.augment.layers import AtLayer
from torch_noiseinj.augment.methods import (
    AUGMENTATIONS,
    METHODS,
    Dropout,
    FeatureNoise,
    GaussianNoise,
    InputDropout,
    InvertedDropout,
    make_augmentation,
)
from torch_noiseinj.augment.noise_dropout import NoiseDropout

__all__ = [
    "AUGMENTATIONS",
    "METHODS",
    "AtLayer",
    "Augmentation",
    "Chain",
    "ClassNoise",
    "Dropout",
    "FeatureNoise",
    "Flip",
    "GaussianNoise",
    "InputDropout",
    "InvertedDropout",
    "Law",
    "NoiseDropout",
    "OnFeatures",
    "Shift",
    "Sometimes",
    "check_augmentation",
    "make_augmentation",
    "why_no_theory_for",
]
