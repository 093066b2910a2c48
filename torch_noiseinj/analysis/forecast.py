"""The error with more samples than the user has, and what a method is worth in samples, from the learning curves.

The share of wrong classes is a noisy curve, so its slope is taken from that of the squared error of the probabilities.
The forecast starts at the saved model's expected error, and follows a power law whose exponent slowly declines:

    error(f · samples) = error(samples) · exp(-exponent · (1 - f^-decline) / decline)

scripts/forecasts.py checks that on public data. For values it missed by a quarter of the error, so they get none.
"""

import math
from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj.analysis.contrasts import gain_over
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.recommendation import Reason, Recommendation
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.quantities import ERROR
from torch_noiseinj.samples.partitions import IN_TIME_ORDER

FACTORS = (2, 5, 10)  # by which the samples are multiplied
_SIZES = 3  # the last of a curve, on which its slope is measured
# A steep curve soon levels off, so its slope moves this share of the way to the usual one. A flat curve stays flat.
_USUAL_EXPONENT, _SHRINKAGE = 0.2, 0.3
_DECLINE = 0.1
_LEAST_SLOPE, _LEAST_STANDARD_ERRORS = 0.02, 1.5  # for a curve to count as falling
# On the scale of the error's square root, a forecast's standard error has two parts: so many standard errors of its
# start, and this share of the fall from there.
_START_DOUBT, _FALL_DOUBT = 1.5, 0.6
_NORMAL_QUANTILE = 1.645  # for a 90% interval


class Expected(NamedTuple):
    """A forecast of the error for so many samples, with its 90% interval."""

    samples: int
    score: float
    low: float
    high: float


class Outlook(NamedTuple):
    """What the learning curves say about a recommendation."""

    recommendation: Recommendation
    forecasts: dict[Row, list[Expected]]  # of the plain model and of the recommended one
    why_no_forecast: str  # for the recommended one; empty if there is one
    worth: float  # the factor on its samples with which the plain model would match the recommended method, or NaN
    shrinking_gain: dict[int, float]  # that method's gain at two numbers of samples, if it clearly shrinks


def _curve_ends(row: Row, name: str) -> tuple[Array, Array]:
    """Return the last sizes of the row's learning curve ``name``, and its values there as (trials, sizes)."""
    traces = [trial.traces[name] for trial in row.trials.values() if name in trial.traces]
    values = np.array([trace.measured[-_SIZES:] for trace in traces])
    return np.array(traces[0].x[-_SIZES:] if traces else []), values


def _is_clearly_positive(by_trial: Array) -> bool:
    return len(by_trial) > 1 and by_trial.mean() > _LEAST_STANDARD_ERRORS * by_trial.std(ddof=1) / len(by_trial) ** 0.5


def exponent_of(row: Row) -> float:
    """Return the power of the samples by which the row's error falls at present; NaN if it does not clearly fall."""
    sizes, errors = _curve_ends(row, "samples")
    if len(sizes) < 2 or not errors.mean(0).all() or not _is_clearly_positive(errors[:, 0] - errors[:, -1]):
        return math.nan
    slope = -np.polyfit(np.log(sizes), np.log(errors.mean(0)), 1)[0]
    return float(slope - _SHRINKAGE * max(slope - _USUAL_EXPONENT, 0)) if slope > _LEAST_SLOPE else math.nan


def remaining_share(exponent: float, factor: float) -> float:
    """Return the share of the error that remains with ``factor`` times the samples."""
    return math.exp(-exponent * (1 - factor**-_DECLINE) / _DECLINE)


def _factor_for(exponent: float, share: float) -> float:
    """Invert ``remaining_share``. The factor is infinite if no number of samples leaves so small a ``share``."""
    declined = 1 + math.log(share) * _DECLINE / exponent
    return math.inf if declined <= 0 else declined ** (-1 / _DECLINE)


def _forecasts(row: Row, start: Estimate) -> list[Expected]:
    """Forecast a classifier's error, given what is expected of it on all the samples that the user has."""
    data, exponent, forecasts = row.run.data, exponent_of(row), []
    error = max(start.mean, 0.5 / data.model_rows)  # no error on the samples does not mean that there is none
    se = max(start.se, math.sqrt(error * (1 - error) * data.rows_per_unit / data.model_rows))
    for factor in FACTORS:
        share = remaining_share(exponent, factor)
        root, of_start = math.sqrt(error * share), (math.sqrt(error + se) - math.sqrt(error)) * share**0.25
        reach = _NORMAL_QUANTILE * math.hypot(_START_DOUBT * of_start, _FALL_DOUBT * (math.sqrt(error) - root))
        forecasts.append(
            Expected(factor * data.model_rows, root**2, max(root - reach, 0) ** 2, min(root + reach, 1) ** 2)
        )
    return forecasts


def _is_series(row: Row) -> bool:
    return any(IN_TIME_ORDER in (trial.scheme or "") for trial in row.trials.values())


def _why_no_forecast(row: Row, start: Estimate, is_useful: bool) -> str:
    """Return why the row's error cannot be forecast, or an empty text if it can."""
    sizes, errors = _curve_ends(row, "samples")
    reasons = {
        "later samples of a series in time may differ from these": _is_series(row),
        "for values, forecasts have proved too inaccurate": row.run.data.task == "regression",
        f"only metric={ERROR} and balanced_error have one": not row.counts_wrong_classes,
        "trained features have no learning curve": row.point.train_features,
        "it needs two trials, and a learning curve of two sizes": min(len(sizes), len(errors)) < 2
        or math.isnan(start.se),
        "its learning curve does not yet fall": not is_useful or math.isnan(exponent_of(row)),
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


def _worth(row: Row, plain: Row) -> float:
    """Return the factor on the plain model's samples that lowers its squared error as much as the row's method does."""
    errors, plain_errors = (_curve_ends(each, "samples")[1] for each in (row, plain))
    if not (errors.size and plain_errors.size) or _is_series(row) or not gain_over(row, plain).mean > 0:
        return math.nan
    share = errors[:, -1].mean() / plain_errors[:, -1].mean()
    return _factor_for(exponent_of(plain), share) if 0 < share < 1 else math.nan


def _shrinking_gain(row: Row, plain: Row) -> dict[int, float]:
    """Return the row's gain with fewer samples and with all, by their numbers, if the first is clearly the larger."""
    is_squared_error = row.run.data.task == "regression" and row.metric.name == ERROR
    name = "samples" if is_squared_error else f"samples_{row.metric.quantity}"
    (sizes, scores), (_, plain_scores) = _curve_ends(row, name), _curve_ends(plain, name)
    if len(sizes) < 2 or scores.shape != plain_scores.shape:
        return {}
    gains = row.metric.cost(1) * (plain_scores - scores)
    if not _is_clearly_positive(gains[:, 0] - gains[:, -1]):
        return {}
    return {round(sizes[end]): float(gains[:, end].mean()) for end in (0, -1)}


def outlook_of(recommendation: Recommendation) -> Outlook | None:
    """Return what the learning curves say. A run that has none, or only those of an earlier release, gets ``None``."""
    row, plain = recommendation.row, recommendation.plain
    if not (recommendation.is_advice and row.run.config.diagnostics.learning_curves) or row.run.outdated_by:
        return None
    starts = {} if plain is None else {plain: recommendation.expected_of_plain}
    starts[row] = recommendation.expected_score
    if row.point.condition.changes_training or not row.run.data.model_rows:  # then these are not the user's samples
        starts = {}
    is_useful = recommendation.reason is not Reason.NO_USEFUL_MODEL
    reasons = {each: _why_no_forecast(each, start, is_useful) for each, start in starts.items()}
    forecasts = {each: _forecasts(each, start) for each, start in starts.items() if not reasons[each]}
    if plain is None or recommendation.reason is not Reason.BEATS_PLAIN:
        return Outlook(recommendation, forecasts, reasons.get(row, ""), math.nan, {})
    return Outlook(recommendation, forecasts, reasons.get(row, ""), _worth(row, plain), _shrinking_gain(row, plain))
