"""Feature maps: frozen functions from a batch of inputs to a batch of features."""

from torch_noiseinj.features.base import FeatureMap
from torch_noiseinj.features.deep import DeepLayers
from torch_noiseinj.features.frozen import (
    Fixed,
    Frozen,
    Identity,
    Pretrained,
    check_preactivations,
    with_preactivations,
)
from torch_noiseinj.features.maps import FEATURE_MAPS, RandomLayer, as_layer, check_is_layer, feature_settings, is_layer

__all__ = [
    "FEATURE_MAPS",
    "DeepLayers",
    "FeatureMap",
    "Fixed",
    "Frozen",
    "Identity",
    "Pretrained",
    "RandomLayer",
    "as_layer",
    "check_is_layer",
    "check_preactivations",
    "feature_settings",
    "is_layer",
    "with_preactivations",
]
