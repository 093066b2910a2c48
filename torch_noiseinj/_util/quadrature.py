"""Gaussian expectations of functions that may have *breaks*, that is, kinks or jumps.

Gauss-Hermite quadrature is wrong in the second digit for the sign function. Here a smooth integrand gets the
trapezoid rule, which converges geometrically, and any other gets Gauss-Legendre intervals that are cut at its breaks.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import Array

REACH = 9.0  # the integrals cover so many standard deviations; the density beyond is below 1e-18
# The share of a mean square that may lie in the outermost standard deviation of that range. With more, the range would
# cut off a part that matters.
LARGEST_EDGE_SHARE = 1e-7
MAX_SPACING = 0.5  # of the nodes, so that they resolve the Gaussian density itself
_LEGENDRE_RULE = np.polynomial.legendre.leggauss(16)  # the nodes and weights of one interval, on [-1, 1]
_INTERVAL_WIDTH = 6  # of a Legendre interval, in spacings of the trapezoid rule
_BLUR_OFFSETS = (-8, -3, 0, 3, 8)  # where intervals are cut around a smoothed break, in standard deviations of the blur

# ``survey`` starts from 50 intervals that cover [-30, 30]. Their half-width and their shift are irrational, so that no
# break at a round number lands on the edge of an interval.
_FIRST_RADIUS = 0.6180339887
_FIRST_CENTRES = _FIRST_RADIUS * (2 * np.arange(-25, 25) + 0.7071)
_LEAST_RADIUS = 1e-14  # intervals are not halved beyond this
_DEGREE = 16  # of the Chebyshev interpolant on each interval
_FIT_TOLERANCE = 1e-13  # it fits if its last three coefficients are below this share of the function's size, or of 1
_MOST_INTERVALS = 2000  # if more of one width stay unfitted, the function is noisy or not piecewise smooth
_BREAK_RADIUS = 2e-3  # an interval narrower than this that is still unfitted holds a break
_BREAK_NEIGHBOURHOOD = 3  # an interval within so many of its radii of a break is unfitted because of that break
_WIDEST_RADIUS = 0.62  # about the first radius; it stands for a function that the first intervals all fit
_SPACING_PER_RADIUS = 0.7  # the spacing of quadrature nodes, as a share of the radius of the narrowest smooth piece

_MOST_SIGN_CHANGES = 200  # a function with more is taken to be random
_BISECTIONS = 50  # which narrow a step of a grid to the precision of float64
_EXHAUSTED = 1e-12  # a Lanczos vector this short, on values of range 1, shows that the rule is already exact


def normal_density(v: Tensor) -> Tensor:
    return torch.exp(-0.5 * v * v) / math.sqrt(2 * math.pi)


def normal_rule(spacing: float, cuts: Tensor) -> tuple[Tensor, Tensor]:
    """Return nodes and weights such that ``(weights * f(nodes)).sum(-1)`` is E f(v), for a standard normal v.

    ``spacing`` is a distance between nodes that resolves the smooth pieces of f. ``cuts``, of shape (..., breaks),
    lists the kinks and jumps between those pieces, for a batch of functions. The results have the shape (..., nodes).
    Without breaks one rule serves the whole batch, and they have the shape (nodes,).
    """
    spacing = min(spacing, MAX_SPACING)
    if cuts.shape[-1] == 0:  # f is smooth, and gets the trapezoid rule
        nodes_per_side = math.ceil(REACH / spacing)
        nodes = torch.arange(-nodes_per_side, nodes_per_side + 1, dtype=cuts.dtype, device=cuts.device) * spacing
        return nodes, normal_density(nodes) * spacing

    # Divide the range into even intervals, cut those at the breaks, and put a Gauss-Legendre rule on each piece.
    intervals = math.ceil(2 * REACH / (_INTERVAL_WIDTH * spacing))
    even_edges = torch.linspace(-REACH, REACH, intervals + 1, dtype=cuts.dtype, device=cuts.device)
    edges = torch.cat([even_edges.expand(*cuts.shape[:-1], -1), cuts.clamp(-REACH, REACH)], -1).sort().values
    half_widths = edges.diff()[..., None] / 2
    legendre_nodes, legendre_weights = (cuts.new_tensor(values) for values in _LEGENDRE_RULE)
    nodes = (edges[..., :-1, None] + half_widths * (1 + legendre_nodes)).flatten(-2)
    return nodes, (half_widths * legendre_weights).flatten(-2) * normal_density(nodes)


def blurred_cuts(cuts: Tensor, blur: Tensor | float) -> Tensor:
    """Return the ``cuts`` for ``normal_rule`` after a function is smoothed by a Gaussian of the std ``blur``.

    Each kink or jump becomes a steep but smooth stretch, so it gets several cuts around it instead of one.
    """
    return torch.cat([cuts + offset * blur for offset in _BLUR_OFFSETS], -1)


def _unfitted_intervals(function: Callable[[Tensor], Tensor], name: str) -> list[tuple[float, float]]:
    """Halve intervals of [-30, 30] until a polynomial fits ``function`` on them, and list those on which none did.

    Each is a (radius, centre), and the widest come first. Only a kink or a jump keeps the halving going for long.

    A polynomial fits if the last three coefficients of the Chebyshev interpolant are negligible. Raises a
    ``ValueError``, which calls the function ``name``, if it is not finite or too irregular.
    """
    chebyshev_nodes = np.cos(np.pi * np.arange(_DEGREE + 1) / _DEGREE)
    to_last_coefficients = np.linalg.inv(np.polynomial.chebyshev.chebvander(chebyshev_nodes, _DEGREE))[-3:]
    radius, centres = _FIRST_RADIUS, _FIRST_CENTRES
    unfitted: list[tuple[float, float]] = []
    while centres.size and radius > _LEAST_RADIUS:
        values = function(torch.from_numpy(centres[:, None] + radius * chebyshev_nodes)).detach().numpy()
        if not np.isfinite(values).all():
            raise ValueError(f"{name} must be finite for inputs from -30 to 30, but it returned NaN or infinity")
        misfit = np.abs(values @ to_last_coefficients.T).max(1)
        centres = centres[misfit > _FIT_TOLERANCE * np.maximum(np.abs(values).max(1), 1)]
        if centres.size > _MOST_INTERVALS:
            raise ValueError(
                f"{name} is too irregular to integrate. It must be a deterministic, piecewise smooth function that "
                "computes in float64"
            )
        unfitted += [(radius, centre) for centre in centres]
        radius /= 2
        centres = np.concatenate([centres - radius, centres + radius])
    return unfitted


def survey(function: Callable[[Tensor], Tensor], name: str = "activation") -> tuple[tuple[float, ...], float]:
    """Return where a function has kinks and jumps in [-30, 30], and a node spacing that resolves it elsewhere.

    Both come from the intervals on which no polynomial fits. A tiny such interval holds a kink or a jump, and the wider
    ones around it are ignored. Any other is smooth, and limits the spacing. Raises a ``ValueError``, which calls the
    function ``name``, if it is not finite and piecewise smooth.
    """
    breaks: list[float] = []
    narrowest_smooth_radius = _WIDEST_RADIUS
    for radius, centre in reversed(_unfitted_intervals(function, name)):  # the narrowest first
        if any(abs(centre - position) <= _BREAK_NEIGHBOURHOOD * radius for position in breaks):
            continue
        if radius < _BREAK_RADIUS:
            breaks.append(float(centre))
        else:
            narrowest_smooth_radius = min(narrowest_smooth_radius, radius / 2)
    return tuple(sorted(breaks)), _SPACING_PER_RADIUS * narrowest_smooth_radius


def sign_changes(function: Callable[[Tensor], Tensor], grid: Tensor, name: str) -> tuple[float, ...]:
    """Return where a function with the values ±1 changes its sign, by bisecting the steps of a fine, rising ``grid``.

    Raises a ``ValueError``, which calls the function ``name``, if it is random or changes too often.
    """
    values = function(grid)
    changes = values.diff() != 0
    if changes.sum() > _MOST_SIGN_CHANGES or not torch.equal(values, function(grid)):
        raise ValueError(
            f"{name} is too irregular to integrate. It must be deterministic, and change its sign at most "
            f"{_MOST_SIGN_CHANGES} times"
        )
    low, high, low_values = grid[:-1][changes], grid[1:][changes], values[:-1][changes]
    for _ in range(_BISECTIONS if changes.any() else 0):  # a user's function may refuse an empty tensor
        middle = (low + high) / 2
        is_before = function(middle) == low_values
        low, high = torch.where(is_before, middle, low), torch.where(is_before, high, middle)
    return tuple(high.tolist())


def gauss_rule(values: Array, weights: Array, size: int) -> tuple[Array, Array]:
    """Return at most ``size`` nodes and weights that stand in for a discrete distribution, whose weights sum to 1.

    Weighted sums of polynomials up to the degree 2·size - 1 stay the same. The nodes are the eigenvalues of the
    tridiagonal matrix that Lanczos's method makes of diag(``values``), as in Golub and Welsch's algorithm.
    """
    values, positions = np.unique(values, return_inverse=True)
    weights = np.bincount(positions, weights).astype(np.float64)
    if len(values) <= size:
        return values, weights
    lowest, width = values[0], values[-1] - values[0]
    scaled = (values - lowest) / width
    # Each row of the orthonormal basis is the last row times the scaled values, made orthogonal to all earlier rows.
    basis = np.sqrt(weights)[None]
    while len(basis) < size:
        vector = scaled * basis[-1]
        for _ in range(2):  # a second pass removes what rounding left of the earlier vectors
            vector = vector - (basis @ vector) @ basis
        if (length := np.linalg.norm(vector)) < _EXHAUSTED:
            break
        basis = np.vstack([basis, vector / length])
    nodes, eigenvectors = np.linalg.eigh((basis * scaled) @ basis.T)
    return lowest + width * nodes, eigenvectors[0] ** 2  # a node's weight is its eigenvector's first entry, squared
