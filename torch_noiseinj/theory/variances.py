"""Inputs of unequal variance: making and checking the variances, and where the teacher's signal lies among them."""

from typing import Any

import numpy as np
from scipy.special import softmax

from torch_noiseinj._util.checks import Array, check_choice, check_count, check_range

FEATURES = ("random", "identity")  # the feature maps that the theory covers
# Below this effective dimension, predictions for relu features can be over 15% too high (see docs/reference/theory.md).
LEAST_EFFECTIVE_DIM = 40
TOO_UNEQUAL = "a few inputs hold too much of the variance for the theory of random features"
_ROUNDING = 1e-6  # variances that differ by this share count as equal, and so do their mean and 1; float32 is finer


def check_variances(variances: Any) -> Array:
    """Return a user's ``variances`` as an array, whose last axis has a positive number for each input."""
    array = check_range("variances", variances, positive=True)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ValueError(
            "variances must list the variance of each input, as theory.input_variances(200, spread=100) does, got "
            f"{variances!r}"
        )
    return array


def check_mean_is_one(variances: Array) -> None:
    """Raise ``ValueError`` unless the variances have the mean 1, which gives the pre-activations the variance 1."""
    means = np.asarray(variances.mean(-1))
    if (is_off := np.abs(means - 1) > _ROUNDING).any():
        raise ValueError(
            f"the theory of random features needs variances with the mean 1, but their mean is "
            f"{means[is_off].flat[0]:.7g}. Divide them by their mean, and scale the inputs to match"
        )


def _check_alignment(alignment: Any) -> Array:
    """Return ``alignment`` as an array of finite numbers, which may be negative."""
    array = np.asarray(alignment.detach().cpu() if hasattr(alignment, "detach") else alignment)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise ValueError(f"alignment must be a finite number, got {alignment!r}")
    return array.astype(np.float64)


def are_equal(variances: Array) -> np.ndarray:
    """Return whether the variances along the last axis are all the same."""
    return np.asarray(np.ptp(variances, axis=-1) <= _ROUNDING * variances.max(-1))


def input_variances(input_dim: int, spread: Any = 1, power: Any = 0) -> Array:
    """Return ``input_dim`` falling variances with the mean 1, along a last axis.

    They fall geometrically, so that the first is about ``spread`` times the last, and also as 1/i^``power`` for input
    i = 1, 2, and so on. ``spread`` and ``power`` may be arrays, which broadcast to give the leading axes.
    """
    ranks = np.arange(1, check_count("input_dim", input_dim) + 1)
    spread, power = check_range("spread", spread, positive=True), check_range("power", power)
    if (spread < 1).any():
        raise ValueError(f"spread is the largest variance over the smallest, so at least 1, got {spread.min():g}")
    logarithms = -np.log(spread)[..., None] * (ranks - 1) / input_dim - power[..., None] * np.log(ranks)
    variances = np.exp(logarithms)
    if not (variances > 0).all():
        raise ValueError("spread and power are so large that some variances round to 0. Lower them")
    return variances / variances.mean(-1, keepdims=True)


def signal_shares(variances: Any, alignment: Any = 1) -> Array:
    """Return the share of the variance of the teacher's score that each input carries, along a last axis.

    The shares sum to 1, and are proportional to variance^``alignment``. So 1 gives the teacher weights of equal size, 0
    makes every input equally telling, and 2 puts the signal into the inputs of large variance. ``alignment``
    broadcasts against the leading axes of ``variances``.
    """
    variances, alignment = check_variances(variances), _check_alignment(alignment)
    try:
        np.broadcast_shapes(variances.shape[:-1], alignment.shape)
    except ValueError:
        raise ValueError(
            f"alignment has the shape {alignment.shape}, which does not broadcast against {variances.shape[:-1]}, the "
            "shape of variances without its last axis"
        ) from None
    return softmax(alignment[..., None] * np.log(variances), axis=-1)


def effective_dim(variances: Array) -> Array:
    """Return (Σ variances)² / Σ variances², the number of equal inputs that would act like these."""
    return variances.sum(-1) ** 2 / (variances**2).sum(-1)


def are_too_unequal(variances: Array) -> np.ndarray:
    """Return where unequal variances have too low an effective dimension for the theory of random features."""
    return ~are_equal(variances) & (effective_dim(variances) < LEAST_EFFECTIVE_DIM)


def why_no_prediction(variances: Any, features: str = "random") -> str | None:
    """Say why a prediction for inputs with these ``variances`` cannot be trusted, or return ``None`` if it can.

    Random features need many inputs of comparable variance. Equal variances and the linear model always pass. With
    leading axes, the answer is that for the worst of the lists.
    """
    check_choice("features", features, FEATURES)
    if variances is None:
        return None
    variances = check_variances(variances)
    fails = are_too_unequal(variances)
    if features == "identity" or not fails.any():
        return None
    lowest = np.floor(10 * np.asarray(effective_dim(variances))[fails].min()) / 10
    return (
        f"{TOO_UNEQUAL}: their effective dimension, (Σ variances)²/Σ variances², is {lowest:g}, and it needs "
        f"{LEAST_EFFECTIVE_DIM}. Use more inputs, variances that differ less, or features=identity"
    )
