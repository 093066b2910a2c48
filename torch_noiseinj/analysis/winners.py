"""Which method wins at each place on a map over two keys: by the theory, and where the run measured it."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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


class MeasuredWinner(NamedTuple):
    """The method with the lowest measured test error at one place on a map."""

    x: float
    y: float
    method: str
    is_clear: bool  # whether its paired 95% interval against each other method lies above 0


def predicted_errors(stored: WinnerMap) -> Array:
    """Return a map's errors as (methods, y, x), with NaN where the theory does not hold."""
    return np.array(list(stored.errors.values()), dtype=np.float64)


def find_winners(methods: list[str], errors: Array) -> Winners:
    """Find the method with the lowest of the ``errors`` in each cell. The earlier method wins a tie."""
    is_known = ~np.isnan(errors).any(0)
    lowest, second_lowest = np.sort(errors, 0)[:2]
    winner = np.where(is_known, (errors <= lowest + TIE).argmax(0), NO_WINNER)
    return Winners(methods, winner, np.where(is_known, second_lowest - lowest, math.nan))


def _lies_on_map(point: Point, stored: WinnerMap) -> bool:
    """Return whether a point is one of the map's tuned methods, and has the map's settings apart from its two axes."""
    axes = {stored.x_axis, stored.y_axis}
    free_fields = {"ridge", "num_features", *axes, *(_WIDTHS if axes & _WIDTHS else ())}
    fields = [field for field in ("input_dim", *PROBLEM_FIELDS, *TREATMENT_FIELDS) if field not in free_fields]
    settings = [(coordinate(point, field), coordinate(stored.point, field)) for field in fields]
    is_tuned = (point.level_tuned or point.method == "none") and point.ridge_tuned != ("ridge" in axes)
    return point.method in stored.errors and is_tuned and all(None in both or both[0] == both[1] for both in settings)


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
            method = "none" if verdict.best.row.is_plain else verdict.best.row.point.method
            winners.append(MeasuredWinner(x, y, method, verdict.outcome in (Outcome.WINNER, Outcome.ALL_PLAIN)))
    return winners
