"""Finding rows that were interpolated between two others, as SMOTE makes them.

Such a row gives away the labels of both, and the rows of a class are all linked in this way, so no split is safe.
Rows also line up by chance where the data has few dimensions or lies on a grid. So the rows that lie between two others
are counted twice: at their own places, and at places nearby, where only chance can put them on a line.

A *place* is the position of a row, or a position near one. ``offsets`` are the vectors from each place to its
neighbouring rows, as (places, neighbours, columns) with the nearest first.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from torch_noiseinj._util.checks import Array
from torch_noiseinj.samples.repeats.exact import FEW_SETTINGS
from torch_noiseinj.samples.repeats.inputs import MOST_TABLE_COLUMNS

_FEWEST_COLUMNS, _MOST_COLUMNS = 3, 16  # in fewer, too many rows line up; more would only cost time
_PROBED_ROWS = 300
# One end of a line is sought among a row's few nearest neighbours. The other may be far, if the rows were interpolated
# between neighbours in other units.
_NEAR_ENDS, _FAR_ENDS = 5, 500
_ANGLES = 1e-6, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2  # in radians, by which rounding may have bent a line
_STEP_ASIDE = 0.3  # the share of the way to a neighbour by which a row is moved, to see what chance gives
_FEWEST_LINES, _TIMES_CHANCE = 8, 3  # there must be so many lines, beyond so many times those that chance gives
_PARALLEL, _OFF_THE_LINE = 0.999, 0.9  # cosines: above the first two lines are one, and below the second they differ
_EQUAL_STEPS = 0.03  # steps are equal if they differ by less than this share


def _finely_measured_columns(numbers: np.ndarray) -> Array:
    """Return some of the columns that have fractions and many values, standardised, as (rows, columns)."""
    columns: list[Array] = []
    stride = 1 + numbers.shape[1] // MOST_TABLE_COLUMNS  # of very many columns, only some are looked at
    for column in numbers.T[::stride]:
        if len(columns) < _MOST_COLUMNS and (column % 1).any() and len(np.unique(column)) > FEW_SETTINGS:
            columns.append((column - column.mean(dtype=np.float64)) / column.std(dtype=np.float64))
    return np.array(columns, np.float64).reshape(-1, len(numbers)).T


def _continue_a_series(x: Array, rows: np.ndarray) -> np.ndarray:
    """Return a mask of the ``rows`` that lie between the row before and the row after them, as in a smooth series.

    That is so if the step into a row and the step out of it point the same way: their cosine is above 0.99.
    """
    step_in, step_out = x[rows] - x[rows - 1], x[(rows + 1) % len(x)] - x[rows]
    lengths = np.linalg.norm(step_in, axis=1) * np.linalg.norm(step_out, axis=1)
    return (step_in * step_out).sum(1) > 0.99 * lengths


def _straightest_lines(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Find for each place the two neighbours that it lies most nearly between.

    A place lies exactly between two neighbours if the directions to them have the cosine -1. One of the two, the near
    end, must be among the nearest few, and must differ from the place in enough columns. Return the angle by which each
    line is bent, arccos(-cosine), as (places,), and the offset of its near end, as (places, columns).
    """
    directions = normalize(offsets, dim=2)
    cosines = (directions[:, :_NEAR_ENDS] @ directions.mT).amin(2)  # (places, near ends), each with its best far end
    changes_few_columns = (offsets[:, :_NEAR_ENDS] != 0).sum(2) < _FEWEST_COLUMNS
    lowest_cosines, near_ends = cosines.masked_fill(changes_few_columns, 1).min(1)
    return (-lowest_cosines).clamp(-1, 1).arccos(), offsets[np.arange(len(offsets)), near_ends]


def _line_counts(offsets: Tensor) -> np.ndarray:
    """Return, for each of the ``_ANGLES``, on how many different lines between two neighbours some place lies.

    Parallel lines count once, since they show only a grid or proportional columns. A line does not count if its rows
    follow in equal steps, as in a sweep of settings.
    """
    bends, steps = _straightest_lines(offsets)
    # ``steps`` lead to the near ends. Rows follow in equal steps if another neighbour lies two such steps away.
    two_steps_away = torch.stack([2 * steps, -2 * steps], 1)  # (places, 2, columns)
    gaps_to_a_neighbour = torch.cdist(two_steps_away, offsets).amin((1, 2))
    has_equal_steps = gaps_to_a_neighbour < _EQUAL_STEPS * steps.norm(dim=1)
    counts = []
    for angle in _ANGLES:
        lines = normalize(steps[(bends < angle) & ~has_equal_steps], dim=1)
        is_parallel_to_earlier = ((lines @ lines.T).abs() > _PARALLEL).tril(-1).any(1)
        counts.append(int((~is_parallel_to_earlier).sum()))
    return np.array(counts)


def _steps_aside(offsets: Tensor) -> Tensor:
    """Return a short step from each place towards its nearest neighbour that is not on the place's own line."""
    _, near_ends = _straightest_lines(offsets)
    cosines = (normalize(offsets, dim=2) @ normalize(near_ends, dim=1)[:, :, None])[:, :, 0]  # (places, neighbours)
    first_off_the_line = (cosines.abs() < _OFF_THE_LINE).int().argmax(1)
    return _STEP_ASIDE * offsets[np.arange(len(offsets)), first_off_the_line]


def _snapped_to_values(places: Array, x: Array) -> Array:
    """Replace each coordinate of the ``places`` by the nearest value that its column of ``x`` has."""
    columns = []
    for coordinates, values in zip(places.T, map(np.unique, x.T), strict=True):
        midpoints = (values[1:] + values[:-1]) / 2
        columns.append(values[np.searchsorted(midpoints, coordinates)])
    return np.column_stack(columns)


def has_interpolated_rows(numbers: np.ndarray, first_row: int = 0) -> bool:
    """Return whether clearly more rows than by chance, from ``first_row`` on, lie between two other rows."""
    x, rng = _finely_measured_columns(numbers), np.random.default_rng(0)
    if x.shape[1] < _FEWEST_COLUMNS:
        return False
    probed = first_row + rng.permutation(len(x) - first_row)[:_PROBED_ROWS]
    probed = probed[~_continue_a_series(x, probed)]
    if len(probed) < _FEWEST_LINES:
        return False
    places, distinct = torch.from_numpy(x[probed]), torch.from_numpy(np.unique(x, axis=0))
    count = min(_FAR_ENDS + 1, len(distinct))
    nearest = [torch.cdist(chunk, distinct).topk(count, largest=False).indices for chunk in places.split(32)]
    neighbours = distinct[torch.cat(nearest)[:, 1:]]  # the very nearest is the row itself

    nearby = places + _steps_aside(neighbours - places[:, None])  # these lie in any plane that the rows lie in
    on_grid = torch.from_numpy(_snapped_to_values(nearby.numpy(), x))  # and these on any grid that they lie on
    found = _line_counts(neighbours - places[:, None])  # a count for each angle by which a line may be bent
    by_chance = np.maximum(_line_counts(neighbours - nearby[:, None]), _line_counts(neighbours - on_grid[:, None]))
    return bool((found >= _FEWEST_LINES + _TIMES_CHANCE * by_chance).any())
