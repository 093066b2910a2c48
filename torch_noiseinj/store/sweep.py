"""The keys in which the jobs of a sweep differ, and what those differences mean."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.schema import Tree, flatten
from torch_noiseinj.augment import AUGMENTATIONS, METHODS
from torch_noiseinj.config.declared import is_under, keys_where, keys_with
from torch_noiseinj.config.key import Effect
from torch_noiseinj.store.identity import identity, with_top_level_names
from torch_noiseinj.store.records import Results, RunRecord

_DIGEST = "data.digest"
_OUTDATED = "outdated"  # trials of an earlier procedure are never pooled with today's
# These are no keys that a user sets. They show a difference in the samples, the code or the procedure.
_EVIDENCE = (_DIGEST, _OUTDATED, "fingerprints")
_STORED_ONLY_WHERE_USED = (*AUGMENTATIONS, "tuning", "fingerprints")


class Job(NamedTuple):
    """One run of a sweep."""

    folder: str
    keys: Tree  # those in which the jobs differ; None where this job does not have one
    results: Results


class Sweep(NamedTuple):
    jobs: list[Job]
    # The keys that affect the results, other than the seed. Those that always change together form one dimension.
    dimensions: list[list[str]]
    variant_keys: list[str]  # those of them that one run cannot list, such as input_dim or solver
    data_keys: list[str]  # those of the variant keys that change the samples, or what is scored on them


def is_list(value: Any) -> bool:
    """Whether the value of a job's key is a list. It is then text, as it would be typed."""
    return str(value).startswith("[")


def _as_cell(value: Any) -> Any:
    """A key's value as a table shows it. A list of one value is that value."""
    if isinstance(value, list):
        return _as_cell(value[0]) if len(value) == 1 else f"[{','.join(str(_as_cell(each)) for each in value)}]"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    return "null" if value is None else value


def _all_keys(run: RunRecord) -> Tree:
    keys = run.choices | flatten(run.config.tree()) | {_DIGEST: run.data.digest, _OUTDATED: bool(run.outdated_by)}
    of_one_process = keys_with(Effect.PLACE)
    return {key: _as_cell(value) for key, value in keys.items() if key not in of_one_process}


def _differing(jobs: list[Tree]) -> list[str]:
    """The keys that have more than one value. Lacking the keys of an unused method is no difference."""

    def values_of(key: str) -> set[Any]:
        return {job.get(key) for job in jobs} - ({None} if is_under(key, _STORED_ONLY_WHERE_USED) else set())

    return [key for key in dict.fromkeys(key for job in jobs for key in job) if len(values_of(key)) > 1]


def _unexplained_evidence(jobs: list[Tree], variant_keys: list[str]) -> list[str]:
    """The digests and fingerprints that differ between jobs with the same keys, as after a file has changed."""
    alike = group_by(jobs, lambda job: tuple(map(job.get, variant_keys))).values()
    return list(dict.fromkeys(key for group in alike for key in _differing(group) if is_under(key, _EVIDENCE)))


def _effective_keys(runs: Iterable[RunRecord], samples_differ: bool) -> tuple[set[str], set[str]]:
    """The keys and groups that affect any of the runs, other than the seed; and those of them that a run can list."""
    identities = [identity(run.config, run.data.digest) for run in runs]
    effective = {key for each in identities for key in each.keys} - {"seed"}
    effective |= {"custom", "network", "pretrained", "metric"}  # an identity has these in another form, or not at all
    if samples_differ:  # the keys for reading act through the digest
        effective.add("data")
    return effective, with_top_level_names(key for each in identities for key in each.listed)


def _sort_key(value: Any) -> tuple[float, float, str]:
    """Numbers ascend, and plain ridge is the first method. The other values are compared with the first."""
    if isinstance(value, int | float):
        return 0, value, ""
    return 1, METHODS.index(value) if value in METHODS else len(METHODS), str(value)


def _dimensions(jobs: list[Job], keys: list[str]) -> list[list[str]]:
    """The keys in groups, each of which divides the jobs in the same way."""

    def division_by(key: str) -> tuple[int, ...]:
        values = [job.keys[key] for job in jobs]
        return tuple(map(values.index, values))

    return list(group_by(keys, division_by).values())


def sweep_of(runs: dict[str, Results]) -> Sweep:
    """The sweep that some runs form. They are given by the names of their folders."""
    all_keys = {folder: _all_keys(results.run) for folder, results in runs.items()}
    differing = _differing(list(all_keys.values()))
    set_by_user = [key for key in differing if not is_under(key, _EVIDENCE)]
    effective, listable = _effective_keys((results.run for results in runs.values()), _DIGEST in differing)
    compared = [key for key in set_by_user if is_under(key, effective)]
    variant_keys = [key for key in compared if not is_under(key, listable)]

    # Such jobs must not be averaged, so the evidence counts as one more key in which they differ.
    evidence = _unexplained_evidence(list(all_keys.values()), variant_keys)
    shown, compared, variant_keys = set_by_user + evidence, compared + evidence, variant_keys + evidence

    jobs = [Job(folder, {key: all_keys[folder].get(key) for key in shown}, runs[folder]) for folder in runs]
    jobs.sort(key=lambda job: [_sort_key(value) for value in job.keys.values()])
    of_samples = {_DIGEST, *keys_where(lambda key: key.changes_samples)}
    return Sweep(jobs, _dimensions(jobs, compared), variant_keys, [k for k in variant_keys if is_under(k, of_samples)])
