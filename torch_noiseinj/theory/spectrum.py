"""Averages over the eigenvalues κ of FᵀF."""

from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array

Line = tuple[Array | float, Array | float]  # slope·κ + offset
KAPPA: Line = (1.0, 0.0)
ONE: Line = (0.0, 1.0)


class Averages(NamedTuple):
    """E[κ^i / g^j] for a line g, from which the brackets of any lines follow."""

    one_over_g: Array
    kappa_over_g: Array
    one_over_g2: Array
    kappa_over_g2: Array
    kappa2_over_g2: Array

    def first(self, p: Line) -> Array:
        """⟨P⟩ = E[P/g]."""
        return p[0] * self.kappa_over_g + p[1] * self.one_over_g

    def second(self, p: Line, q: Line) -> Array:
        """⟨P, Q⟩ = E[PQ/g²]."""
        return (
            p[0] * q[0] * self.kappa2_over_g2
            + (p[0] * q[1] + p[1] * q[0]) * self.kappa_over_g2
            + p[1] * q[1] * self.one_over_g2
        )


def marchenko_pastur(slope: Array, offset: Array, delta: Array) -> Averages:
    """Closed forms for k/p = ``delta``, arranged so that no term cancels."""
    b = (1 - delta) * slope + offset
    cross = 4 * delta * slope * offset
    root = np.sqrt(b * b + cross)
    wide = root + np.abs(b)
    e0 = 2 * np.where(b > 0, 1.0, wide) / np.where(b > 0, wide, cross)
    e1 = 2 / ((1 + delta) * slope + offset + root)
    square = e1 * ((1 - delta) ** 2 * slope + 2 * (1 + delta) * offset) / ((root + offset) * root)
    return Averages(e0, e1, (delta * slope * e0 + 1) * e0 / root, e1 / root, square)


def supplied(slope: Array, offset: Array, kappa: Array) -> Averages:
    """Plain means over the eigenvalues ``kappa``, for flat arrays of lines."""
    powers = np.stack([np.ones_like(kappa), kappa, kappa**2], 1) / kappa.size
    result = np.empty((slope.size, 5))
    batch = max(1, 2**20 // kappa.size)
    for start in range(0, slope.size, batch):
        part = slice(start, start + batch)
        inverse = 1 / (slope[part, None] * kappa + offset[part, None])
        result[part] = np.hstack([inverse @ powers[:, :2], inverse**2 @ powers])
    return Averages(*result.T)
