"""The averages through which the theory sees the features, and their values for inputs of equal variance.

There, every matrix in the theory has the form slope·FᵀF + offset·I, where F is the model's random matrix. So it is
described by a line in an eigenvalue κ of FᵀF, and its normalised trace is an average over κ. ``unequal.py`` has the
same averages for inputs of unequal variance, and for the linear model.
"""

import abc
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from torch_noiseinj._util.checks import Array

# A matrix's coefficients, as ``Geometry.matrix`` makes them. The last one is its multiple of the identity.
Matrix = tuple[Any, ...]

_BATCH_ENTRIES = 2**20  # the most pairs of a line and an eigenvalue that are held in memory at once


class Averages(Protocol):
    """Normalised traces that involve the inverse of one effective Hessian g."""

    def first(self, p: Matrix) -> Array:
        """Return ⟨P⟩, the mean eigenvalue of P/g."""

    def second(self, p: Matrix, q: Matrix) -> Array:
        """Return ⟨P, Q⟩, the mean eigenvalue of (P/g)(Q/g)."""

    def signal(self) -> Array:
        """Return bᵀg⁻¹b/δ, where b is the covariance of Fᵀa with the teacher's score. It is ⟨κ⟩ for equal inputs."""

    def signal_through(self, p: Matrix) -> Array:
        """Return bᵀg⁻¹Pg⁻¹b/δ for the same b. It is ⟨P, κ⟩ for equal inputs."""


class Geometry(abc.ABC):
    """How the features of some points depend on the inputs: what form their matrices have, and how to average them.

    Equal geometries compare and hash alike, so that solutions can be cached.
    """

    @abc.abstractmethod
    def matrix(self, along_inputs: Any, isotropic: Any, offset: Any) -> Matrix:
        """Return Fᵀdiag(along_inputs·s + isotropic)F + offset·I, where s are the inputs' variances."""

    @abc.abstractmethod
    def averages(self, hessian: Matrix, features_per_dim: Array) -> Averages:
        """Return the averages that have ``hessian`` as their divisor."""

    @abc.abstractmethod
    def subset(self, points: Any) -> Self:
        """Return the geometry of the points with these indices, or of the one point with this index."""

    @abc.abstractmethod
    def key(self) -> bytes | None:
        """Return what tells this geometry from the others of its class."""

    @property
    def identity(self) -> Matrix:
        """The identity matrix."""
        return self.matrix(0.0, 0.0, 1.0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.key() == other.key()

    def __hash__(self) -> int:
        return hash(self.key())


def matrix_sum(p: Matrix, q: Matrix, factor_of_q: Any = 1) -> Matrix:
    """Return the matrix P + factor_of_q·Q."""
    return tuple(a + factor_of_q * b for a, b in zip(p, q, strict=True))


def effective_hessian(factor_of_p: Any, p: Matrix, factor_of_q: Any, q: Matrix, ridge: Any) -> Matrix:
    """Return the matrix factor_of_p·P + factor_of_q·Q + ridge·I."""
    *slopes, offset = (factor_of_p * a + factor_of_q * b for a, b in zip(p, q, strict=True))
    return *slopes, offset + ridge


@dataclass(frozen=True, eq=False)
class EqualVariances(Geometry):
    """Random features of inputs of variance 1: (slope, offset) stands for the matrix slope·FᵀF + offset·I."""

    eigenvalues: Array | None  # of FᵀF, or None for the Marchenko-Pastur law

    def matrix(self, along_inputs: Any, isotropic: Any, offset: Any) -> Matrix:
        """Encode the covariance (along_inputs + isotropic)·FᵀF + offset·I of the features by its slope and offset."""
        return along_inputs + isotropic, offset

    def averages(self, hessian: Matrix, features_per_dim: Array) -> "SpectralAverages":
        """Return the means over the eigenvalues of FᵀF, with the fit's effective ``hessian`` as their divisor."""
        slope, offset = hessian
        if self.eigenvalues is None:
            return average_over_marchenko_pastur(slope, offset, features_per_dim)
        return average_over_eigenvalues(slope, offset, self.eigenvalues)

    def subset(self, points: Any) -> Self:
        """Return this geometry itself, since all points share it."""
        return self

    def key(self) -> bytes | None:
        """Return any given eigenvalues of FᵀF as bytes, by which cached solutions are looked up."""
        return None if self.eigenvalues is None else self.eigenvalues.tobytes()


class SpectralAverages(NamedTuple):
    """The averages of κ^i / g^j over the eigenvalues κ of FᵀF, for one divisor g = slope·κ + offset.

    Every other average that the theory needs is a linear combination of these five.
    """

    one_over_g: Array
    kappa_over_g: Array
    one_over_g2: Array
    kappa_over_g2: Array
    kappa2_over_g2: Array

    def first(self, p: Matrix) -> Array:
        """Return ⟨P⟩, the average of P/g over the eigenvalues κ, where P = p[0]·κ + p[1]."""
        return p[0] * self.kappa_over_g + p[1] * self.one_over_g

    def second(self, p: Matrix, q: Matrix) -> Array:
        """Return ⟨P, Q⟩, the average of PQ/g² over the eigenvalues κ, where P = p[0]·κ + p[1] and Q = q[0]·κ + q[1]."""
        mixed = p[0] * q[1] + p[1] * q[0]  # the coefficient of κ in PQ
        return p[0] * q[0] * self.kappa2_over_g2 + mixed * self.kappa_over_g2 + p[1] * q[1] * self.one_over_g2

    def signal(self) -> Array:
        """Return ⟨κ⟩."""
        return self.kappa_over_g

    def signal_through(self, p: Matrix) -> Array:
        """Return ⟨P, κ⟩."""
        return p[0] * self.kappa2_over_g2 + p[1] * self.kappa_over_g2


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
    # x = 2/(root + b) = 2·(root - b)/four_ac. Each sign of b takes the form that adds.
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

    ``slope`` and ``offset`` have the same shape, and so has each mean.
    """
    shape, slope, offset = np.shape(slope), np.ravel(slope), np.ravel(offset)
    # A product with these columns, which are 1, κ and κ² over the number of eigenvalues, gives means over κ.
    powers = np.stack([np.ones_like(eigenvalues), eigenvalues, eigenvalues**2], 1) / eigenvalues.size
    means = np.empty((slope.size, len(SpectralAverages._fields)))
    batch_size = max(1, _BATCH_ENTRIES // eigenvalues.size)
    for start in range(0, slope.size, batch_size):
        batch = slice(start, start + batch_size)
        one_over_g = 1 / (slope[batch, None] * eigenvalues + offset[batch, None])
        means[batch] = np.hstack([one_over_g @ powers[:, :2], one_over_g**2 @ powers])  # the fields, in their order
    return SpectralAverages(*(mean.reshape(shape) for mean in means.T))
