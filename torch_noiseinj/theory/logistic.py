"""The theory of the logistic fit under the sign teacher: a fixed point in five unknowns.

Two matrices describe the features of a copy. Each is linear in FᵀF, and is written as a function of its eigenvalue κ:

    B = μ̃1²κ + μ2²    the covariance of the part that all copies of a sample share
    Γ = μ̂1²κ + μ3²    the covariance of the part that each copy draws anew

The five unknowns (``_Unknowns``) determine the fitted readout w, and so the distribution of the margins y·wᵀx on the
training copies. Averages of the loss's derivatives over those margins must give the same five numbers back.
docs/reference/theory.md states the equations, and ``logistic_margins.py`` computes the margins.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.special import expit, ndtr

from torch_noiseinj._util.checks import Array
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.theory.logistic_margins import integration_rule, solve_margins
from torch_noiseinj.theory.saddle import FitProblem, FitStatistics
from torch_noiseinj.theory.spectrum import Averages, Matrix, effective_hessian, matrix_sum

LEAST_RIDGE = 1e-6  # below it, the margins grow so large that the integration nodes miss the bend of the loss
_TOLERANCE = 1e-5  # the most by which one more update may change the logarithm of an unknown, at a solution
_FIRST_GUESS = np.log([0.3, 0.2, 0.2, 0.2, 0.2])
# The number of damped updates before each attempt of the root finder, with few integration nodes and with all.
_FEW_NODES_SCHEDULE = (8, 30)
_PRECISE_SCHEDULE = (0, 30, 100, 300)
# SciPy's root finder scales its steps by the size of its variables. So the logarithms are shifted far away from 0.
_SHIFT = 50
_ROOT_OPTIONS = {"eps": 1e-13, "factor": 0.1}  # these set its finite differences, and the size of its first step
_LEAST_UNKNOWN = 1e-300  # keeps the logarithm of an unknown finite
_LEAST_UNEXPLAINED = 1e-12  # keeps 1 - correlation² above 0, since the equations divide by its root


class _Unknowns(NamedTuple):
    """The five unknowns of the logistic theory. Each is an average of the loss's slope or curvature on the copies."""

    signal: float  # m̂: how strongly the slope pulls the readout towards the teacher
    shared_curvature: float  # ûB: the factor of B in the effective Hessian g = ûB·B + ûΓ·Γ + λ
    copy_curvature: float  # ûΓ: the factor of Γ in it
    shared_noise: float  # q̂B: the mean square of the slope, after averaging the slope over a sample's copies
    copy_noise: float  # q̂Γ/r: the mean square of the slope on a single copy


class _Equations:
    """The fixed-point equations of one logistic fit, whose labels are flipped with the probability ``flip_prob``."""

    def __init__(self, problem: FitProblem, flip_prob: float, few_nodes: bool) -> None:
        self.problem, self.flip_prob = problem, flip_prob
        mu = problem.mu
        shared, per_copy = mu.shared_covariance(problem.geometry), mu.copy_covariance(problem.geometry)
        copies = problem.copies if any(per_copy) else 1  # identical copies act like a single one
        if copies == 1:  # then all of a copy's variation counts as its sample's
            shared = matrix_sum(shared, per_copy)
            per_copy = problem.geometry.matrix(0.0, 0.0, 0.0)
        self.shared, self.per_copy = shared, per_copy  # B and Γ
        self.r = 1 / copies
        self.rule = integration_rule(copies, few_nodes)
        self.latest_margins: Array | None = None  # the next solve for the margins starts from these

    def averages(self, unknowns: _Unknowns) -> Averages:
        """Return the averages that have the effective Hessian ûB·B + ûΓ·Γ + λ as their divisor."""
        u_shared, u_copy = unknowns.shared_curvature, unknowns.copy_curvature
        hessian = effective_hessian(u_shared, self.shared, u_copy, self.per_copy, self.problem.ridge)
        return self.problem.geometry.averages(hessian, np.asarray(self.problem.features_per_dim))

    def along_teacher(self, unknowns: _Unknowns, averages: Averages) -> float:
        """Return ξᵀFw, which says how far the fitted readout w points along the teacher's direction ξ."""
        pull = unknowns.signal * self.problem.mu.mu1_shared * self.problem.features_per_dim
        return float(pull * averages.signal())

    def quadratic_form(self, unknowns: _Unknowns, averages: Averages, matrix: Matrix) -> float:
        """Return wᵀPw for the fitted readout w and P = ``matrix``, as a part from the signal plus one from noise.

        In the notation of ``Averages``, that is η·(m̂²μ̃1²α·⟨P, κ⟩ + q̂B·⟨P, B⟩ + q̂Γ·⟨P, Γ⟩). α is the samples per
        input, η the features per sample, and m̂, q̂B and q̂Γ are among the ``unknowns``.
        """
        problem = self.problem
        pull_sq = (unknowns.signal * problem.mu.mu1_shared) ** 2 * problem.samples_per_dim
        signal = pull_sq * averages.signal_through(matrix)
        noise = unknowns.shared_noise * averages.second(matrix, self.shared)
        noise = noise + self.r * unknowns.copy_noise * averages.second(matrix, self.per_copy)
        return float(problem.features_per_sample * (signal + noise))

    def update(self, log_unknowns: Array) -> tuple[Array, Array]:
        """Evaluate the fixed-point equations once, and keep the training margins in ``latest_margins``.

        Return the logarithms of the new unknowns, and the probability of each integration node given a label of +1. A
        "response" is how far the fit raises a margin, divided by the loss's slope there: ``shared_response`` through
        the sample's mean slope, and ``copy_response`` through the copy's own. Margins, slopes and curvatures are
        (nodes, copies), so ``@ rule.copy_weights`` averages over a sample's copies, and ``node_weights @`` over
        samples.
        """
        problem, rule = self.problem, self.rule
        unknowns = _Unknowns(*np.exp(log_unknowns))
        averages = self.averages(unknowns)

        # The margins that a sample would have if it were left out of the fit, and those that it has in the fit.
        shared_std = np.sqrt(self.quadratic_form(unknowns, averages, self.shared))
        copy_std = np.sqrt(self.quadratic_form(unknowns, averages, self.per_copy))
        held_out = shared_std * rule.sample_nodes[:, None] + copy_std * rule.copy_nodes
        shared_response = float(problem.features_per_sample * averages.first(self.shared))
        copy_response = self.r * float(problem.features_per_sample * averages.first(self.per_copy))
        start = self.latest_margins
        if start is None or not np.isfinite(start).all():
            start = np.maximum(held_out, 0)
        self.latest_margins = solve_margins(held_out, shared_response, copy_response, rule.copy_weights, start)

        # The shared part of the output is correlated with the teacher's score, so a label of +1 reweights the nodes.
        correlation = problem.mu.mu1_shared * self.along_teacher(unknowns, averages) / shared_std
        unexplained_std = np.sqrt(max(1 - correlation**2, _LEAST_UNEXPLAINED))
        score = correlation * rule.sample_nodes / unexplained_std
        reliability = 1 - 2 * self.flip_prob
        node_weights = 2 * rule.sample_weights * (self.flip_prob + reliability * ndtr(score))

        # The new unknowns average the loss's slope and curvature. The fit's response to a margin damps the curvature.
        slope = expit(-self.latest_margins)  # without its minus sign
        loss_curvature = slope * (1 - slope)
        curvature = loss_curvature / (1 + copy_response * loss_curvature)
        mean_slope, mean_curvature = slope @ rule.copy_weights, curvature @ rule.copy_weights
        damping = 1 / (1 + shared_response * mean_curvature)
        signal = 2 * reliability * rule.sample_weights @ (np.exp(-(score**2) / 2) * mean_slope)
        coupling = self.r * shared_response * damping * (curvature**2 @ rule.copy_weights)
        updated = _Unknowns(
            signal=signal / (unexplained_std * math.sqrt(2 * math.pi)),
            shared_curvature=node_weights @ (mean_curvature * damping),
            copy_curvature=node_weights @ (mean_curvature - coupling),
            shared_noise=node_weights @ mean_slope**2,
            copy_noise=node_weights @ (slope**2 @ rule.copy_weights),
        )
        return np.log(np.maximum(updated, _LEAST_UNKNOWN)), node_weights

    def residual(self, log_unknowns: Array) -> Array:
        """Return how much one update changes the logarithm of each unknown. At the fixed point this is 0."""
        return self.update(log_unknowns)[0] - log_unknowns

    def solve(self, guess: Array, schedule: tuple[int, ...]) -> Array | None:
        """Return the logarithms of the unknowns at the fixed point, or ``None`` if every attempt fails.

        There is one attempt for each entry of ``schedule``. It improves the ``guess`` by that many damped updates,
        which are slow but safe, and then hands it to a root finder, which is fast but needs a good start.
        """
        for damped_updates in schedule:
            for _ in range(damped_updates):
                guess = guess + np.clip(self.residual(guess) / 2, -1, 1)
            root = optimize.root(lambda x: self.residual(x - _SHIFT), guess + _SHIFT, tol=1e-8, options=_ROOT_OPTIONS)
            if np.abs(root.fun).max() < _TOLERANCE:
                return root.x - _SHIFT
        return None

    def train_error(self, log_unknowns: Array) -> float:
        """Return the mean logistic loss on the training copies, for these logarithms of the unknowns."""
        _, node_weights = self.update(log_unknowns)
        assert self.latest_margins is not None
        return float(node_weights @ np.logaddexp(0, -self.latest_margins) @ self.rule.copy_weights)


@functools.lru_cache(maxsize=4096)
def _fixed_point(problem: FitProblem, flip_prob: float, few_nodes: bool) -> tuple[_Unknowns, float]:
    """Solve the logistic theory for one problem, and return its five unknowns and the training error.

    The equations are first solved with few integration nodes. Unless ``few_nodes`` says that this is enough, the
    precise integration then refines that solution. It also takes over if there was none, as with nearly separable
    classes.
    """
    with np.errstate(all="ignore"):
        equations = _Equations(problem, flip_prob, few_nodes=True)
        log_unknowns = equations.solve(_FIRST_GUESS, _FEW_NODES_SCHEDULE)
        if log_unknowns is None or not few_nodes:
            equations = _Equations(problem, flip_prob, few_nodes=False)
            log_unknowns = equations.solve(_FIRST_GUESS if log_unknowns is None else log_unknowns, _PRECISE_SCHEDULE)
    if log_unknowns is None:
        raise NumericalError(
            "the equations that predict the error under the logistic loss did not converge at "
            f"features_per_sample={problem.features_per_sample:g}, ridge={problem.ridge:g}. Try a larger ridge"
        )
    return _Unknowns(*np.exp(log_unknowns)), equations.train_error(log_unknowns)


def _statistics_of(
    problem: FitProblem, flip_prob: float, samples: float, test_covariance: Matrix, few_nodes: bool
) -> tuple[float, ...]:
    """Predict the logistic fit of one point with ``samples`` training samples, as the fields of ``FitStatistics``.

    The sum of the readout's entries sets the output's offset, through the features' mean μ0. At a finite size that sum
    has the variance (‖w‖² + sum_response²·q̂B/samples)/(1 + ûB·μ0·sum_response)². Here ``sum_response`` = μ0·tr(g⁻¹) is
    how far the sum moves in response to the loss's mean slope.
    """
    unknowns, train_error = _fixed_point(problem, flip_prob, few_nodes)
    equations = _Equations(problem, flip_prob, few_nodes)
    averages = equations.averages(unknowns)
    along_teacher = equations.along_teacher(unknowns, averages)
    norm_sq = equations.quadratic_form(unknowns, averages, problem.geometry.identity)
    test_norm_sq = equations.quadratic_form(unknowns, averages, test_covariance)
    # The two classes are equally likely, so the readout's entries sum to 0 on average. At a finite size the sum varies.
    sum_mean = sum_variance = 0.0
    if samples < math.inf:
        mu0 = problem.mu.mu0
        sum_response = mu0 * problem.features_per_sample * samples * float(averages.first(problem.geometry.identity))
        shrinkage = 1 + unknowns.shared_curvature * mu0 * sum_response
        sum_variance = (norm_sq + sum_response**2 * unknowns.shared_noise / samples) / shrinkage**2
    # This loss has no split into bias and variance, so the two systematic parts are unknown.
    return train_error, along_teacher, sum_mean, sum_variance, test_norm_sq, math.nan, math.nan


def solve_logistic(
    problem: FitProblem, flip_prob: float, samples: Array, test_covariance: Matrix, few_nodes: bool
) -> FitStatistics:
    """Predict the training error of the logistic fit under the sign teacher, and the statistics of its readout.

    All arrays are flat, with one entry for each point, and the points are solved one by one. Integration with
    ``few_nodes`` is faster, and precise enough for a search.
    """
    statistics = []
    for index in range(len(samples)):
        covariance = tuple(coefficients[index] for coefficients in test_covariance)
        statistics.append(_statistics_of(problem.point(index), flip_prob, samples[index], covariance, few_nodes))
    by_field = np.reshape(statistics, (-1, len(FitStatistics._fields))).T  # (fields, points)
    return FitStatistics(*by_field)
