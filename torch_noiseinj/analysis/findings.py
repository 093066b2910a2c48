"""Everything that the measurements of one run show."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from torch_noiseinj._util.checks import required
from torch_noiseinj.analysis import curves
from torch_noiseinj.analysis.agreement import (
    Agreement,
    CurveValue,
    LargestGap,
    LearningAgreement,
    Tally,
    check_agreement,
    check_densities,
    check_learning_curves,
    check_sgd_curves,
)
from torch_noiseinj.analysis.baselines import BaselineComparison, compare_with_baselines
from torch_noiseinj.analysis.carry_over import CarryOver, carry_overs
from torch_noiseinj.analysis.curves import Chart, RobustnessCharts
from torch_noiseinj.analysis.gain_curves import gain_charts, is_about_strengths
from torch_noiseinj.analysis.layout import Facet, make_facets
from torch_noiseinj.analysis.measurements import MeasurementTable
from torch_noiseinj.analysis.pairs import Duel, Pair, all_pairs, noise_against_dropout
from torch_noiseinj.analysis.ranking import Ranking, rank_methods
from torch_noiseinj.analysis.recommendation import Recommendation, recommend
from torch_noiseinj.analysis.rows import Row, make_rows
from torch_noiseinj.config.points import Condition
from torch_noiseinj.config.quantities import BIAS, TRAIN_ERROR, VARIANCE
from torch_noiseinj.store.records import Results, RunRecord, TunedPrediction


@dataclass
class CurveFindings:
    """The charts of a run other than its gains, and how its diagnostic curves agree with their predictions."""

    errors: list[Chart]  # the run's metric and the training error
    other_metrics: list[Chart]
    bias_variance: list[Chart]
    robustness: list[RobustnessCharts]
    sgd: list[Chart]
    training: list[Chart]  # of the features that train
    densities: list[Chart]
    learning: list[Chart]
    sgd_gap: LargestGap | None
    density_bins: Tally[CurveValue]
    learning_agreement: LearningAgreement


@dataclass
class Findings:
    """What a run shows, as data. The reports only put it into words, tables and figures."""

    results: Results
    rows: list[Row]  # in the order of the run's points
    facets: list[Facet]
    agreement: Agreement | None  # None if the theory predicts none of the points
    rankings: list[Ranking]
    baselines: dict[Condition, BaselineComparison]
    recommendations: list[Recommendation]
    pairs: list[Pair]  # every two methods on each problem
    duels: list[Duel]  # noise against each kind of dropout
    gain_charts: list[Chart]
    carry_overs: list[CarryOver]  # frozen beside trained features

    @property
    def run(self) -> RunRecord:
        return self.results.run

    @property
    def table(self) -> MeasurementTable:
        """The measurements on which these findings rest."""
        return self.rows[0].table

    @property
    def tuned_predictions(self) -> list[TunedPrediction]:
        """For a run at a fixed ridge: what the theory expects of each method on one problem, once it is tuned."""
        return required("predictions", self.run.predictions).tuned

    @property
    def is_about_strengths(self) -> bool:
        """Whether the run compares only methods and their strengths on real data, where gains say more than errors."""
        return self.run.data.own_size and all(map(is_about_strengths, self.facets))

    @property
    def score(self) -> float:
        """What a sweeper gets."""
        return objective_score(self.rows)

    @functools.cached_property
    def curves(self) -> CurveFindings:
        """The run's charts. They are only built when they are needed, since a sweep has charts of its own."""
        run, facets, rows = self.run, self.facets, self.rows
        other_metrics = [metric.quantity for metric in run.metrics if metric != run.metric]
        error_parts = [BIAS, VARIANCE] if run.config.diagnostics.bias_variance else []
        sgd = curves.sgd_charts(facets, rows)
        densities = curves.density_charts(facets, rows)
        learning = curves.learning_charts(facets, rows)
        return CurveFindings(
            errors=curves.score_charts(facets, rows, [run.metric.quantity, TRAIN_ERROR]),
            other_metrics=curves.score_charts(facets, rows, other_metrics),
            bias_variance=curves.score_charts(facets, rows, error_parts),
            robustness=curves.robustness_charts(facets, rows),
            sgd=sgd,
            training=curves.training_charts(facets, rows),
            densities=densities,
            learning=learning,
            sgd_gap=check_sgd_curves(sgd),
            density_bins=check_densities(densities),
            learning_agreement=check_learning_curves(learning),
        )


def objective_score(rows: list[Row]) -> float:
    """Return the one number that a sweeper such as Optuna gets: the best score of any point, by the run's metric.

    It is the cross-validated or the test score, as the key ``objective`` says. Without trials it is predicted.
    """
    run = rows[0].run
    metric, best = run.metric, min(rows, key=lambda row: row.cost)
    if not best.trials:
        return float(np.fmin.reduce([row.limit(metric.quantity) for row in rows]))
    if run.config.reporting.objective == "estimated":
        lowest_cost = np.fmin.reduce([metric.cost(row.cross_validated) for row in rows])
        return metric.cost(float(lowest_cost))  # the cost of a cost is the score again
    return best.score


def analyse(results: Results, *, always_rank: bool = False) -> Findings:
    """Return the findings of a run. Its methods are ranked if its key ``verdict`` or ``always_rank`` asks for that."""
    rows, facets = make_rows(results), make_facets(results.run)
    baselines = compare_with_baselines(rows)
    duels = noise_against_dropout(facets, rows)
    wants_ranking = always_rank or results.run.config.reporting.verdict
    has_scores = any(not math.isnan(row.score) for row in rows)
    return Findings(
        results,
        rows,
        facets,
        agreement=check_agreement(facets, rows),
        rankings=rank_methods(facets, rows) if wants_ranking and has_scores else [],
        baselines=baselines,
        recommendations=recommend(rows, baselines),
        pairs=all_pairs(rows),
        duels=duels,
        gain_charts=gain_charts(facets, rows, duels),
        carry_overs=carry_overs(facets, rows),
    )
