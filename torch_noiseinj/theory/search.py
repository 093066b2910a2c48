"""Minimisation over one variable, for many problems at once."""

from collections.abc import Callable

import numpy as np

from torch_noiseinj._util.checks import Array


def minimise(
    function: Callable[[Array], Array], grid: Array, halvings: int, starts: int = 1
) -> tuple[Array, Array, Array]:
    """Return the minimisers, the minima, and the values on the evenly spaced ``grid``.

    ``function`` maps candidates along a last axis to values; its other axes are the problems. The best
    ``starts`` local minima of the grid are each refined by halving a bracket around them.
    """
    profile = function(grid)
    padded = np.pad(profile, [(0, 0)] * (profile.ndim - 1) + [(1, 1)], constant_values=np.inf)
    dips = np.where((profile <= padded[..., :-2]) & (profile <= padded[..., 2:]), profile, np.inf)
    index = np.argsort(dips, axis=-1, kind="stable")[..., :starts]
    best, least = grid[index], np.take_along_axis(profile, index, -1)
    reach = grid[1] - grid[0]
    for _ in range(halvings):
        reach /= 2
        sides = np.clip(np.concatenate([best - reach, best + reach], -1), grid[0], grid[-1])
        for side, value in zip(np.split(sides, 2, -1), np.split(function(sides), 2, -1), strict=True):
            best, least = np.where(value < least, side, best), np.minimum(value, least)
    winner = least.argmin(-1)[..., None]
    return np.take_along_axis(best, winner, -1)[..., 0], least.min(-1), profile
