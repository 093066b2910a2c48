"""The one setting to use on real data: plain ridge, unless another is clearly better by cross-validation.

No method is recommended unless it beats a constant. That is one of the baselines, which are models from outside the
package; the others are a linear model and boosted trees.
"""

import enum
from typing import NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.contrasts import Contrast, Gain, gain_over_scores
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.layout import COPY_FIELDS
from torch_noiseinj.analysis.measurements import Measurements, trial_scores
from torch_noiseinj.analysis.rows import Row, best_row, by_validation, make_rows
from torch_noiseinj.config.points import METHOD_KEYS, Condition, Point
from torch_noiseinj.config.quantities import BASELINE_NAMES, CONSTANT, without_repeats
from torch_noiseinj.store.records import Results


class LeadOverConstant(enum.Enum):
    """How the run's best point compares with a model that always predicts the same."""

    NONE = "the constant does at least as well"
    # A heavy ridge, which is nearly a constant, often has such a lead.
    NEGLIGIBLE = "the lead is unclear, and smaller than the standard error of the best score"
    UNCLEAR = "the lead's 95% interval includes 0"
    CLEAR = "nothing casts doubt on the lead"


class BaselineResult(NamedTuple):
    """What one baseline scored in one test condition."""

    name: str
    trials: int
    scores: dict[str, Estimate]  # by quantity, for each of the run's metrics
    gain: Gain  # of the run's best point over this baseline, by the run's metric


class BaselineComparison(NamedTuple):
    """The point with the best test score in one test condition, and the baselines in the same condition."""

    best: Row
    baselines: list[BaselineResult]

    @property
    def lead_over_constant(self) -> LeadOverConstant:
        """How far the best point is ahead of the constant baseline."""
        lead = next((baseline.gain for baseline in self.baselines if baseline.name == CONSTANT), Gain())
        if lead.mean <= 0:
            return LeadOverConstant.NONE
        if lead.low <= 0:
            is_small = lead.mean < self.best.measured(self.best.metric.quantity).se
            return LeadOverConstant.NEGLIGIBLE if is_small else LeadOverConstant.UNCLEAR
        return LeadOverConstant.CLEAR

    @property
    def has_no_useful_model(self) -> bool:
        """Whether the constant baseline does practically as well as the best point."""
        return self.lead_over_constant in (LeadOverConstant.NONE, LeadOverConstant.NEGLIGIBLE)

    @property
    def clearly_better(self) -> list[str]:
        """The names of the baselines, other than the constant, that clearly beat the best point."""
        return [each.name for each in self.baselines if each.name != CONSTANT and each.gain.is_clear_loss]


def _baseline_result(name: str, measurements: Measurements, best: Row) -> BaselineResult:
    """Average what one baseline measured, and compare the row ``best`` with it."""
    scores = {metric.quantity: trial_scores(measurements, metric.quantity, best.run) for metric in best.run.metrics}
    means = {quantity: best.averaged(by_trial.values) for quantity, by_trial in scores.items()}
    return BaselineResult(name, len(measurements), means, gain_over_scores(best, scores[best.metric.quantity]))


def compare_with_baselines(rows: list[Row], stored: dict[str, Measurements]) -> dict[Condition, BaselineComparison]:
    """Compare the best point of each test condition with the ``stored`` baselines, if it has any."""
    comparisons = {}
    for condition, group in group_by(rows, lambda row: row.point.condition).items():
        if names := [name for name in BASELINE_NAMES if condition.key(name) in stored]:
            best = min(group, key=lambda row: row.cost)
            baselines = [_baseline_result(name, stored[condition.key(name)], best) for name in names]
            comparisons[condition] = BaselineComparison(best, baselines)
    return comparisons


class Reason(enum.Enum):
    """Why a setting is recommended."""

    BEATS_PLAIN = "a method is clearly better than plain ridge"
    PLAIN_NOT_RUN = "a method is the best, in a run without plain ridge"
    ONLY_PLAIN_RUN = "plain ridge is the only method of the run"
    ALL_CHOSE_ZERO = "plain ridge, since every method's median strength is 0"
    NONE_CLEARLY_BETTER = "plain ridge, since no method is clearly better"
    NO_USEFUL_MODEL = "plain ridge, since nothing beats a constant"
    NOTHING_TO_RECOMMEND = "nothing beats a constant, and the run has no plain ridge to fall back on"


class Recommendation(NamedTuple):
    """The setting to use in one test condition, and why."""

    row: Row
    reason: Reason
    challenger: Row | None = None  # the method whose comparison with plain ridge decided, if one did
    gain: Gain = Gain()  # of the challenger over plain ridge, by cross-validation
    comparisons: int = 0  # the number of settings for which that gain's interval allows
    other_kind: Row | None = None  # with both frozen and trained features: the best of the kind that was not chosen

    @property
    def is_advice(self) -> bool:
        """Whether the setting is really recommended. If not, it is only the one whose model the run saves."""
        return self.reason is not Reason.NOTHING_TO_RECOMMEND

    @property
    def expected_score(self) -> Estimate:
        """The setting's test score, without those test rows that repeat training samples."""
        quantity = self.row.metric.quantity
        return self.row.measured(without_repeats(quantity) if self.row.run.data.repeated_test_rows else quantity)

    @property
    def point(self) -> Point:
        """The recommended point, with its tuned strength and ridge fixed at the values that the reports list."""
        changes: dict[str, object] = {"level": self.row.level, "ridge": self.row.ridge}
        if self.row.is_mostly_plain:  # at strength 0 it becomes the method ``none``, without copies or method keys
            changes |= {"method": "none", "parameter": None} | COPY_FIELDS | dict.fromkeys(METHOD_KEYS)
        return self.row.point.model_copy(update=changes)


def _have_comparable_estimates(rows: list[Row]) -> bool:
    """Return whether the rows share a trial, were cross-validated in the same way, and have intervals for that."""
    shared_trials = set.intersection(*(set(row.trials) for row in rows))
    measurements = [measurement for row in rows for measurement in row.trials.values()]
    schemes = {measurement.scheme for measurement in measurements}  # the jobs of a sweep may differ in it
    has_intervals = any(measurement.estimate_blocks for measurement in measurements)
    return bool(shared_trials) and has_intervals and len(schemes) == 1


def recommend(rows: list[Row], baselines: dict[Condition, BaselineComparison]) -> list[Recommendation]:
    """Recommend a setting for each test condition. Generated data gets none, nor do incomparable estimates."""
    if not (rows[0].run.data.is_real and all(map(_have_comparable_estimates, by_validation(rows)))):
        return []
    return [
        _frozen_or_trained(group, is_useless=condition in baselines and baselines[condition].has_no_useful_model)
        for condition, group in group_by(rows, lambda row: row.point.condition).items()
    ]


def _frozen_or_trained(rows: list[Row], is_useless: bool) -> Recommendation:
    """Choose a setting among the frozen rows and one among the trained, and take the one with the better estimate.

    The two kinds hold out different samples, so their estimates cannot be paired. Frozen features win a tie.
    """
    choices = [_recommend_among(group, is_useless) for group in by_validation(rows)]
    best, *others = sorted(choices, key=lambda choice: choice.row.validated_cost)
    return best._replace(other_kind=others[0].row) if others else best


def _recommend_among(rows: list[Row], is_useless: bool) -> Recommendation:
    """Choose among the rows of one test condition by cross-validation, with a preference for plain ridge.

    ``is_useless`` says that no row beats a constant on the test part. Then no other method is recommended.
    """
    ranked = sorted(rows, key=lambda row: row.validated_cost)
    augmented = [row for row in ranked if not row.is_mostly_plain]
    # If the method ``none`` was not run, a method at strength 0 serves as plain ridge.
    plain = [row for row in ranked if row.point.method == "none"] or [row for row in ranked if row.is_mostly_plain]
    if not plain:
        return Recommendation(augmented[0], Reason.NOTHING_TO_RECOMMEND if is_useless else Reason.PLAIN_NOT_RUN)
    rival_count = len([row for row in rows if row.point.method != "none"])
    if not augmented:
        return Recommendation(plain[0], Reason.ALL_CHOSE_ZERO if rival_count else Reason.ONLY_PLAIN_RUN)
    if is_useless:
        return Recommendation(plain[0], Reason.NO_USEFUL_MODEL)
    # Each rival is one more chance of a lead by luck, so the intervals widen with their number.
    gains = {row: Contrast(row, plain[0]).validated_gain(rival_count) for row in augmented}
    for row, gain in gains.items():
        if gain.is_clear_win:
            return Recommendation(row, Reason.BEATS_PLAIN, row, gain, rival_count)
    return Recommendation(plain[0], Reason.NONE_CLEARLY_BETTER, augmented[0], gains[augmented[0]], rival_count)


def best_point(results: Results) -> Point:
    """Return the point whose model a run saves: the one recommended for its first test condition, or else the best.

    If the run adds label noise or leaves training rows out, only the points that do so least are considered.
    """

    def harm(row: Row) -> tuple[float, int]:
        """Return a sort key that puts the least label noise first, and then the most training samples."""
        return row.point.label_noise, -row.point.samples

    rows = make_rows(results)
    if recommendations := recommend(rows, compare_with_baselines(rows, results.baselines)):
        return min(recommendations, key=lambda recommendation: harm(recommendation.row)).point
    least_harm = min(map(harm, rows))
    return best_row(row for row in rows if harm(row) == least_harm).point
