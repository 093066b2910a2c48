"""Whether what a run found with frozen features also holds where they train."""

import enum
import itertools
import math
from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.contrasts import Contrast, Gain, change_of_gain, gain_over
from torch_noiseinj.analysis.layout import STRENGTH_FIELDS, Term, distinguishing_terms, term
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, Row, in_chart_order
from torch_noiseinj.config.quantities import LAST_STEP, VALIDATION_LOSS
from torch_noiseinj.store.records import Measurement

_FAST_FALL = 0.1  # of the validation loss, as a share of its value half-way through training
# The fields of a problem that its frozen and its trained rows have in common.
SHARED_PROBLEM_FIELDS = tuple(field for field in PROBLEM_FIELDS if field != "train_features")
# A frozen point and its trained counterpart agree in these. They differ in their copies and their ridges.
_METHOD_FIELDS = ("method", "level_tuned", *STRENGTH_FIELDS, "test_copies")
_NAMING_AXES = (*STRENGTH_FIELDS, "test_copies", "copies", "ridge")


class Counterparts(NamedTuple):
    """One method on one problem, with frozen and with trained features."""

    frozen: Row
    trained: Row
    terms: tuple[Term, ...]  # what sets it apart from the problem's other settings of its method

    @property
    def gain_of_training(self) -> Gain:
        return gain_over(self.trained, self.frozen)


class Lead(NamedTuple):
    """The claim that one method clearly beats another, which holds with frozen features, trained ones, or both."""

    winner: Counterparts
    loser: Counterparts
    frozen: Gain
    trained: Gain
    change: Gain  # the trained gain minus the frozen one

    @property
    def holds_in_both(self) -> bool:
        return self.frozen.is_clear_win and self.trained.is_clear_win

    @property
    def is_overturned(self) -> bool:
        """Whether it holds on one side only, and the trials show that the gain really differs between the two.

        A gain that is clear on one side and unclear on the other may well be the same on both.
        """
        return not self.holds_in_both and (self.change.is_clear_win or self.change.is_clear_loss)


class Conclusion(enum.Enum):
    """What became of the frozen verdict."""

    NO_INTERVALS = "there are fewer than two trials, or fewer than two methods"
    NO_LEADS = "no method clearly beats another, frozen or trained"
    CARRIED_OVER = "every clear lead holds on both sides"
    OVERTURNED = "some lead holds on one side only, and clearly differs between them"
    UNDECIDED = "some lead is clear on one side only, but may be the same on both"


class CarryOver(NamedTuple):
    """The frozen and the trained results of one problem, side by side."""

    terms: tuple[Term, ...]  # what sets the problem apart from the run's others
    methods: list[Counterparts]
    conclusion: Conclusion
    leads: list[Lead]  # those on which the conclusion rests, the ones over the baseline first

    @property
    def training_did_harm(self) -> bool:
        """Whether every method is clearly worse with trained features, as when the learning rate does not suit."""
        return all(method.gain_of_training.is_clear_loss for method in self.methods)

    @property
    def training_was_cut_short(self) -> bool:
        """Whether, for some method, the validation loss was still falling fast in the second half of every trial."""
        return any(all(map(_still_improved, method.trained.trials.values())) for method in self.methods)


def _still_improved(trial: Measurement) -> bool:
    """Return whether a trial kept the weights of its last step, and its validation loss fell fast until then."""
    trace = trial.traces.get(f"training_{VALIDATION_LOSS}")
    if trace is None or trial.scores[LAST_STEP] < trace.x[-1]:
        return False
    at_half_time = float(np.interp(trace.x[-1] / 2, trace.x, trace.measured))
    return trace.measured[-1] < (1 - _FAST_FALL) * at_half_time


def _counterparts(rows: list[Row]) -> list[Counterparts]:
    """Pair each row that has frozen features with the row of the same method and strength that has trained ones.

    Frozen rows that differ only in their ridges or copies are paired with the same trained row.
    """
    frozen = [row for row in rows if not row.point.train_features]
    trained = {row.point.as_asked().values(_METHOD_FIELDS): row for row in rows if row.point.train_features}
    matches = []
    for row in frozen:
        if (match := trained.get(row.point.as_asked().values(_METHOD_FIELDS))) is not None:
            same_method = [other.point for other in frozen if other.point.method == row.point.method]
            matches.append(Counterparts(row, match, distinguishing_terms(row.point, same_method, _NAMING_AXES)))
    return matches


def _lead(winner: Counterparts, loser: Counterparts) -> Lead:
    """Return the gains of ``winner`` over ``loser`` with frozen and with trained features, and their change."""
    frozen, trained = Contrast(winner.frozen, loser.frozen), Contrast(winner.trained, loser.trained)
    return Lead(winner, loser, frozen.gain(), trained.gain(), change_of_gain(frozen, trained))


def _are_rivals(winner: Counterparts, loser: Counterparts) -> bool:
    """Whether a verdict compares the two: they are different methods, and the frozen ones have the same ridge."""
    first, second = winner.frozen.point, loser.frozen.point
    return first.method != second.method and first.as_asked().ridge == second.as_asked().ridge


def _conclude(methods: list[Counterparts]) -> tuple[Conclusion, list[Lead]]:
    """Decide whether the verdict for frozen features also holds for trained ones, and return the leads that show it.

    A lead is one method's gain over another, once with frozen and once with trained features. The verdict says which
    methods clearly beat plain ridge, and which of those clearly beat each other. That a method does harm is no part of
    the verdict, since nobody would use that method either way.
    """
    all_leads = [_lead(*pair) for pair in itertools.permutations(methods, 2) if _are_rivals(*pair)]
    if all(math.isnan(lead.frozen.low) or math.isnan(lead.trained.low) for lead in all_leads):
        return Conclusion.NO_INTERVALS, []
    clear = [lead for lead in all_leads if lead.frozen.is_clear_win or lead.trained.is_clear_win]
    over_baseline = [lead for lead in clear if lead.loser.frozen is lead.winner.frozen.baseline]
    helpful = [lead.winner.frozen for lead in over_baseline]
    leads = over_baseline + [lead for lead in clear if lead.winner.frozen in helpful and lead.loser.frozen in helpful]
    if overturned := [lead for lead in leads if lead.is_overturned]:
        return Conclusion.OVERTURNED, overturned
    if one_sided := [lead for lead in leads if not lead.holds_in_both]:
        return Conclusion.UNDECIDED, one_sided
    return (Conclusion.CARRIED_OVER, leads) if leads else (Conclusion.NO_LEADS, [])


def carry_overs(rows: list[Row]) -> list[CarryOver]:
    """Compare frozen with trained features on each problem that has trials of both."""
    if not any(row.point.train_features for row in rows):
        return []
    measured = in_chart_order(row for row in rows if row.trials)
    findings = []
    for problem_rows in group_by(measured, lambda row: row.point.values(SHARED_PROBLEM_FIELDS)).values():
        if methods := _counterparts(problem_rows):
            # The problem is named by its facet and its sizes, each once.
            facet, point = problem_rows[0].facet, problem_rows[0].point
            sizes = [term(point, axis) for axis in facet.varying if axis in SHARED_PROBLEM_FIELDS]
            terms = tuple(own for own in dict.fromkeys([*facet.terms, *sizes]) if own.key != "train_features")
            findings.append(CarryOver(terms, methods, *_conclude(methods)))  # the conclusion and its leads
    return findings
