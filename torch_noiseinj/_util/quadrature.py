"""Gaussian expectations of functions that may have kinks and jumps.

Gauss-Hermite quadrature is wrong in the second digit for sign. Here a smooth integrand gets the
trapezoid rule, which converges geometrically, and any other gets Gauss-Legendre panels cut at its breaks.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

REACH = 9.0  # standard deviations; the density beyond is below 1e-18
MAX_SPACING = 0.5
_LEGENDRE = np.polynomial.legendre.leggauss(16)
_PANEL = 6  # width of a Legendre panel, in trapezoid spacings


def normal_density(v: Tensor) -> Tensor:
    return torch.exp(-0.5 * v * v) / math.sqrt(2 * math.pi)


def normal_rule(spacing: float, cuts: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes and weights for E f(v), v ~ N(0, 1), along a new last axis.

    ``spacing`` resolves the smooth pieces of f, and ``cuts`` (..., breaks) lists where they meet.
    Without breaks one rule serves every entry, and is returned with a single axis.
    """
    spacing = min(spacing, MAX_SPACING)
    if cuts.shape[-1] == 0:
        half = math.ceil(REACH / spacing)
        nodes = torch.arange(-half, half + 1, dtype=cuts.dtype, device=cuts.device) * spacing
        return nodes, normal_density(nodes) * spacing
    panels = math.ceil(2 * REACH / (_PANEL * spacing))
    grid = torch.linspace(-REACH, REACH, panels + 1, dtype=cuts.dtype, device=cuts.device)
    edges = torch.cat([grid.expand(*cuts.shape[:-1], -1), cuts.clamp(-REACH, REACH)], -1).sort().values
    radius = edges.diff()[..., None] / 2
    unit_nodes, unit_weights = (cuts.new_tensor(values) for values in _LEGENDRE)
    nodes = (edges[..., :-1, None] + radius * (1 + unit_nodes)).flatten(-2)
    return nodes, (radius * unit_weights).flatten(-2) * normal_density(nodes)


def blurred_cuts(cuts: Tensor, blur: Tensor | float) -> Tensor:
    """Cuts for a function whose breaks were smoothed by a Gaussian of standard deviation ``blur``."""
    return torch.cat([cuts + offset * blur for offset in (-8, -3, 0, 3, 8)], -1)


def survey(function: Callable[[Tensor], Tensor]) -> tuple[tuple[float, ...], float]:
    """Find a function's kinks and jumps in [-30, 30], and a spacing that resolves it elsewhere.

    Intervals are halved until a Chebyshev interpolant fits them. Only a break keeps that going.
    """
    unit = np.cos(np.pi * np.arange(17) / 16)
    tail = np.linalg.inv(np.polynomial.chebyshev.chebvander(unit, 16))[-3:]
    radius = 0.6180339887  # irrational, so that no break lands on an edge
    centres = radius * (2 * np.arange(-25, 25) + 0.7071)
    unresolved: list[tuple[float, float]] = []
    while centres.size and radius > 1e-14:
        values = function(torch.from_numpy(centres[:, None] + radius * unit)).detach().numpy()
        if not np.isfinite(values).all():
            raise ValueError("activation must be finite on [-30, 30]")
        centres = centres[np.abs(values @ tail.T).max(1) > 1e-13 * np.maximum(np.abs(values).max(1), 1)]
        if centres.size > 2000:
            raise ValueError("activation must be a deterministic, piecewise smooth function in float64")
        unresolved += [(radius, centre) for centre in centres]
        radius /= 2
        centres = np.concatenate([centres - radius, centres + radius])
    breaks: list[float] = []
    finest = 0.62
    for radius, centre in reversed(unresolved):  # narrowest first
        if all(abs(centre - known) > 3 * radius for known in breaks):
            if radius < 2e-3:
                breaks.append(float(centre))
            else:
                finest = min(finest, radius / 2)
    return tuple(sorted(breaks)), 0.7 * finest
