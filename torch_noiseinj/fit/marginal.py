"""Infinitely many copies, exactly: least squares on the mean features plus ½wᵀRw.

R is the covariance of a copy, averaged over the samples. Nothing is assumed about the inputs.
"""

from collections.abc import Iterator

from torch import Tensor

from torch_noiseinj.activations import Activation
from torch_noiseinj.augment.base import Augmentation, Law, check_has_law, has_law, law_of
from torch_noiseinj.features import FeatureMap, as_layer, check_is_layer, is_layer
from torch_noiseinj.fit.mehler import NoiseCovariance

DEFAULT_TOLERANCE = 1e-6
_BLOCK_ENTRIES = 2**21


def has_limit(features: FeatureMap, augmentation: Augmentation) -> bool:
    return is_layer(features) and has_law(augmentation) and augmentation.law_is_exact


def check_has_limit(
    features: FeatureMap | type[FeatureMap], augmentation: Augmentation | type[Augmentation] | None
) -> None:
    check_is_layer(features, "copies=inf")
    check_has_law(augmentation, "copies=inf")
    if augmentation is not None and not augmentation.law_is_exact:
        raise ValueError(
            f"copies=inf has no exact closed form for {augmentation.method}. Use a finite number of copies, "
            "SGD (which draws fresh ones), or noise with std = sqrt(rate / (1 - rate)), which it approaches "
            "on many standardised inputs"
        )


def dropout_moments(activation: Activation, law: Law, h: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each feature."""
    rest = activation(h.new_zeros(())) if law.drops_to_rest else 0.0
    gap = law.gain * activation(h) - rest
    return rest + (1 - law.drop) * gap, law.drop * (1 - law.drop) * gap**2


def mean_features(
    x: Tensor,
    features: FeatureMap,
    augmentation: Augmentation | None,
    masses: Tensor,
    covariance: Tensor,
    tolerance: float,
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the mean features by blocks of samples, and add Σ mass·R_sample to the lower ``covariance``."""
    check_has_limit(features, augmentation)
    layer, law = as_layer(features, "copies=inf"), law_of(augmentation, "copies=inf")
    matrix, activation = layer.matrix, layer.activation
    noise = NoiseCovariance(activation, matrix, law.std, tolerance) if law.std and matrix.any() else None
    span = max(_BLOCK_ENTRIES // matrix.shape[1], 256)
    for start in range(0, len(x), span):
        samples = slice(start, start + span)
        h = layer.preactivations(x[samples])
        if noise is None:
            mean, variance = dropout_moments(activation, law, h)
            covariance.diagonal().add_(masses[samples] @ variance)
        else:
            mean = noise.add_to(covariance, h, masses[samples])
        yield samples, mean
