"""Which method wins: the points of each problem in order, and a verdict that claims no more than the trials show."""

import enum
import math
from typing import NamedTuple

from torch_noiseinj.analysis.contrasts import Contrast, Gain, gain_over
from torch_noiseinj.analysis.layout import Facet, Term, term
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, Row, by_method, by_problem, in_chart_order
from torch_noiseinj.config.points import DATA_KEYS
from torch_noiseinj.config.types import TUNED


class Outcome(enum.Enum):
    """What a ranking shows."""

    ONLY_ONE = "only one setting was run"
    ALL_PLAIN = "every method is plain ridge at its best"
    NO_TRIALS = "there is neither a trial nor a prediction to compare"
    THEORY_ALONE = "there is no trial, so the predictions rank"
    SINGLE_TRIAL = "one trial gives no interval"
    WINNER = "the best clearly beats every rival"
    UNCLEAR = "some rivals are not clearly worse than the best"


class Caveat(enum.Enum):
    """Why a ranking may flatter the augmentations: they also act as a ridge, and so beat a ridge that is too small."""

    FIXED_RIDGE = "the ridge was not tuned"
    NO_PLAIN = "plain ridge was not run"


class Verdict(NamedTuple):
    """Who wins a ranking, and how clearly. A method at strength 0 appears here only if plain ridge was not run."""

    outcome: Outcome
    best: Row
    rivals: tuple[Row, ...] = ()  # the runner-up or, if the outcome is unclear, all that are close to the best
    lead: Gain = Gain()  # of the best over the runner-up; by theory alone, it has no interval
    clear_gain_over_plain: Gain | None = None  # if the outcome is unclear, but the best does beat plain ridge


class Ranking(NamedTuple):
    """The points of one problem, which differ only in how they regularise, from the best test score to the worst."""

    rows: list[Row]
    sizes: tuple[Term, ...]  # what sets the problem apart from its facet's others: its sizes, or its label noise
    verdict: Verdict
    caveat: Caveat | None

    @property
    def plain(self) -> Row | None:
        """The best row with the method ``none``."""
        return _first_plain(self.rows)

    @property
    def unhelpful_methods(self) -> set[str]:
        """The methods that had strength 0 at all their points and in all trials."""
        return {method for method, rows in by_method(self.rows).items() if all(row.is_plain for row in rows)}

    def terms_of(self, row: Row) -> list[Term]:
        """Return what sets a row apart from the others of its method, without what the ranking's title says."""
        terms = [own for own in row.series.terms if own.value != TUNED]
        if row.place is not None and row.facet.axis not in PROBLEM_FIELDS:
            terms.append(row.place)
        return [own for own in terms if own not in self.sizes]


def best_first(rows: list[Row]) -> list[Row]:
    """Sort rows by their test scores, with plain ridge first in a tie."""
    return sorted(rows, key=lambda row: (row.cost, row.point.method != "none"))


def _first_plain(rows: list[Row]) -> Row | None:
    return next((row for row in rows if row.point.method == "none"), None)


def close_rivals(best: Row, rivals: list[Row]) -> list[Row]:
    """Return the rivals that the trials cannot tell from the best row. That includes a gain without an interval."""
    return [rival for rival in rivals if not gain_over(best, rival).is_clear_win]


def _without_duplicates_of_plain(ranked: list[Row]) -> list[Row]:
    """Drop the methods at strength 0, which are only plain ridge again. If that was not run, keep the first of them."""
    at_zero = [row for row in ranked if row.is_plain and row.point.method != "none"]
    duplicates = set(at_zero if _first_plain(ranked) else at_zero[1:])
    return [row for row in ranked if row not in duplicates]


def verdict_among(rows: list[Row]) -> Verdict:
    """Decide which of some rows on the same problem wins, and how clearly.

    A winner has to beat every rival, so that claim needs no correction for their number.
    """
    ranked = best_first(rows)
    best, *rivals = _without_duplicates_of_plain(ranked)
    if not rivals:
        return Verdict(Outcome.ONLY_ONE if len(rows) == 1 else Outcome.ALL_PLAIN, best)
    runner_up, last = rivals[0], rivals[-1]
    if not best.trials:
        if math.isnan(best.score) or math.isnan(last.score):
            return Verdict(Outcome.NO_TRIALS, best)
        return Verdict(Outcome.THEORY_ALONE, best, (runner_up,), Gain(runner_up.score - best.score))
    if len(best.trials) == 1:
        return Verdict(Outcome.SINGLE_TRIAL, best)
    lead = gain_over(best, runner_up)
    close = tuple(close_rivals(best, rivals))
    if not close:
        return Verdict(Outcome.WINNER, best, (runner_up,), lead)
    # There is no clear winner, but the best may still clearly beat plain ridge.
    plain = _first_plain(ranked)
    if plain is not None and plain is not best and plain not in close:
        over_plain = Contrast(best, plain).gain(comparisons=len(rivals))  # any of the methods could have been the best
        if over_plain.is_clear_win:
            return Verdict(Outcome.UNCLEAR, best, close, lead, over_plain)
    return Verdict(Outcome.UNCLEAR, best, close, lead)


def caveat_of(rows: list[Row]) -> Caveat | None:
    """Return why a ranking of these rows may flatter the augmentations, or ``None`` if it is fair.

    An augmentation also acts as a ridge. So a fair ranking includes plain ridge, and tunes the ridge.
    """
    if all(row.is_plain for row in rows):
        return None
    has_plain = any(row.is_plain for row in rows)
    is_tuned = any(row.point.ridge_tuned for row in rows)
    has_one_ridge = len({row.point.ridge for row in rows}) == 1
    if not is_tuned and (has_plain or has_one_ridge):
        return Caveat.FIXED_RIDGE
    return None if has_plain else Caveat.NO_PLAIN


def _problem_axes(facet: Facet) -> list[str]:
    """Return the keys that tell the problems of one facet apart in a ranking's title; none if it has only one problem.

    If the size of the problem varies, both ratios n/p and k/n are named, even if one is constant. They are not added if
    ``train_samples`` already gives the size, or if only keys of the data vary, such as the label noise.
    """
    varying = [axis for axis in facet.varying if axis in PROBLEM_FIELDS]
    usual_sizes = ["samples_per_dim", "features_per_sample"]
    names_training_size = not {"train_samples", "shots"}.isdisjoint([*varying, *dict(facet.terms)])
    if names_training_size or set(varying) <= set(DATA_KEYS):
        return varying
    return usual_sizes + [axis for axis in varying if axis not in usual_sizes]


def rank_methods(rows: list[Row]) -> list[Ranking]:
    """Return one ranking for each problem: each combination of model, data, test condition and size."""
    rankings = []
    for rivals in by_problem(in_chart_order(rows)):
        sizes = tuple(term(rivals[0].point, axis) for axis in _problem_axes(rivals[0].facet))
        rankings.append(Ranking(best_first(rivals), sizes, verdict_among(rivals), caveat_of(rivals)))
    return rankings
