"""Paired differences between the jobs of a sweep that differ in one thing, and had the same data."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.schema import Tree
from torch_noiseinj.analysis.gains import Gain, gain
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.points import SAMPLE_FIELDS, SETTING_FIELDS
from torch_noiseinj.report.labels import term_label
from torch_noiseinj.report.terminal import MOST_NAMED, gain_text, number
from torch_noiseinj.report.variants import Variant, shared_keys, terms_of
from torch_noiseinj.store.sweep import Job, Sweep, is_list


class Difference(NamedTuple):
    setting: str
    reference: str
    data: str  # which, if the sweep has several
    keys: Tree
    row: Row
    over: Row
    gain: Gain

    def record(self) -> dict[str, Any]:
        row, over, metric = self.row, self.over, self.row.run.metric
        record = {"setting": self.setting, "reference": self.reference} | self.keys
        record |= {field: getattr(row.point, field) for field in SETTING_FIELDS}
        record |= {"level": row.shown_level, "ridge": row.setting("ridge"), "metric": metric.name}
        shared = row.trials.keys() & over.trials.keys()
        row, over = (replace(each, trials={index: each.trials[index] for index in shared}) for each in (row, over))
        record |= {"trials": len(shared)}
        record |= {"score": row.rounded(row.score), "reference_score": row.rounded(over.score)} | self.gain.columns(row)
        theory = metric.cost(over.predicted(metric.quantity) - row.predicted(metric.quantity))
        return record | {"gain_theory": row.rounded(theory)}


def differences(sweep: Sweep, variants: list[Variant]) -> list[Difference]:
    """Each value of a key against its first. The points of two jobs are matched in their order."""
    variant_of = {job.folder: variant for variant in variants for job in variant.jobs}
    acting = [key for keys in sweep.dimensions for key in keys]
    settings = list(group_by(sweep.jobs, lambda job: tuple(map(job.keys.get, acting))).values())  # with all seeds

    def rows_of(job: Job) -> list[Row]:
        return [variant_of[job.folder].rows[point.as_asked()] for point in job.results.run.points]

    def alike_but_for(keys: list[str]) -> Iterable[list[list[Job]]]:
        return group_by(settings, lambda jobs: tuple(jobs[0].keys[key] for key in acting if key not in keys)).values()

    found: dict[tuple[Row, Row], Difference] = {}
    for keys in sweep.dimensions:
        lists_points = any(is_list(job.keys[key]) for job in sweep.jobs for key in set(keys) - set(sweep.variant_keys))
        if lists_points or not set(keys).isdisjoint(sweep.data_keys):
            continue
        for first, *rest in alike_but_for(keys):
            for jobs in rest:
                own, theirs = rows_of(jobs[0]), rows_of(first[0])
                names = [", ".join(map(term_label, terms_of(each[0], keys))) for each in (jobs, first)]
                data = ", ".join(term_label(t) for t in variant_of[jobs[0].folder].terms if t.key in sweep.data_keys)
                for row, over in zip(own, theirs, strict=True) if len(own) == len(theirs) else ():
                    is_alike = row.point.values((*SAMPLE_FIELDS, "condition")) == over.point.values(
                        (*SAMPLE_FIELDS, "condition")
                    )
                    if is_alike and row is not over and row.trials.keys() & over.trials.keys():
                        pair = Difference(names[0], names[1], data, shared_keys(jobs), row, over, gain(row, over))
                        found.setdefault((row, over), pair)
    return list(found.values())


def _line(group: list[Difference]) -> str:
    first, gains = group[0], [each.gain for each in group]
    start = f"  {first.setting} against {first.reference}{first.data and f' ({first.data})'}: "
    if len(group) == 1:
        return f"{start}gain {gain_text(first.gain, first.row)}"
    least, most = (number(pick(each.mean for each in gains), "+", first.row.score) for pick in (min, max))
    better, worse = sum(each.low > 0 for each in gains), sum(each.high < 0 for each in gains)
    return f"{start}clearly better at {better} of {len(group)} points and worse at {worse}; gains {least} to {most}"


def differences_text(found: list[Difference]) -> str:
    groups = list(group_by(found, lambda each: (each.setting, each.reference, each.data)).values())
    lines = [_line(group) for group in groups[:MOST_NAMED]]
    if len(groups) > MOST_NAMED:
        lines.append(f"  and {len(groups) - MOST_NAMED} more in differences.csv")
    return "\n".join(["Paired on the same data, where a gain above 0 is better:", *lines]) if lines else ""
