"""The margins of one sample's copies under the logistic loss, and the rules that integrate over them."""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtri

from torch_noiseinj._util.checks import Array

MOST_COPIES = 256  # that are drawn one by one
_STAND_INS = 64  # for more


class Rule(NamedTuple):
    """Nodes for the standard normal h of a sample and g_j of its copies."""

    h: Array  # (nodes,)
    weights: Array  # (nodes,)
    g: Array  # (nodes, copies)
    shares: Array  # of the copies in a mean over them


def _normal(nodes: Array, widths: Array | float = 1.0) -> tuple[Array, Array]:
    weights = np.exp(-(nodes**2) / 2) * widths
    return nodes, weights / weights.sum()


def _drawn(groups: int, count: int, copies: int) -> Array:
    """Sobol's points and their opposites. In each group, their mean and their scatter have exactly the right size."""
    from scipy.stats import qmc  # slow to import

    half = ndtri(qmc.Sobol(copies, seed=0).random_base2(math.ceil(math.log2(groups * count / 2))).clip(1e-9))
    half = half[: groups * count // 2].reshape(groups, -1, copies)
    mean = half.mean(-1, keepdims=True)
    scatter = half - mean
    mean *= np.sqrt(1 / copies / (mean**2).mean((1, 2), keepdims=True))
    scatter *= np.sqrt((1 - 1 / copies) / (scatter**2).mean((1, 2), keepdims=True))
    return np.concatenate([mean + scatter, -mean - scatter], 1).reshape(-1, copies)


@functools.lru_cache(maxsize=32)
def rule(copies: float, rough: bool) -> Rule:
    """The nodes of h crowd near 0, where the labels change and the loss bends.

    The mean over very many copies is the Gaussian integral, blended with the mean over a few so that it varies as much
    as it should.
    """
    u = np.linspace(-1, 1, 33 if rough else 129) * np.arcsinh(6 / 0.2)
    h, weights = _normal(0.2 * np.sinh(u), np.cosh(u))
    if copies == 1:
        return Rule(h, weights, np.zeros((len(h), 1)), np.ones(1))
    nodes, shares = _normal(
        np.linspace(-4.5, 4.5, 11) if rough else np.linspace(-6, 6, 161 if copies == math.inf else 41)
    )
    if copies == math.inf:
        return Rule(h, weights, np.tile(nodes, (len(h), 1)), shares)
    drawn = int(copies) if copies <= MOST_COPIES else _STAND_INS
    count = 2 * int(np.clip((32 if rough else 512) // min(copies, 128), 1, 4 if rough else 32))  # for each h
    g, blend = _drawn(len(h), count, drawn), math.sqrt(drawn / copies)
    own = np.full(drawn, blend / drawn)
    if drawn < copies:
        g, own = np.hstack([g, np.tile(nodes, (len(g), 1))]), np.concatenate([own, (1 - blend) * shares])
    return Rule(h.repeat(count), weights.repeat(count) / count, g, own)


def margins(free: Array, shared: float, own: float, shares: Array, start: Array) -> Array:
    """Solve z_j = free_j + shared·mean F(z) + own·F(z_j) in each row, where F(z) = 1/(1 + e^z).

    Newton's method with step halving. The Jacobian is diagonal plus rank one.
    """

    def residuals(z: Array, free: Array) -> tuple[Array, Array, Array]:
        force = expit(-z)
        residual = z - free - own * force - shared * (force @ shares)[:, None]
        return force, residual, np.einsum("ij,ij->i", residual, residual)

    found, rows, z = start.copy(), np.arange(len(start)), start
    force, residual, size = residuals(z, free)
    length, enough = np.ones((len(z), 1)), (1e-9 * (1 + np.abs(free).max())) ** 2
    for _ in range(300):
        if not (is_open := size > enough).all():
            found[rows] = z
            rows, z, free, force, residual, size, length = (
                each[is_open] for each in (rows, z, free, force, residual, size, length)
            )
            if not rows.size:
                return found
        bend = force * (1 - force)
        scale = 1 / (1 + own * bend)
        bend *= scale
        common = ((bend * residual) @ shares) / (1 + shared * (bend @ shares))
        tried = z - length * scale * (residual - shared * common[:, None])
        new_force, new_residual, new_size = residuals(tried, free)
        is_worse = new_size > (1 - length[:, 0] / 4) * size
        for new, old in ((tried, z), (new_force, force), (new_residual, residual), (new_size, size)):
            new[is_worse] = old[is_worse]
        z, force, residual, size = tried, new_force, new_residual, new_size
        length = np.where(is_worse[:, None], length / 2, np.minimum(4 * length, 1))
    return np.full_like(start, np.nan)
