"""The theory's averages for inputs of unequal variance s, under random features and in the linear model.

Each average is a sum over the inputs of a smooth function of log s. Some sums weigh the inputs equally, and the others
by their shares of the teacher's signal. A Gauss rule for each of the two weightings stands in for the inputs, so the
cost does not grow with their number. docs/reference/theory.md has the formulas.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.quadrature import gauss_rule
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.theory.spectrum import Geometry, Matrix, SpectralAverages, average_over_marchenko_pastur

_PRECISE_ERROR, _SEARCH_ERROR = 1e-13, 1e-3  # bounds on a rule's relative error; the true one is far smaller
_MAX_STEPS = 200  # of Newton's method for τ
_LAST_STEP = 1e-8  # it converges quadratically, so after a relative step this small, τ is exact to rounding


def _rule(variances: Array, weights: Array, error: float) -> Array:
    """Return a Gauss rule: a few variances and weights, as (2, nodes), whose weighted sums equal the given ones'.

    The rule is made for the logarithms of the variances, with enough nodes for this relative ``error``.
    """
    logarithms = np.log(variances)
    width = float(np.ptp(logarithms))
    # The summands have poles π away from the real axis in log s. That sets the factor by which a node cuts the error.
    log_factor_per_node = 2 * math.asinh(2 * math.pi / width) if width else math.inf
    node_count = 1 + int((width - math.log(error)) / log_factor_per_node)
    nodes, node_weights = gauss_rule(logarithms, weights, node_count)
    return np.array([np.exp(nodes), node_weights])


@dataclass(frozen=True, eq=False)
class VarianceLists:
    """Some lists of the inputs' variances, each with the inputs' shares of the signal. Both are (lists, inputs)."""

    variances: Array
    shares: Array

    @functools.cached_property
    def least_variances(self) -> Array:
        """The smallest variance in each list."""
        return self.variances.min(1)

    def _rules(self, error: float) -> Array:
        """Return two Gauss rules for each list of variances, which stand in for it up to this relative ``error``.

        The result is (2, 2, nodes, lists). The first axis has the rule that weighs all inputs equally, and the one that
        weighs them by their shares of the signal. The second axis has the nodes' variances, and their weights.
        """
        equal_weights = np.full(self.variances.shape[1], 1 / self.variances.shape[1])
        pairs = []
        for variances, shares in zip(self.variances, self.shares, strict=True):
            pairs.append((_rule(variances, equal_weights, error), _rule(variances, shares, error)))
        most_nodes = max((rule.shape[1] for pair in pairs for rule in pair), default=1)
        table = np.zeros((2, 2, most_nodes, len(pairs)))
        table[:, 0] = 1  # shorter rules are padded with the variance 1 at the weight 0
        for list_id, pair in enumerate(pairs):
            for weighting, rule in enumerate(pair):
                table[weighting, :, : rule.shape[1], list_id] = rule
        return table

    @functools.cached_property
    def precise_rules(self) -> Array:
        """Gauss rules that give the sums over the inputs to about the precision of float64."""
        return self._rules(_PRECISE_ERROR)

    @functools.cached_property
    def rules_with_few_nodes(self) -> Array:
        """Gauss rules with fewer nodes, which are enough for a search."""
        return self._rules(_SEARCH_ERROR)


def _sum(weights: Array, values: Array) -> Array:
    """Return the weighted sum over the nodes, which are the first axis."""
    return np.einsum("i...,i...->...", weights, values)


@dataclass(frozen=True, eq=False)
class _WithRules(Geometry):
    """The base of the geometries that sum over the inputs by Gauss rules, since their variances differ."""

    rules: Array  # (2 weightings, variances and weights, nodes, lists), as ``VarianceLists`` makes them
    list_id: Any  # for each point, its position on the last axis of ``rules``

    def subset(self, points: Any) -> Self:
        """Return the geometry of only these points, each with its own list of input variances."""
        return replace(self, list_id=self.list_id[points])

    def key(self) -> bytes:
        """Return the points' quadrature rules as bytes, by which cached solutions are looked up."""
        return self.rules[..., self.list_id].tobytes()

    def input_rule(self) -> Array:
        """Return the variances and the weights for a mean over the inputs, as (2, nodes, points)."""
        return self.rules[0].take(self.list_id, -1)

    def signal_rule(self) -> Array:
        """Return the same for a sum that weighs each input by its share of the signal."""
        return self.rules[1].take(self.list_id, -1)


class LinearModel(_WithRules):
    """The inputs are the features, so every matrix is diagonal: (a, b) stands for a·s + b."""

    def matrix(self, along_inputs: Any, isotropic: Any, offset: Any) -> Matrix:
        """Encode the covariance diag(along_inputs·s + isotropic + offset), where s are the inputs' variances."""
        return along_inputs, isotropic + offset

    def averages(self, hessian: Matrix, features_per_dim: Array) -> "_LinearAverages":
        """Return the traces that the theory needs, with the fit's effective ``hessian`` as their divisor."""
        return _LinearAverages(self, hessian)


class _LinearAverages:
    """The ``Averages`` of the linear model, which are plain sums over the inputs."""

    def __init__(self, geometry: LinearModel, hessian: Matrix) -> None:
        self._geometry, self._hessian = geometry, hessian
        means = self._sums(*geometry.input_rule())
        self.first, self.second = means.first, means.second

    def _sums(self, variances: Array, weights: Array) -> SpectralAverages:
        """Return the weighted sums of s^i/g^j, where s are the ``variances`` and g is the Hessian's diagonal at s."""
        inverse = 1 / (self._hessian[0] * variances + self._hessian[1])
        ratio = variances * inverse
        terms = inverse, ratio, inverse**2, ratio * inverse, ratio**2
        return SpectralAverages(*(_sum(weights, term) for term in terms))

    @functools.cached_property
    def _signal_sums(self) -> SpectralAverages:
        """The sums over the inputs in which each is weighted by its share of the teacher's signal."""
        return self._sums(*self._geometry.signal_rule())

    def signal(self) -> Array:
        """Return ξᵀSg⁻¹Sξ, for the teacher ξ, the inputs' covariance S and the effective Hessian g."""
        return self._signal_sums.signal()

    def signal_through(self, p: Matrix) -> Array:
        """Return ξᵀSg⁻¹Pg⁻¹Sξ: the teacher's part of wᵀPw for the fitted readout w, up to a factor."""
        return self._signal_sums.signal_through(p)


class UnequalVariances(_WithRules):
    """Random features of inputs of unequal variance: (a, b, c) stands for the matrix Fᵀdiag(a·s + b)F + c·I."""

    def matrix(self, along_inputs: Any, isotropic: Any, offset: Any) -> Matrix:
        """Encode a covariance of the features, Fᵀdiag(along_inputs·s + isotropic)F + offset·I, by its three numbers.

        F is the random matrix, and s are the inputs' variances.
        """
        return along_inputs, isotropic, offset

    def averages(self, hessian: Matrix, features_per_dim: Array) -> "_RandomAverages":
        """Return the traces that the theory needs, with the fit's effective ``hessian`` as their divisor."""
        return _RandomAverages(self, hessian, features_per_dim)


def _solve_tau(diagonal: Array, offset: Array, weights: Array, delta: Array) -> Array:
    """Solve δ = mean(τg/(1 + τg)) + τ·``offset`` for τ, where g is the ``diagonal``, by Newton's method.

    δ is the features per input, and the mean is over the nodes with these ``weights``. With h = 1/(1 + τg), a step is

        τ ← (δ - mean((1 - h)²)) / (mean(g·h²) + offset)

    The equation's right-hand side is concave and increasing, so the iterates rise to the solution from any start below
    it. The solution for equal variances is such a start.
    """
    tau = delta * average_over_marchenko_pastur(_sum(weights, diagonal), offset, delta).one_over_g
    weighted_diagonal, weighted_squares = weights * diagonal, weights * diagonal**2
    for _ in range(_MAX_STEPS):
        h = 1 / (1 + tau * diagonal)
        h_sq = h * h
        # The numerator is δ - mean((1 - h)²). Of its two forms, each δ takes the one that does not cancel.
        if_narrow = delta - tau**2 * _sum(weighted_squares, h_sq)
        numerator = np.where(delta < 0.5, if_narrow, delta - 1 + _sum(weights, 2 * h - h_sq))
        previous, tau = tau, numerator / (_sum(weighted_diagonal, h_sq) + offset)
        if not (np.abs(tau - previous) > _LAST_STEP * tau).any():
            return tau
    raise NumericalError("the equations for inputs of unequal variance did not converge. Try a larger ridge")


class _RandomAverages:
    """The ``Averages`` of random features. They follow from one number τ, and from sums of h = 1/(1 + τg)."""

    def __init__(self, geometry: UnequalVariances, hessian: Matrix, features_per_dim: Array) -> None:
        """Solve for τ, and store the means over the inputs from which all averages follow.

        The ``hessian`` is Fᵀdiag(g)F + hessian[2]·I, where g = hessian[0]·s + hessian[1] for the inputs' variances s. A
        stored mean is named by its factors, so ``_shh`` is the mean of s·h·h.
        """
        self._geometry, self._hessian = geometry, hessian
        variances, weights = geometry.input_rule()
        diagonal = hessian[0] * variances + hessian[1]
        self._tau = _solve_tau(diagonal, np.asarray(hessian[2]), weights, features_per_dim)
        self._scale = self._tau / features_per_dim
        h = 1 / (1 + self._tau * diagonal)
        sh, weighted_h = variances * h, weights * h
        self._h, self._sh = weighted_h.sum(0), _sum(weights, sh)  # the means of h and of s·h
        # The means of h², of s·h² and of s²·h².
        self._hh, self._shh, self._sshh = _sum(weighted_h, h), _sum(weighted_h, sh), _sum(weights * sh, sh)
        self._j_of_hessian = self._j(hessian)

    def _j(self, p: Matrix) -> Array:
        """Return J(P) = mean(P·h²) + P0, where P0 is the matrix's multiple of the identity."""
        return p[0] * self._shh + p[1] * self._hh + p[2]

    def first(self, p: Matrix) -> Array:
        """Return the normalised trace of P·g⁻¹, where g is the fit's effective Hessian."""
        return self._scale * (p[0] * self._sh + p[1] * self._h + p[2])

    def second(self, p: Matrix, q: Matrix) -> Array:
        """Return the normalised trace of P·g⁻¹·Q·g⁻¹, where g is the fit's effective Hessian."""
        diagonal = p[0] * q[0] * self._sshh + (p[0] * q[1] + p[1] * q[0]) * self._shh + p[1] * q[1] * self._hh
        return self._scale * (self._tau * diagonal + self._j(p) * self._j(q) / self._j_of_hessian)

    @functools.cached_property
    def _signal_sums(self) -> tuple[Array, Array, Array]:
        """The sums of s·h, s·h² and s²·h², in which each input is weighted by its share of the signal."""
        variances, shares = self._geometry.signal_rule()
        h = 1 / (1 + self._tau * (self._hessian[0] * variances + self._hessian[1]))
        weighted = shares * variances * h
        return weighted.sum(0), _sum(weighted, h), _sum(weighted, variances * h)

    def signal(self) -> Array:
        """Return how far the readout follows the teacher, up to a factor: the inverse Hessian along that direction."""
        return self._scale * self._signal_sums[0]

    def signal_through(self, p: Matrix) -> Array:
        """Return the teacher's part of wᵀPw for the fitted readout w, up to a factor."""
        _, shh, sshh = self._signal_sums
        return self._scale * (self._tau * (p[0] * sshh + p[1] * shh) + shh * self._j(p) / self._j_of_hessian)
