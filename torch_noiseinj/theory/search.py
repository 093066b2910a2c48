"""Minimisation over one variable, for many problems at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array


class Minimum(NamedTuple):
    """The result of ``minimise``, with one entry for each problem."""

    position: Array
    value: Array
    grid_values: Array  # the function's values on the whole grid, along a last axis


def minimise(function: Callable[[Array], Array], grid: Array, halvings: int, starts: int = 1) -> Minimum:
    """Minimise a function of one variable between the ends of an evenly spaced ``grid``, for many problems at once.

    ``function`` takes positions along a last axis, and returns their values along that axis. Its other axes are the
    problems. The lowest ``starts`` local minima on the grid are refined ``halvings`` times: each time the step is
    halved, and the position moves one step to the left or to the right if that lowers the value.
    """
    grid_values = function(grid)
    padded = np.pad(grid_values, [(0, 0)] * (grid_values.ndim - 1) + [(1, 1)], constant_values=np.inf)
    is_local_minimum = (grid_values <= padded[..., :-2]) & (grid_values <= padded[..., 2:])
    lowest = np.argsort(np.where(is_local_minimum, grid_values, np.inf), axis=-1, kind="stable")[..., :starts]
    positions, values = grid[lowest], np.take_along_axis(grid_values, lowest, -1)

    step = grid[1] - grid[0]
    for _ in range(halvings):
        step /= 2
        neighbours = np.clip(np.concatenate([positions - step, positions + step], -1), grid[0], grid[-1])
        neighbour_values = function(neighbours)
        for side, side_values in zip(np.split(neighbours, 2, -1), np.split(neighbour_values, 2, -1), strict=True):
            positions = np.where(side_values < values, side, positions)
            values = np.minimum(side_values, values)

    best_start = values.argmin(-1)[..., None]
    return Minimum(np.take_along_axis(positions, best_start, -1)[..., 0], values.min(-1), grid_values)
