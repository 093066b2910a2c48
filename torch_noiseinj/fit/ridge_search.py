"""The best ridge for one augmentation, by its held-out predictions."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.leave_one_out import Predictor

_STEP = math.sqrt(10)  # between the ridges beyond the list
_LOWEST, _HIGHEST = 1e-10, 1e8  # times the variance of the features
_LEAST_GAIN = 1e-4  # relative; less is a plateau


class Scored(NamedTuple):
    """How one candidate did on the held-out samples."""

    ridge: float
    score: float
    cost_sign: int  # -1 if a higher score is better, and else 1
    losses: Array  # of each output
    scores_without_blocks: Array  # the score without each block of the samples
    losses_without_blocks: Array  # the mean loss without each block

    @property
    def cost(self) -> float:
        """Lower is better. It is infinite where the metric is undefined."""
        return math.inf if math.isnan(self.score) else self.cost_sign * self.score


Judge = Callable[[Sequence[float], Tensor], list[Scored]]  # of ridges, by their predictions


def best_rows(costs: Array, losses: Array) -> np.ndarray:
    """For each column, the row with the lowest cost; among equals, the one with the lowest loss."""
    costs = np.where(np.isnan(costs), np.inf, costs)
    tied = costs <= costs.min(0) + 1e-9 * abs(costs.min(0))
    return np.where(tied, losses, np.inf).argmin(0)


def best_of(candidates: Sequence[Scored]) -> int:
    costs, losses = np.array([(each.cost, each.losses.mean()) for each in candidates]).T
    return int(best_rows(costs, losses))


def scored_ridges(predict: Predictor, judge: Judge, ridges: Sequence[float]) -> list[Scored | NumericalError]:
    """For each ridge its score, or why it has none."""
    try:
        return [*judge(ridges, predict(ridges))]
    except NumericalError as error:
        if len(ridges) == 1:
            return [error]
    return [scored_ridges(predict, judge, [ridge])[0] for ridge in ridges]


def _improves(new: Scored, old: Scored) -> bool:
    lower_cost = new.cost < old.cost - _LEAST_GAIN * abs(old.cost)
    lower_loss = new.losses.mean() < (1 - _LEAST_GAIN) * old.losses.mean()
    return best_of([old, new]) == 1 and (lower_cost or lower_loss)


def beyond_the_ends(predict: Predictor, judge: Judge, scored: Sequence[Scored], unit: float) -> list[Scored]:
    """If the best of the ``scored`` ridges is the largest or the smallest, go on that way for as long as it pays.

    Return the further ridges that paid.
    """
    best, ridges, improvements = scored[best_of(scored)], [each.ridge for each in scored], []
    for end, factor in ((max(ridges), _STEP), (min(ridges), 1 / _STEP)):
        ridge = best.ridge if best.ridge == end else math.nan
        while _LOWEST <= (ridge := ridge * factor) / unit <= _HIGHEST:
            (further,) = scored_ridges(predict, judge, [float(f"{ridge:.12g}")])
            if isinstance(further, NumericalError) or not _improves(further, best):
                break
            improvements.append(best := further)
    return improvements
