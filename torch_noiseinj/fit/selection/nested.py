"""An estimate of a tuned model's score that allows for the tuning.

The best of many cross-validated scores is too good, because some candidate is lucky on these very samples. A method
with more candidates gains more from that luck, so it would seem to beat plain ridge even on random labels.

The cure needs no further fit. For each block of the samples, the candidate is chosen on the other blocks, and scored on
this one (compare Tsamardinos, Greasidou and Borboudakis, 2018).
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.streams import Stream, numpy_stream
from torch_noiseinj.fit.selection.ridge_search import Scored, best_rows
from torch_noiseinj.samples.partitions import allowing_for_choice, with_corrections

_RESAMPLES = 1000


class Nested(NamedTuple):
    """What to expect of the chosen candidate. Each array has the value on all samples, then without each block."""

    scores: Array  # by the metric
    costs: Array  # by which it was chosen


@functools.cache
def _resamples(blocks: int) -> Array:
    """Return how often each of the blocks occurs in each bootstrap sample of them, as (blocks, bootstrap samples)."""
    return numpy_stream(0, Stream.BLOCKS).multinomial(blocks, np.full(blocks, 1 / blocks), _RESAMPLES).T.astype(float)


@np.errstate(invalid="ignore")
def _bootstrapped_costs(costs: Array, best: int, kept_shares: Array) -> Array:
    """Return the costs of the ``best`` candidate, with each block scored by what is chosen on resamples without it.

    Methods are compared by these. If two candidates nearly tie, leaving out just one block flips the choice against
    nearly every block. That raises the estimate a lot in a few data sets, and its jackknife does not show it. A rival
    then seemed clearly better in a fifth of the data sets in which it was not.
    """
    contributions = costs[:, :1] - kept_shares * costs[:, 1:]  # of each block, to each candidate's cost
    counts = _resamples(len(kept_shares))
    chosen = np.nan_to_num(contributions @ counts, nan=np.inf).argmin(0)  # in each resample
    is_left_out = counts == 0
    corrections = ((contributions[chosen] - contributions[best]).T * is_left_out).sum(1) / is_left_out.sum(1)
    return with_corrections(costs[best], corrections, kept_shares)


def nested(candidates: Sequence[Scored], kept_shares: Array) -> Nested:
    """Estimate the score and the cost on new samples of whichever of the ``candidates`` cross-validation chooses.

    The lowest cost wins, and a tie goes to the lowest loss. With one candidate, the result has that candidate's values.
    """
    scores, costs = np.array([each.scores for each in candidates]), np.array([each.costs for each in candidates])
    choices = best_rows(costs, np.array([each.mean_losses for each in candidates]))
    chosen_costs = _bootstrapped_costs(costs, choices[0], kept_shares) if len(kept_shares) else costs[choices[0]]
    return Nested(allowing_for_choice(scores, choices, kept_shares), chosen_costs)
