"""Everything that the measurements of a sweep show. Its trials are pooled over the seeds."""

from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj.analysis.curves import Chart, charts_with_both_predictions
from torch_noiseinj.analysis.differences import Difference, KeyEffect, jobs_by_setting, key_effects, paired_differences
from torch_noiseinj.analysis.findings import Findings, objective_score
from torch_noiseinj.analysis.rows import Row, best_row, make_rows
from torch_noiseinj.analysis.variants import Variant, numeric_axis, side_by_side, variants_of
from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.config.points import key_of
from torch_noiseinj.config.quantities import BIAS, TRAIN_ERROR, VARIANCE
from torch_noiseinj.store.configuration import level_key
from torch_noiseinj.store.records import SWEEPER, MetricRecord
from torch_noiseinj.store.sweep import Job, Sweep


class Search(NamedTuple):
    """The jobs that a sweeper such as Optuna has tried."""

    values: dict[str, list[Any]]  # of each searched key, in each job
    scores: list[float]  # that the sweeper got
    metric: MetricRecord
    rows: list[Row]  # the best of each job
    kind: str  # of those scores: "test", "cross-validated" or "predicted"

    @property
    def best(self) -> int:
        """The position of the job with the best score."""
        return int(np.nanargmin([self.metric.cost(score) for score in self.scores]))


class SweepFindings(NamedTuple):
    """What a sweep shows, as data: the findings of each variant, and the comparisons between its jobs."""

    sweep: Sweep
    variants: list[Variant]
    job_rows: list[tuple[Job, list[Row]]]  # each job with its own rows, which are not pooled
    differences: list[Difference]
    effects: list[KeyEffect]  # the same differences in groups
    error_charts: list[Chart]
    gain_charts: list[Chart]
    bias_variance_charts: list[Chart]
    training_error_charts: list[Chart]
    other_charts: list[Chart]  # of the metrics that do not rank
    search: Search | None

    @property
    def panel_keys(self) -> list[str]:
        """The two swept keys that make the rows and the columns of a figure; none unless the sweep has just two.

        The methods, and a key that is the x axis, do not count, since they stay within a chart.
        """
        axes = {chart.axis for chart in self.error_charts}
        strengths = set(map(level_key, AUGMENTATIONS)) if "level" in axes else set()
        widths = {"num_features"} if "features_per_sample" in axes else set()
        within_chart = {"methods", *axes, *map(key_of, axes), *strengths, *widths}
        dimensions = [keys for keys in self.sweep.dimensions if within_chart.isdisjoint(keys)]
        return [key for keys in dimensions for key in keys] if len(dimensions) == 2 else []

    @property
    def seeds(self) -> set[int | None]:
        """The seeds of the jobs; only ``None`` if they do not differ in it."""
        return {job.keys.get("seed") for job in self.sweep.jobs}

    @property
    def has_every_seed_everywhere(self) -> bool:
        """Whether every setting was run with all of the sweep's seeds."""
        seeds = self.seeds
        return all({job.keys.get("seed") for job in jobs} == seeds for jobs in jobs_by_setting(self.sweep))

    @property
    def is_about_strengths(self) -> bool:
        """Whether the sweep compares only methods and their strengths, so that its gains say more than its errors."""
        return len(self.variants) == 1 and self.variants[0].findings.is_about_strengths


def _metric_charts(findings: Findings) -> list[Chart]:
    """Return the charts of a variant's ranking metric. Both predictions stay until the variants' curves are joined."""
    return charts_with_both_predictions(findings.facets, findings.rows, [findings.run.metric.quantity])


def _bias_variance_charts(findings: Findings) -> list[Chart]:
    """Return the charts of a variant's bias and variance, if it has them, with both predictions."""
    quantities = [BIAS, VARIANCE] if findings.run.config.diagnostics.bias_variance else []
    return charts_with_both_predictions(findings.facets, findings.rows, quantities)


def _training_error_charts(findings: Findings) -> list[Chart]:
    return charts_with_both_predictions(findings.facets, findings.rows, [TRAIN_ERROR])


def _other_metric_charts(findings: Findings) -> list[Chart]:
    quantities = [metric.quantity for metric in findings.run.metrics if metric != findings.run.metric]
    return charts_with_both_predictions(findings.facets, findings.rows, quantities)


def _search(sweep: Sweep, job_rows: list[tuple[Job, list[Row]]]) -> Search | None:
    """Return the sweep as a search, if a sweeper other than Hydra's basic one chose its jobs."""
    runs = [job.results.run for job in sweep.jobs]
    keys = [key for dimension in sweep.dimensions for key in dimension]
    if not keys or not all(SWEEPER in run.choices for run in runs):
        return None
    scores = [objective_score(rows) for _, rows in job_rows]
    if np.isnan(scores).all():
        return None
    kind = "cross-validated" if runs[0].config.reporting.objective == "estimated" else "test"
    values = {key: [job.keys[key] for job in sweep.jobs] for key in keys}
    return Search(
        values,
        scores,
        runs[0].metric,
        [best_row(rows) for _, rows in job_rows],
        kind if runs[0].config.schedule.trials else "predicted",
    )


def analyse_sweep(sweep: Sweep) -> SweepFindings:
    """Analyse each variant of a sweep as a run, pair the jobs that differ in one key, and merge the charts."""
    variants = variants_of(sweep)
    differences = paired_differences(sweep, variants)
    axis = numeric_axis(variants)
    # On real data the gains have an axis of their own, the strength.
    gain_axis = None if any(variant.findings.run.data.own_size for variant in variants) else axis
    job_rows = [(job, make_rows(job.results)) for job in sweep.jobs]
    return SweepFindings(
        sweep,
        variants,
        job_rows=job_rows,
        differences=differences,
        effects=key_effects(differences),
        error_charts=side_by_side(variants, sweep.data_keys, axis, _metric_charts),
        gain_charts=side_by_side(variants, sweep.data_keys, gain_axis, lambda findings: findings.gain_charts),
        bias_variance_charts=side_by_side(variants, sweep.data_keys, axis, _bias_variance_charts),
        training_error_charts=side_by_side(variants, sweep.data_keys, axis, _training_error_charts),
        other_charts=side_by_side(variants, sweep.data_keys, axis, _other_metric_charts),
        search=_search(sweep, job_rows),
    )
