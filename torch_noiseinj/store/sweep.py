"""The keys in which the jobs of a sweep differ, what those differences mean, and pooling the jobs that allow it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.trees import Tree, flatten, merged
from torch_noiseinj.augment import AUGMENTATIONS, METHODS
from torch_noiseinj.config.declared import is_under, keys_where, keys_with
from torch_noiseinj.config.key import Effect
from torch_noiseinj.config.points import CONDITION_KEYS, Point
from torch_noiseinj.store.configuration import Config, parse_config
from torch_noiseinj.store.identity import fingerprint_keys, identity, with_top_level_names
from torch_noiseinj.store.records import Measurement, PointPrediction, Predictions, Results, RunRecord

NAME = "name"
_DIGEST = "data.digest"
_OUTDATED = "outdated"  # trials of an earlier procedure are never pooled with today's
# These are no keys that a user sets. They show a difference in the samples, the code or the procedure.
_HIDDEN_KEYS = (_DIGEST, _OUTDATED, "fingerprints")
_STORED_ONLY_WHERE_USED = (*AUGMENTATIONS, "tuning", "fingerprints")
_LARGEST_SHOWN_WHOLE = 1e15  # a larger float is shown with an exponent, since its last digits mean nothing


class Job(NamedTuple):
    """One run of a sweep."""

    folder: str
    keys: Tree  # those in which the jobs differ; None where this job does not have one
    results: Results

    def values(self, keys: Iterable[str]) -> tuple[Any, ...]:
        return tuple(self.keys[key] for key in keys)


class Sweep(NamedTuple):
    """Several runs that are reported together, and the keys in which they differ."""

    jobs: list[Job]
    # The keys that affect the results, other than the seed. Those that always change together form one dimension.
    dimensions: list[list[str]]
    variant_keys: list[str]  # those of them that one run cannot list, such as input_dim or solver
    data_keys: list[str]  # those of the variant keys that change the samples, or what is scored on them
    is_merged: bool = True  # False for a run that is reported on its own

    @property
    def compared_keys(self) -> list[str]:
        """The keys of all dimensions."""
        return [key for dimension in self.dimensions for key in dimension]

    @property
    def has_every_seed_everywhere(self) -> bool:
        """Whether every setting was run with the same seeds."""
        return len({frozenset(job.keys.get("seed") for job in jobs) for jobs in self.jobs_by(self.compared_keys)}) == 1

    def jobs_by(self, keys: list[str]) -> list[list[Job]]:
        """Group the jobs that agree in these keys."""
        return list(group_by(self.jobs, lambda job: job.values(keys)).values())


def sweep_of_one(results: Results) -> Sweep:
    """Return a run as a sweep with one job and no swept key."""
    return Sweep([Job("", {}, results)], dimensions=[], variant_keys=[], data_keys=[], is_merged=False)


def is_list(value: Any) -> bool:
    """Whether a value in ``Job.keys`` stands for a list. Lists are kept there as text, such as ``[1,2]``."""
    return str(value).startswith("[")


def _as_cell(value: Any) -> Any:
    """Return a key's value as a table shows it: a list as text, a list of one value as that value, 2.0 as 2."""
    if isinstance(value, list):
        return _as_cell(value[0]) if len(value) == 1 else f"[{','.join(str(_as_cell(item)) for item in value)}]"
    if isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST_SHOWN_WHOLE:
        return int(value)
    return "null" if value is None else value


def _all_keys(run: RunRecord) -> Tree:
    """Return everything in which a run can differ from another, by dotted keys, with values as a table shows them."""
    keys = run.choices | flatten(run.config.tree()) | {_DIGEST: run.data.digest, _OUTDATED: bool(run.outdated_by)}
    keys |= {NAME: run.name} | fingerprint_keys(run.config)
    of_one_process = keys_with(Effect.PLACE)
    return {key: _as_cell(value) for key, value in keys.items() if key not in of_one_process}


def _differing(jobs: list[Tree]) -> list[str]:
    """Return the keys whose value is not the same in all jobs. Lacking the keys of an unused method does not count."""

    def values_of(key: str) -> set[Any]:
        values = {job.get(key) for job in jobs}
        return values - {None} if is_under(key, _STORED_ONLY_WHERE_USED) else values

    all_keys = dict.fromkeys(key for job in jobs for key in job)
    return [key for key in all_keys if len(values_of(key)) > 1]


def _hidden_differences(jobs: list[Tree], variant_keys: list[str]) -> list[str]:
    """Return the hashes of data or code that differ between jobs although the user gave them the same keys.

    That happens when a file, or the code of an augmentation, was changed between two jobs.
    """
    alike = group_by(jobs, lambda job: tuple(map(job.get, variant_keys))).values()
    differing = dict.fromkeys(key for group in alike for key in _differing(group))
    return [key for key in differing if is_under(key, _HIDDEN_KEYS)]


def _effective_keys(runs: Iterable[RunRecord], samples_differ: bool) -> tuple[set[str], set[str]]:
    """Return the keys other than the seed that affect any of the runs, and those of them that can take a list."""
    identities = [identity(run.config, run.data.digest) for run in runs]
    effective = {key for of_run in identities for key in of_run.keys} - {"seed"}
    effective |= {"custom", "network", "pretrained", "metric"}  # an identity has these in another form, or not at all
    effective.add(NAME)  # runs that the user has named differently are never averaged
    if samples_differ:  # the keys for reading act through the digest
        effective.add("data")
    return effective, with_top_level_names(key for of_run in identities for key in of_run.listed)


def _sort_key(value: Any) -> tuple[float, float, str]:
    """Return a key that sorts numbers first, then the built-in methods in their usual order, then other text.

    The order matters, because the reports compare every other job with the first.
    """
    if isinstance(value, int | float):
        return 0, value, ""
    return 1, METHODS.index(value) if value in METHODS else len(METHODS), str(value)


def _dimensions(jobs: list[Job], keys: list[str]) -> list[list[str]]:
    """Group the keys that always change together from job to job, such as those that one overlay file sets."""

    def first_job_with_same_value(key: str) -> tuple[int, ...]:
        """Number the jobs by their values: a, b, a gives (0, 1, 0), and so does any key that changes with it."""
        values = [job.keys[key] for job in jobs]
        return tuple(values.index(value) for value in values)

    return list(group_by(keys, first_job_with_same_value).values())


def sweep_of(runs: dict[str, Results]) -> Sweep:
    """Work out in which keys some runs differ, and return them as a sweep. ``runs`` is keyed by their folders.

    Of the keys that differ, all are ``shown``. Those that affect the results are ``compared``. Those of them that one
    run cannot list divide the jobs into variants, and the ``data_keys`` among these change the samples.
    """
    all_keys = {folder: _all_keys(results.run) for folder, results in runs.items()}
    differing = _differing(list(all_keys.values()))
    set_by_user = [key for key in differing if not is_under(key, _HIDDEN_KEYS)]
    set_by_user.sort(key=lambda key: key != NAME)  # the name comes first
    effective, listable = _effective_keys((results.run for results in runs.values()), _DIGEST in differing)
    compared = [key for key in set_by_user if is_under(key, effective)]
    variant_keys = [key for key in compared if not is_under(key, listable)]

    # Jobs with the same keys but other data or code must not be averaged, so the hashes of those count as keys too.
    hidden = _hidden_differences(list(all_keys.values()), variant_keys)
    shown, compared, variant_keys = set_by_user + hidden, compared + hidden, variant_keys + hidden

    jobs = [Job(folder, {key: all_keys[folder].get(key) for key in shown}, runs[folder]) for folder in runs]
    jobs.sort(key=lambda job: [_sort_key(value) for value in job.keys.values()])
    of_samples = {_DIGEST, *keys_where(lambda key: key.changes_samples)}
    if _DIGEST in differing:
        of_samples.add(NAME)
    data_keys = [key for key in variant_keys if is_under(key, of_samples)]
    return Sweep(jobs, _dimensions(jobs, compared), variant_keys, data_keys)


def _pooled_predictions(jobs: list[Job], positions: dict[Point, int]) -> Predictions:
    """Join the jobs' predictions. The maps and the tuned predictions, which are for one job only, are left out.

    ``positions`` gives each point's place among the pooled points. A curve names its points by their places, so those
    are renumbered.
    """
    by_position: dict[int, PointPrediction] = {}
    curves = []
    for job in jobs:
        stored = required("predictions", job.results.run.predictions)
        new_positions = [positions[point.as_asked()] for point in job.results.run.points]
        by_position = dict(zip(new_positions, stored.points, strict=True)) | by_position  # the first job wins
        for curve in stored.curves:
            curves.append(curve.model_copy(update={"points": [new_positions[old] for old in curve.points]}))
    in_order = [by_position[position] for position in range(len(positions))]
    by_chance = stored.sampling_distance  # the same in all jobs
    return Predictions(points=in_order, curves=curves, strength_maps=[], winner_map=None, sampling_distance=by_chance)


def _pooled_config(jobs: list[Job], trials: int) -> Config:
    """Return the first job's configuration, with that many trials and with the test conditions of all jobs."""
    trees = [job.results.run.config.tree() for job in jobs]
    tree = merged(*reversed(trees)) | {"trials": trials}  # the first job wins
    for key in (*CONDITION_KEYS, "corruptions"):
        tree[key] = list(dict.fromkeys(value for job_tree in trees for value in job_tree[key]))
    return parse_config(tree, stored=True)


def pooled(sweep: Sweep, jobs: list[Job]) -> Results:
    """Join some jobs that differ only in their points and seeds into the one run that could have listed them all.

    Each trial gets a new number, from its old one and from its seed's place among all seeds of the sweep. So trials
    with the same data have the same number in every pool, and one that two jobs both did counts once.
    """
    seeds = sorted({job.results.run.config.schedule.seed for job in sweep.jobs})
    points: dict[Point, Point] = {}  # by what was asked for, since the theory's tuning may differ in the last digit
    measurements: dict[Point, dict[int, Measurement]] = {}
    baselines: dict[str, dict[int, dict[str, float]]] = {}
    trials_of_seed: dict[int, int] = {}
    on_all_rows: dict[Point, dict[int, Measurement]] = {}

    def renumbered(seed: int, number: int) -> int:
        return number * len(seeds) + seeds.index(seed)

    for job in jobs:
        run, seed = job.results.run, job.results.run.config.schedule.seed
        trials_of_seed[seed] = max(trials_of_seed.get(seed, 0), run.config.schedule.trials)
        for point, by_trial in zip(run.points, job.results.measurements, strict=True):
            points.setdefault(point.as_asked(), point)
            for number, measurement in by_trial.items():
                measurements.setdefault(point.as_asked(), {}).setdefault(renumbered(seed, number), measurement)
        for point, by_seed in zip(run.points, run.all_rows, strict=False):
            on_all_rows[point.as_asked()] = by_seed | on_all_rows.get(point.as_asked(), {})
        for name, scores_by_trial in job.results.baselines.items():
            for number, scores in scores_by_trial.items():
                baselines.setdefault(name, {})[renumbered(seed, number)] = scores

    trials = sum(trials_of_seed.values())
    if all(job.results.finished == job.results.run.config.schedule.trials for job in jobs):
        # Some points may have fewer seeds than others, but they must not be reported as unfinished.
        trials = min(len(measurements.get(point, ())) for point in points)
    changes = {
        "config": _pooled_config(jobs, trials),
        "points": list(points.values()),
        "metrics": list(dict.fromkeys(metric for job in jobs for metric in job.results.run.metrics)),
        "all_rows": [on_all_rows.get(point, {}) for point in points],
        "pooled_seeds": tuple(sorted(trials_of_seed)),
        "predictions": _pooled_predictions(jobs, {point: position for position, point in enumerate(points)}),
    }
    record = jobs[0].results.run.model_copy(update=changes)
    return Results(record, [measurements.get(point, {}) for point in points], baselines)
