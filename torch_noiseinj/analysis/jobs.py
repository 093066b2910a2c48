"""The jobs of a sweep against each other: those that differ in one key, and those that a sweeper has tried."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.trees import Tree
from torch_noiseinj.analysis.contrasts import Contrast
from torch_noiseinj.analysis.layout import Term, facet_terms, varying_fields
from torch_noiseinj.analysis.rows import Row, best_row
from torch_noiseinj.analysis.variants import Variant, shared_keys, terms_of
from torch_noiseinj.config.points import FACET_FIELDS, SAMPLE_FIELDS
from torch_noiseinj.store.records import SWEEPER, MetricRecord
from torch_noiseinj.store.sweep import Job, Sweep, is_list


class Difference(NamedTuple):
    """What it does at one point to change a swept key from its first value to another."""

    setting: tuple[Term, ...]  # the changed key, or the keys that always change together, with the other value
    reference: tuple[Term, ...]  # the same keys with their first values
    data_terms: tuple[Term, ...]  # which data, if the sweep has several
    keys: Tree  # all swept keys of the jobs with that setting
    contrast: Contrast  # of the row with that setting and the row with the first value


class KeyEffect(NamedTuple):
    """The differences that one change of a swept key makes at all points with the same data, model and condition."""

    context: tuple[Term, ...]  # which data, model and test condition, as far as the sweep has several
    differences: list[Difference]


def _can_be_paired_along(sweep: Sweep, dimension: list[str]) -> bool:
    """Return whether jobs that differ in these keys have the same samples, and points that match one to one."""
    point_keys = set(dimension) - set(sweep.variant_keys)
    sweeps_whole_lists = any(is_list(job.keys[key]) for job in sweep.jobs for key in point_keys)
    return not sweeps_whole_lists and set(dimension).isdisjoint(sweep.data_keys)


def _job_pairs(sweep: Sweep, dimension: list[str]) -> Iterator[tuple[list[Job], Job]]:
    """Yield the pairs (jobs, reference job) that differ only in ``dimension``: a swept key, or keys that go together.

    The ``jobs`` of a pair have one of the later values of the dimension, and differ only in their seeds. The reference
    job has the dimension's first value.
    """
    other_keys = [key for key in sweep.compared_keys if key not in dimension]
    for alike in sweep.jobs_by(other_keys):
        reference_jobs, *other_settings = group_by(alike, lambda job: job.values(dimension)).values()
        for jobs in other_settings:
            yield jobs, reference_jobs[0]


def _row_contrasts(rows: list[Row], reference_rows: list[Row]) -> Iterator[Contrast]:
    """Match the rows of two jobs in their order, and contrast those that were measured on the same samples."""
    if len(rows) != len(reference_rows):
        return
    test_fields = (*SAMPLE_FIELDS, "condition")
    for contrast in map(Contrast, rows, reference_rows):
        has_same_samples = contrast.row.point.values(test_fields) == contrast.rival.point.values(test_fields)
        if has_same_samples and contrast.row is not contrast.rival and contrast.shared_trials:
            yield contrast


def paired_differences(sweep: Sweep, variants: list[Variant]) -> list[Difference]:
    """Compare each value of each swept key with the key's first value, at every point where that can be paired.

    A dimension of the sweep is one swept key, or several keys that always change together. Each pair of rows is
    listed once, even if several jobs share those rows.
    """
    variant_of = {job.folder: variant for variant in variants for job in variant.jobs}
    differences: dict[Contrast, Difference] = {}
    paired_dimensions = [dimension for dimension in sweep.dimensions if _can_be_paired_along(sweep, dimension)]
    for dimension in paired_dimensions:
        for jobs, reference_job in _job_pairs(sweep, dimension):
            variant, reference_variant = variant_of[jobs[0].folder], variant_of[reference_job.folder]
            setting, reference = terms_of(jobs[0], dimension), terms_of(reference_job, dimension)
            keys = shared_keys(jobs)
            for contrast in _row_contrasts(variant.rows_of(jobs[0]), reference_variant.rows_of(reference_job)):
                differences.setdefault(contrast, Difference(setting, reference, variant.data_terms, keys, contrast))
    return list(differences.values())


def key_effects(differences: list[Difference]) -> list[KeyEffect]:
    """Group the differences by the change that they measure, and by their data, model and test condition.

    The same change may help one model and harm another, so points that differ in ``loss``, say, are kept apart.
    """
    effects = []
    for group in group_by(differences, lambda each: (each.setting, each.reference, each.data_terms)).values():
        fields = varying_fields([difference.contrast.row.point for difference in group], FACET_FIELDS)
        by_terms: dict[tuple[Term, ...], list[Difference]] = {}
        for difference in group:
            by_terms.setdefault(facet_terms(difference.contrast.row.point, fields), []).append(difference)
        effects += [KeyEffect((*group[0].data_terms, *terms), members) for terms, members in by_terms.items()]
    return effects


def objective_score(rows: list[Row]) -> float:
    """Return the one number that a sweeper such as Optuna gets: the best score of any point, by the run's metric.

    It is the cross-validated or the test score, as the key ``objective`` says. A run without trials gives the lowest
    error that the theory predicts for an infinite size.
    """
    run = rows[0].run
    best = min(rows, key=lambda row: row.cost)  # rows with trials come first
    if not best.trials:
        return float(np.fmin.reduce([row.limit(run.metric.quantity) for row in rows]))  # fmin and fmax ignore NaN
    if run.config.reporting.objective == "estimated":
        better_of = np.fmax if run.metric.higher_is_better else np.fmin
        return float(better_of.reduce([row.cross_validated for row in rows]))
    return best.score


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


def search_of(sweep: Sweep, job_rows: list[list[Row]]) -> Search | None:
    """Return the sweep as a search, if a sweeper other than Hydra's basic one chose its jobs.

    ``job_rows`` has each job's own rows.
    """
    run = sweep.jobs[0].results.run
    if not sweep.compared_keys or not all(SWEEPER in job.results.run.choices for job in sweep.jobs):
        return None
    scores = list(map(objective_score, job_rows))
    if np.isnan(scores).all():
        return None
    measured_kind = "cross-validated" if run.config.reporting.objective == "estimated" else "test"
    kind = measured_kind if run.config.schedule.trials else "predicted"
    values = {key: [job.keys[key] for job in sweep.jobs] for key in sweep.compared_keys}
    return Search(values, scores, run.metric, list(map(best_row, job_rows)), kind)
