"""An estimate of a tuned model's score that allows for the tuning.

The best of many cross-validated scores is too good, because some candidate is lucky on these very samples. A method
with more candidates gains more from that luck, so it would seem to beat plain ridge even on random labels.

The cure needs no further fit. For each block of the samples, the candidate is chosen on the other blocks, and scored on
this one (compare Tsamardinos, Greasidou and Borboudakis, 2018).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj.fit.selection.ridge_search import Scored, best_rows
from torch_noiseinj.samples.partitions import allowing_for_choice


class Nested(NamedTuple):
    """What to expect of the chosen candidate. Each array has the value on all samples, then without each block."""

    scores: Array  # by the metric
    costs: Array  # by which it was chosen


def nested(candidates: Sequence[Scored], kept_shares: Array) -> Nested:
    """Estimate the score and the cost on new samples of whichever of the ``candidates`` cross-validation chooses.

    The lowest cost wins, and a tie goes to the lowest loss. With one candidate, the result has that candidate's values.
    """
    scores, costs = np.array([each.scores for each in candidates]), np.array([each.costs for each in candidates])
    choices = best_rows(costs, np.array([each.mean_losses for each in candidates]))
    return Nested(allowing_for_choice(scores, choices, kept_shares), allowing_for_choice(costs, choices, kept_shares))
