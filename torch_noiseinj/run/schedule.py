"""Doing the trials that a folder lacks. Small ones run side by side, since one alone cannot keep the cores busy."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from torch_noiseinj._util.memory import capacity
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj._util.threads import side_by_side
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.quantities import CONSTANT
from torch_noiseinj.config.run import Schedule
from torch_noiseinj.run.publish import publish_live
from torch_noiseinj.run.trial import Trials
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.records import Measurement, RunRecord

LIVE_SECONDS = 60  # between updates of results.csv and TensorBoard during a run
_SMALL_BYTES = 2**29  # a trial that needs more has products large enough for all cores
_GPU_WORKERS = 4  # while one trial's kernels run, the others make their data and launch theirs


class _Task(NamedTuple):
    trial: int
    points: list[Point]
    with_baselines: bool


def trial_seed(schedule: Schedule, index: int) -> int:
    return derive_seed(schedule.seed, Stream.TRIAL, index)


def workers(trials: Trials, trial_bytes: float, count: int) -> int:
    """How many of ``count`` trials run at once. A user's own code may not be safe in threads."""
    device, own = trials.procedure.device, trials.procedure.own
    if own.custom or own.frozen or (device.type == "cpu" and trial_bytes > _SMALL_BYTES):
        return 1
    most = min(count, torch.get_num_threads(), int(capacity(device) / (4 * trial_bytes)))
    return most if device.type == "cpu" else min(most, _GPU_WORKERS)


def do_trials(store: Store, record: RunRecord, trials: Trials, schedule: Schedule, trial_bytes: float) -> None:
    """``trial_bytes`` is about how much memory one trial takes."""

    def tasks(indices: range | list[int]) -> Iterator[_Task]:
        """Looked up as late as possible, since another process may get there first."""
        for index in indices:
            stored, baselines = store.measurements(record, index), store.baselines(record, index)
            own = trials.numbered(index)
            points = [point for point in record.points if not own.is_done(point, stored.get(point))]
            lacks_baselines = any(each.key(CONSTANT) not in baselines for each in trials.with_baselines)
            if points or lacks_baselines:
                yield _Task(index, points, lacks_baselines)

    @torch.no_grad()
    def do(task: _Task) -> tuple[int, dict[Point, Measurement], dict[str, dict[str, float]]]:
        seed = trial_seed(schedule, task.trial)
        measured = trials.numbered(task.trial).measure(task.points, seed)
        return task.trial, measured, trials.baselines(seed) if task.with_baselines else {}

    mine, device = range(schedule.shard, schedule.trials, schedule.shards), trials.procedure.device
    if not mine:
        return
    missing = {task.trial: len(task.points) for task in tasks(mine)}
    if missing and record.outdated_by:
        raise store.cannot_grow(record.outdated_by)
    count = "1 point" if len(record.points) == 1 else f"{len(record.points)} points"
    print(f"{count} on {device} in {record.config.training.dtype}; {len(missing)} of {len(mine)} trials to do")
    if kept := sum(len(record.points) - each for each in missing.values()):
        print(f"Those trials keep {kept} finished measurements")
    if not missing:
        return

    torch.linalg.cholesky_ex(torch.ones(1, 1, device=device))  # CUDA's linear algebra must be loaded by one thread
    pause = 0.1 if sys.stderr.isatty() else 30  # a log file keeps every update
    progress = tqdm(desc="trials", total=len(mine), initial=len(mine) - len(missing), mininterval=pause, unit="trial")
    results = side_by_side(do, tasks(list(missing)), workers(trials, trial_bytes, len(missing)))
    reported = time.monotonic()
    with progress, contextlib.closing(results):
        for result in results:
            store.add(record, *result)
            progress.update()
            if time.monotonic() - reported > LIVE_SECONDS and progress.n < len(mine):
                publish_live(store, record)
                reported = time.monotonic()
