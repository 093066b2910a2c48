"""Paired comparisons: how much better one model is than another, in the same trials.

A ``Contrast`` of two rows gives every kind of gain. All else only chooses which rows to contrast: each with its
baseline row, each method with each other one, or noise with each kind of dropout.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from torch_noiseinj._util.checks import Array
from torch_noiseinj.analysis.estimates import Difference, jackknife_variance, mean_without_rounding, paired_difference
from torch_noiseinj.analysis.layout import STRENGTH_FIELDS, Term, distinguishing_terms
from torch_noiseinj.analysis.measurements import TrialScores, estimated, lines_of
from torch_noiseinj.analysis.rows import Row, best_setting, by_facet, by_method, by_problem, by_treatment, closest_rows

_TAIL = 0.025  # the chance that a 95% interval misses on one side
_LIKELY_TAIL = 0.2  # the chance that a method which is called likely to be better is not
_NORMAL_QUANTILE = 1.96  # at 1 - _TAIL
_RULE_OF_THREE = 3  # an event that was never seen may, with 95% confidence, be expected up to this many times
_NO_SPREAD = 1e-9  # a standard error below this share of the mean is only a rounding error

# Two methods with long lists of strengths would give more pairs than anyone reads. Beyond this many combinations, each
# strength meets only the other method's best one.
MOST_COMBINATIONS = 100


class Gain(NamedTuple):
    """By how much one model beats another, with the ends of the paired 95% interval. Above 0 is always better."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def is_clear_win(self) -> bool:
        return self.low > 0

    @property
    def is_clear_loss(self) -> bool:
        return self.high < 0


NO_GAIN = Gain(0.0, 0.0, 0.0)  # of a model over itself


def count_clear(gains: list[Gain]) -> tuple[int, int]:
    """Return how many of the gains are clear wins, and how many are clear losses."""
    return len([gain for gain in gains if gain.is_clear_win]), len([gain for gain in gains if gain.is_clear_loss])


def _with_interval(row: Row, difference: Difference, comparisons: int, samples: float) -> Gain:
    """Turn an estimate of the row's cost minus a rival's on so many ``samples`` into the row's gain.

    Student's 95% interval widens with the number of ``comparisons``, so that all of them together miss 5% of the time
    (Bonferroni's correction).
    """
    mean = 0.0 - difference.mean  # unlike -x, this never gives -0.0
    if difference.se <= _NO_SPREAD * abs(mean):
        half_width = _half_width_without_spread(row, mean, samples)
    else:
        # stdtrit(degrees of freedom, p) is the quantile of Student's t distribution.
        half_width = float(stdtrit(difference.degrees, 1 - _TAIL / comparisons)) * difference.se
    return Gain(mean, mean - half_width, mean + half_width)


def _half_width_without_spread(row: Row, mean_gain: float, samples: float) -> float:
    """Return half the width of the 95% interval for a gain that was the same in every trial; NaN for regression.

    The gain of one classifier over another is uncertain even then. The two differ on about |mean_gain| · samples of the
    independent samples, and that count has a Poisson distribution. So the half width is
    1.96 · √(|mean_gain| / samples). It is at least 3 / samples, since a count of 0 is compatible with an expected 3.
    """
    data = row.run.data
    if data.task != "classification":
        return math.nan
    samples = max(samples / data.rows_per_unit, _RULE_OF_THREE)  # a group of samples counts as one
    return max(_NORMAL_QUANTILE * math.sqrt(abs(mean_gain) / samples), _RULE_OF_THREE / samples)


def _test_gain(row: Row, difference: Difference, comparisons: int = 1) -> Gain:
    """Return the row's gain on the test part, given the estimate of its score minus a rival's."""
    # With a fixed test part, the standard error also rests on its jackknife blocks, which may be fewer than the trials.
    degrees = min(difference.degrees, (row.run.data.test_blocks or math.inf) - 1)
    in_costs = Difference(row.metric.cost(difference.mean), difference.se, degrees)
    return _with_interval(row, in_costs, comparisons, row.run.data.test_rows)


def _validated_difference(row: Row, costs: TrialScores, rival_costs: TrialScores) -> Difference:
    """Return the row's cross-validated cost minus a rival's, given both in each trial.

    The trials share the fraction ``shared`` of their held-out samples, so the spread between trials says little.
    Instead, each trial's jackknife over blocks of its samples gives the variance ``within_trial``. Only the part of
    that variance that comes from unshared samples shrinks with more trials:

        se² = shared · within_trial + max((1 - shared) · within_trial, between_trials) / trials

    If no trial has a jackknife, there is no standard error.
    """
    values, rival_values = costs.paired_with(rival_costs)
    all_differences = values - rival_values  # (trials, 1 + blocks), with NaN for a block that a trial lacks
    differences, without_blocks = all_differences[:, 0], all_differences[:, 1:]
    mean = mean_without_rounding(differences)
    block_counts = np.count_nonzero(~np.isnan(without_blocks), axis=1)
    has_jackknife = block_counts > 0
    if not has_jackknife.any():
        return Difference(mean, math.nan, math.nan)
    shared = row.sharing.training_share * row.validated_share
    within_trial = np.mean([jackknife_variance(trial) for trial in without_blocks[has_jackknife]])
    between_trials = differences.var(ddof=1) if len(differences) > 1 else 0
    unshared_variance = max((1 - shared) * within_trial, between_trials)
    se = math.sqrt(shared * within_trial + unshared_variance / len(differences))
    return Difference(mean, se, degrees=int(block_counts[has_jackknife].min()) - 1)


def estimated_costs(row: Row, estimates: TrialScores | None = None) -> TrialScores:
    """Return cross-validated ``estimates`` of the run's metric, by default the row's own, so that lower is better."""
    trials, values = estimates or row.scores(estimated(row.metric.quantity))
    return TrialScores(trials, row.metric.cost(1) * values)


def _validated_gain(row: Row, costs: TrialScores, rival: Row) -> Gain:
    """Return the gain in the run's metric that cross-validated ``costs`` of the row have over a rival's."""
    return _with_interval(row, _validated_difference(row, costs, estimated_costs(rival)), 1, row.point.samples)


class Lead(NamedTuple):
    """How sure cross-validation is that one model has a lower cost than another."""

    gain: Gain = Gain()
    likely_gain: float = math.nan  # which the true gain exceeds with a probability of about 80%

    @property
    def evidence(self) -> Literal["clear", "likely", "none"]:
        if self.gain.is_clear_win:
            return "clear"
        return "likely" if self.likely_gain > 0 else "none"


def lead_of(row: Row, costs: TrialScores, rival_costs: TrialScores, comparisons: int = 1) -> Lead:
    """Return the lead of a row with these cross-validated ``costs``. Its bounds widen with the ``comparisons``."""
    difference = _validated_difference(row, costs, rival_costs)
    gain = _with_interval(row, difference, comparisons, row.point.samples)
    return Lead(gain, gain.mean - float(stdtrit(difference.degrees, 1 - _LIKELY_TAIL / comparisons)) * difference.se)


class Contrast(NamedTuple):
    """One row against a rival that had the same samples. Its gains are the row's, by the run's metric."""

    row: Row
    rival: Row

    @property
    def shared_trials(self) -> list[int]:
        return sorted(self.row.trials.keys() & self.rival.trials.keys())

    def gain(self, comparisons: int = 1) -> Gain:
        """Return the gain on the test part, or ``NO_GAIN`` if both rows are the same model.

        The interval widens if this is one of several ``comparisons``, of which any could have been picked.
        """
        row, rival, trials = self.row, self.rival, len(self.shared_trials)
        difference = row.minus(rival, row.metric.quantity)
        # Column 0 of the differences is that of the scores themselves, in each trial.
        always_ties = difference.mean == 0 and not row.differences(rival, row.metric.quantity)[:, 0].any()
        if always_ties and trials > 1 and row.is_same_model(rival):
            return NO_GAIN
        return _test_gain(row, difference, comparisons)

    def predicted_gain(self) -> float:
        """Return the gain that the theory predicts at the rows' own size, or NaN."""
        metric = self.row.metric
        return metric.cost(self.rival.predicted(metric.quantity) - self.row.predicted(metric.quantity))

    def limit_gain(self) -> float:
        """Return the gain that the theory predicts for an infinite size, or NaN."""
        metric = self.row.metric
        return metric.cost(self.rival.limit(metric.quantity) - self.row.limit(metric.quantity))

    def mean_scores(self) -> tuple[float, float]:
        """Return the mean test scores of the row and of the rival, over the trials that both have."""
        quantity = self.row.metric.quantity
        values, rival_values = self.row.scores(quantity).paired_with(self.rival.scores(quantity))
        return mean_without_rounding(values[:, 0]), mean_without_rounding(rival_values[:, 0])

    def validated_gain(self) -> Gain:
        """Return the gain by cross-validation, in which the test rows play no part."""
        return _validated_gain(self.row, estimated_costs(self.row), self.rival)

    def candidate_gains(self) -> dict[float, Gain]:
        """Return the cross-validated gain over the rival at each strength that the row's tuning tried in all trials.

        A strength that only some trials tried would look too good, so it is left out.
        """
        row, rival = self
        trials = [trial for trial in self.shared_trials if rival.trials[trial].estimate is not None]
        tried: dict[float, dict[int, list[float]]] = {}  # the estimates, by strength and then by trial
        for trial in trials:
            for candidate in row.trials[trial].candidates:
                tried.setdefault(candidate.level, {})[trial] = [candidate.estimate, *candidate.estimate_blocks]
        always_tried = [level for level in tried if len(tried[level]) == len(trials)]
        gains = {}
        for level in sorted(always_tried):
            if level == 0 and row.point.plain_at_zero and rival.is_plain:  # both sides are plain ridge
                gains[level] = NO_GAIN
            else:
                gains[level] = _validated_gain(row, estimated_costs(row, lines_of(tried[level])), rival)
        return gains


def baseline_contrasts(rows: Iterable[Row]) -> list[Contrast]:
    """Contrast each row with its baseline row, which is usually plain ridge. Rows without one are left out."""
    return [Contrast(row, row.baseline) for row in rows if row.baseline is not None]


def gain_over(row: Row, rival: Row | None) -> Gain:
    """Return the row's gain on the test part over a rival. It is NaN without one, and over the row itself."""
    return Gain() if rival is None or rival is row else Contrast(row, rival).gain()


def gain_over_scores(row: Row, rival_scores: TrialScores) -> Gain:
    """Return the row's gain over a model that is no row of the run, given that model's test scores."""
    values, rival_values = row.scores(row.metric.quantity).paired_with(rival_scores)
    return _test_gain(row, paired_difference(values - rival_values, row.sharing))


def change_of_gain(before: Contrast, after: Contrast) -> Gain:
    """Return the gain of one contrast minus that of another, paired in the trials that all four rows have."""
    trials = sorted(set(before.shared_trials) & set(after.shared_trials))

    def differences(contrast: Contrast) -> Array:
        values, rival_values = (row.scores(row.metric.quantity).in_trials(trials) for row in contrast)
        return values - rival_values

    return _test_gain(after.row, paired_difference(differences(after) - differences(before), after.row.sharing))


class Duel(NamedTuple):
    """Noise against one kind of dropout in one comparison, each at the best of its strengths."""

    contrast: Contrast  # of noise with the dropout
    terms: tuple[Term, ...]  # what sets it apart from the facet's other duels with this kind of dropout
    is_best_of_several: bool  # whether either side had a list of strengths


def _matches(rows: list[Row], rivals: list[Row]) -> list[tuple[list[Row], list[Row]]]:
    """Pair the rows of two methods on one problem, so that ridge, formulation and copies agree as far as they can.

    Each method's rows are first grouped so that those in a group differ only in their strengths. Every group is then
    paired with the other method's closest groups. Return those pairs of groups.
    """
    groups = {group[0]: group for group in by_treatment(rows)}  # the first row of each group stands for it
    rival_groups = {group[0]: group for group in by_treatment(rivals)}
    matches = [(row, rival) for row, closest in closest_rows(groups, rival_groups).items() for rival in closest]
    matched = {rival for _, rival in matches}
    unmatched = [rival for rival in rival_groups if rival not in matched]
    # A group of the rival that is nobody's closest gets its own closest partners, so that every row is compared.
    matches += [(row, rival) for rival, closest in closest_rows(unmatched, groups).items() for row in closest]
    return [(groups[row], rival_groups[rival]) for row, rival in matches]


def _combinations(rows: list[Row], rivals: list[Row]) -> list[tuple[Row, Row]]:
    """Combine each strength with each of the rival's or, if those are too many, with the rival's best."""
    if len(rows) * len(rivals) <= MOST_COMBINATIONS:
        return list(itertools.product(rows, rivals))
    best, best_rival = best_setting(rows), best_setting(rivals)
    return [(row, best_rival) for row in rows] + [(best, rival) for rival in rivals if rival is not best_rival]


def all_pairs(rows: list[Row]) -> list[Contrast]:
    """Contrast every two methods on each problem. Each contrast is followed by the same one from the rival's side."""
    contrasts = []
    for problem in by_problem(rows):
        for earlier, later in itertools.combinations(by_method(problem).values(), 2):
            for strengths, rival_strengths in _matches(later, earlier):
                for row, rival in _combinations(strengths, rival_strengths):
                    contrasts += [Contrast(row, rival), Contrast(rival, row)]
    return contrasts


def _duels_in_facet(rows: list[Row], noise: str, dropout: str) -> list[Duel]:
    """Compare the methods named ``noise`` and ``dropout`` on each problem of one facet, each at its best strength.

    Return a duel for each such comparison. Its terms name the keys in which it differs from the facet's other duels.
    """
    matches = []  # pairs of the noise's rows and the dropout's rows, each with all its strengths
    for methods in map(by_method, by_problem(rows)):
        if noise in methods and dropout in methods:
            matches += _matches(methods[noise], methods[dropout])
    contrasts = [Contrast(best_setting(noises), best_setting(dropouts)) for noises, dropouts in matches]
    points = [contrast.row.point for contrast in contrasts]
    axes = [axis for axis in (*rows[0].facet.varying, "formulation") if axis not in STRENGTH_FIELDS]
    duels = []
    for contrast, (noises, dropouts) in zip(contrasts, matches, strict=True):
        terms = distinguishing_terms(contrast.row.point, points, axes)
        duels.append(Duel(contrast, terms, is_best_of_several=len(noises) > 1 or len(dropouts) > 1))
    return duels


def noise_and_dropouts(rows: list[Row]) -> list[tuple[str, str]]:
    """Pair ``noise``, or else the rows' first kind of noise, with each kind of dropout.

    A method's name tells which it is, even a user's own.
    """
    names = {method: method.lower() for method in by_method(rows)}
    noises = [method for method, name in names.items() if "noise" in name and "dropout" not in name]
    dropouts = [method for method, name in names.items() if "dropout" in name and "noise" not in name]
    return [("noise" if "noise" in noises else noises[0], dropout) for dropout in dropouts if noises]


def noise_against_dropout(rows: list[Row]) -> list[Duel]:
    """Compare noise with each kind of dropout in each facet."""
    pairs = noise_and_dropouts(rows)
    return [duel for facet in by_facet(rows) for pair in pairs for duel in _duels_in_facet(facet, *pair)]
