"""Theorem 1 and Lemma 1 as a system in two unknowns, u_i = t_i/τ_i. docs/theory.md states it."""

from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.theory.moments import Moments
from torch_noiseinj.theory.spectrum import KAPPA, ONE, Averages, Line, marchenko_pastur, supplied

MAX_STEPS = 200
RESIDUAL = 1e-14


class Readout(NamedTuple):
    """What the fitted w looks like."""

    train_error: Array
    overlap: Array  # ξᵀFw
    total: Array  # 1ᵀw, the paper's ϑ
    norm_sq: Array  # ‖w‖²
    input_norm_sq: Array  # ‖Fw‖²
    total_variance: Array  # of 1ᵀw, at a finite size


class _System(NamedTuple):
    """Flat arrays, one entry for each point."""

    s_slope: Array
    s_offset: Array
    gamma_slope: Array
    gamma_offset: Array
    r: Array
    eta: Array
    delta: Array
    ridge: Array

    @property
    def lines(self) -> tuple[Line, Line]:
        return (self.s_slope, self.s_offset), (self.gamma_slope, self.gamma_offset)

    def averages(self, u1: Array, u2: Array, spectrum: Array | None) -> Averages:
        """Averages with g = u1·S + u2(1-r)·Γ + λ (equation 9)."""
        slope = u1 * self.s_slope + u2 * (1 - self.r) * self.gamma_slope
        offset = u1 * self.s_offset + u2 * (1 - self.r) * self.gamma_offset + self.ridge
        if spectrum is None:
            return marchenko_pastur(slope, offset, self.delta)
        return supplied(slope, offset, spectrum)


def _solve_2x2(a: Array, b: Array, c: Array, d: Array, f1: Array, f2: Array) -> tuple[Array, Array]:
    """Solve x = [[a, b], [c, d]]·x + f."""
    determinant = (1 - a) * (1 - d) - b * c
    return ((1 - d) * f1 + b * f2) / determinant, (c * f1 + (1 - a) * f2) / determinant


def _fixed_point(system: _System, spectrum: Array | None) -> tuple[Array, Array]:
    """Solve u = T(u), where T = (1/(1 + η⟨S⟩), 1/(1 + ηr⟨Γ⟩)).

    T is concave and increasing, so Newton's method falls monotonically from u = (1, 1). Its step is
    written as a sum of positive terms, because u can end many orders of magnitude below 1.
    """
    solution = np.ones((2, system.r.size))
    active = np.arange(system.r.size)
    for _ in range(MAX_STEPS):
        u1, u2 = solution[:, active]
        (s, gamma), r, eta = system.lines, system.r, system.eta
        mean = system.averages(u1, u2, spectrum)
        t1, t2 = 1 / (1 + eta * mean.first(s)), 1 / (1 + eta * r * mean.first(gamma))
        pending = ~(np.maximum(np.abs(t1 / u1 - 1), np.abs(t2 / u2 - 1)) <= RESIDUAL)
        if not pending.any():
            return solution[0], solution[1]
        k1, k2, mixed = eta * t1**2, eta * r * t2**2, mean.second(s, gamma)
        step = _solve_2x2(
            k1 * mean.second(s, s),
            k1 * (1 - r) * mixed,
            k2 * mixed,
            k2 * (1 - r) * mean.second(gamma, gamma),
            t1**2 + k1 * system.ridge * mean.second(s, ONE),
            t2**2 + k2 * system.ridge * mean.second(gamma, ONE),
        )
        active = active[pending]
        solution[:, active] = step[0][pending], step[1][pending]
        system = _System(*(column[pending] for column in system))
    raise NumericalError(
        f"the theory did not converge at features_per_sample={system.eta[0]:g}, ridge={system.ridge[0]:g} "
        f"({active.size} points in all); a larger ridge helps"
    )


def solve(
    mu: Moments,
    labels: tuple[float, float, float],
    copies: Array,
    alpha: Array,
    eta: Array,
    samples: Array,
    ridge: Array,
    spectrum: Array | None,
) -> Readout:
    """The fit, for flat arrays of equal length and ridge > 0."""
    gamma1, gamma2, gamma3 = labels
    r, delta = 1 / copies, alpha * eta
    copy_slope = mu.mu1_copy**2
    s = mu.mu1_shared**2 + r * copy_slope, mu.mu2_sq + r * mu.mu3_sq
    gamma = copy_slope, mu.mu3_sq
    system = _System(*s, *gamma, r, eta, delta, ridge)
    u1, u2 = _fixed_point(system, spectrum)
    mean = system.averages(u1, u2, spectrum)

    # The direction of the features' mean is one more rank-one term. With infinitely many samples it fits exactly.
    reach = u1 * mu.mu0 * eta * mean.first(ONE)
    stiffness = 1 / samples + mu.mu0 * reach
    give = np.divide(1, stiffness, out=np.zeros_like(r), where=stiffness != 0)
    left, gain = give / samples, give * reach  # the share of the offset that stays unfitted, and ϑ/γ3
    total = gamma3 * gain
    c = u1 * gamma2 * mu.mu1_shared
    overlap = c * delta * mean.first(KAPPA)
    k1, k2 = eta * u1**2, eta * u2**2 * r * (1 - r)

    def of_offset(p: Line) -> Array:
        return (u1 * gamma3 * mu.mu0) ** 2 * eta * give * left * mean.second(p, ONE)

    def signal(p: Line) -> Array:
        return c**2 * delta * mean.second(p, KAPPA) + of_offset(p)

    bias = np.maximum(
        gamma1 - gamma3**2 + (gamma3 - mu.mu0 * total) ** 2 - 2 * gamma2 * mu.mu1_shared * overlap + signal(s), 0
    )
    mixed = mean.second(s, gamma)
    e1, e2 = _solve_2x2(
        k1 * mean.second(s, s), k2 * mixed, k1 * mixed, k2 * mean.second(gamma, gamma), bias, signal(gamma)
    )

    def quadratic(p: Line) -> Array:
        return signal(p) + k1 * e1 * mean.second(p, s) + k2 * e2 * mean.second(p, gamma)

    train_error, norm_sq = (u1**2 * e1 + (1 - r) * u2**2 * e2) / 2, quadratic(ONE)
    total_variance = left**2 * (norm_sq - of_offset(ONE)) + gain**2 * e1 / samples
    return Readout(train_error, overlap, total, norm_sq, quadratic(KAPPA), total_variance)
