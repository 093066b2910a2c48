"""Infinitely many copies, exactly: least squares on the mean features plus ½wᵀRw.

R is the covariance of a copy, averaged over the samples. Nothing is assumed about the inputs.
"""

from collections.abc import Iterator

from torch import Tensor

from torch_noiseinj.activations import Activation
from torch_noiseinj.augment import Augmentation, Law, law_of
from torch_noiseinj.fit.kernels import product
from torch_noiseinj.fit.mehler import NoiseCovariance

DEFAULT_TOLERANCE = 1e-6
_BLOCK_ENTRIES = 2**21


def check_has_limit(augmentation: Augmentation | type[Augmentation] | None) -> None:
    if augmentation is not None and not augmentation.law_is_exact:
        raise ValueError(
            f"copies=inf has no exact closed form for {augmentation.method}. Use a finite number of copies, "
            "SGD (which draws fresh ones), or noise with std = sqrt(rate / (1 - rate)), which it approaches "
            "on many standardised inputs"
        )


def dropout_moments(activation: Activation, law: Law, h: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each feature."""
    rest = activation(h.new_zeros(())) * law.drops_to_rest
    gap = law.gain * activation(h) - rest
    return rest + (1 - law.drop) * gap, law.drop * (1 - law.drop) * gap**2


def mean_features(
    x: Tensor,
    matrix: Tensor,
    activation: Activation,
    augmentation: Augmentation | None,
    masses: Tensor,
    covariance: Tensor,
    tolerance: float,
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the mean features by blocks of samples, and add Σ mass·R_sample to the lower ``covariance``."""
    check_has_limit(augmentation)
    law = law_of(augmentation)
    noise = NoiseCovariance(activation, matrix, law.std, tolerance) if law.std and matrix.any() else None
    span = max(_BLOCK_ENTRIES // matrix.shape[1], 256)
    for start in range(0, len(x), span):
        samples = slice(start, start + span)
        h = product(x[samples], matrix)
        if noise is None:
            mean, variance = dropout_moments(activation, law, h)
            covariance.diagonal().add_(masses[samples] @ variance)
        else:
            mean = noise.add_to(covariance, h, masses[samples])
        yield samples, mean
