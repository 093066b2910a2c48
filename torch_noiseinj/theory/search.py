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


class _Brackets(NamedTuple):
    """Three positions around each minimum, in ascending order along the first axis, with the function's values.

    The middle one has the lowest value. At an end of the range, it coincides with its outer neighbour.
    """

    positions: Array
    values: Array

    def narrowed(self, tried: Array, found: Array) -> "_Brackets":
        """Return narrower brackets, given the values that were ``found`` at one newly ``tried`` position for each.

        A lower value becomes the new middle, and a higher one the new end on its side.
        """
        left_end, centre, right_end = self.positions
        is_left, is_lower = tried < centre, found < self.values[1]
        tells_nothing = (tried < left_end) | (tried > right_end) | (tried == centre)

        def with_new(old: Array, new: Array) -> Array:
            left, middle, right = old
            if_lower = np.where(is_left, [left, new, middle], [middle, new, right])
            if_higher = np.where(is_left, [new, middle, right], [left, middle, new])
            return np.where(tells_nothing, old, np.where(is_lower, if_lower, if_higher))

        return _Brackets(with_new(self.positions, tried), with_new(self.values, found))

    @np.errstate(invalid="ignore", divide="ignore")
    def vertices(self) -> Array:
        """Return the position of the lowest point of the parabola through each bracket.

        If that lies outside the bracket, take the middle of the bracket's wider side instead.
        """
        # The two ends and their values, measured from the bracket's middle.
        left, _, right = self.positions - self.positions[1]
        left_rise, _, right_rise = self.values - self.values[1]
        offsets = (left**2 * right_rise - right**2 * left_rise) / (left * right_rise - right * left_rise) / 2
        is_inside = (left < offsets) & (offsets < right)
        return self.positions[1] + np.where(is_inside, offsets, np.where(-left > right, left, right) / 2)


def minimise(
    function: Callable[[Array], Array], grid: Array, halvings: int, starts: int = 1, parabolas: int = 0
) -> Minimum:
    """Minimise a function of one variable between the ends of an evenly spaced ``grid``, for many problems at once.

    ``function`` takes positions along a last axis, and returns their values along that axis. Its other axes are the
    problems. The lowest ``starts`` local minima on the grid are refined ``halvings`` times: each time the step is
    halved, and the position moves one step to the left or to the right if that lowers the value. Then the lowest
    points of so many ``parabolas`` are tried, each of which gains more digits than a halving, at half its cost.
    """
    # Bracket each of the lowest local minima by its neighbours on the grid. Brackets are (3, problems..., starts).
    grid_values = function(grid)
    padded = np.pad(grid_values, [(0, 0)] * (grid_values.ndim - 1) + [(1, 1)], constant_values=np.inf)
    is_local_minimum = (grid_values <= padded[..., :-2]) & (grid_values <= padded[..., 2:])
    lowest = np.argsort(np.where(is_local_minimum, grid_values, np.inf), axis=-1, kind="stable")[..., :starts]
    around = np.clip([lowest - 1, lowest, lowest + 1], 0, len(grid) - 1)
    brackets = _Brackets(grid[around], np.take_along_axis(grid_values[None], around, -1))

    step = grid[1] - grid[0]
    for _ in range(halvings):
        step /= 2
        middles = brackets.positions[1]
        neighbours = np.clip(np.concatenate([middles - step, middles + step], -1), grid[0], grid[-1])
        left, right = np.split(neighbours, 2, -1)
        left_values, right_values = np.split(function(neighbours), 2, -1)
        brackets = brackets.narrowed(left, left_values).narrowed(right, right_values)

    best_start = brackets.values[1].argmin(-1)[None, ..., None]  # only the lowest bracket of each problem goes on
    brackets = _Brackets(*(np.take_along_axis(array, best_start, -1) for array in brackets))
    for _ in range(parabolas):
        vertices = brackets.vertices()
        brackets = brackets.narrowed(vertices, function(vertices))
    position, value = brackets.positions[1], brackets.values[1]
    return Minimum(position[..., 0], value[..., 0], grid_values)
