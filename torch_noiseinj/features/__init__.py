"""Feature maps: frozen functions from a batch of inputs to a batch of features."""

from torch_noiseinj.features.base import FeatureMap
from torch_noiseinj.features.maps import FEATURE_MAPS, RandomLayer, as_layer, check_is_layer, is_layer

__all__ = ["FEATURE_MAPS", "FeatureMap", "RandomLayer", "as_layer", "check_is_layer", "is_layer"]
