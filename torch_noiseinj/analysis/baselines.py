"""The run's best point beside the baselines: a constant, and models from outside the package."""

import enum
from typing import NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.contrasts import Gain, gain_over_scores
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.measurements import Measurements, trial_scores
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.points import Condition
from torch_noiseinj.config.quantities import BASELINE_NAMES, CONSTANT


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
