"""The margins of one sample's copies in a logistic fit, and the nodes with which the theory averages over them.

The margin of a copy with features x and label y = ±1 is y·wᵀx. If the sample were left out of the fit, its margins
would be Gaussian: a part that all its copies share, plus a part for each copy. ``integration_rule`` gives nodes for
both parts, and ``solve_margins`` adds the amount by which the fit raises the margins of a sample that it trains on.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtri

from torch_noiseinj._util.checks import Array

MOST_COPIES = 256  # up to so many copies, each one gets random nodes of its own
_STAND_INS = 64  # beyond that, only so many do, and a Gaussian grid stands for the others
_REACH = 6  # standard deviations that the grids of the precise rule cover
_SHORT_REACH = 4.5  # the same for the grid over the copies, in the rule with few nodes
_DENSE_WIDTH = 0.2  # the nodes for a sample are densest within this distance of 0
_LEAST_QUANTILE = 1e-9  # a Sobol point at 0 would give an infinite normal number

_MAX_NEWTON_STEPS = 300
_TOLERANCE = 1e-9  # for the residual of a sample's margins, relative to 1 + the largest margin


class IntegrationRule(NamedTuple):
    """Nodes and weights for averaging over one standard normal number for a sample, and one for each of its copies."""

    sample_nodes: Array  # (nodes,)
    sample_weights: Array  # (nodes,): the probability of each node
    copy_nodes: Array  # (nodes, copies)
    copy_weights: Array  # (copies,): the weight of each column of ``copy_nodes`` in a mean over the copies


def _normal_weights(nodes: Array, widths: Array | float = 1.0) -> Array:
    """Return weights that sum to 1 for the standard normal density, at ``nodes`` whose cells have these ``widths``."""
    weights = np.exp(-(nodes**2) / 2) * widths
    return weights / weights.sum()


def _quasi_random_normals(groups: int, rows_per_group: int, copies: int) -> Array:
    """Return quasi-random standard normal numbers, as (groups·rows_per_group, copies).

    Half of a group's rows are Sobol points, and the other half are their negatives. Each group is rescaled so that the
    rows' means, and the scatter around those means, have exactly the variances that independent normals would have.
    """
    from scipy.stats import qmc  # slow to import

    rows = groups * rows_per_group // 2
    quantiles = qmc.Sobol(copies, seed=0).random_base2(math.ceil(math.log2(rows)))
    normals = ndtri(quantiles.clip(_LEAST_QUANTILE))[:rows].reshape(groups, -1, copies)
    mean = normals.mean(-1, keepdims=True)
    scatter = normals - mean
    mean *= np.sqrt(1 / copies / (mean**2).mean((1, 2), keepdims=True))
    scatter *= np.sqrt((1 - 1 / copies) / (scatter**2).mean((1, 2), keepdims=True))
    return np.concatenate([mean + scatter, -mean - scatter], 1).reshape(-1, copies)


def _sample_grid(few_nodes: bool) -> tuple[Array, Array]:
    """Return nodes and weights for a standard normal number, densest near 0, where labels change and the loss bends."""
    size = 33 if few_nodes else 129
    even_steps = np.linspace(-1, 1, size) * np.arcsinh(_REACH / _DENSE_WIDTH)
    nodes = _DENSE_WIDTH * np.sinh(even_steps)
    return nodes, _normal_weights(nodes, np.cosh(even_steps))


def _copy_grid(copies: float, few_nodes: bool) -> tuple[Array, Array]:
    """Return evenly spaced nodes and their weights for a standard normal number, to average over very many copies.

    For infinitely many copies the grid carries the whole mean, so it is finest there.
    """
    if few_nodes:
        reach, size = _SHORT_REACH, 11
    else:
        reach, size = _REACH, (161 if copies == math.inf else 41)
    nodes = np.linspace(-reach, reach, size)
    return nodes, _normal_weights(nodes)


def _draws_per_node(copies: float, few_nodes: bool) -> int:
    """Return how many sets of copies to draw for each node of the sample.

    More copies get fewer sets, to bound the work. The number is even, because each set comes with its negative.
    """
    copy_budget, most_pairs = (32, 4) if few_nodes else (512, 32)
    return 2 * int(np.clip(copy_budget // min(copies, 128), 1, most_pairs))


@functools.lru_cache(maxsize=32)
def integration_rule(copies: float, few_nodes: bool) -> IntegrationRule:
    """Return nodes and weights for averaging over a sample's standard normal number and those of its ``copies``.

    The sample's number is on a grid. Up to ``MOST_COPIES`` copies are drawn quasi-randomly, and infinitely many are a
    grid too. In between, the mean over the copies blends that grid with a few drawn copies, in the proportion that
    gives the mean its true variance. With ``few_nodes``, the rule is faster and less precise.
    """
    sample_nodes, sample_weights = _sample_grid(few_nodes)
    if copies == 1:
        return IntegrationRule(sample_nodes, sample_weights, np.zeros((len(sample_nodes), 1)), np.ones(1))
    grid_nodes, grid_weights = _copy_grid(copies, few_nodes)
    if copies == math.inf:
        return IntegrationRule(sample_nodes, sample_weights, np.tile(grid_nodes, (len(sample_nodes), 1)), grid_weights)

    drawn_copies = int(copies) if copies <= MOST_COPIES else _STAND_INS
    draws = _draws_per_node(copies, few_nodes)
    copy_nodes = _quasi_random_normals(len(sample_nodes), draws, drawn_copies)
    # A mean over the drawn copies has the variance 1/drawn_copies. With this weight it has 1/copies, as it should.
    drawn_share = math.sqrt(drawn_copies / copies)
    copy_weights = np.full(drawn_copies, drawn_share / drawn_copies)
    if drawn_copies < copies:
        copy_nodes = np.hstack([copy_nodes, np.tile(grid_nodes, (len(copy_nodes), 1))])
        copy_weights = np.concatenate([copy_weights, (1 - drawn_share) * grid_weights])
    return IntegrationRule(sample_nodes.repeat(draws), sample_weights.repeat(draws) / draws, copy_nodes, copy_weights)


def solve_margins(
    held_out: Array, shared_response: float, copy_response: float, copy_weights: Array, start: Array
) -> Array:
    """Return the margins that samples have in a logistic fit, given those that they would have if ``held_out`` of it.

    Each row is one sample, and each column j one of its copies. With ψ(z) = 1/(1 + e^z), the negative slope of the
    loss, the margins z of a row solve

        z_j = held_out_j + shared_response·Σ_i copy_weights_i·ψ(z_i) + copy_response·ψ(z_j)

    Newton's method with step halving solves this from ``start``. If any row fails to converge, all results are NaN.
    """

    def evaluate(z: Array) -> tuple[Array, Array, Array]:
        """Return ψ(z), the residuals of the equations at z, and their squared norm in each row."""
        slope = expit(-z)
        residual = z - held_out - copy_response * slope - shared_response * (slope @ copy_weights)[:, None]
        return slope, residual, np.einsum("ij,ij->i", residual, residual)

    small_enough = (_TOLERANCE * (1 + np.abs(held_out).max())) ** 2
    z, step_length = start, np.ones((len(start), 1))
    slope, residual, norm_sq = evaluate(z)
    for _ in range(_MAX_NEWTON_STEPS):
        if not (norm_sq > small_enough).any():
            return z

        # A row's Jacobian is diag(1 + copy_response·curvature) + shared_response·ones·(copy_weights·curvature)ᵀ.
        # That is diagonal plus rank one, so the Sherman-Morrison formula gives Newton's step.
        curvature = slope * (1 - slope)
        inverse_diagonal = 1 / (1 + copy_response * curvature)
        damped_curvature = curvature * inverse_diagonal
        denominator = 1 + shared_response * (damped_curvature @ copy_weights)
        rank_one_part = ((damped_curvature * residual) @ copy_weights) / denominator
        new_z = z - step_length * inverse_diagonal * (residual - shared_response * rank_one_part[:, None])
        new_slope, new_residual, new_norm_sq = evaluate(new_z)

        # A row whose residual did not fall enough gets its old values back, and tries half the step next. The steps
        # of the other rows grow again, up to the full Newton step.
        is_rejected = new_norm_sq > (1 - step_length[:, 0] / 4) * norm_sq
        for new, old in ((new_z, z), (new_slope, slope), (new_residual, residual), (new_norm_sq, norm_sq)):
            new[is_rejected] = old[is_rejected]
        z, slope, residual, norm_sq = new_z, new_slope, new_residual, new_norm_sq
        step_length = np.where(is_rejected[:, None], step_length / 2, np.minimum(4 * step_length, 1))
    return np.full_like(start, np.nan)
