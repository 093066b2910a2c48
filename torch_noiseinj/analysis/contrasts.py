"""Paired comparisons: how much better one model is than another, in the same trials.

A ``Contrast`` of two rows gives every kind of gain. All else only chooses which rows to contrast: each with its
baseline row, each method with each other one, or noise with each kind of dropout.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from torch_noiseinj._util.checks import Array
from torch_noiseinj.analysis.estimates import Estimate, jackknife_variance, mean_without_rounding
from torch_noiseinj.analysis.layout import STRENGTH_FIELDS, Term, distinguishing_terms
from torch_noiseinj.analysis.measurements import TrialScores, estimated
from torch_noiseinj.analysis.rows import Row, best_setting, by_facet, by_method, by_problem, by_treatment, closest_rows
from torch_noiseinj.store.records import Candidate

_TAIL = 0.025  # the chance that a 95% interval misses on one side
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


def _with_interval(row: Row, difference: Estimate, count: int, comparisons: int) -> Gain:
    """Turn an estimate of the row's score minus a rival's into the row's gain, with Student's 95% interval.

    The ``difference`` was estimated from ``count`` values. The interval widens with the number of ``comparisons``, so
    that all of them together miss 5% of the time (Bonferroni's correction).
    """
    # ``cost`` sets the sign so that lower is better, and a gain is the opposite. Unlike -x, 0.0 - x never gives -0.0.
    mean = 0.0 - row.metric.cost(difference.mean)
    if difference.se <= _NO_SPREAD * abs(mean):
        half_width = _half_width_without_spread(row, mean)
    else:
        # stdtrit(degrees of freedom, p) is the quantile of Student's t distribution.
        half_width = float(stdtrit(count - 1, 1 - _TAIL / comparisons)) * difference.se
    return Gain(mean, mean - half_width, mean + half_width)


def _half_width_without_spread(row: Row, mean_gain: float) -> float:
    """Return half the width of the 95% interval for a gain that was the same in every trial; NaN for regression.

    The gain of one classifier over another is uncertain even then. The two differ on about |mean_gain| · samples of the
    independent test samples, and that count has a Poisson distribution. So the half width is
    1.96 · √(|mean_gain| / samples). It is at least 3 / samples, since a count of 0 is compatible with an expected 3.
    """
    data = row.run.data
    if data.task != "classification":
        return math.nan
    samples = max(data.test_rows / data.rows_per_unit, _RULE_OF_THREE)  # a group of samples counts as one
    return max(_NORMAL_QUANTILE * math.sqrt(abs(mean_gain) / samples), _RULE_OF_THREE / samples)


def _test_gain(row: Row, difference: Estimate, trials: int, comparisons: int = 1) -> Gain:
    """Return the row's gain on the test part, given the estimate of its score minus a rival's from so many trials."""
    # With a fixed test part, the standard error also rests on its jackknife blocks, which may be fewer than the trials.
    count = min(trials, row.run.data.test_blocks or trials)
    return _with_interval(row, difference, count, comparisons)


def _gain_from_estimates(row: Row, estimates: TrialScores, rival_estimates: TrialScores, comparisons: int = 1) -> Gain:
    """Return a gain by cross-validation, given the cross-validated estimates of the row and its rival in each trial.

    The trials share the fraction ``shared`` of their training samples, so the spread between trials says little.
    Instead, each trial's jackknife over blocks of its samples gives the variance ``within_trial``. Only the part of
    that variance that comes from unshared samples shrinks with more trials:

        se² = shared · within_trial + max((1 - shared) · within_trial, between_trials) / trials

    If no trial has a jackknife, the gain has no interval.
    """
    values, rival_values = estimates.paired_with(rival_estimates)
    all_differences = values - rival_values  # (trials, 1 + blocks), with NaN for a block that a trial lacks
    differences, without_blocks = all_differences[:, 0], all_differences[:, 1:]
    mean = mean_without_rounding(differences)
    block_counts = np.count_nonzero(~np.isnan(without_blocks), axis=1)
    has_jackknife = block_counts > 0
    if not has_jackknife.any():
        return Gain(0.0 - row.metric.cost(mean))  # with the sign for which higher is better, and never -0.0
    shared = row.sharing.training_share
    within_trial = np.mean([jackknife_variance(trial) for trial in without_blocks[has_jackknife]])
    between_trials = differences.var(ddof=1) if len(differences) > 1 else 0
    unshared_variance = max((1 - shared) * within_trial, between_trials)
    se = math.sqrt(shared * within_trial + unshared_variance / len(differences))
    fewest_blocks = int(block_counts[has_jackknife].min())
    return _with_interval(row, Estimate(mean, se), count=fewest_blocks, comparisons=comparisons)


def _candidate_estimates(candidates: dict[int, Candidate], columns: int) -> TrialScores:
    """Return one candidate strength's cross-validated estimates as an array of shape (trials, ``columns``).

    ``candidates`` has what each trial found for that strength. A trial's line holds the estimate, then its jackknife
    values, and then NaN.
    """
    values = np.full((len(candidates), columns), math.nan)
    for line, candidate in zip(values, candidates.values(), strict=True):
        line[: 1 + len(candidate.estimate_blocks)] = candidate.estimate, *candidate.estimate_blocks
    return TrialScores(list(candidates), values)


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
        return _test_gain(row, difference, trials, comparisons)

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

    def validated_gain(self, comparisons: int = 1) -> Gain:
        """Return the gain by cross-validation, in which the test rows play no part."""
        quantity = estimated(self.row.metric.quantity)
        return _gain_from_estimates(self.row, self.row.scores(quantity), self.rival.scores(quantity), comparisons)

    def candidate_gains(self) -> dict[float, Gain]:
        """Return the cross-validated gain over the rival at each strength that the row's tuning tried in all trials.

        A strength that only some trials tried would look too good, so it is left out.
        """
        row, rival = self
        trials = [trial for trial in self.shared_trials if rival.trials[trial].estimate is not None]
        tried: dict[float, dict[int, Candidate]] = {}  # by strength, and then by trial
        for trial in trials:
            for candidate in row.trials[trial].candidates:
                tried.setdefault(candidate.level, {})[trial] = candidate
        always_tried = [level for level in tried if len(tried[level]) == len(trials)]
        rival_estimates = rival.scores(estimated(row.metric.quantity))
        gains = {}
        for level in sorted(always_tried):
            if level == 0 and row.point.plain_at_zero and rival.is_plain:  # both sides are plain ridge
                gains[level] = NO_GAIN
            else:
                estimates = _candidate_estimates(tried[level], columns=rival_estimates.values.shape[1])
                gains[level] = _gain_from_estimates(row, estimates, rival_estimates)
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
    return _test_gain(row, row.averaged(values - rival_values), len(values))


def change_of_gain(before: Contrast, after: Contrast) -> Gain:
    """Return the gain of one contrast minus that of another, paired in the trials that all four rows have."""
    trials = sorted(set(before.shared_trials) & set(after.shared_trials))

    def differences(contrast: Contrast) -> Array:
        values, rival_values = (row.scores(row.metric.quantity).in_trials(trials) for row in contrast)
        return values - rival_values

    return _test_gain(after.row, after.row.averaged(differences(after) - differences(before)), len(trials))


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


def noise_against_dropout(rows: list[Row]) -> list[Duel]:
    """Compare noise with each kind of dropout in each facet. A method's name tells which it is, even a user's own."""
    names = {method: method.lower() for method in by_method(rows)}
    noises = [method for method, name in names.items() if "noise" in name and "dropout" not in name]
    dropouts = [method for method, name in names.items() if "dropout" in name and "noise" not in name]
    if not noises:
        return []
    noise = "noise" if "noise" in noises else noises[0]
    return [duel for facet in by_facet(rows) for dropout in dropouts for duel in _duels_in_facet(facet, noise, dropout)]
