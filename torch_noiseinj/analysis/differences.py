"""Paired differences between the jobs of a sweep that differ in one thing, and had the same data."""

from collections.abc import Iterator
from typing import NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.trees import Tree
from torch_noiseinj.analysis.estimates import mean_without_rounding
from torch_noiseinj.analysis.gains import Gain, gain, predicted_gain
from torch_noiseinj.analysis.layout import Term, facet_terms, varying_fields
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.analysis.variants import Variant, shared_keys, terms_of
from torch_noiseinj.config.points import FACET_FIELDS, SAMPLE_FIELDS
from torch_noiseinj.store.sweep import Job, Sweep, is_list


class Difference(NamedTuple):
    """The gain at one point from changing a swept key from its first value to another."""

    setting: tuple[Term, ...]  # the changed key, or the keys that always change together, with the other value
    reference: tuple[Term, ...]  # the same keys with their first values
    data_terms: tuple[Term, ...]  # which data, if the sweep has several
    keys: Tree  # all swept keys of the jobs with that setting
    row: Row
    reference_row: Row
    gain: Gain

    @property
    def shared_trials(self) -> int:
        """The number of trials that both rows have."""
        return len(self.row.trials.keys() & self.reference_row.trials.keys())

    @property
    def scores(self) -> tuple[float, float]:
        """The mean test scores of the row and of the reference row, over the trials that both have."""
        quantity = self.row.run.metric.quantity
        values, reference_values = self.row.scores(quantity).paired_with(self.reference_row.scores(quantity))
        return mean_without_rounding(values[:, 0]), mean_without_rounding(reference_values[:, 0])

    @property
    def predicted_gain(self) -> float:
        return predicted_gain(self.row, self.reference_row)


class KeyEffect(NamedTuple):
    """The differences that one change of a swept key makes at all points with the same data, model and condition."""

    context: tuple[Term, ...]  # which data, model and test condition, as far as the sweep has several
    differences: list[Difference]

    @property
    def clearly_better(self) -> int:
        """The number of points at which the change clearly helps."""
        return sum(difference.gain.low > 0 for difference in self.differences)

    @property
    def clearly_worse(self) -> int:
        """The number of points at which the change clearly harms."""
        return sum(difference.gain.high < 0 for difference in self.differences)


def jobs_by_setting(sweep: Sweep) -> list[list[Job]]:
    """Group a sweep's jobs so that those in one group differ only in their seeds, or in keys that change no result."""
    keys = [key for dimension in sweep.dimensions for key in dimension]
    return list(group_by(sweep.jobs, lambda job: tuple(map(job.keys.get, keys))).values())


def _can_be_paired_along(sweep: Sweep, dimension: list[str]) -> bool:
    """Return whether jobs that differ in these keys have the same samples, and points that match one to one."""
    point_keys = set(dimension) - set(sweep.variant_keys)
    sweeps_whole_lists = any(is_list(job.keys[key]) for job in sweep.jobs for key in point_keys)
    return not sweeps_whole_lists and set(dimension).isdisjoint(sweep.data_keys)


def _job_pairs(sweep: Sweep, dimension: list[str]) -> Iterator[tuple[list[Job], Job]]:
    """Yield the jobs of each setting, with a job that has the first value of ``dimension`` and is otherwise alike."""
    other_keys = [key for keys in sweep.dimensions for key in keys if key not in dimension]
    alike = group_by(jobs_by_setting(sweep), lambda jobs: tuple(jobs[0].keys[key] for key in other_keys))
    for reference_jobs, *other_settings in alike.values():
        for jobs in other_settings:
            yield jobs, reference_jobs[0]


def _row_pairs(rows: list[Row], reference_rows: list[Row]) -> Iterator[tuple[Row, Row]]:
    """Match the rows of two jobs in their order, and yield the pairs that were measured on the same samples."""
    if len(rows) != len(reference_rows):
        return
    test_fields = (*SAMPLE_FIELDS, "condition")
    for row, reference in zip(rows, reference_rows, strict=True):
        has_same_samples = row.point.values(test_fields) == reference.point.values(test_fields)
        if has_same_samples and row is not reference and row.trials.keys() & reference.trials.keys():
            yield row, reference


def paired_differences(sweep: Sweep, variants: list[Variant]) -> list[Difference]:
    """Compare each value of each swept key with the key's first value, at every point where that can be paired."""
    variant_of = {job.folder: variant for variant in variants for job in variant.jobs}

    def pooled_rows(job: Job) -> list[Row]:
        return [variant_of[job.folder].rows[point.as_asked()] for point in job.results.run.points]

    differences: dict[tuple[Row, Row], Difference] = {}
    for dimension in sweep.dimensions:
        if not _can_be_paired_along(sweep, dimension):
            continue
        for jobs, reference_job in _job_pairs(sweep, dimension):
            setting, reference = terms_of(jobs[0], dimension), terms_of(reference_job, dimension)
            data_terms = tuple(term for term in variant_of[jobs[0].folder].terms if term.key in sweep.data_keys)
            keys = shared_keys(jobs)
            for pair in _row_pairs(pooled_rows(jobs[0]), pooled_rows(reference_job)):
                if pair not in differences:
                    differences[pair] = Difference(setting, reference, data_terms, keys, *pair, gain(*pair))
    return list(differences.values())


def key_effects(differences: list[Difference]) -> list[KeyEffect]:
    """Group the differences by the change that they measure, and by their data, model and test condition.

    The same change may help one model and harm another, so points that differ in ``loss``, say, are kept apart.
    """
    effects = []
    for group in group_by(differences, lambda pair: (pair.setting, pair.reference, pair.data_terms)).values():
        fields = varying_fields([difference.row.point for difference in group], FACET_FIELDS)
        by_facet: dict[tuple[Term, ...], list[Difference]] = {}
        for difference in group:
            by_facet.setdefault(facet_terms(difference.row.point, fields), []).append(difference)
        effects += [KeyEffect((*group[0].data_terms, *terms), members) for terms, members in by_facet.items()]
    return effects
