"""The five numbers to which the theory reduces an activation and an augmentation (the paper's section I-C)."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_noiseinj._util.quadrature import LARGEST_EDGE_SHARE, REACH, blurred_cuts, normal_rule
from torch_noiseinj.activations import Activation, Function, get_activation
from torch_noiseinj.augment import Augmentation, Law, check_augmentation
from torch_noiseinj.augment.base import drops
from torch_noiseinj.augment.coverage import check_has_theory, joint_distribution, parts_of
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.theory.spectrum import Geometry, Matrix

_ROUNDING = 1e-12  # a moment below this share of the activation's root mean square is taken to be exactly 0


class Moments(NamedTuple):
    """The five numbers that describe the features of one copy to the theory.

    With many inputs, the features of a copy act like μ0 + μ̃1·Fᵀa + μ̂1·Fᵀz + μ2·b + μ3·c (equation 6). Here F is the
    random matrix and a the sample's inputs. The vectors b, z and c are standard Gaussian: b is drawn once for each
    sample, and z and c for each copy. Each field is a number, or an array with an entry for each strength.
    """

    mu0: Any  # μ0, the mean of a feature
    mu1_shared: Any  # μ̃1, the coefficient of the part that is linear in the sample's inputs
    mu1_copy: Any  # μ̂1, the coefficient of the part that is linear in the copy's input noise
    mu2_sq: Any  # μ2², the variance of the nonlinear part that a sample's copies share
    mu3_sq: Any  # μ3², the variance of the remaining part, which differs from copy to copy


class ScaledMoments(NamedTuple):
    """The five ``Moments``, and a sixth number that matters only if the inputs' variances differ."""

    mu0: Any
    mu1_shared: Any
    mu1_copy: Any
    mu2_sq: Any
    mu3_sq: Any
    scaled_share: Any  # the share of μ̂1² that grows with an input's variance: 0 for noise, and 1 for input dropout

    def shared_covariance(self, geometry: Geometry) -> Matrix:
        """Return B, the covariance of the part of the features that all copies of a sample share."""
        return geometry.matrix(self.mu1_shared**2, 0 * self.mu1_shared, self.mu2_sq)

    def copy_covariance(self, geometry: Geometry) -> Matrix:
        """Return Γ, the covariance of a copy around its sample's mean features."""
        variance = self.mu1_copy**2
        return geometry.matrix(self.scaled_share * variance, (1 - self.scaled_share) * variance, self.mu3_sq)


def moments(activation: str | Function, augmentation: Augmentation | None = None) -> Moments:
    """Return the five numbers that describe the features of one copy to the theory (see ``Moments``).

    Without an augmentation they describe the clean features. An array of strengths gives arrays of that shape, and the
    strengths of a chain broadcast against each other.
    """
    *five_moments, _ = scaled_moments(get_activation(activation), augmentation, is_linear=False)
    return Moments(*five_moments)


def scaled_moments(activation: Activation, augmentation: Augmentation | None, is_linear: bool) -> ScaledMoments:
    """Return the moments of a copy under random features with this ``activation``, or else in the linear model.

    Each part of the augmentation may have an array of strengths. The moments then have those arrays' broadcast shape.
    """
    augmentation = check_augmentation(augmentation)
    check_has_theory(augmentation)
    parts = [] if augmentation is None else parts_of(augmentation)
    drops_inputs = any(part.stage == "input" and drops(part) for part in parts)

    def moments_at(*levels: float) -> ScaledMoments:
        distribution = joint_distribution(parts, levels)
        if is_linear:
            return _moments_of_linear_model(distribution, drops_inputs)
        return ScaledMoments(
            *_moments_of_distribution(activation, distribution), scaled_share=1.0 if drops_inputs else 0.0
        )

    # ``level`` may be an array of strengths, and ``strength`` is always a single number.
    return at_each_level(moments_at, *(part.level if part.per_column else part.strength for part in parts))


def at_each_level(moments_at: Callable[..., ScaledMoments], *levels: Any) -> ScaledMoments:
    """Return moments as arrays in the broadcast shape of the ``levels``, which are numbers or arrays of strengths.

    ``moments_at`` takes one number for each of the ``levels``. It is slow, so each distinct tuple is computed once.
    """
    if not any(np.ndim(level) for level in levels):
        return moments_at(*map(float, levels))
    arrays = np.broadcast_arrays(*levels)
    level_tuples = np.stack(arrays, -1).reshape(-1, len(arrays))  # one for each entry of the broadcast shape
    distinct_tuples, positions = np.unique(level_tuples, axis=0, return_inverse=True)
    distinct_moments = [moments_at(*level_tuple) for level_tuple in distinct_tuples.tolist()]
    by_field = np.reshape(distinct_moments, (-1, len(ScaledMoments._fields))).T  # (fields, distinct tuples)
    return ScaledMoments(*(values[positions].reshape(arrays[0].shape) for values in by_field))


def _moments_of_linear_model(distribution: Law, drops_inputs: bool) -> ScaledMoments:
    """Return the moments of a copy in the linear model, with all of its own variance in μ̂1².

    There each feature is one input a, and its copy is mask·(a + input noise) + added noise. The mask is 0 with the
    probability ``distribution.drop``, and else the factor ``distribution.gain``. The variance that any kind of dropout
    causes grows with the input's variance, so it counts towards ``scaled_share``.
    """
    mean_factor = (1 - distribution.drop) * distribution.gain
    mask_variance = distribution.drop * (1 - distribution.drop) * distribution.gain**2
    from_inputs = (mean_factor**2 + mask_variance) * distribution.std**2
    total = mask_variance + from_inputs + distribution.added**2
    scaled = mask_variance + from_inputs if drops_inputs else mask_variance
    share = scaled / total if total else 0.0
    return ScaledMoments(0.0, mean_factor, mu1_copy=math.sqrt(total), mu2_sq=0.0, mu3_sq=0.0, scaled_share=share)


@torch.no_grad()
def _moments_of_distribution(activation: Activation, distribution: Law) -> Moments:
    """Return the five moments of a feature with this ``distribution``: input noise, dropout and added noise.

    The moments under input noise come first. Dropout then makes the feature ``dropped_value`` with the probability
    ``drop``, and otherwise multiplies it by the factor ``gain``. That scales every part by the mean factor, and adds
    drop·(1 - drop)·gap² to μ3², the variance between copies. Added noise only adds its variance to μ3².
    """
    if distribution.added:
        before_noise = _moments_of_distribution(activation, distribution._replace(added=0.0))
        return before_noise._replace(mu3_sq=before_noise.mu3_sq + distribution.added**2)
    if not distribution.drop:
        return _moments_under_noise(activation, distribution.std)
    mu0, mu1, mu1_copy, mu2_sq, mu3_sq = _moments_under_noise(activation, distribution.std)
    drop, gain, zero = distribution.drop, distribution.gain, torch.zeros((), dtype=torch.float64, device="cpu")
    dropped_value = float(activation(zero)) if distribution.drops_to_rest else 0.0
    mean_factor = (1 - drop) * gain
    # The mean squared difference between a feature's value when it is kept and when it is dropped.
    gap_sq = (gain * mu0 - dropped_value) ** 2 + gain**2 * (mu1**2 + mu1_copy**2 + mu2_sq + mu3_sq)
    return Moments(
        mu0=mean_factor * mu0 + drop * dropped_value,
        mu1_shared=mean_factor * mu1,
        mu1_copy=mean_factor * mu1_copy,
        mu2_sq=mean_factor**2 * mu2_sq,
        mu3_sq=mean_factor**2 * mu3_sq + drop * (1 - drop) * gap_sq,
    )


@functools.lru_cache(maxsize=4096)
@torch.no_grad()  # an activation may have parameters
def _moments_under_noise(activation: Activation, std: float) -> Moments:
    """Return the five moments of the feature σ(z + std·v), by numerical integration.

    z is the sample's clean pre-activation and v the copy's noise, both standard normal. The variances μ2² and μ3² are
    computed as means of squares, not as differences, so that they lose no precision when they are small.
    """
    std_tensor = torch.tensor(std, dtype=torch.float64, device="cpu")
    z, z_weights = normal_rule(activation.spacing, blurred_cuts(std_tensor.new_tensor(activation.breaks), std))
    if std:
        values, v, v_weights = activation.sample(z, std_tensor)
    else:
        values, v, v_weights = activation(z)[:, None], z.new_zeros(1), z.new_ones(1)

    # ``values`` is (z nodes, v nodes). If the outermost nodes hold much of its mean square, the range is too short.
    weighted_squares = z_weights[:, None] * v_weights * values**2
    root_mean_square = math.sqrt(weighted_squares.sum())
    is_at_edge = torch.maximum(z[:, None].abs(), v.abs()) > REACH - 1
    if not weighted_squares[is_at_edge].sum() <= LARGEST_EDGE_SHARE * root_mean_square**2 < math.inf:
        raise NumericalError(
            f"activation {activation.name} grows too fast for the theory to integrate it under noise of std={std:g}. "
            "Use less noise, or an activation that grows more slowly"
        )

    mean_over_copies = (values * v_weights).sum(-1)
    mu0 = float(z_weights @ mean_over_copies)
    mu1 = float(z_weights @ (z * mean_over_copies))
    mu2_sq = float(z_weights @ (mean_over_copies - mu0 - mu1 * z) ** 2)
    mu3_sq = float(z_weights @ (v_weights * (values - mean_over_copies[:, None] - std * mu1 * v) ** 2).sum(-1))

    # What is zero by symmetry must be exactly zero, because the theory treats μ0 = 0 as a separate case.
    negligible = _ROUNDING * root_mean_square
    mu0, mu1 = (mu if abs(mu) > negligible else 0.0 for mu in (mu0, mu1))
    mu2_sq, mu3_sq = (mu if mu > negligible**2 else 0.0 for mu in (mu2_sq, mu3_sq))
    return Moments(mu0, mu1, std * mu1, mu2_sq, mu3_sq)  # μ̂1 = std·μ̃1, by Stein's lemma
