"""The five numbers to which the theory reduces an activation and an augmentation (section I-C)."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_noiseinj._util.quadrature import REACH, blurred_cuts, normal_rule
from torch_noiseinj.activations import Activation, Function, get_activation
from torch_noiseinj.augment import Augmentation, Law, check_augmentation
from torch_noiseinj.augment.base import check_has_law, law_at
from torch_noiseinj.errors import NumericalError


class Moments(NamedTuple):
    """A copy acts like μ0 + μ̃1·Fᵀa + μ̂1·Fᵀz + μ2·b + μ3·p (equation 6).

    a and b belong to the sample, z and p to the copy. Each field is a number, or an array over levels.
    """

    mu0: Any
    mu1_shared: Any
    mu1_copy: Any
    mu2_sq: Any
    mu3_sq: Any


def moments(activation: str | Function, augmentation: Augmentation | None = None) -> Moments:
    """The moments of one copy; without an augmentation, those of the clean features."""
    activation, augmentation = get_activation(activation), check_augmentation(augmentation)
    if augmentation is None:
        return _under_noise(activation, 0.0)
    check_has_law(augmentation, "the theory")
    if np.ndim(augmentation.level) == 0:
        return _of_law(activation, law_at(augmentation, augmentation.strength))
    levels, where = np.unique(np.ravel(augmentation.level), return_inverse=True)
    table = np.array([_of_law(activation, law_at(augmentation, level)) for level in levels]).reshape(-1, 5)
    return Moments(*(column[where].reshape(np.shape(augmentation.level)) for column in table.T))


def _of_law(activation: Activation, law: Law) -> Moments:
    if law.added:
        without = _of_law(activation, law._replace(added=0.0))
        return without._replace(mu3_sq=without.mu3_sq + law.added**2)
    if not law.drop:
        return _under_noise(activation, law.std)
    mu0, mu1, _, mu2_sq, _ = _under_noise(activation, 0.0)
    rest = float(activation(torch.zeros((), dtype=torch.float64, device="cpu"))) if law.drops_to_rest else 0.0
    kept = (1 - law.drop) * law.gain
    gap_sq = (law.gain * mu0 - rest) ** 2 + law.gain**2 * (mu1**2 + mu2_sq)
    mu3_sq = law.drop * (1 - law.drop) * gap_sq
    return Moments(kept * mu0 + law.drop * rest, kept * mu1, 0.0, kept**2 * mu2_sq, mu3_sq)


@functools.lru_cache(maxsize=4096)
def _under_noise(activation: Activation, std: float) -> Moments:
    """The moments of σ(z + std·v), with μ2² and μ3² as means of squares so that nothing cancels."""
    s = torch.tensor(std, dtype=torch.float64, device="cpu")
    z, z_weights = normal_rule(activation.spacing, blurred_cuts(s.new_tensor(activation.breaks), std))
    if std:
        values, v, v_weights = activation.sample(z, s)
    else:
        values, v, v_weights = activation(z)[:, None], z.new_zeros(1), z.new_ones(1)
    power = z_weights[:, None] * v_weights * values**2
    size = math.sqrt(power.sum())
    rim = power[torch.maximum(z[:, None].abs(), v.abs()) > REACH - 1].sum()
    if not rim <= 1e-7 * size**2 < math.inf:
        raise NumericalError(f"activation {activation.name} grows too fast to integrate at std={std:g}")
    smoothed = (values * v_weights).sum(-1)
    mu0, mu1 = float(z_weights @ smoothed), float(z_weights @ (z * smoothed))
    mu2_sq = float(z_weights @ (smoothed - mu0 - mu1 * z) ** 2)
    mu3_sq = float(z_weights @ (v_weights * (values - smoothed[:, None] - std * mu1 * v) ** 2).sum(-1))
    # What is zero by symmetry must be exactly zero: the theory treats μ0 = 0 as a case of its own.
    floor = 1e-12 * size
    mu0, mu1 = (mu if abs(mu) > floor else 0.0 for mu in (mu0, mu1))
    mu2_sq, mu3_sq = (mu if mu > floor**2 else 0.0 for mu in (mu2_sq, mu3_sq))
    return Moments(mu0, mu1, std * mu1, mu2_sq, mu3_sq)  # μ̂1 = Δ·μ̃1 by Stein's lemma
