"""Infinitely many copies, described by the mean and the covariance of one copy. Nothing is assumed about the inputs.

Under the squared loss these moments are all that matters: the fit is least squares on the mean features plus the
penalty ½wᵀRw, where R is the covariance of a copy, averaged over the samples. ``mean_features`` gives both.

Other losses need entries that are perturbed independently. A copy's output then has the mean wᵀx̄ and the variance
Σ_j w_j²·Var x_j, and is taken to be Gaussian (Wang and Manning, 2013). That is exact for noise. For dropout it is an
approximation, which needs many entries. ``independent_moments`` gives those means and variances.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.overrides import class_of
from torch_noiseinj.activations import ACTIVATIONS, Activation
from torch_noiseinj.augment.base import Augmentation, Law, check_has_distribution, distribution_of, drops
from torch_noiseinj.augment.class_noise import ClassNoise
from torch_noiseinj.augment.methods import FeatureNoise
from torch_noiseinj.features import (
    FeatureMap,
    Identity,
    as_layer,
    check_is_layer,
    check_preactivations,
    is_layer,
    with_preactivations,
)
from torch_noiseinj.fit.rows.mehler import NoiseCovariance
from torch_noiseinj.losses import LOGISTIC, SQUARED, Loss
from torch_noiseinj.samples.sparse import entries, with_values
from torch_noiseinj.samples.streamed import Rows

DEFAULT_TOLERANCE = 1e-6  # the relative error that is allowed in the covariance under input noise
_SPAN_ENTRIES = 2**21  # the most inputs or features whose moments are computed at once
_LEAST_SPAN = 256  # samples whose moments are computed at once, however wide they are
_IDENTITY = ACTIVATIONS["identity"]


class CopyMoments(NamedTuple):
    """The mean features of a copy of each of some samples, and the variances of its independently perturbed entries."""

    means: Tensor  # (samples, width)
    variances: Tensor  # (samples, entries), or (1, entries) if all samples have the same
    mixing: Tensor | None = None  # (entries, width): the features are entries @ mixing. None: they are the entries


def is_linear(features: FeatureMap) -> bool:
    """Whether the features are the inputs themselves, or a random layer with the identity as its activation."""
    return type(features) is Identity or (is_layer(features) and as_layer(features, "").activation is _IDENTITY)


def check_has_limit(
    features: FeatureMap | type[FeatureMap], augmentation: Augmentation | type[Augmentation] | None, linear: bool
) -> None:
    """Raise ``ValueError`` unless least squares on infinitely many copies has an exact closed form.

    ``linear`` says that the features are a linear function of the inputs.
    """
    if augmentation is not None and augmentation.needs_labels:
        return
    check_has_distribution(augmentation, "copies=inf")
    if augmentation is not None and augmentation.stage == "preactivation":
        check_preactivations(features, "copies=inf with dropout")
    if augmentation is None or augmentation.stage != "input" or linear:
        return
    check_is_layer(features, f"copies=inf with {class_of(augmentation).__name__} on the inputs")
    if not augmentation.distribution_is_exact:
        raise ValueError(
            f"copies=inf has no exact closed form for {augmentation.method}, except for a linear model. Use a finite "
            "number of copies, or SGD, which draws fresh ones. Or use noise with std = sqrt(rate / (1 - rate)), which "
            "acts almost the same on many standardised inputs"
        )


def has_limit(features: FeatureMap, augmentation: Augmentation) -> bool:
    """Whether least squares on infinitely many copies has an exact closed form."""
    try:
        check_has_limit(features, augmentation, is_linear(features))
    except ValueError:
        return False
    return True


def check_independent(loss: Loss, augmentation: Augmentation | None, linear: bool) -> None:
    """Raise ``ValueError`` unless L-BFGS can minimise ``loss`` on infinitely many copies.

    It can if the entries of a copy are perturbed independently. ``linear`` says that the features are a linear
    function of the inputs.
    """
    setting = f"copies=inf with loss={loss.name}"
    if augmentation is not None and augmentation.needs_labels and loss is LOGISTIC:
        return  # it has an objective of its own
    check_has_distribution(augmentation, setting)
    if augmentation is not None and augmentation.stage == "input" and not linear:
        raise ValueError(
            f"{setting} needs entries that are perturbed independently, which {augmentation.method} gives only in a "
            "linear model (features=identity). Use a finite number of copies"
        )


def is_approximate(loss: Loss, augmentation: Augmentation | None, outputs: int) -> bool:
    """Whether a fit on infinitely many copies is only approximate: under dropout, class noise or a softmax.

    Under the squared loss it never is.
    """
    if loss is SQUARED or augmentation is None:
        return False
    return augmentation.needs_labels or drops(augmentation) or (loss.classifies and outputs > 1)


def dropout_moments(activation: Activation, distribution: Law, preactivations: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of each feature, when it is dropped, rescaled or has noise added.

    A feature is ``dropped_value`` with the probability ``drop``, and else σ(preactivation) times the factor ``gain``.
    """
    dropped_value = activation(preactivations.new_zeros(())) if distribution.drops_to_rest else 0.0
    gap = distribution.gain * activation(preactivations) - dropped_value
    kept = 1 - distribution.drop
    return dropped_value + kept * gap, distribution.drop * kept * gap**2 + distribution.added**2


def distribution_and_scales(augmentation: Augmentation, batch: Tensor) -> tuple[Law, Tensor | float]:
    """Return the augmentation's distribution, and the factor on its noise in each column of a sample of ``batch``.

    With a strength for each column, the distribution is that of strength 1, and the factors are the strengths.
    """
    if augmentation.per_column:
        return augmentation.law(1.0), augmentation.column_levels(batch).expand_as(batch).flatten()
    return distribution_of(augmentation, "copies=inf"), 1.0


def moments_of_entries(values: Tensor, augmentation: Augmentation, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return the means and the variances of ``values`` once the augmentation has perturbed each entry on its own.

    ``values`` may be sparse, and ``shape`` is the shape of one of its rows before it was flattened. Added noise has the
    same variances in every row, so it gives a single row of them.
    """
    stored = entries(values)
    distribution, scales = distribution_and_scales(augmentation, stored.new_empty(1, *shape))
    if not drops(augmentation):
        noise_std = distribution.std + distribution.added  # on the inputs or on the features; the other is 0
        stds = scales * noise_std * stored.new_ones(1, values.shape[1])
        means = values if distribution.gain == 1 else distribution.gain * values
        return means, stds**2
    if augmentation.stage == "input":  # dropping inputs acts as noise in proportion to them
        means, variances = stored, (distribution.std * stored) ** 2
    else:
        means, variances = dropout_moments(_IDENTITY, distribution, stored)
    return with_values(values, means), with_values(values, variances)


def independent_moments(
    x: Tensor, shape: tuple[int, ...], features: FeatureMap, augmentation: Augmentation
) -> CopyMoments:
    """Return the moments of a copy of each sample in ``x``, for an augmentation that perturbs entries independently.

    If it acts on the inputs, the features must be linear. ``shape`` is that of a sample before it was flattened.
    """
    if augmentation.stage == "input":
        _, variances = moments_of_entries(x, augmentation, shape)
        mixing = None if type(features) is Identity else as_layer(features, "copies=inf").matrix
        return CopyMoments(features(x), variances, mixing)
    distribution, _ = distribution_and_scales(augmentation, x.new_empty(1, features.width))
    if distribution.drops_to_rest:  # the paper's dropout, which zeroes pre-activations
        layer = with_preactivations(features, "copies=inf with dropout")
        return CopyMoments(*dropout_moments(layer.activation, distribution, layer.preactivations(x)))
    return CopyMoments(*moments_of_entries(features(x), augmentation, (features.width,)))


def _add_covariance(covariance: Tensor, moments: CopyMoments, sample_weights: Tensor) -> None:
    """Add the covariance of each sample's features, times that sample's weight, to ``covariance``."""
    variances = sample_weights @ moments.variances.expand(len(sample_weights), -1)
    if moments.mixing is None:
        covariance.diagonal().add_(variances)
    else:
        covariance.addmm_(moments.mixing.T * variances, moments.mixing)


def _noise_covariance(
    features: FeatureMap, augmentation: Augmentation, batch: Tensor, tolerance: float
) -> NoiseCovariance | None:
    """Prepare the covariance of a random layer under input noise. Return ``None`` if no noise reaches any feature."""
    layer = as_layer(features, "copies=inf")
    distribution, scales = distribution_and_scales(augmentation, batch)
    matrix = layer.matrix * scales[:, None] if isinstance(scales, Tensor) else layer.matrix
    if not distribution.std or not matrix.any():
        return None
    return NoiseCovariance(layer.activation, matrix, distribution.std, tolerance)


def mean_features(
    x: Rows,
    shape: tuple[int, ...],
    features: FeatureMap,
    augmentation: Augmentation,
    sample_weights: Tensor,
    covariance: Tensor,
    tolerance: float,
) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of the samples ``x``, each with the features of its samples averaged over infinitely many copies.

    Meanwhile, add the covariance of each sample's copies, times its weight, to the lower triangle of ``covariance``.
    ``shape`` is that of a sample before it was flattened.
    """
    check_has_limit(features, augmentation, is_linear(features))
    if isinstance(augmentation, ClassNoise):
        factor = augmentation.strength * required("the labels", augmentation.factor)[:, : features.width]
        covariance.addmm_(factor.T * sample_weights.sum(), factor)
        augmentation = FeatureNoise(0.0)  # which leaves the means as they are
    is_independent = augmentation.stage != "input" or is_linear(features)
    noise = None
    if not is_independent:
        noise = _noise_covariance(features, augmentation, covariance.new_empty(1, *shape), tolerance)
    span = max(_SPAN_ENTRIES // max(features.width, x.shape[1]), _LEAST_SPAN)
    for start in range(0, len(x), span):
        samples = slice(start, start + span)
        inputs, weights = x[samples].double(), sample_weights[samples]
        if is_independent:
            moments = independent_moments(inputs, shape, features, augmentation)
            _add_covariance(covariance, moments, weights)
            yield samples, moments.means
        elif noise is None:
            yield samples, features(inputs)
        else:
            yield samples, noise.add_to(covariance, as_layer(features, "copies=inf").preactivations(inputs), weights)
