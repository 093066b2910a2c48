"""Which method wins: the points of each problem in order, and a verdict that claims no more than the trials show."""

import enum
import math
from collections.abc import Iterable
from typing import NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.gains import Gain, gain
from torch_noiseinj.analysis.layout import Facet, Term, term
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, PlacedRow, Row, placed_rows, problem_of
from torch_noiseinj.config.points import DATA_KEYS
from torch_noiseinj.config.types import TUNED


class Contender(NamedTuple):
    """A row in a ranking."""

    row: Row
    terms: tuple[Term, ...]  # what sets it apart from the other contenders of its method
    stands_in_for_plain: bool = False  # it has strength 0, in a ranking without the method ``none``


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
    """Who wins a ranking, and how clearly."""

    outcome: Outcome
    best: Contender
    rivals: tuple[Contender, ...] = ()  # the runner-up or, if the outcome is unclear, all that are close to the best
    lead: Gain = Gain()  # of the best over the runner-up; by theory alone, it has no interval
    clear_gain_over_plain: Gain | None = None  # if the outcome is unclear, but the best does beat plain ridge


class Ranking(NamedTuple):
    """The points of one problem, which differ only in how they regularise, from the best test score to the worst."""

    facet: Facet
    sizes: tuple[Term, ...]  # what sets the problem apart from the facet's others: its sizes, or its label noise
    contenders: list[Contender]
    plain: Contender | None  # the best contender with the method ``none``
    gains_over_plain: list[Gain]  # of each contender; NaN for ``plain`` itself, and if there is none
    verdict: Verdict
    caveat: Caveat | None

    @property
    def unhelpful_methods(self) -> set[str]:
        """The methods that had strength 0 at all their points and in all trials."""
        rows = [contender.row for contender in self.contenders]
        return {row.point.method for row in rows} - {row.point.method for row in rows if not row.is_plain}


def _without_duplicates_of_plain(ranked: list[Contender], has_plain: bool) -> list[Contender]:
    """Drop the methods at strength 0, which are only plain ridge again. If that was not run, keep the first of them."""
    distinct = []
    for contender in ranked:
        if contender.row.point.method == "none" or not contender.row.is_plain:
            distinct.append(contender)
        elif not has_plain:
            distinct.append(contender._replace(stands_in_for_plain=True))
            has_plain = True
    return distinct


def _is_close(best: Row, rival: Row) -> bool:
    """Whether the trials cannot tell a rival from the best row. That includes a gain without an interval."""
    return not gain(best, rival).low > 0


def _decide(ranked: list[Contender], plain: Contender | None) -> Verdict:
    """Decide whether the first of the ``ranked`` contenders is a clear winner.

    A winner has to beat every rival, so that claim needs no correction for their number.
    """
    best, *rivals = _without_duplicates_of_plain(ranked, plain is not None)
    if len(ranked) == 1:
        return Verdict(Outcome.ONLY_ONE, best)
    if not rivals:
        return Verdict(Outcome.ALL_PLAIN, best)
    runner_up = rivals[0]
    if not best.row.trials:
        if math.isnan(best.row.score) or math.isnan(rivals[-1].row.score):
            return Verdict(Outcome.NO_TRIALS, best)
        return Verdict(Outcome.THEORY_ALONE, best, (runner_up,), Gain(runner_up.row.score - best.row.score))
    if len(best.row.trials) == 1:
        return Verdict(Outcome.SINGLE_TRIAL, best)
    lead = gain(best.row, runner_up.row)
    close = tuple(rival for rival in rivals if _is_close(best.row, rival.row))
    if not close:
        return Verdict(Outcome.WINNER, best, (runner_up,), lead)
    if plain is not None and plain is not best and plain not in close:
        over_plain = gain(best.row, plain.row, comparisons=len(rivals))  # any of the methods could have been the best
        if over_plain.low > 0:
            return Verdict(Outcome.UNCLEAR, best, close, lead, over_plain)
    return Verdict(Outcome.UNCLEAR, best, close, lead)


def _caveat(rows: list[Row]) -> Caveat | None:
    """Return why tuned plain ridge, which these rows may lack, might do as well as their augmentations."""
    if all(row.is_plain for row in rows):
        return None
    has_plain = any(row.is_plain for row in rows)
    is_tuned = any(row.point.ridge_tuned for row in rows)
    has_one_ridge = len({row.point.ridge for row in rows}) == 1
    if not is_tuned and (has_plain or has_one_ridge):
        return Caveat.FIXED_RIDGE
    return None if has_plain else Caveat.NO_PLAIN


def _contender(placed: PlacedRow) -> Contender:
    """Enter a row into a ranking, with the terms of its series and, if that is a treatment, its place on the x axis."""
    facet, series, row = placed
    terms = [series_term for series_term in series.terms if series_term.value != TUNED]
    if series.x is not None and facet.axis not in PROBLEM_FIELDS:
        terms.append(term(row.point, facet.axis))
    return Contender(row, tuple(terms))


def _without_terms(contender: Contender, shared: tuple[Term, ...]) -> Contender:
    """Return the contender without the ``shared`` terms, which the title of its ranking has already."""
    return contender._replace(terms=tuple(own for own in contender.terms if own not in shared))


def _in_order(contenders: Iterable[Contender]) -> tuple[list[Contender], Contender | None]:
    """Sort contenders by their test scores, with plain ridge first in a tie. Return them, and the best plain ridge."""
    ranked = sorted(contenders, key=lambda contender: (contender.row.cost, contender.row.point.method != "none"))
    return ranked, next((contender for contender in ranked if contender.row.point.method == "none"), None)


def verdict_among(rows: list[Row]) -> Verdict:
    """Decide which of some rows on the same problem wins, and how clearly."""
    return _decide(*_in_order(Contender(row, ()) for row in rows))


def best_and_close(rows: list[Row]) -> tuple[Row, list[Row]]:
    """Return the best of some rows on the same problem, and those others that the trials cannot tell from it."""
    best, *others = (contender.row for contender in _in_order(Contender(row, ()) for row in rows)[0])
    return best, [row for row in others if row.trials and _is_close(best, row)]


def _rank(facet: Facet, sizes: tuple[Term, ...], contenders: list[Contender]) -> Ranking:
    """Rank the contenders of one problem by their test scores."""
    ranked, plain = _in_order(contenders)
    rows = [contender.row for contender in ranked]
    gains = [Gain() if plain is None or row is plain.row else gain(row, plain.row) for row in rows]
    return Ranking(facet, sizes, ranked, plain, gains, _decide(ranked, plain), _caveat(rows))


def _problem_axes(facet: Facet) -> list[str]:
    """Return the keys by which the problems of one facet are named; none if it has only one."""
    varying = [axis for axis in facet.varying if axis in PROBLEM_FIELDS]
    usual_sizes = ["samples_per_dim", "features_per_sample"]
    names_training_size = "train_samples" in (*varying, *(key for key, _ in facet.terms))
    if names_training_size or set(varying) <= set(DATA_KEYS):
        return varying
    return usual_sizes + [axis for axis in varying if axis not in usual_sizes]


def rank_methods(facets: list[Facet], rows: list[Row]) -> list[Ranking]:
    """Return one ranking for each problem: each combination of model, data, test condition and size."""
    rankings = []
    for facet in facets:
        contenders = map(_contender, placed_rows([facet], rows))
        problems = group_by(contenders, lambda contender: problem_of(contender.row.point))
        for group in problems.values():
            sizes = tuple(term(group[0].row.point, axis) for axis in _problem_axes(facet))
            rankings.append(_rank(facet, sizes, [_without_terms(contender, sizes) for contender in group]))
    return rankings
