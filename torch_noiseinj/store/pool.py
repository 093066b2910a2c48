"""Jobs that differ only in their points and seeds, as the one run that could have listed them all."""

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.schema import merged
from torch_noiseinj.config.points import Point
from torch_noiseinj.store.configuration import parse_config
from torch_noiseinj.store.records import Measurement, Prediction, Predictions, Results
from torch_noiseinj.store.sweep import Job


def _predictions(jobs: list[Job], positions: dict[Point, int]) -> Predictions:
    points: dict[int, Prediction] = {}
    curves = []
    for job in jobs:
        stored = required("predictions", job.results.run.predictions)
        moved = [positions[point.as_asked()] for point in job.results.run.points]
        points = dict(zip(moved, stored.points, strict=True)) | points
        curves += [each.model_copy(update={"points": [moved[i] for i in each.points]}) for each in stored.curves]
    in_order = [points[index] for index in range(len(positions))]
    return stored.model_copy(update={"points": in_order, "curves": curves, "strength_maps": [], "winner_map": None})


def pooled(jobs: list[Job], seeds: list[int]) -> Results:
    """A trial's number follows from its own and from its seed's place among all ``seeds`` of the sweep.

    So trials with the same data have the same number in every pool, and one that two jobs both did counts once.
    """
    points: dict[Point, Point] = {}
    measurements: dict[Point, dict[int, Measurement]] = {}
    baselines: dict[str, dict[int, dict[str, float]]] = {}
    planned: dict[int, int] = {}

    def numbered(seed: int, index: int) -> int:
        return index * len(seeds) + seeds.index(seed)

    for job in jobs:
        run, seed = job.results.run, job.results.run.config.schedule.seed
        planned[seed] = max(planned.get(seed, 0), run.config.schedule.trials)
        for point, trials in zip(run.points, job.results.measurements, strict=True):
            points.setdefault(point.as_asked(), point)
            for index, each in trials.items():
                measurements.setdefault(point.as_asked(), {}).setdefault(numbered(seed, index), each)
        for name, scores in job.results.baselines.items():
            baselines.setdefault(name, {}).update({numbered(seed, index): each for index, each in scores.items()})

    runs = [job.results.run for job in jobs]
    trees = [run.config.tree() for run in runs]
    config = merged(*reversed(trees)) | {"trials": sum(planned.values())}
    for key in ("test_std", "corruptions"):
        config[key] = list(dict.fromkeys(value for tree in trees for value in tree[key]))
    # Once all jobs have finished, a point with fewer seeds than others lacks nothing.
    if all(job.results.finished == job.results.run.config.schedule.trials for job in jobs):
        config["trials"] = min(len(measurements.get(point, ())) for point in points)
    changes = {
        "config": parse_config(config),
        "points": list(points.values()),
        "metrics": list(dict.fromkeys(metric for run in runs for metric in run.metrics)),
        "pooled_seeds": tuple(sorted(planned)),
        "predictions": _predictions(jobs, {point: index for index, point in enumerate(points)}),
    }
    return Results(runs[0].model_copy(update=changes), [measurements.get(point, {}) for point in points], baselines)
