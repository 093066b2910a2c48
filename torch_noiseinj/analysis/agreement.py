"""How well the measurements agree with the theory's predictions."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from torch_noiseinj.analysis.curves import SQUARED_ERROR, Chart, Curve
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.layout import Facet
from torch_noiseinj.analysis.rows import PlacedRow, Row, placed_rows
from torch_noiseinj.config.quantities import PREDICTED, TEST_ERROR

# A measurement agrees with its prediction if they differ by no more than the sum of these three.
ALLOWED_STANDARD_ERRORS = 3
ALLOWED_SHARE = 0.03  # of the prediction
ALLOWED_DISTANCE = 0.001

# Curves are compared with their predictions only from these places on.
_FIRST_SGD_STEP = 10
_FIRST_SAMPLES = {SQUARED_ERROR: 100, TEST_ERROR: 200}

# A learning curve that misses its prediction by more than this share is checked for heavy tails.
_LARGE_GAP = 0.2
_HEAVY_TAILS = 0.08  # the share of the variance at 1% of the samples; Gaussian features have about 0.02

Checked = TypeVar("Checked")


def allowed_gap(standard_error: float, predicted: float) -> float:
    """Return how far a mean with this standard error may lie from its prediction, and still agree with it."""
    return ALLOWED_STANDARD_ERRORS * standard_error + ALLOWED_SHARE * abs(predicted) + ALLOWED_DISTANCE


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


@dataclass
class Tally(Generic[Checked]):
    """How many things could be checked against the theory, and which of them disagree with it."""

    judged: int
    misses: list[Checked]


def _tally(checks: Iterable[tuple[Checked, bool | None]]) -> Tally[Checked]:
    """Count the checks that have an outcome, and collect the things that failed theirs."""
    judged = [(checked, is_good) for checked, is_good in checks if is_good is not None]
    return Tally(len(judged), [checked for checked, is_good in judged if not is_good])


class Agreement(NamedTuple):
    """How the points of a run agree with the theory."""

    errors: Tally[PlacedRow]
    differences: Tally[PlacedRow]  # the paired differences from the baseline rows
    doubtful: list[PlacedRow]  # where the theory itself doubts its prediction


def check_agreement(facets: list[Facet], rows: list[Row]) -> Agreement | None:
    """Check each point's errors and paired difference against the theory. Return ``None`` if nothing is predicted."""
    if not any(row.prediction.scores for row in rows):
        return None
    in_order = placed_rows(facets, rows)
    return Agreement(
        errors=_tally((placed, errors_agree(placed.row)) for placed in in_order),
        differences=_tally((placed, difference_agrees(placed.row)) for placed in in_order),
        doubtful=[placed for placed in in_order if placed.row.prediction.doubtful],
    )


class CurveValue(NamedTuple):
    """The measurement and the prediction at one place on a curve."""

    chart: Chart
    curve: Curve
    x: float
    measured: Estimate
    predicted: float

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


def check_densities(charts: list[Chart]) -> Tally[CurveValue]:
    """Check each bin of the measured densities against its prediction."""
    return _tally((value, agrees(value.measured, value.predicted)) for value in curve_values(charts))


class LargestGap(NamedTuple):
    """Where some curves are relatively farthest from their predictions."""

    start: int  # the curves were compared from this place on their x axis on
    value: CurveValue


def _compared_values(charts: list[Chart], start: int) -> list[CurveValue]:
    """Return the curves' values from ``start`` on, except those measured as 0, which have no relative gap."""
    return [value for value in curve_values(charts) if value.x >= start and value.measured.mean > 0]


def _largest_gap(charts: list[Chart], start: int) -> LargestGap | None:
    """Find where the curves are farthest from their predictions, from ``start`` on; ``None`` if they end before it."""
    values = _compared_values(charts, start)
    return LargestGap(start, max(values, key=lambda value: value.gap)) if values else None


def check_sgd_curves(charts: list[Chart]) -> LargestGap | None:
    """Find where the SGD curves are farthest from their predictions, after the first few steps."""
    return _largest_gap(charts, _FIRST_SGD_STEP)


class LearningAgreement(NamedTuple):
    """How the learning curves against the number of samples agree with their predictions."""

    squared_error: LargestGap | None
    wrong_classes: LargestGap | None
    heavy_tails: float | None  # if they explain a large gap: the share of the variance that 1% of the samples carry


def check_learning_curves(charts: list[Chart]) -> LearningAgreement:
    """Find where the learning curves are farthest from their predictions, and whether heavy tails explain it."""
    against_samples = [chart for chart in charts if chart.axis == "samples"]
    squared = [chart for chart in against_samples if chart.quantity == SQUARED_ERROR]
    classes = [chart for chart in against_samples if chart.quantity == TEST_ERROR]
    far_off = [value for value in _compared_values(squared, _FIRST_SAMPLES[SQUARED_ERROR]) if value.gap > _LARGE_GAP]
    tails = max((value.curve.tails for value in far_off), default=0.0)
    return LearningAgreement(
        squared_error=_largest_gap(squared, _FIRST_SAMPLES[SQUARED_ERROR]),
        wrong_classes=_largest_gap(classes, _FIRST_SAMPLES[TEST_ERROR]),
        heavy_tails=tails if tails > _HEAVY_TAILS else None,
    )
