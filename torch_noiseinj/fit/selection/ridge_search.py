"""The best ridge for one augmentation, by its held-out predictions."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.selection.calibration import Calibration
from torch_noiseinj.fit.selection.leave_one_out import Predictor

_STEP = math.sqrt(10)  # the factor between the ridges that are tried beyond the list
_LOWEST, _HIGHEST = 1e-10, 1e8  # the bounds of that search, as multiples of the features' variance
_LEAST_GAIN = 1e-4  # a smaller relative improvement is a plateau, and ends that search
_TIE = 1e-9  # scores within this relative distance count as equal


class Scored(NamedTuple):
    """How one candidate did on the held-out samples.

    ``scores``, ``costs`` and ``mean_losses`` have the value on all those samples, and then without each block.
    """

    ridge: float
    scores: Array  # by the metric
    costs: Array  # by which candidates are chosen; lower is better, and NaN is undefined
    losses: Array  # of each output, on all samples
    mean_losses: Array  # over the outputs
    calibration: Calibration | None

    @property
    def score(self) -> float:
        return float(self.scores[0])

    @property
    def cost(self) -> float:
        """The cost on all samples. It is infinite where the metric is undefined."""
        return math.inf if math.isnan(self.costs[0]) else float(self.costs[0])


Outcome = Scored | NumericalError | None  # of one ridge: its score, why it has none, or that it was not tried
Judge = Callable[[Sequence[float], Tensor], list[Scored]]  # scores each of some ridges by its held-out predictions


def best_rows(costs: Array, losses: Array) -> np.ndarray:
    """Return, for each column, the row with the lowest cost. A tie goes to the row with the lowest loss."""
    costs = np.where(np.isnan(costs), np.inf, costs)
    tied = costs <= costs.min(0) + _TIE * abs(costs.min(0))
    return np.where(tied, losses, np.inf).argmin(0)


def best_of(candidates: Sequence[Scored]) -> int:
    """Return the position of the candidate with the lowest cost. A tie goes to the one with the lowest mean loss."""
    costs, losses = np.array([(candidate.cost, candidate.losses.mean()) for candidate in candidates]).T
    return int(best_rows(costs, losses))


def scored_ridges(predict: Predictor, judge: Judge, ridges: Sequence[float]) -> list[Scored | NumericalError]:
    """Return each ridge's held-out score, or the ``NumericalError`` that says why it has none.

    The ridges are tried together, and one at a time only if that fails.
    """
    try:
        return [*judge(ridges, predict(ridges))]
    except NumericalError as error:
        if len(ridges) == 1:
            return [error]
    return [scored_ridges(predict, judge, [ridge])[0] for ridge in ridges]


def has_passed_the_best(outcomes: Sequence[Outcome], patience: int) -> bool:
    """Whether the best candidate came before the last ``patience`` ones, over which the loss has risen at each step.

    For a calibrated classifier that is the smooth score, since its own loss depends mostly on the ridge.
    """
    scored = [outcome for outcome in outcomes if isinstance(outcome, Scored)]
    if len(scored) <= patience:
        return False
    losses = [each.cost if each.calibration else each.losses.mean() for each in scored[-patience - 1 :]]
    return best_of(scored) < len(scored) - patience and bool((np.diff(losses) > 0).all())


def ridges_around_the_best(
    predict: Predictor, judge: Judge, ridges: Sequence[float], expected: float | None, patience: int
) -> list[Outcome]:
    """Try only as many of the ``ridges`` as it takes to find the best, where each of them costs a fit of its own.

    The search starts a little above the ``expected`` best ridge, or else at the largest. It goes down, and then up,
    until ``patience`` ridges in a row were worse than the best, with a rising loss.
    """
    outcomes: dict[float, Outcome] = {}

    def walk(ordered: list[float], start: int) -> None:
        """Score the ``ordered`` ridges from the position ``start`` on, until the best one lies clearly behind."""
        for ridge in ordered[start:]:
            if has_passed_the_best([outcomes.get(tried) for tried in ordered], patience):
                return
            (outcomes[ridge],) = scored_ridges(predict, judge, [ridge])

    above_expected = 0 if expected is None else sum(ridge > expected for ridge in ridges)
    skipped = max(0, above_expected - patience)  # of the largest ridges, which are tried last
    walk(sorted(ridges, reverse=True), start=skipped)
    walk(sorted(ridges), start=len(ridges) - skipped)
    return [outcomes.get(ridge) for ridge in ridges]


def _improves(new: Scored, old: Scored) -> bool:
    """Whether ``new`` beats ``old``, by more than a negligible fraction of its cost or, if uncalibrated, its loss."""
    lower_cost = new.cost < old.cost - _LEAST_GAIN * abs(old.cost)
    lower_loss = new.calibration is None and new.losses.mean() < (1 - _LEAST_GAIN) * old.losses.mean()
    return best_of([old, new]) == 1 and (lower_cost or lower_loss)


def beyond_the_ends(predict: Predictor, judge: Judge, scored: Sequence[Scored], variance: float) -> list[Scored]:
    """If the best of the ``scored`` ridges is the largest or the smallest, go on that way while the score improves.

    Return the further ridges that improved it. The search is bounded by the features' ``variance``.
    """
    best = scored[best_of(scored)]
    ridges, improvements = [candidate.ridge for candidate in scored], []
    for end, factor in ((max(ridges), _STEP), (min(ridges), 1 / _STEP)):
        if best.ridge != end:
            continue
        ridge = end * factor
        while _LOWEST <= ridge / variance <= _HIGHEST:
            (further,) = scored_ridges(predict, judge, [float(f"{ridge:.12g}")])
            if isinstance(further, NumericalError) or not _improves(further, best):
                break
            improvements.append(further)
            best, ridge = further, ridge * factor
    return improvements
