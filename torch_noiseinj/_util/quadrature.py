"""Gaussian expectations of functions that may have *breaks*, that is, kinks or jumps.

Gauss-Hermite quadrature is wrong in the second digit for the sign function. Here a smooth integrand gets the
trapezoid rule, which converges geometrically, and any other gets Gauss-Legendre panels that are cut at its breaks.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

REACH = 9.0  # the integrals cover so many standard deviations; the density beyond is below 1e-18
MAX_SPACING = 0.5  # of the nodes, so that they resolve the Gaussian density itself
_LEGENDRE_RULE = np.polynomial.legendre.leggauss(16)  # the nodes and weights of one panel, on [-1, 1]
_PANEL_WIDTH = 6  # of a Legendre panel, in spacings of the trapezoid rule
_BLUR_OFFSETS = (-8, -3, 0, 3, 8)  # where panels are cut around a smoothed break, in standard deviations of the blur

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


def normal_density(v: Tensor) -> Tensor:
    return torch.exp(-0.5 * v * v) / math.sqrt(2 * math.pi)


def normal_rule(spacing: float, cuts: Tensor) -> tuple[Tensor, Tensor]:
    """Return nodes and weights such that ``(weights * f(nodes)).sum(-1)`` is E f(v), for a standard normal v.

    ``spacing`` is a distance between nodes that resolves the smooth pieces of f. ``cuts``, of shape (..., breaks),
    lists the kinks and jumps between those pieces, for a batch of functions. The results have the shape (..., nodes).
    Without breaks one rule serves the whole batch, and they have the shape (nodes,).
    """
    spacing = min(spacing, MAX_SPACING)
    if cuts.shape[-1] == 0:
        nodes_per_side = math.ceil(REACH / spacing)
        nodes = torch.arange(-nodes_per_side, nodes_per_side + 1, dtype=cuts.dtype, device=cuts.device) * spacing
        return nodes, normal_density(nodes) * spacing
    panels = math.ceil(2 * REACH / (_PANEL_WIDTH * spacing))
    even_edges = torch.linspace(-REACH, REACH, panels + 1, dtype=cuts.dtype, device=cuts.device)
    edges = torch.cat([even_edges.expand(*cuts.shape[:-1], -1), cuts.clamp(-REACH, REACH)], -1).sort().values
    half_widths = edges.diff()[..., None] / 2
    unit_nodes, unit_weights = (cuts.new_tensor(values) for values in _LEGENDRE_RULE)
    nodes = (edges[..., :-1, None] + half_widths * (1 + unit_nodes)).flatten(-2)
    return nodes, (half_widths * unit_weights).flatten(-2) * normal_density(nodes)


def blurred_cuts(cuts: Tensor, blur: Tensor | float) -> Tensor:
    """Return the ``cuts`` for ``normal_rule`` after a function is smoothed by a Gaussian of the std ``blur``.

    Each kink or jump becomes a steep but smooth stretch, so it gets several cuts around it instead of one.
    """
    return torch.cat([cuts + offset * blur for offset in _BLUR_OFFSETS], -1)


def _unfitted_intervals(function: Callable[[Tensor], Tensor]) -> list[tuple[float, float]]:
    """Halve intervals of [-30, 30] until a polynomial fits ``function`` on them, and list those on which none did.

    Each is a (radius, centre), and the widest come first. Only a kink or a jump keeps the halving going for long.
    """
    unit_nodes = np.cos(np.pi * np.arange(_DEGREE + 1) / _DEGREE)
    to_last_coefficients = np.linalg.inv(np.polynomial.chebyshev.chebvander(unit_nodes, _DEGREE))[-3:]
    radius, centres = _FIRST_RADIUS, _FIRST_CENTRES
    unfitted: list[tuple[float, float]] = []
    while centres.size and radius > _LEAST_RADIUS:
        values = function(torch.from_numpy(centres[:, None] + radius * unit_nodes)).detach().numpy()
        if not np.isfinite(values).all():
            raise ValueError("activation must be finite for inputs from -30 to 30, but it returned NaN or infinity")
        misfit = np.abs(values @ to_last_coefficients.T).max(1)
        centres = centres[misfit > _FIT_TOLERANCE * np.maximum(np.abs(values).max(1), 1)]
        if centres.size > _MOST_INTERVALS:
            raise ValueError(
                "activation is too irregular to integrate. It must be a deterministic, piecewise smooth function that "
                "computes in float64"
            )
        unfitted += [(radius, centre) for centre in centres]
        radius /= 2
        centres = np.concatenate([centres - radius, centres + radius])
    return unfitted


def survey(function: Callable[[Tensor], Tensor]) -> tuple[tuple[float, ...], float]:
    """Return where a function has kinks and jumps in [-30, 30], and a node spacing that resolves it elsewhere."""
    breaks: list[float] = []
    narrowest_smooth_radius = _WIDEST_RADIUS
    for radius, centre in reversed(_unfitted_intervals(function)):  # the narrowest first
        if any(abs(centre - position) <= _BREAK_NEIGHBOURHOOD * radius for position in breaks):
            continue
        if radius < _BREAK_RADIUS:
            breaks.append(float(centre))
        else:
            narrowest_smooth_radius = min(narrowest_smooth_radius, radius / 2)
    return tuple(sorted(breaks)), _SPACING_PER_RADIUS * narrowest_smooth_radius
