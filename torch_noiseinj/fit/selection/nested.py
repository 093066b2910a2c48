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
from torch_noiseinj.fit.selection.ridge_search import Scored, best_of, best_rows


class NestedScore(NamedTuple):
    """A cross-validated score that allows for the luck of choosing the best candidate."""

    score: float
    without_blocks: list[float]  # the same without each block of the samples, for a jackknife


@np.errstate(invalid="ignore")  # Scores that overflowed give NaN, which the caller refuses with their cause.
def nested_score(candidates: Sequence[Scored], kept_shares: Array) -> NestedScore:
    """Estimate the score on new samples of whichever of the ``candidates`` cross-validation chooses.

    Each block of samples is scored by the candidate that is best on the other blocks. With one candidate, the result is
    that candidate's score. ``kept_shares`` has, for each block, the share of the samples' weight that lies outside it.
    """
    best = best_of(candidates)
    scores = np.array([candidate.score for candidate in candidates])
    without_blocks = np.array([candidate.scores_without_blocks for candidate in candidates])
    costs = np.array([candidate.cost_sign * candidate.scores_without_blocks for candidate in candidates])
    losses = np.array([candidate.losses_without_blocks for candidate in candidates])
    best_without_block = best_rows(costs, losses)  # the candidate that is chosen, for each block that is left out
    # What each block adds to each candidate's score. That is exact for a mean over the samples, and holds to first
    # order for other metrics, such as the AUC.
    contributions = scores[:, None] - kept_shares * without_blocks
    # Each block's contribution is taken from the candidate that was chosen without it, and not from the overall best.
    blocks = np.arange(len(kept_shares))
    corrections = contributions[best_without_block, blocks] - contributions[best]
    # The score without a block gets the corrections of all other blocks.
    other_corrections = (corrections.sum() - corrections) / kept_shares
    return NestedScore(float(scores[best] + corrections.sum()), (without_blocks[best] + other_corrections).tolist())
