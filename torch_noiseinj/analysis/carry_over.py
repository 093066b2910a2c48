"""Whether what a run found with frozen features also holds where they train."""

import enum
import itertools
import math
from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.gains import Gain, gain, paired_gain
from torch_noiseinj.analysis.layout import Facet, Term, coordinate, term, varying_fields
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, PlacedRow, Row, placed_rows
from torch_noiseinj.config.points import METHOD_KEYS, Point
from torch_noiseinj.config.quantities import LAST_STEP, VALIDATION_LOSS
from torch_noiseinj.store.records import Measurement

_FAST_FALL = 0.1  # of the validation loss, as a share of its value half-way through training
_PROBLEM_FIELDS = tuple(field for field in PROBLEM_FIELDS if field != "train_features")
_METHOD_FIELDS = ("method", "level", "level_tuned", "test_copies", *METHOD_KEYS)


class Counterparts(NamedTuple):
    """One method on one problem, with frozen and with trained features."""

    frozen: Row
    trained: Row
    terms: tuple[Term, ...]  # what sets it apart from the problem's other settings of its method
    gain_of_training: Gain
    frozen_gain: Gain  # over the frozen row's baseline, which is usually plain ridge; NaN for that baseline itself
    trained_gain: Gain  # over the trained row's baseline


class Lead(NamedTuple):
    """The claim that one method clearly beats another, which holds with frozen features, trained ones, or both."""

    winner: Counterparts
    loser: Counterparts
    frozen: Gain
    trained: Gain
    change: Gain  # the trained gain minus the frozen one

    @property
    def holds_in_both(self) -> bool:
        return self.frozen.low > 0 and self.trained.low > 0

    @property
    def is_overturned(self) -> bool:
        """Whether it holds on one side only, and the trials show that the gain really differs between the two.

        A gain that is clear on one side and unclear on the other may well be the same on both.
        """
        return not self.holds_in_both and (self.change.low > 0 or self.change.high < 0)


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
        return all(method.gain_of_training.high < 0 for method in self.methods)

    @property
    def training_was_cut_short(self) -> bool:
        """Whether, for some method, the validation loss was still falling fast in the second half of every trial."""
        return any(all(map(_still_improved, method.trained.trials.values())) for method in self.methods)


def _still_improved(trial: Measurement) -> bool:
    trace = trial.traces.get(f"training_{VALIDATION_LOSS}")
    if trace is None or trial.scores[LAST_STEP] < trace.x[-1]:
        return False
    at_half_time = float(np.interp(trace.x[-1] / 2, trace.x, trace.measured))
    return trace.measured[-1] < (1 - _FAST_FALL) * at_half_time


def _method_of(point: Point) -> tuple[object, ...]:
    """Return a key that is equal for a frozen point and its trained counterpart on the same problem."""
    return point.as_asked().values(_METHOD_FIELDS)


def _over_baseline(row: Row) -> Gain:
    return Gain() if row.baseline is None else gain(row, row.baseline)


def _counterparts(frozen: list[Row], trained: list[Row]) -> list[Counterparts]:
    """Match each frozen row with the trained row of its method. Rows that differ in ridge or copies share that one."""
    trained_by_method, matches = {_method_of(row.point): row for row in trained}, []
    for row in frozen:
        if (match := trained_by_method.get(_method_of(row.point))) is not None:
            siblings = [other.point for other in frozen if other.point.method == row.point.method]
            axes = ("level", *METHOD_KEYS, "test_copies", "copies", "ridge")
            terms = [term(row.point, axis) for axis in axes if len({coordinate(p, axis) for p in siblings}) > 1]
            gains = gain(match, row), _over_baseline(row), _over_baseline(match)
            matches.append(Counterparts(row, match, tuple(terms), *gains))
    return matches


def _lead(winner: Counterparts, loser: Counterparts) -> Lead:
    """Return the gains of ``winner`` over ``loser``, and their change in the trials that all four rows have."""
    rows = loser.trained, winner.trained, loser.frozen, winner.frozen
    shared_trials = sorted(set.intersection(*(set(row.trials) for row in rows)))
    by_row = [row.scores(row.run.metric.quantity) for row in rows]
    trained_loser, trained_winner, frozen_loser, frozen_winner = (
        scores.values[[list(scores.trials).index(trial) for trial in shared_trials]] for scores in by_row
    )
    change = paired_gain(winner.trained, (trained_loser - trained_winner) - (frozen_loser - frozen_winner))
    return Lead(winner, loser, gain(winner.frozen, loser.frozen), gain(winner.trained, loser.trained), change)


def _are_rivals(winner: Counterparts, loser: Counterparts) -> bool:
    """Whether a verdict compares the two: they are different methods, and the frozen ones have the same ridge."""
    first, second = winner.frozen.point, loser.frozen.point
    return first.method != second.method and first.as_asked().ridge == second.as_asked().ridge


def _conclude(methods: list[Counterparts]) -> tuple[Conclusion, list[Lead]]:
    """Decide whether the frozen verdict carried over, and return the leads that show it.

    The verdict is which methods clearly beat the baseline, and which of those clearly beat each other. That a method
    does harm is no part of it, since nobody would use that method either way.
    """
    all_leads = [_lead(*pair) for pair in itertools.permutations(methods, 2) if _are_rivals(*pair)]
    if all(math.isnan(lead.frozen.low) or math.isnan(lead.trained.low) for lead in all_leads):
        return Conclusion.NO_INTERVALS, []
    clear = [lead for lead in all_leads if lead.frozen.low > 0 or lead.trained.low > 0]
    leads = [lead for lead in clear if lead.loser.frozen is lead.winner.frozen.baseline]
    helpful = [lead.winner.frozen for lead in leads]
    leads += [lead for lead in clear if lead.winner.frozen in helpful and lead.loser.frozen in helpful]
    if overturned := [lead for lead in leads if lead.is_overturned]:
        return Conclusion.OVERTURNED, overturned
    if one_sided := [lead for lead in leads if not lead.holds_in_both]:
        return Conclusion.UNDECIDED, one_sided
    return Conclusion.CARRIED_OVER if leads else Conclusion.NO_LEADS, leads


def _problem_terms(placed: PlacedRow, varying_sizes: list[str]) -> tuple[Term, ...]:
    """Return what tells a row's problem from the run's others, apart from whether its features train."""
    terms = [*placed.facet.terms, *(term(placed.row.point, axis) for axis in varying_sizes)]
    return tuple(own for own in dict.fromkeys(terms) if own.key != "train_features")


def carry_overs(facets: list[Facet], rows: list[Row]) -> list[CarryOver]:
    """Compare frozen with trained features on each problem that has trials of both."""
    if not varying_fields([row.point for row in rows], ["train_features"]):
        return []
    measured = [placed for placed in placed_rows(facets, rows) if placed.row.trials]
    findings = []
    for group in group_by(measured, lambda placed: placed.row.point.values(_PROBLEM_FIELDS)).values():
        sides = group_by((placed.row for placed in group), lambda row: row.point.train_features)
        if methods := _counterparts(sides.get(False, []), sides.get(True, [])):
            sizes = [axis for axis in group[0].facet.varying if axis in _PROBLEM_FIELDS]
            findings.append(CarryOver(_problem_terms(group[0], sizes), methods, *_conclude(methods)))
    return findings
