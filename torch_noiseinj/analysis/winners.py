"""Which method wins at each place on a map over two keys: by the theory, and where the run measured it."""

import enum
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from torch_noiseinj._util.checks import Array
from torch_noiseinj.analysis.layout import coordinate
from torch_noiseinj.analysis.ranking import Outcome, verdict_among
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, TREATMENT_FIELDS, Row
from torch_noiseinj.config.points import Point
from torch_noiseinj.store.records import WinnerMap

TIE = 1e-4  # a method has to beat the ones before it by this much to count as the winner
NO_WINNER = -1  # where the theory does not hold
_WIDTHS = {"features_per_sample", "num_features"}  # two ways to give one setting


class Winners(NamedTuple):
    """The best method in each cell of a map. The arrays are (y, x)."""

    methods: list[str]
    winner: NDArray[np.intp]  # positions in ``methods``, or ``NO_WINNER``
    margin: Array  # the second lowest test error minus the lowest; NaN without a winner


class Evidence(enum.Enum):
    """How firmly the trials support a measured winner. A method that was tuned to strength 0 counts as plain ridge."""

    CLEAR = "its paired 95% interval against each other method lies above 0"
    UNCLEAR = "it has the lowest error, but some other method is not clearly worse"
    ALL_PLAIN = "every method was tuned to strength 0, so all are the same model"


_EVIDENCE = {Outcome.WINNER: Evidence.CLEAR, Outcome.ALL_PLAIN: Evidence.ALL_PLAIN}


class MeasuredWinner(NamedTuple):
    """The method with the lowest measured test error at one place on a map."""

    x: float
    y: float
    method: str
    evidence: Evidence


def predicted_errors(stored: WinnerMap) -> Array:
    """Return a map's errors as (methods, y, x), with NaN where the theory does not hold."""
    return np.array(list(stored.errors.values()), dtype=np.float64)


def find_winners(methods: list[str], errors: Array) -> Winners:
    """Find the best method in each cell, given ``errors`` of shape (methods, y, x). The earlier method wins a tie."""
    is_known = ~np.isnan(errors).any(0)
    lowest, second_lowest = np.sort(errors, 0)[:2]
    # argmax gives the first method whose error is within a tie of the lowest.
    winner = np.where(is_known, (errors <= lowest + TIE).argmax(0), NO_WINNER)
    return Winners(methods, winner, np.where(is_known, second_lowest - lowest, math.nan))


def _is_crossing(cells: Winners) -> NDArray[np.bool_]:
    """Return which cells lie between two opposite neighbours that different methods win by more than a tie."""
    # Each cell's clear winner, if any, with a border of one cell so that every cell has four neighbours.
    leaders = np.pad(np.where(cells.margin > TIE, cells.winner, NO_WINNER), 1, constant_values=NO_WINNER)
    below, above, left, right = leaders[:-2, 1:-1], leaders[2:, 1:-1], leaders[1:-1, :-2], leaders[1:-1, 2:]
    is_crossing = np.zeros(cells.winner.shape, bool)
    for before, after in ((below, above), (left, right)):
        is_crossing |= (before != after) & (before != NO_WINNER) & (after != NO_WINNER)
    return is_crossing


def _corners(cells: NDArray[Any]) -> NDArray[Any]:
    """Return the values at the four corners of each gap between the cells, as (4, y - 1, x - 1)."""
    return np.stack([cells[:-1, :-1], cells[:-1, 1:], cells[1:, :-1], cells[1:, 1:]])


def unresolved_gaps(cells: Winners) -> NDArray[np.bool_]:
    """Return in which gaps between four cells the winner changes at a place that the cells do not tell.

    Interpolation finds a border where the difference between two methods changes its sign. But if a lead ends in a
    tie, as when tuning reaches strength 0, then the lead may have vanished anywhere in the gap. The array is
    (y - 1, x - 1).
    """
    winners, ends_in_tie = _corners(cells.winner), _corners((cells.margin <= TIE) & ~_is_crossing(cells))
    return (winners != winners[0]).any(0) & (winners != NO_WINNER).all(0) & ends_in_tie.any(0)


def pixel_winners(methods: list[str], errors: Array, pixels: int) -> Winners:
    """Return the winners on a finer grid of ``pixels`` × ``pixels``, given the ``errors`` as (methods, y, x).

    The errors are interpolated linearly between the cells. A gap is the square between four cells. In an unresolved
    gap, where interpolation cannot locate the border between two winners, a pixel takes its nearest cell's errors.
    """
    _, height, width = errors.shape
    # The position of each pixel, as fractional indices of the cells.
    y, x = np.meshgrid(np.linspace(0, height - 1, pixels), np.linspace(0, width - 1, pixels), indexing="ij")
    fine = np.array([ndimage.map_coordinates(of_method, [y, x], order=1, mode="nearest") for of_method in errors])
    gaps = unresolved_gaps(find_winners(methods, errors))  # (height - 1, width - 1)
    if gaps.any():
        gap_y, gap_x = np.minimum(y.astype(int), height - 2), np.minimum(x.astype(int), width - 2)
        nearest = errors[:, y.round().astype(int), x.round().astype(int)]
        fine = np.where(gaps[gap_y, gap_x], nearest, fine)
    return find_winners(methods, fine)


def _lies_on_map(point: Point, stored: WinnerMap) -> bool:
    """Return whether a measured point can be marked on a map of the theory's winners.

    The map shows methods at their tuned strengths, and at their tuned ridges unless the ridge is one of its two axes.
    The point must be tuned in the same way, and have the map's value of every other key that applies to both.
    """
    axes = {stored.x_axis, stored.y_axis}
    free_fields = {"ridge", "num_features", *axes}  # in which the point may differ from the map's settings
    if axes & _WIDTHS:  # the width is an axis, under either of its two keys
        free_fields |= _WIDTHS
    fields = [field for field in ("input_dim", *PROBLEM_FIELDS, *TREATMENT_FIELDS) if field not in free_fields]
    settings = [(coordinate(point, field), coordinate(stored.point, field)) for field in fields]
    has_same_settings = all(own is None or mapped is None or own == mapped for own, mapped in settings)
    has_mapped_ridge = not point.ridge_tuned if "ridge" in axes else point.ridge_tuned
    has_best_strength = point.level_tuned or point.method == "none"
    return point.method in stored.errors and has_best_strength and has_mapped_ridge and has_same_settings


def measured_winners(stored: WinnerMap, rows: list[Row]) -> list[MeasuredWinner]:
    """Return the measured winner at each place on the map at which the run has trials of two or more of its methods."""

    def place(row: Row, axis: str) -> float | None:
        return None if coordinate(row.point, axis) is None else getattr(row.point, axis)

    places = {
        row: (place(row, stored.x_axis), place(row, stored.y_axis))
        for row in rows
        if row.trials and _lies_on_map(row.point, stored)
    }
    winners = []
    for x, y in dict.fromkeys(places.values()):
        if x is None or y is None or not (stored.x[0] <= x <= stored.x[-1] and stored.y[0] <= y <= stored.y[-1]):
            continue
        # A row without a place on an axis, such as plain ridge along the copies, competes all along that axis.
        contenders = [row for row, (row_x, row_y) in places.items() if row_x in (x, None) and row_y in (y, None)]
        if len({row.point.method for row in contenders}) > 1:
            verdict = verdict_among(contenders)
            method = "none" if verdict.best.is_plain else verdict.best.point.method
            winners.append(MeasuredWinner(x, y, method, _EVIDENCE.get(verdict.outcome, Evidence.UNCLEAR)))
    return winners
