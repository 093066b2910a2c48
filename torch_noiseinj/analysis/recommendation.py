"""The one setting to use on real data: the best bet by cross-validation, and what to expect of it.

The choice rests on the cross-validation on all rows that follows the trials. Where there is none, as for trained
features or an unfinished run, it rests on that of the trials. The test rows of a trial never have a say. Settings are
compared by their *cost*, the score by which they were tuned.
"""

import enum
import math
from typing import NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.baselines import BaselineComparison, compare_with_baselines
from torch_noiseinj.analysis.contrasts import Contrast, Lead, estimated_costs, lead_of, noise_and_dropouts
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.expectation import expected_score
from torch_noiseinj.analysis.layout import COPY_FIELDS
from torch_noiseinj.analysis.measurements import lines_of
from torch_noiseinj.analysis.rows import Row, best_row, by_method, by_validation, make_rows
from torch_noiseinj.config.points import METHOD_KEYS, Condition, Point
from torch_noiseinj.store.records import Results


class Reason(enum.Enum):
    """Why a setting is recommended."""

    BEATS_PLAIN = "a method is clearly or likely better than plain ridge, or under recommend=best just ahead of it"
    PLAIN_NOT_RUN = "a method is the best, in a run without plain ridge"
    ONLY_PLAIN_RUN = "plain ridge is the only method of the run"
    NONE_BETTER = "plain ridge, since no method is likely to be better"
    NO_USEFUL_MODEL = "plain ridge, since nothing beats a constant"
    NOTHING_TO_RECOMMEND = "nothing beats a constant, and the run has no plain ridge to fall back on"


class Recommendation(NamedTuple):
    """The setting to use in one test condition, and why."""

    row: Row  # with the results of the trials
    validated: Row  # the same point in the cross-validation that decided, whose strength and ridge are recommended
    reason: Reason
    expected_score: Estimate  # of the saved model, on new samples
    plain: Row | None  # the best plain model, with the results of the trials
    expected_of_plain: Estimate  # what its score would be as the saved model
    lead: Lead  # in the cost, of a recommended method over that plain model
    greatest_gains: dict[str, float]  # for each method: the upper end of its gain in the metric, at any strength
    duels: list[tuple[Contrast, Lead]]  # of noise and each kind of dropout, from the side that is ahead
    lead_of_trained: Lead | None = None  # over frozen features, each at its best setting, if the run has both

    @property
    def is_advice(self) -> bool:
        """Whether the setting is really recommended. If not, it is only the one whose model the run saves."""
        return self.reason is not Reason.NOTHING_TO_RECOMMEND

    @property
    def point(self) -> Point:
        """The recommended point, with its tuned strength and ridge fixed."""
        changes: dict[str, object] = {"level": self.validated.level, "ridge": self.validated.ridge}
        if self.validated.is_mostly_plain:  # it becomes the method ``none``, without copies or method keys
            changes |= {"method": "none", "parameter": None} | COPY_FIELDS | dict.fromkeys(METHOD_KEYS)
        return self.row.point.model_copy(update=changes)


def _have_comparable_estimates(rows: list[Row]) -> bool:
    """Return whether the rows share a trial, were cross-validated in the same way, and have intervals for that."""
    shared_trials = set.intersection(*(set(row.trials) for row in rows))
    measurements = [measurement for row in rows for measurement in row.trials.values()]
    schemes = {measurement.scheme for measurement in measurements}  # the jobs of a sweep may differ in it
    has_intervals = any(measurement.estimate_blocks for measurement in measurements)
    return bool(shared_trials) and has_intervals and len(schemes) == 1


class _Contest:
    """The choice among those rows of one test condition that were validated on the same samples."""

    def __init__(self, rows: list[Row], baselines: BaselineComparison | None) -> None:
        """Take the cross-validation on all rows if each row has one, and sort the rows by their cost in it."""
        on_all_rows = [row.on_all_rows for row in rows if row.on_all_rows]
        is_complete = len(on_all_rows) == len(rows) and _have_comparable_estimates(on_all_rows)
        self.in_trials = dict(zip(on_all_rows if is_complete else rows, rows, strict=True))
        # Trials from before format 4 have only the metric. That is too coarse to bet on a method that is not clear.
        self.takes_bets = all(row.has_tuning_costs for row in self.in_trials)
        self.costs = {row: estimated_costs(row) for row in self.in_trials}
        if self.takes_bets:
            self.costs = {row: lines_of({n: trial.costs for n, trial in row.trials.items()}) for row in self.in_trials}
        self.ranked = sorted(self.in_trials, key=lambda row: row.rounded(self.costs[row].mean))
        # If the method ``none`` was not run, a method at strength 0 serves as plain ridge.
        self.plain = by_method(self.ranked).get("none") or [row for row in self.ranked if row.is_mostly_plain]
        self.useful = [row for row in self.ranked if self._beats_constant(row, baselines)]
        # Each rival is one more chance of a lead by luck, so the intervals widen with their number.
        self.rival_count = len([row for row in rows if row.point.method != "none"])

    def _beats_constant(self, row: Row, baselines: BaselineComparison | None) -> bool:
        """Whether the row is likely to be better than a constant. Before format 4, only the baselines could tell."""
        if not self.takes_bets:
            return baselines is None or not baselines.has_no_useful_model
        constant = lines_of({number: trial.constant_costs for number, trial in row.trials.items()})
        return math.isnan(constant.mean) or lead_of(row, self.costs[row], constant).likely_gain > 0

    def lead(self, row: Row, rival: Row) -> Lead:
        """Return one row's lead over another. Without bets, only a clear lead counts as likely."""
        lead = lead_of(row, self.costs[row], self.costs[rival], max(self.rival_count, 1))
        return lead if self.takes_bets or lead.gain.is_clear_win else lead._replace(likely_gain=math.nan)

    def handicaps(self) -> dict[Row, float]:
        """Return the rows that may be chosen, plain ones first, each with the lead over plain ridge that it needs."""
        if not self.plain:
            return dict.fromkeys(self.ranked, 0.0)
        if self.plain[0].run.config.reporting.recommend == "best":
            return dict.fromkeys([*self.plain, *(row for row in self.useful if not row.is_mostly_plain)], 0.0)
        leads = {row: self.lead(row, self.plain[0]) for row in self.useful if not row.is_mostly_plain}
        handicaps = {row: lead.gain.mean - lead.likely_gain for row, lead in leads.items()}
        if not self.takes_bets:  # then the best of the clear leads wins
            handicaps = {row: 0.0 for row, lead in leads.items() if lead.gain.is_clear_win}
        return dict.fromkeys(self.plain, 0.0) | {row: value for row, value in handicaps.items() if value >= 0}

    def reason_for(self, chosen: Row) -> Reason:
        if not self.useful:
            return Reason.NO_USEFUL_MODEL if self.plain else Reason.NOTHING_TO_RECOMMEND
        if not self.plain:
            return Reason.PLAIN_NOT_RUN
        if chosen not in self.plain:
            return Reason.BEATS_PLAIN
        return Reason.NONE_BETTER if self.rival_count else Reason.ONLY_PLAIN_RUN

    def greatest_gains(self) -> dict[str, float]:
        """Return for each method the highest upper end of its gains over plain ridge, at any strength tried."""
        greatest: dict[str, float] = {}
        for row in self.in_trials if self.plain else ():
            contrast, method = Contrast(row, self.plain[0]), row.point.method
            by_level = contrast.candidate_gains() or {row.level: contrast.validated_gain()}
            for level, gain in by_level.items():
                if (level or not row.point.plain_at_zero) and math.isfinite(gain.high):
                    greatest[method] = max(gain.high, greatest.get(method, -math.inf))
        return greatest

    def duels(self, chosen: Row) -> list[tuple[Contrast, Lead]]:
        """Compare noise with each kind of dropout, at the ``chosen`` setting or else at the method's best."""
        best = {method: rows[0] for method, rows in by_method([chosen, *self.ranked]).items()}
        pairs = [[best[method] for method in pair] for pair in noise_and_dropouts([*best.values()])]
        contrasts = [Contrast(*sorted(pair, key=self.ranked.index)) for pair in pairs]
        return [(contrast, self.lead(*contrast)) for contrast in contrasts]

    def recommendation(self) -> Recommendation:
        """Choose the row with the lowest cost, among those that lead plain ridge by their handicap.

        That choice is made on all samples, and for the expected score again without each block.
        """
        handicaps = self.handicaps()
        contenders = list(handicaps)
        costs: Array = np.array([self.costs[row].values.mean(0) for row in contenders])
        costs[:, 0] = [row.rounded(cost) for row, cost in zip(contenders, costs[:, 0], strict=True)]
        if self.plain:
            costs[costs + np.array([*handicaps.values()])[:, None] > costs[: len(self.plain)].min(0)] = np.inf
        choices = costs.argmin(0)
        chosen = contenders[choices[0]]
        reason = self.reason_for(chosen)
        plain = self.plain[0] if self.plain else chosen
        return Recommendation(
            row=self.in_trials[chosen],
            validated=chosen,
            reason=reason,
            expected_score=expected_score(self.in_trials[chosen], contenders, choices),
            plain=self.in_trials[self.plain[0]] if self.plain else None,
            expected_of_plain=expected_score(self.in_trials[plain], [plain], np.zeros_like(choices)),
            lead=self.lead(chosen, self.plain[0]) if reason is Reason.BEATS_PLAIN else Lead(),
            greatest_gains=self.greatest_gains(),
            duels=self.duels(chosen),
        )


def recommend(rows: list[Row], baselines: dict[Condition, BaselineComparison]) -> list[Recommendation]:
    """Recommend a setting for each test condition. Generated data gets none, nor do incomparable estimates."""
    if not (rows[0].run.data.is_real and all(map(_have_comparable_estimates, by_validation(rows)))):
        return []
    return [
        _frozen_or_trained(group, baselines.get(condition))
        for condition, group in group_by(rows, lambda row: row.point.condition).items()
    ]


def _frozen_or_trained(rows: list[Row], baselines: BaselineComparison | None) -> Recommendation:
    """Choose a setting among the frozen rows and one among the trained, and take the latter if it is likely better.

    The two are paired on the validation part of the trained features. Frozen ones lack their costs there if another job
    or an earlier release measured them. Their own costs then serve, which gives a wider interval.
    """
    choices = [_Contest(group, baselines).recommendation() for group in by_validation(rows)]
    if len(choices) == 1:
        return choices[0]
    frozen, trained = (choice.row for choice in choices)
    costs = [estimated_costs(trained), estimated_costs(frozen)]
    if trained.has_tuning_costs and frozen.has_tuning_costs:
        costs = [
            lines_of({number: trial.validation_part_costs or trial.costs for number, trial in row.trials.items()})
            for row in (trained, frozen)
        ]
    lead = lead_of(trained, costs[0], costs[1])
    takes_any_lead = frozen.run.config.reporting.recommend == "best"
    is_better = lead.gain.mean > 0 if takes_any_lead else lead.evidence != "none"
    return choices[is_better]._replace(lead_of_trained=lead)


def best_point(results: Results) -> Point:
    """Return the point whose model a run saves: the one recommended for its first test condition, or else the best.

    If the run adds label noise or leaves training rows out, only the points that do so least are considered.
    """

    def harm(row: Row) -> tuple[float, int]:
        """Return a sort key that puts the least label noise first, and then the most training samples."""
        return row.point.label_noise, -row.point.samples

    rows = make_rows(results)
    if recommendations := recommend(rows, compare_with_baselines(rows, results.baselines)):
        point = min(recommendations, key=lambda recommendation: harm(recommendation.row)).point
        # What was tuned on fewer rows, or on noisy labels, does not suit all the rows, and is tuned again.
        level_tuned = point.level_tuned and point.method != "none"
        retuned = {"level": None if level_tuned else point.level, "ridge": None if point.ridge_tuned else point.ridge}
        return point.model_copy(update=retuned) if point.condition.changes_training else point
    least_harm = min(map(harm, rows))
    return best_row(row for row in rows if harm(row) == least_harm).point
