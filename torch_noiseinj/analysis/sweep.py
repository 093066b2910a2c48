"""Everything that the measurements of a sweep show. Its trials are pooled over the seeds."""

from typing import NamedTuple

from torch_noiseinj.analysis.curves import Chart, charts_with_both_predictions
from torch_noiseinj.analysis.differences import Difference, KeyEffect, jobs_by_setting, key_effects, paired_differences
from torch_noiseinj.analysis.findings import Findings
from torch_noiseinj.analysis.rows import Row, make_rows
from torch_noiseinj.analysis.variants import Variant, numeric_axis, side_by_side, variants_of
from torch_noiseinj.config.quantities import BIAS, VARIANCE
from torch_noiseinj.store.sweep import Job, Sweep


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


def analyse_sweep(sweep: Sweep) -> SweepFindings:
    """Analyse each variant of a sweep as a run, pair the jobs that differ in one key, and merge the charts."""
    variants = variants_of(sweep)
    differences = paired_differences(sweep, variants)
    axis = numeric_axis(variants)
    # On real data the gains have an axis of their own, the strength.
    gain_axis = None if any(variant.findings.run.data.own_size for variant in variants) else axis
    return SweepFindings(
        sweep,
        variants,
        job_rows=[(job, make_rows(job.results)) for job in sweep.jobs],
        differences=differences,
        effects=key_effects(differences),
        error_charts=side_by_side(variants, sweep.data_keys, axis, _metric_charts),
        gain_charts=side_by_side(variants, sweep.data_keys, gain_axis, lambda findings: findings.gain_charts),
        bias_variance_charts=side_by_side(variants, sweep.data_keys, axis, _bias_variance_charts),
    )
