"""How well the measurements agree with the theory's predictions."""

import math
from typing import NamedTuple

from torch_noiseinj.analysis.curves import Chart, Curve
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.quantities import PREDICTED, TEST_ERROR

# A measurement agrees with its prediction if they differ by no more than the sum of these three.
_ALLOWED_STANDARD_ERRORS = 3
_ALLOWED_SHARE = 0.03  # of the prediction
_ALLOWED_DISTANCE = 0.001
TOLERANCE = f"{_ALLOWED_STANDARD_ERRORS} standard errors + {_ALLOWED_SHARE:.0%} + {_ALLOWED_DISTANCE}"

# Curves are compared with their predictions only from these places on.
FIRST_SGD_STEP = 10


def allowed_gap(standard_error: float, predicted: float) -> float:
    """Return how far a mean with this standard error may lie from its prediction, and still agree with it."""
    return _ALLOWED_STANDARD_ERRORS * standard_error + _ALLOWED_SHARE * abs(predicted) + _ALLOWED_DISTANCE


def agrees(measured: Estimate, predicted: float) -> bool | None:
    """Return whether a measurement agrees with its prediction; ``None`` without a prediction or a standard error."""
    if math.isnan(measured.se) or math.isnan(predicted):
        return None
    return math.isfinite(predicted) and abs(measured.mean - predicted) <= allowed_gap(measured.se, predicted)


def quantity_agrees(row: Row, quantity: str) -> bool | None:
    """Return whether one of a row's scores agrees with its prediction; ``None`` if that cannot be judged."""
    return agrees(row.measured(quantity), row.predicted(quantity))


def errors_agree(row: Row) -> bool | None:
    """Return whether a row's test and training error both agree with the theory; ``None`` if one cannot be judged."""
    checks = [quantity_agrees(row, quantity) for quantity in PREDICTED]
    return None if None in checks else all(checks)


def difference_agrees(row: Row) -> bool | None:
    """Return whether the paired difference in test error from the baseline row agrees with the predicted difference.

    This is a sharper check than that of the errors themselves, whose tolerance of 3% is more than most gains.
    """
    return agrees(row.measured_difference(TEST_ERROR), row.predicted_difference(TEST_ERROR))


class CurveValue(NamedTuple):
    """The measurement and the prediction at one place on a curve."""

    chart: Chart
    curve: Curve
    x: float
    measured: Estimate
    predicted: float

    def agrees(self) -> bool | None:
        return agrees(self.measured, self.predicted)

    @property
    def gap(self) -> float:
        """How far the prediction is from the measured mean, as a share of that mean."""
        return abs(self.predicted / self.measured.mean - 1)


def curve_values(charts: list[Chart]) -> list[CurveValue]:
    """Return every value of every curve in the charts. One without a place on the x axis has NaN for x."""
    return [
        CurveValue(chart, curve, x, measured, predicted)
        for chart in charts
        for curve in chart.curves
        for x, measured, predicted in zip(curve.x or [math.nan], curve.measured, curve.predicted, strict=True)
    ]


def _compared_values(charts: list[Chart], start: int) -> list[CurveValue]:
    """Return the predicted values from the place ``start`` on. One that is measured as 0 has no relative gap."""
    values = [value for value in curve_values(charts) if not math.isnan(value.predicted)]
    return [value for value in values if value.x >= start and value.measured.mean > 0]


def largest_gap(charts: list[Chart], start: int) -> float | None:
    """Return the curves' largest relative gap from their predictions, from ``start`` on; ``None`` if there is none."""
    return max((value.gap for value in _compared_values(charts, start)), default=None)
