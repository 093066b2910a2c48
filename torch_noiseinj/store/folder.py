"""The records in a run folder: one of the run, and one file for each finished trial.

A trial depends only on the configuration and its own number, and its file appears atomically under that number. So
processes that share a folder lose no trial and count none twice. Nothing is written before there is a result, so a
command that fails at once leaves the folder as it was.
"""

import contextlib
import errno
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from torch_noiseinj._util.files import write_atomically
from torch_noiseinj._util.printing import warn
from torch_noiseinj.config.points import Point
from torch_noiseinj.data.model_file import MODEL
from torch_noiseinj.store.identity import Work, conflict, identity
from torch_noiseinj.store.outputs import Outputs, not_from_a_run
from torch_noiseinj.store.reading import is_cut_short, read_run, read_trial
from torch_noiseinj.store.records import OUTDATED, Measurement, Results, RunRecord, TrialRecord

QUIET_SECONDS = 3  # of waiting for the lock


def _work(record: RunRecord | TrialRecord) -> Work:
    digest = record.data.digest if isinstance(record, RunRecord) else record.digest
    return Work(record.config, digest, record.folds)


class _Seen(NamedTuple):
    """A trial's file as it was last read."""

    stamp: tuple[int, ...]
    trial: TrialRecord | None
    measurements: dict[Point, Measurement]


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.outputs = Outputs(folder)
        self._record = folder / "run.json"
        self._seen: dict[int, _Seen] = {}
        self._committed = False

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Held while anything is written. The system frees it if its holder dies, which it would not a soft lock."""
        lock = FileLock(self.folder / ".lock", fallback_to_soft=False)
        try:
            try:
                lock.acquire(timeout=QUIET_SECONDS)
            except Timeout:
                print(f"Waiting for another process that is writing to {self.folder} ...", file=sys.stderr, flush=True)
                lock.acquire()
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise OSError(
                f"the file system of {self.folder} has no flock, without which jobs could overwrite each other's "
                "trials. Choose an out on another one, or mount it with locks (Lustre: -o flock; NFS: without nolock)"
            ) from error
        try:
            yield
        finally:
            lock.release()

    def run(self) -> RunRecord | None:
        return read_run(self._record)

    def load(self) -> RunRecord:
        run = self.run()
        if run is None:
            raise ValueError(f"{self.folder} has no readable run.json; name a run's folder, or run its command again")
        return run

    def _any_record(self) -> RunRecord | TrialRecord | None:
        return self.run() or next(filter(None, map(self._read_trial, self._indices())), None)

    def work(self) -> Work | None:
        """What is stored here, by the run's record or else by a trial's."""
        record = self._any_record()
        return None if record is None else _work(record)

    def outdated_by(self) -> str | None:
        record = self._any_record()
        return None if record is None else record.outdated_by

    def cannot_grow(self, outdated_by: str) -> ValueError:
        return ValueError(
            f"the run in {self.folder} cannot be continued or changed, because {OUTDATED[outdated_by]}. New "
            "trials would not be comparable. "
            "It still opens with noiseinj report and ni.load_run, and its model still predicts. To run it "
            "anew, give its whole command with another out"
        )

    def open(self, run: RunRecord, outputs: list[str]) -> RunRecord:
        """Check that the run may start, continue or grow here, and that it is free to write ``outputs``.

        Return it with what is stored already: the tuned values of its points, and its predictions if they still hold.
        """
        if self.folder.is_file():
            raise ValueError(f"out={self.folder} is a file; name a folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.lock():
            stored, trials = self._check(run)
            self.outputs.check_free(outputs, has_records=self._record.exists() or bool(trials))
        if stored is not None and stored.outdated_by:  # the command can only ask for its reports again
            return stored.model_copy(update={"config": run.config})
        records: list[RunRecord | TrialRecord] = [*trials, *([] if stored is None else [stored])]
        known = {point.as_asked(): point for points in _point_lists(records) for point in points}
        run = run.model_copy(update={"points": [known.get(point.as_asked(), point) for point in run.points]})
        if stored is not None:
            run = run.model_copy(update={"choices": stored.choices})
        if stored is not None and _same_predictions(stored, run):
            run = run.model_copy(update={"predictions": stored.predictions})
        return run

    def _check(self, run: RunRecord) -> tuple[RunRecord | None, list[TrialRecord]]:
        """The stored records that ``run`` builds on. Finished work that it contradicts is refused."""
        stored, by_index = self.run(), {index: self._read_trial(index) for index in self._indices()}
        trials = [trial for trial in by_index.values() if trial is not None]
        if stored is None:
            self._check_not_foreign(by_index)
        work = _work(run)
        if outdated_by := next(filter(None, (trial.outdated_by for trial in trials)), None):
            if (
                stored is None
                or not _has_same_points(stored, run)
                or conflict(_work(stored), work._replace(folds=None))
            ):
                raise self.cannot_grow(outdated_by)
            return stored, trials
        finished: list[RunRecord | TrialRecord] = [*trials]
        if stored is not None and stored.config.schedule.trials == 0 and not trials:  # the theory alone is a result too
            finished.append(stored)
        for record in {repr((each.config, getattr(each, "digest", None))): each for each in finished}.values():
            if reason := conflict(_work(record), work):
                raise ValueError(f"out={self.folder} holds {reason}. For a separate run, choose another out")
        if stored is not None and (stored.outdated_by or conflict(_work(stored), work)):
            stored = None  # it never finished a trial
        return stored, trials

    def _check_not_foreign(self, trials: dict[int, TrialRecord | None]) -> None:
        """Without a readable run.json, files under the records' names may be someone else's."""
        suspects = [self._record] if self._record.exists() else []
        if not any(trials.values()):
            suspects += map(self._path, trials)
        for path in suspects:
            if not ((self.folder / "trials").is_dir() and is_cut_short(path.read_bytes())):
                raise not_from_a_run(self.folder, path.relative_to(self.folder).as_posix())

    def commit(self, run: RunRecord) -> None:
        """Make the folder this run's, if it is not yet. The lock must be held."""
        if self._committed:
            return
        stored, trials = self._check(run)  # another command may have got here since
        self.outputs.start_ledger()
        if stored is None and not trials and MODEL in self.outputs.own():
            warn(f"{self.folder / MODEL} is of an earlier run, until one on a table has finished all its trials here")
        for trial in trials:
            if trial.points is None and (points := self._implied_points(trial, run)) != run.points:
                self._write_trial(trial.model_copy(update={"points": points}))  # while run.json still lists them
        (self.folder / "trials").mkdir(exist_ok=True)
        if run != stored:
            write_atomically(self._record, run.model_dump_json(indent=1))
        self._committed = True

    def _path(self, index: int) -> Path:
        return self.folder / "trials" / f"{index:06d}.json"

    def _indices(self) -> list[int]:
        paths = [path for path in self.folder.glob("trials/*.json") if path.stem.isdecimal()]
        return sorted(int(path.stem) for path in paths if path == self._path(int(path.stem)))

    def _read_trial(self, index: int) -> TrialRecord | None:
        trial = read_trial(self._path(index))
        return trial if trial is not None and trial.index == index else None

    def _write_trial(self, trial: TrialRecord) -> None:
        write_atomically(self._path(trial.index), trial.model_dump_json())

    def _implied_points(self, trial: TrialRecord, run: RunRecord) -> list[Point]:
        """The points of a trial in format 1 are those of a run with its very configuration."""
        own = identity(*_work(trial))
        if identity(*_work(run)) == own:
            return run.points
        stored = self.run()
        if stored is None or identity(*_work(stored)) != own:
            raise ValueError(
                f"{self._path(trial.index)} is of a smaller run, whose run.json is gone. Run that run's own command "
                "once before you add to it"
            )
        return stored.points

    def _look(self, run: RunRecord, index: int) -> _Seen:
        path = self._path(index)
        if not path.exists():
            return _Seen((), None, {})
        status = path.stat()
        stamp = status.st_ino, status.st_mtime_ns, status.st_size
        if index not in self._seen or self._seen[index].stamp != stamp:
            self._seen[index] = _Seen(stamp, *self._understand(run, index))
        return self._seen[index]

    def _understand(self, run: RunRecord, index: int) -> tuple[TrialRecord | None, dict[Point, Measurement]]:
        if trial := self._read_trial(index):
            if reason := conflict(_work(trial), _work(run), may_shrink=True):
                raise ValueError(f"{self._path(index)} is of {reason}")
            points = self._implied_points(trial, run) if trial.points is None else trial.points
            if len(points) == len(trial.measurements):
                return trial, dict(zip(points, trial.measurements, strict=True))
        print(f"notice: {self._path(index)} is damaged; it counts as missing, and a run recomputes it", file=sys.stderr)
        return None, {}

    def measurements(self, run: RunRecord, index: int) -> dict[Point, Measurement]:
        return self._look(run, index).measurements

    def baselines(self, run: RunRecord, index: int) -> dict[str, dict[str, float]]:
        trial = self._look(run, index).trial
        return {} if trial is None else trial.baselines

    def add(
        self, run: RunRecord, index: int, measured: dict[Point, Measurement], baselines: dict[str, dict[str, float]]
    ) -> None:
        """Store new measurements of a trial beside those that it has."""
        with self.lock():
            self.commit(run)
            _, earlier, kept = self._look(run, index)
            environments = [] if earlier is None else [*earlier.earlier_environments, earlier.environment]
            merged = kept | measured
            trial = TrialRecord(
                index=index,
                config=run.config,
                environment=run.environment,
                earlier_environments=[each for each in environments if each != run.environment],
                digest=run.data.digest,
                folds=run.folds,
                points=list(merged),
                measurements=list(merged.values()),
                baselines=self.baselines(run, index) | baselines,
            )
            self._write_trial(trial)

    def beyond(self, trials: int) -> int:
        """How many trials are stored besides the first ``trials``."""
        return sum(index >= trials for index in self._indices())

    def results(self, run: RunRecord) -> Results:
        """The measurements in the first ``trials`` trials."""
        trials = {
            index: self.measurements(run, index) for index in self._indices() if index < run.config.schedule.trials
        }
        by_point = [{index: each[point] for index, each in trials.items() if point in each} for point in run.points]
        baselines: dict[str, dict[int, dict[str, float]]] = {}
        for index in trials if run.config.diagnostics.baselines else ():
            for name, scores in self.baselines(run, index).items():
                baselines.setdefault(name, {})[index] = scores
        return Results(run, by_point, baselines)


def _point_lists(records: list[RunRecord | TrialRecord]) -> list[list[Point]]:
    """Most trials list the same points as the one before."""
    lists: list[list[Point]] = []
    for record in records:
        if record.points is not None and record.points not in lists[-1:]:
            lists.append(record.points)
    return lists


def _has_same_points(stored: RunRecord, run: RunRecord) -> bool:
    return [point.as_asked() for point in stored.points] == [point.as_asked() for point in run.points]


def _same_predictions(stored: RunRecord, run: RunRecord) -> bool:
    """Whether the stored predictions are those that ``run`` would make."""

    def inputs(record: RunRecord) -> tuple[object, ...]:
        grid, reporting = record.config.grid, record.config.reporting
        return record.points, grid.x_axis, grid.panels, reporting.verdict, reporting.copies_margin, reporting.maps

    return inputs(stored) == inputs(run)
