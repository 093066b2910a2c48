"""Doing the trials that a folder lacks. Small ones run side by side, since one alone cannot keep the cores busy."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from torch_noiseinj._util.printing import is_verbose, say
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj._util.threads import meanwhile, side_by_side, workers_for
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.quantities import CONSTANT
from torch_noiseinj.config.run import Schedule
from torch_noiseinj.run.publish import publish_live
from torch_noiseinj.run.trial import Trials
from torch_noiseinj.store.folder import BaselineScores, Store
from torch_noiseinj.store.records import Measurement, RunRecord

LIVE_SECONDS = 60  # between updates of results.csv and TensorBoard during a run


class _Task(NamedTuple):
    """What one trial still lacks."""

    trial: int
    points: list[Point]
    with_baselines: bool


def trial_seed(schedule: Schedule, number: int) -> int:
    """Return the seed from which the trial of that number draws its data, its features and its copies."""
    return derive_seed(schedule.seed, Stream.TRIAL, number)


def _unfinished(store: Store, record: RunRecord, trials: Trials, numbers: Iterable[int]) -> Iterator[_Task]:
    """Yield a task for each of the numbered trials that still lacks a measurement or its baselines.

    The store is asked only when the next task is needed, since another process may get there first.
    """
    for number in numbers:
        stored, baselines = store.measurements(record, number), store.baselines(record, number)
        trial = trials.for_trial(number)
        points = [point for point in record.points if not trial.is_done(point, stored.get(point))]
        # Every condition with baselines has the constant one, so that shows whether they were fitted.
        lacks_baselines = any(condition.key(CONSTANT) not in baselines for condition in trials.with_baselines)
        if points or lacks_baselines:
            yield _Task(number, points, lacks_baselines)


def _announce(record: RunRecord, device: torch.device, tasks: list[_Task], total: int) -> None:
    """Print how many points the run has, how many of its ``total`` trials are left, and how much of them is done."""
    points = "1 point" if len(record.points) == 1 else f"{len(record.points)} points"
    say(f"{points} on {device} in {record.config.training.dtype}; {len(tasks)} of {total} trials to do")
    if kept := sum(len(record.points) - len(task.points) for task in tasks):
        say(f"Those trials keep {kept} finished measurements, and only add what is new")


def do_trials(
    store: Store,
    record: RunRecord,
    trials: Trials,
    schedule: Schedule,
    trial_bytes: float,
    with_predictions: Callable[[], RunRecord],
) -> None:
    """Do those trials of this process's shard that the store lacks, and store each as soon as it is finished.

    ``trial_bytes`` is about how much memory one trial takes. ``with_predictions`` returns the record with the
    theory's predictions, which is stored with the first trial. The reports are updated now and then along the way.
    """

    @torch.no_grad()
    def do(task: _Task) -> tuple[int, dict[Point, Measurement], BaselineScores]:
        seed = trial_seed(schedule, task.trial)
        fit_baselines = trials.baselines(task.trial, seed) if task.with_baselines else lambda: {}
        with meanwhile(fit_baselines, in_a_thread=device.type != "cpu") as baselines:  # beside a GPU, the CPU is idle
            return task.trial, trials.for_trial(task.trial).measure(task.points, seed), baselines()

    device = trials.procedure.device
    shard = range(schedule.shard, schedule.trials, schedule.shards)  # the numbers of this process's trials
    if not shard:
        return
    missing = list(_unfinished(store, record, trials, shard))
    if missing and record.outdated_by:
        raise store.cannot_grow(record.outdated_by)
    _announce(record, device, missing, len(shard))
    if not missing:
        return

    torch.linalg.cholesky_ex(torch.ones(1, 1, device=device))  # CUDA's linear algebra must be loaded by one thread
    pause = 0.1 if sys.stderr.isatty() else 30  # seconds between updates of the bar, each of which a log file keeps
    progress = tqdm(
        desc="trials",
        total=len(shard),
        initial=len(shard) - len(missing),
        mininterval=pause,
        unit="trial",
        disable=not is_verbose(),
    )
    tasks = _unfinished(store, record, trials, [task.trial for task in missing])  # asks the store again, lazily
    workers = workers_for(device, trials.procedure.has_user_code, trial_bytes, len(missing))
    results = side_by_side(do, tasks, workers)
    reported = time.monotonic()
    with progress, contextlib.closing(results):
        for finished, (number, measurements, baselines) in enumerate(results, 1):
            store.add(with_predictions(), number, measurements, baselines)
            progress.update()
            if time.monotonic() - reported > LIVE_SECONDS and finished < len(missing):
                publish_live(store, with_predictions())
                reported = time.monotonic()
