"""The exact mean features of infinitely many copies, and the check of what can be averaged."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from torch_noiseinj._util.checks import MOST_DRAWN_COPIES, check_limit
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.augment.base import check_has_distribution
from torch_noiseinj.augment.coverage import parts_of
from torch_noiseinj.features import FeatureMap, as_layer, check_preactivations, is_layer
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.moments import distribution_and_scales, is_linear
from torch_noiseinj.samples.sparse import entries, with_values

_USE_FINITE = "Average over a finite number of copies instead, such as test_copies=32"


def check_test_copies(value: Any) -> float:
    """Return a user's ``test_copies`` as a float, after checking that it is a whole number from 0 up, or infinity."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not (value == math.inf or (value >= 0 and float(value).is_integer())):
        raise ValueError(f"test_copies must be a whole number from 0 up, or inf, got {value!r}")
    return check_limit("test_copies", float(value), MOST_DRAWN_COPIES)


def _effective_parts(augmentation: Augmentation) -> list[Augmentation]:
    """Return the parts of an augmentation, without those that the strength 0 switches off."""
    return [part for part in parts_of(augmentation) if check_augmentation(part) is not None]


def _check_has_exact_mean(features: FeatureMap | type[FeatureMap], part: Augmentation, linear: bool) -> None:
    """Raise ``ValueError`` unless the mean of the features under one part of an augmentation has a closed form.

    A part that acts on the inputs needs features that are ``linear`` in them. One random layer will do too, if the
    part's declared distribution is exact, as that of Gaussian noise is.
    """
    check_has_distribution(part, "test_copies=inf", _USE_FINITE)
    if part.stage == "preactivation":
        check_preactivations(features, f"{part.title}, which acts on pre-activations,")
    if part.stage == "input" and not linear and not (part.distribution_is_exact and is_layer(features)):
        models = "a linear model, or in one random layer" if part.distribution_is_exact else "a linear model"
        raise ValueError(f"test_copies=inf has an exact mean for {part.title} only in {models}. {_USE_FINITE}")


def check_can_average(
    kind: type[Design],
    features: FeatureMap | type[FeatureMap],
    augmentation: Augmentation | None,
    test_copies: float,
    linear: bool,
) -> None:
    """Raise ``ValueError`` unless a prediction can be averaged over ``test_copies`` copies under the augmentation.

    ``kind`` is the kind of design that the inputs need, and ``linear`` says that the features are linear in them.
    """
    if augmentation is None or not test_copies:
        return
    if test_copies == math.inf:
        for part in _effective_parts(augmentation):
            _check_has_exact_mean(features, part, linear)
    elif not kind.can_draw_copies(augmentation):
        raise ValueError(
            f"test_copies={test_copies:g} draws copies of sparse inputs, whose zeros {augmentation.title} may fill in. "
            "Use input_dropout, or set test_copies=0"
        )


def _mean_under_input_noise(design: Design, x: Tensor, noises: list[Augmentation]) -> Tensor:
    """Return the mean features of a random layer when each of the Gaussian ``noises`` is added to its inputs ``x``.

    The noises' variances add up in each input. Through the layer's matrix they give each pre-activation a Gaussian
    noise of the std ``stds``, over which the activation is averaged.
    """
    layer, variances = as_layer(design.features, "test_copies=inf"), x.new_zeros(x.shape[1])
    for noise in noises:
        distribution, scales = distribution_and_scales(noise, x.new_empty(1, *design.sample_shape))
        variances += (distribution.std * scales) ** 2
    stds, preactivations = (variances @ layer.matrix.square()).sqrt(), layer.preactivations(x)
    means = layer.activation.smoothed(preactivations, stds)
    return torch.where(stds > 0, means, layer.activation(preactivations))  # σ may jump where no noise reaches


def exact_mean(design: Design, x: Tensor) -> Tensor:
    """Return the features of the inputs ``x``, averaged over infinitely many copies under the design's augmentation.

    They are in float64, and sparse if ``x`` is. ``check_can_average`` must have accepted the augmentation.
    """
    assert design.augmentation is not None
    parts = _effective_parts(design.augmentation)
    design, x = design.in_float64(), x.double()
    # Noise and dropout on the inputs keep the inputs' mean, and so the mean of linear features.
    noises = [] if is_linear(design.features) else [part for part in parts if part.stage == "input"]
    features = _mean_under_input_noise(design, x, noises) if noises else design.clean(x)
    # A later part replaces a feature by ``dropped_value`` with the probability ``drop``, and else rescales it.
    means = entries(features)  # of a sparse tensor, only the stored values
    for part in parts:
        if part.stage != "input":
            distribution, _ = distribution_and_scales(part, means.new_empty(1, design.width))
            dropped_value = design.layer.activation(means.new_zeros(())) if distribution.drops_to_rest else 0.0
            means = (1 - distribution.drop) * distribution.gain * means + distribution.drop * dropped_value
    return with_values(features, means)
