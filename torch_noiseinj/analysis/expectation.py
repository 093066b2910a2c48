"""The score to expect of the saved model, which trains on more samples than any fit that was scored."""

import math
import re

import numpy as np

from torch_noiseinj.analysis.estimates import Estimate, jackknife_variance
from torch_noiseinj.analysis.measurements import estimated
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.quantities import without_repeats
from torch_noiseinj.samples.partitions import allowing_for_choice


def _change_up_to_all_rows(row: Row, chosen: Row) -> float:
    """Return how the score of ``chosen``, cross-validated on all rows, changes once no sample is held out.

    A held-out sample is predicted without itself, or without its whole fold. The score is taken to be linear in log k,
    where k is the number of training samples of that sample's class. That matters with few labels, or with folds. The
    slope comes from the trials of ``row``, and is noisy. So it is limited to that of an error which falls as 1/k.
    """
    data = row.run.data
    folds = re.match(r"\d+", next(iter(row.trials.values())).scheme or "")  # as in "5-fold by group"
    in_trial, in_model = (rows / data.rows_per_unit / data.classes for rows in (data.training_rows, data.model_rows))
    held_out_share = 1 / int(folds[0]) if folds else 0
    of_trial, of_all_rows = (count - max(held_out_share * count, 1) for count in (in_trial, in_model))
    if of_trial <= 0:
        return 0.0
    share_of_step = min(math.log(in_model / of_all_rows) / math.log(of_all_rows / of_trial), 1.0)
    most = abs(row.metric.higher_is_better - chosen.cross_validated) * (1 - of_all_rows / in_model)
    return float(np.clip(share_of_step * (chosen.cross_validated - row.cross_validated), -most, most))


def expected_score(row: Row, contenders: list[Row], choices: np.ndarray) -> Estimate:
    """Return the score that the model of the recommended ``row`` should have on new samples.

    ``choices`` has the position among the ``contenders`` of the one that cross-validation chooses: on all samples, and
    then without each block of them. Scoring each block by the choice that was made without it allows for that choice.

    The test score serves instead if the test part is the user's own, since the trials then train on all rows. It also
    serves if there is no cross-validation on all rows, and for a series in time, whose latest rows tell most.
    """
    data, quantity = row.run.data, row.metric.quantity
    tested = row.measured(without_repeats(quantity) if data.repeated_test_rows else quantity)
    chosen = contenders[choices[0]]
    if not chosen.has_all_rows or data.model_rows <= data.training_rows:
        return tested
    scores = np.array([each.scores(estimated(quantity)).values.mean(0) for each in contenders])
    exists = ~np.isnan(scores).any(0)  # a small data set has fewer blocks
    blocks = int(exists.sum()) - 1
    score, *without_blocks = allowing_for_choice(scores[:, exists], choices[exists], np.full(blocks, 1 - 1 / blocks))
    if data.test_blocks:
        return tested._replace(mean=tested.mean + score - chosen.cross_validated)
    change = _change_up_to_all_rows(row, chosen)
    se = math.sqrt(jackknife_variance(np.array(without_blocks)) + change**2)
    if row.counts_wrong_classes:  # then no model is expected to do worse than a guess
        return Estimate(float(np.clip(score + change, 0, 1 - 1 / data.classes)), max(se, 1 / data.model_rows))
    # A correction must not carry an error below 0, or a score such as the AUC above 1.
    lowest, highest = 0 if chosen.cross_validated >= 0 else -math.inf, 1 if chosen.cross_validated <= 1 else math.inf
    bounded = min(score + change, highest) if row.metric.higher_is_better else max(score + change, lowest)
    return Estimate(float(bounded), se)
