"""The limit of the logistic fit under the sign teacher, as a fixed point in five unknowns. docs/theory.md states it."""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import expit, ndtr

from torch_noiseinj._util.checks import Array
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.theory.margins import margins, rule
from torch_noiseinj.theory.moments import Moments
from torch_noiseinj.theory.saddle import Readout
from torch_noiseinj.theory.spectrum import KAPPA, ONE, Averages, Line, marchenko_pastur, supplied

LEAST_RIDGE = 1e-6  # below it the margins grow so large that the rules miss the bend of the loss
RESIDUAL = 1e-5  # in the logarithms of the unknowns
_START = np.log([0.3, 0.2, 0.2, 0.2, 0.2])


class _Problem(NamedTuple):
    mu: Moments
    flip: float
    copies: float
    alpha: float
    eta: float
    ridge: float
    spectrum: bytes | None


class _Equations:
    """The unknowns are the logarithms of m̂, ûB, ûΓ, q̂B and q̂Γ/r."""

    def __init__(self, problem: _Problem, rough: bool) -> None:
        mu, self.problem = problem.mu, problem
        self.shared, self.own = (mu.mu1_shared**2, mu.mu2_sq), (mu.mu1_copy**2, mu.mu3_sq)  # B and Γ
        copies = problem.copies if any(self.own) else 1
        if copies == 1:
            self.shared, self.own = (self.shared[0] + self.own[0], self.shared[1] + self.own[1]), (0.0, 0.0)
        self.r, self.rule = 1 / copies, rule(copies, rough)
        self.z: Array | None = None  # the latest margins

    def averages(self, unknowns: Array) -> Averages:
        _, u_shared, u_own, _, _ = np.exp(unknowns)
        slope, offset = (u_shared * b + u_own * gamma for b, gamma in zip(self.shared, self.own, strict=True))
        problem = self.problem
        if problem.spectrum is None:
            return marchenko_pastur(slope, offset + problem.ridge, np.asarray(problem.alpha * problem.eta))
        found = supplied(np.array([slope]), np.array([offset + problem.ridge]), np.frombuffer(problem.spectrum))
        return Averages(*(each[0] for each in found))

    def overlap(self, unknowns: Array, mean: Averages) -> float:
        problem = self.problem
        return float(np.exp(unknowns[0]) * problem.mu.mu1_shared * problem.alpha * problem.eta * mean.first(KAPPA))

    def quadratic(self, unknowns: Array, mean: Averages, p: Line) -> float:
        """Q(P) = wᵀPw."""
        m, _, _, q_shared, q_own = np.exp(unknowns)
        signal = (m * self.problem.mu.mu1_shared) ** 2 * self.problem.alpha * mean.second(p, KAPPA)
        noise = q_shared * mean.second(p, self.shared) + self.r * q_own * mean.second(p, self.own)
        return float(self.problem.eta * (signal + noise))

    def step(self, unknowns: Array) -> tuple[Array, Array]:
        """The next unknowns, and the weights of the nodes given that the label is 1."""
        (h, weights, g, shares), problem, mean = self.rule, self.problem, self.averages(unknowns)
        q_shared, q_own = (self.quadratic(unknowns, mean, line) for line in (self.shared, self.own))
        v_shared, v_own = (float(problem.eta * mean.first(line)) for line in (self.shared, self.own))
        free = np.sqrt(q_shared) * h[:, None] + np.sqrt(q_own) * g
        start = self.z if self.z is not None and np.isfinite(self.z).all() else np.maximum(free, 0)
        self.z = margins(free, v_shared, self.r * v_own, shares, start)

        rho = problem.mu.mu1_shared * self.overlap(unknowns, mean) / np.sqrt(q_shared)
        rest = np.sqrt(max(1 - rho**2, 1e-12))
        t, sharpness = rho * h / rest, 1 - 2 * problem.flip
        labelled = 2 * weights * (problem.flip + sharpness * ndtr(t))
        force = expit(-self.z)
        s = force * (1 - force)
        s /= 1 + self.r * v_own * s
        mean_force, mean_s = force @ shares, s @ shares
        damping = 1 / (1 + v_shared * mean_s)
        found = (
            2 * sharpness * weights @ (np.exp(-(t**2) / 2) * mean_force) / (rest * math.sqrt(2 * math.pi)),
            labelled @ (mean_s * damping),
            labelled @ (mean_s - self.r * v_shared * damping * (s**2 @ shares)),
            labelled @ mean_force**2,
            labelled @ (force**2 @ shares),
        )
        return np.log(np.maximum(found, 1e-300)), labelled

    def gap(self, unknowns: Array) -> Array:
        return self.step(unknowns)[0] - unknowns

    def root(self, start: Array, damped_steps: tuple[int, ...]) -> Array | None:
        """Damped steps come near, where a root finder takes over; if that fails, they go on."""
        for steps in damped_steps:
            for _ in range(steps):
                start = start + np.clip(self.gap(start) / 2, -1, 1)
            # The finder scales its steps by the unknowns, which therefore must not be near 0.
            options = {"eps": 1e-13, "factor": 0.1}
            found = optimize.root(lambda x: self.gap(x - 50), start + 50, tol=1e-8, options=options)
            if np.abs(found.fun).max() < RESIDUAL:
                return found.x - 50
        return None


@functools.lru_cache(maxsize=4096)
def _fixed_point(problem: _Problem, rough: bool) -> tuple[Array, float]:
    """The unknowns, and the training error. Near a hard margin the rough rule may have no root, and gives way."""
    with np.errstate(all="ignore"):
        equations = _Equations(problem, rough=True)
        unknowns = equations.root(_START, (8, 30))
        if unknowns is None or not rough:
            equations = _Equations(problem, rough=False)
            unknowns = equations.root(_START if unknowns is None else unknowns, (0, 30, 100, 300))
    if unknowns is None:
        raise NumericalError(
            f"the theory for the logistic loss did not converge at features_per_sample={problem.eta:g}, "
            f"ridge={problem.ridge:g}; a larger ridge helps"
        )
    labelled = equations.step(unknowns)[1]
    assert equations.z is not None
    return unknowns, float(labelled @ np.logaddexp(0, -equations.z) @ equations.rule.shares)


def _readout(problem: _Problem, samples: float, rough: bool) -> tuple[float, ...]:
    (unknowns, train_error), equations = _fixed_point(problem, rough), _Equations(problem, rough)
    mean, (_, u_shared, _, q_shared, _) = equations.averages(unknowns), np.exp(unknowns)
    norm_sq, input_norm_sq = (equations.quadratic(unknowns, mean, line) for line in (ONE, KAPPA))
    offset = 0.0
    if samples < math.inf:
        reach = problem.mu.mu0 * problem.eta * samples * float(mean.first(ONE))
        offset = (norm_sq + reach**2 * q_shared / samples) / (1 + u_shared * problem.mu.mu0 * reach) ** 2
    return train_error, equations.overlap(unknowns, mean), 0.0, norm_sq, input_norm_sq, offset


def solve_logistic(
    mu: Moments,
    flip: float,
    copies: Array,
    alpha: Array,
    eta: Array,
    samples: Array,
    ridge: Array,
    spectrum: Array | None,
    rough: bool,
) -> Readout:
    """For flat arrays of equal length and ridge > 0. ``rough`` integrates with few nodes, for a search."""
    kappa = None if spectrum is None else spectrum.tobytes()
    found = []
    for *own, ell, a, e, penalty, n in np.transpose([*mu, copies, alpha, eta, ridge, samples]).tolist():
        found.append(_readout(_Problem(Moments(*own), flip, ell, a, e, penalty, kappa), n, rough))
    return Readout(*np.reshape(found, (-1, len(Readout._fields))).T)
