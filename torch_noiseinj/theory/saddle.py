"""The theory of the ridge fit: the paper's saddle-point problem (Theorem 1 and Lemma 1), reduced to two unknowns.

With r = 1/copies and the five ``Moments``, three matrices are written as functions of an eigenvalue κ of FᵀF:

    Γ = μ̂1²κ + μ3²                 the covariance of a copy around its sample's mean features
    S = μ̃1²κ + μ2² + rΓ            the covariance of the features, once they are averaged over a sample's copies
    g = u1·S + u2(1-r)·Γ + λ       the effective Hessian of the fit, where λ is the ridge

Let ⟨P⟩ be the average of P/g over κ, and η the features per sample. The two unknowns (the paper's t_i/τ_i) solve

    u1 = 1/(1 + η⟨S⟩)      u2 = 1/(1 + ηr⟨Γ⟩)

They are the factors by which the fit shrinks the residuals of a sample that it trains on: u1 for their mean over the
copies, and u2 for their scatter. With unequal variances or in the linear model, only the averages change, and a
``Geometry`` supplies them. docs/reference/theory.md has more.
"""

from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.theory.moments import ScaledMoments
from torch_noiseinj.theory.spectrum import Averages, Geometry, Matrix, effective_hessian, matrix_sum

MAX_STEPS = 200  # of Newton's method
_TOLERANCE = 1e-14  # it stops when u1 and u2 satisfy their equations to this relative error


class FitProblem(NamedTuple):
    """What decides a fit under either loss, besides the labels. The ridges must be above 0.

    The fields are flat arrays, with one entry for each point, or else single numbers. In that case the problem is
    hashable, so that its solution can be cached.
    """

    mu: ScaledMoments  # of a training copy
    copies: Any
    samples_per_dim: Any
    features_per_sample: Any
    ridge: Any
    geometry: Geometry

    @property
    def features_per_dim(self) -> Any:
        return self.samples_per_dim * self.features_per_sample

    def point(self, index: int) -> "FitProblem":
        """Return the problem of one point, in single numbers."""
        mu = ScaledMoments(*(moment.item(index) for moment in self.mu))
        arrays = self.copies, self.samples_per_dim, self.features_per_sample, self.ridge
        copies, alpha, eta, ridge = (array.item(index) for array in arrays)
        return FitProblem(mu, copies, alpha, eta, ridge, self.geometry.subset(index))


class FitStatistics(NamedTuple):
    """The predicted training error, and the statistics of the fitted readout w from which the test error follows."""

    train_error: Array
    along_teacher: Array  # ξᵀFw: how far the readout points along the teacher's direction ξ
    sum_mean: Array  # the mean of the sum of w's entries (the paper's ϑ), which sets the offset of the output
    sum_variance: Array  # the variance of that sum, at a finite number of samples
    test_norm_sq: Array  # wᵀPw, where P is the covariance of the test features
    # The parts of the last two that remain once the output is averaged over training sets and all copies.
    systematic_sum_variance: Array
    systematic_test_norm_sq: Array


class _System(NamedTuple):
    """The coefficients of the equations for u1 and u2, as flat arrays with one entry for each point."""

    s: Matrix  # S, the covariance of the features once they are averaged over a sample's copies
    gamma: Matrix  # Γ, the covariance of a copy around its sample's mean features
    geometry: Geometry
    r: Array  # 1/copies
    features_per_sample: Array
    features_per_dim: Array
    ridge: Array

    def subset(self, points: np.ndarray) -> "_System":
        """Return the system of only the points with these indices."""
        return _System(
            tuple(column[points] for column in self.s),
            tuple(column[points] for column in self.gamma),
            self.geometry.subset(points),
            self.r[points],
            self.features_per_sample[points],
            self.features_per_dim[points],
            self.ridge[points],
        )

    def averages(self, u1: Array, u2: Array) -> Averages:
        """Return the averages that have g = u1·S + u2(1-r)·Γ + ridge as their divisor (equation 9)."""
        hessian = effective_hessian(u1, self.s, u2 * (1 - self.r), self.gamma, self.ridge)
        return self.geometry.averages(hessian, self.features_per_dim)


def _solve_2x2(a: Array, b: Array, c: Array, d: Array, f1: Array, f2: Array) -> tuple[Array, Array]:
    """Return the (x1, x2) that solve x1 = a·x1 + b·x2 + f1 and x2 = c·x1 + d·x2 + f2, entry by entry."""
    determinant = (1 - a) * (1 - d) - b * c
    return ((1 - d) * f1 + b * f2) / determinant, (c * f1 + (1 - a) * f2) / determinant


def _fixed_point(system: _System) -> tuple[Array, Array]:
    """Solve u1 = 1/(1 + η⟨S⟩) and u2 = 1/(1 + ηr⟨Γ⟩) for every point of the ``system``, by Newton's method.

    η is the features per sample, and ⟨·⟩ is ``Averages.first``, which itself depends on u1 and u2. The
    right-hand sides t1 and t2 are concave and increasing in them, so the iterates fall monotonically from (1, 1). Each
    new iterate is written as a sum of positive terms, because it can end many orders of magnitude below 1.
    """
    identity = system.geometry.identity
    solved_u1, solved_u2 = np.ones((2, system.r.size))
    # The points that have not converged yet. ``system``, ``u1`` and ``u2`` are cut down to them after each step.
    pending_points, u1, u2 = np.arange(system.r.size), solved_u1, solved_u2
    for _ in range(MAX_STEPS):
        s, gamma, r, eta = system.s, system.gamma, system.r, system.features_per_sample
        averages = system.averages(u1, u2)
        t1 = 1 / (1 + eta * averages.first(s))
        t2 = 1 / (1 + eta * r * averages.first(gamma))
        is_pending = ~(np.maximum(np.abs(t1 / u1 - 1), np.abs(t2 / u2 - 1)) <= _TOLERANCE)  # NaN stays pending
        if not is_pending.any():
            return solved_u1, solved_u2

        # Newton's step solves new_u = J·new_u + (t - J·u). The first four arguments are the Jacobian J of (t1, t2), and
        # the last two are t - J·u.
        k1, k2 = eta * t1**2, eta * r * t2**2
        s_with_gamma = averages.second(s, gamma)
        new_u1, new_u2 = _solve_2x2(
            k1 * averages.second(s, s),
            k1 * (1 - r) * s_with_gamma,
            k2 * s_with_gamma,
            k2 * (1 - r) * averages.second(gamma, gamma),
            t1**2 + k1 * system.ridge * averages.second(s, identity),
            t2**2 + k2 * system.ridge * averages.second(gamma, identity),
        )
        kept = np.flatnonzero(is_pending)
        pending_points, system = pending_points[kept], system.subset(kept)
        u1, u2 = new_u1[kept], new_u2[kept]
        solved_u1[pending_points], solved_u2[pending_points] = u1, u2
    raise NumericalError(
        f"the equations that predict the error did not converge at {pending_points.size} of the points, the first of "
        f"which has features_per_sample={system.features_per_sample[0]:g} and ridge={system.ridge[0]:g}. "
        "Try a larger ridge"
    )


def solve_squared(
    problem: FitProblem,
    label_moments: tuple[float, float, float],
    samples: Array,
    test_covariance: Matrix,
    shared_test_covariance: Matrix,
) -> FitStatistics:
    """Predict the training error of the ridge fit (the squared loss), and the statistics of its readout w.

    ``label_moments`` are E y², E[y·score] and E y. ``shared_test_covariance`` is the covariance of the test features
    without the part that test copies draw anew. All arrays are flat, with one entry for each point.

    Once u1 and u2 are known, any wᵀPw is from_signal(P) + from_noise(P). The noise depends on the two mean squared
    residuals of a new sample, and those in turn depend on w. With ⟨P, Q⟩ for ``Averages.second``:

        from_noise(P) = sample_factor·sample_error·⟨P, S⟩ + copy_factor·copy_error·⟨P, Γ⟩
        sample_error  = error_without_noise + from_noise(S)
        copy_error    = from_signal(Γ) + from_noise(Γ)
    """
    label_square, label_slope, label_mean = label_moments
    mu, geometry = problem.mu, problem.geometry
    r, eta, delta = 1 / problem.copies, problem.features_per_sample, problem.features_per_dim
    gamma, identity = mu.copy_covariance(geometry), geometry.identity
    s = matrix_sum(mu.shared_covariance(geometry), gamma, r)
    system = _System(s, gamma, geometry, r, eta, delta, problem.ridge)
    u1, u2 = _fixed_point(system)
    averages = system.averages(u1, u2)

    # The features' mean μ0 lets the readout fit the labels' mean, by the sum of its entries. That direction is one more
    # rank-one term of the Hessian. With infinitely many samples it is fitted exactly, and else the ridge shrinks it.
    sum_response = u1 * mu.mu0 * eta * averages.first(identity)
    stiffness = 1 / samples + mu.mu0 * sum_response
    inverse_stiffness = np.divide(1, stiffness, out=np.zeros_like(r), where=stiffness != 0)
    unfitted_share = inverse_stiffness / samples  # of the labels' mean
    sum_per_label_mean = inverse_stiffness * sum_response
    sum_mean = label_mean * sum_per_label_mean

    # The readout's part along the teacher's direction is teacher_pull·g⁻¹ times that direction.
    teacher_pull = u1 * label_slope * mu.mu1_shared
    along_teacher = teacher_pull * delta * averages.signal()

    offset_factor = (u1 * label_mean * mu.mu0) ** 2 * eta * inverse_stiffness * unfitted_share

    def from_teacher(matrix: Matrix) -> Array:
        """Return the part of wᵀ·matrix·w that comes from the teacher's direction."""
        return teacher_pull**2 * delta * averages.signal_through(matrix)

    def from_signal(matrix: Matrix) -> Array:
        """Return the part of wᵀ·matrix·w that comes from the teacher's direction and from the labels' mean."""
        return from_teacher(matrix) + offset_factor * averages.second(matrix, identity)

    # A new sample's residuals have two mean squares: that of their mean over the copies, and that of their scatter (E1
    # and E2 in docs/reference/theory.md). Both add noise to the readout, which in turn enlarges them, so they solve a
    # 2×2 system.
    offset_error = (label_mean - mu.mu0 * sum_mean) ** 2
    explained = 2 * label_slope * mu.mu1_shared * along_teacher
    error_without_noise = np.maximum(label_square - label_mean**2 + offset_error - explained + from_signal(s), 0)
    sample_factor, copy_factor = eta * u1**2, eta * u2**2 * r * (1 - r)
    s_with_gamma = averages.second(s, gamma)
    sample_error, copy_error = _solve_2x2(
        sample_factor * averages.second(s, s),
        copy_factor * s_with_gamma,
        sample_factor * s_with_gamma,
        copy_factor * averages.second(gamma, gamma),
        error_without_noise,
        from_signal(gamma),
    )

    def from_noise(matrix: Matrix) -> Array:
        """Return the part of wᵀ·matrix·w that comes from the draw of the training samples and of their copies."""
        sample_noise = sample_factor * sample_error * averages.second(matrix, s)
        return sample_noise + copy_factor * copy_error * averages.second(matrix, gamma)

    systematic_sum_variance = unfitted_share**2 * from_teacher(identity)
    sum_noise = unfitted_share**2 * from_noise(identity) + sum_per_label_mean**2 * sample_error / samples
    return FitStatistics(
        train_error=(u1**2 * sample_error + (1 - r) * u2**2 * copy_error) / 2,
        along_teacher=along_teacher,
        sum_mean=sum_mean,
        sum_variance=systematic_sum_variance + sum_noise,
        test_norm_sq=from_signal(test_covariance) + from_noise(test_covariance),
        systematic_sum_variance=systematic_sum_variance,
        systematic_test_norm_sq=from_signal(shared_test_covariance),
    )
