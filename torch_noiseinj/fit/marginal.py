"""Infinitely many copies, exactly: least squares on the mean features plus ½wᵀRw.

R is the covariance of a copy, averaged over the samples. Nothing is assumed about the inputs.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_noiseinj._util.overrides import class_of
from torch_noiseinj.activations import ACTIVATIONS, Activation
from torch_noiseinj.augment.base import Augmentation, Law, check_has_law, law_of
from torch_noiseinj.features import FeatureMap, Identity, as_layer, check_is_layer, is_layer, with_preactivations
from torch_noiseinj.fit.mehler import NoiseCovariance

DEFAULT_TOLERANCE = 1e-6
_BLOCK_ENTRIES = 2**21
_LINEAR = ACTIVATIONS["identity"]

# From a block of inputs and their masses to the mean features. It adds Σ mass·R_sample to the lower covariance.
_Adder = Callable[[Tensor, Tensor], Tensor]


def is_linear(features: FeatureMap) -> bool:
    return type(features) is Identity or (is_layer(features) and as_layer(features, "").activation is _LINEAR)


def check_has_limit(
    features: FeatureMap | type[FeatureMap], augmentation: Augmentation | type[Augmentation] | None, linear: bool
) -> None:
    """``linear`` says that the features are a linear function of the inputs."""
    check_has_law(augmentation, "copies=inf")
    if augmentation is None or augmentation.stage != "input" or linear:
        return
    check_is_layer(features, f"copies=inf with {class_of(augmentation).__name__} on the inputs")
    if not augmentation.law_is_exact:
        raise ValueError(
            f"copies=inf has no exact closed form for {augmentation.method}, except for a linear model. Use a finite "
            "number of copies, SGD (which draws fresh ones), or noise with std = sqrt(rate / (1 - rate)), which it "
            "approaches on many standardised inputs"
        )


def has_limit(features: FeatureMap, augmentation: Augmentation) -> bool:
    try:
        check_has_limit(features, augmentation, is_linear(features))
    except ValueError:
        return False
    return True


def dropout_moments(activation: Activation, law: Law, h: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each feature."""
    rest = activation(h.new_zeros(())) if law.drops_to_rest else 0.0
    gap = law.gain * activation(h) - rest
    return rest + (1 - law.drop) * gap, law.drop * (1 - law.drop) * gap**2 + law.added**2


def _after_inputs(features: FeatureMap, law: Law, scales: Tensor | float, covariance: Tensor) -> _Adder:
    def add(x: Tensor, masses: Tensor) -> Tensor:
        if law.drops_to_rest:
            layer = with_preactivations(features, "copies=inf with dropout")
            mean, variance = dropout_moments(layer.activation, law, layer.preactivations(x))
        else:
            mean, variance = dropout_moments(_LINEAR, law, features(x))
        covariance.diagonal().add_(masses @ variance * scales**2)
        return mean

    return add


def _linear(features: FeatureMap, variances: Callable[[Tensor], Tensor], covariance: Tensor) -> _Adder:
    def add(x: Tensor, masses: Tensor) -> Tensor:
        total = masses @ variances(x)
        if type(features) is Identity:
            covariance.diagonal().add_(total)
        else:
            matrix = as_layer(features, "copies=inf").matrix
            covariance.addmm_(matrix.T * total, matrix)
        return features(x)

    return add


def column_law(augmentation: Augmentation | None, sample: Tensor) -> tuple[Law, Tensor | float]:
    """A law, and the factor of its noise in each column of a batch like ``sample``."""
    if augmentation is not None and augmentation.per_column:
        return augmentation.law(1.0), augmentation.column_levels(sample).expand_as(sample).flatten()
    return law_of(augmentation, "copies=inf"), 1.0


def _adder(
    features: FeatureMap,
    augmentation: Augmentation | None,
    shape: tuple[int, ...],
    covariance: Tensor,
    tolerance: float,
) -> _Adder:
    """``shape`` is that of a sample."""
    on_inputs = augmentation is not None and augmentation.stage == "input"
    law, scales = column_law(augmentation, covariance.new_empty(1, *(shape if on_inputs else (features.width,))))
    if not on_inputs:
        return _after_inputs(features, law, scales, covariance)
    if augmentation is not None and not augmentation.law_is_exact:
        return _linear(features, lambda x: (law.std * x) ** 2, covariance)  # dropout is noise in proportion to x
    if type(features) is Identity:
        return _linear(features, lambda x: (law.std * scales * torch.ones_like(x)) ** 2, covariance)
    layer = as_layer(features, "copies=inf")
    matrix = layer.matrix * scales[:, None] if isinstance(scales, Tensor) else layer.matrix
    if not (law.std and matrix.any()):
        return lambda x, _: features(x)
    noise = NoiseCovariance(layer.activation, matrix, law.std, tolerance)
    return lambda x, masses: noise.add_to(covariance, layer.preactivations(x), masses)


def mean_features(
    x: Tensor,
    shape: tuple[int, ...],
    features: FeatureMap,
    augmentation: Augmentation | None,
    masses: Tensor,
    covariance: Tensor,
    tolerance: float,
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the mean features by blocks of samples, and add Σ mass·R_sample to the lower ``covariance``."""
    check_has_limit(features, augmentation, is_linear(features))
    add = _adder(features, augmentation, shape, covariance, tolerance)
    span = max(_BLOCK_ENTRIES // max(features.width, x.shape[1]), 256)
    for start in range(0, len(x), span):
        samples = slice(start, start + span)
        yield samples, add(x[samples].double(), masses[samples])
