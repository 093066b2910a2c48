"""Jobs that differ only in their points and seeds, as the one run that could have listed them all."""

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.trees import merged
from torch_noiseinj.config.points import CONDITION_KEYS, Point
from torch_noiseinj.store.configuration import Config, parse_config
from torch_noiseinj.store.records import Measurement, PointPrediction, Predictions, Results
from torch_noiseinj.store.sweep import Job


def _pooled_predictions(jobs: list[Job], positions: dict[Point, int]) -> Predictions:
    """Join the jobs' predictions, in the order of the pooled points' ``positions``. The maps are left out."""
    by_position: dict[int, PointPrediction] = {}
    curves = []
    for job in jobs:
        stored = required("predictions", job.results.run.predictions)
        new_positions = [positions[point.as_asked()] for point in job.results.run.points]
        by_position = dict(zip(new_positions, stored.points, strict=True)) | by_position
        for curve in stored.curves:
            curves.append(curve.model_copy(update={"points": [new_positions[old] for old in curve.points]}))
    in_order = [by_position[position] for position in range(len(positions))]
    of_one_job: dict[str, object] = {"strength_maps": [], "winner_map": None, "tuned": []}
    return stored.model_copy(update={"points": in_order, "curves": curves} | of_one_job)


def _pooled_config(jobs: list[Job], trials: int) -> Config:
    """Return the first job's configuration, with that many trials and with the test conditions of all jobs."""
    trees = [job.results.run.config.tree() for job in jobs]
    tree = merged(*reversed(trees)) | {"trials": trials}
    for key in (*CONDITION_KEYS, "corruptions"):
        tree[key] = list(dict.fromkeys(value for job_tree in trees for value in job_tree[key]))
    return parse_config(tree, stored=True)


def pooled(jobs: list[Job], seeds: list[int]) -> Results:
    """Join the results of several jobs into those of one run that has all their points and all their trials.

    Each trial gets a new number, from its old one and from its seed's place among all ``seeds`` of the sweep. So trials
    with the same data have the same number in every pool, and one that two jobs both did counts once.
    """
    points: dict[Point, Point] = {}  # by what was asked for, since the theory's tuning may differ in the last digit
    measurements: dict[Point, dict[int, Measurement]] = {}
    baselines: dict[str, dict[int, dict[str, float]]] = {}
    trials_of_seed: dict[int, int] = {}

    def renumbered(seed: int, number: int) -> int:
        return number * len(seeds) + seeds.index(seed)

    for job in jobs:
        run, seed = job.results.run, job.results.run.config.schedule.seed
        trials_of_seed[seed] = max(trials_of_seed.get(seed, 0), run.config.schedule.trials)
        for point, by_trial in zip(run.points, job.results.measurements, strict=True):
            points.setdefault(point.as_asked(), point)
            for number, measurement in by_trial.items():
                measurements.setdefault(point.as_asked(), {}).setdefault(renumbered(seed, number), measurement)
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
        "pooled_seeds": tuple(sorted(trials_of_seed)),
        "predictions": _pooled_predictions(jobs, {point: position for position, point in enumerate(points)}),
    }
    record = jobs[0].results.run.model_copy(update=changes)
    return Results(record, [measurements.get(point, {}) for point in points], baselines)
