"""Averages over the eigenvalues κ of FᵀF, where F is the model's random matrix.

Every matrix in the theory has the form slope·FᵀF + offset·I. So it is described by a line in κ, and its normalised
trace is an average over κ.
"""

from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array

Line = tuple[Array | float, Array | float]  # (slope, offset), which stands for slope·κ + offset
KAPPA: Line = (1.0, 0.0)  # the matrix FᵀF
ONE: Line = (0.0, 1.0)  # the identity matrix

_BATCH_ENTRIES = 2**20  # the most pairs of a line and an eigenvalue that are held in memory at once


class SpectralAverages(NamedTuple):
    """The averages of κ^i / g^j over the eigenvalues κ of FᵀF, for one divisor g = slope·κ + offset.

    Every other average that the theory needs is a linear combination of these five.
    """

    one_over_g: Array
    kappa_over_g: Array
    one_over_g2: Array
    kappa_over_g2: Array
    kappa2_over_g2: Array

    def first(self, p: Line) -> Array:
        """Return ⟨P⟩, the average of P/g over the eigenvalues κ, where P = p[0]·κ + p[1]."""
        return p[0] * self.kappa_over_g + p[1] * self.one_over_g

    def second(self, p: Line, q: Line) -> Array:
        """Return ⟨P, Q⟩, the average of PQ/g² over the eigenvalues κ, where P = p[0]·κ + p[1] and Q = q[0]·κ + q[1]."""
        return (
            p[0] * q[0] * self.kappa2_over_g2
            + (p[0] * q[1] + p[1] * q[0]) * self.kappa_over_g2
            + p[1] * q[1] * self.one_over_g2
        )


def average_over_marchenko_pastur(slope: Array, offset: Array, features_per_dim: Array) -> SpectralAverages:
    """Return the averages of κ^i / (slope·κ + offset)^j in closed form, for κ from the Marchenko-Pastur law.

    That is the law of the eigenvalues of FᵀF for a large random F with ``features_per_dim`` times as many columns as
    rows. The formulas are arranged so that they never subtract nearly equal numbers.
    """
    delta = features_per_dim
    # The average of 1/g is the positive root x of delta·slope·offset·x² + b·x - 1 = 0.
    b = (1 - delta) * slope + offset
    four_ac = 4 * delta * slope * offset
    root = np.sqrt(b * b + four_ac)
    stable_sum = root + np.abs(b)
    one_over_g = 2 * np.where(b > 0, 1.0, stable_sum) / np.where(b > 0, stable_sum, four_ac)
    kappa_over_g = 2 / ((1 + delta) * slope + offset + root)
    return SpectralAverages(
        one_over_g=one_over_g,
        kappa_over_g=kappa_over_g,
        one_over_g2=(delta * slope * one_over_g + 1) * one_over_g / root,
        kappa_over_g2=kappa_over_g / root,
        kappa2_over_g2=kappa_over_g * ((1 - delta) ** 2 * slope + 2 * (1 + delta) * offset) / ((root + offset) * root),
    )


def average_over_eigenvalues(slope: Array, offset: Array, eigenvalues: Array) -> SpectralAverages:
    """Return the means of κ^i / (slope·κ + offset)^j over the given ``eigenvalues`` κ.

    ``slope`` and ``offset`` are flat arrays, and each mean has one entry for each of their entries.
    """
    powers = np.stack([np.ones_like(eigenvalues), eigenvalues, eigenvalues**2], 1) / eigenvalues.size
    means = np.empty((slope.size, len(SpectralAverages._fields)))
    batch_size = max(1, _BATCH_ENTRIES // eigenvalues.size)
    for start in range(0, slope.size, batch_size):
        batch = slice(start, start + batch_size)
        one_over_g = 1 / (slope[batch, None] * eigenvalues + offset[batch, None])
        means[batch] = np.hstack([one_over_g @ powers[:, :2], one_over_g**2 @ powers])
    return SpectralAverages(*means.T)
