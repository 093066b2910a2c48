"""The records in a run folder: one of the run, and one file for each finished trial.

A trial depends only on the configuration and its own number, and its file appears atomically under that number. So
processes that share a folder lose no trial and count none twice. Nothing is written before there is a result, so a
command that fails at once leaves the folder as it was.
"""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch_noiseinj._util.files import write_atomically
from torch_noiseinj._util.printing import warn
from torch_noiseinj.config.points import Point
from torch_noiseinj.data.model_file import MODEL
from torch_noiseinj.store.identity import RunDefinition, conflict
from torch_noiseinj.store.locking import locked
from torch_noiseinj.store.outputs import Outputs, not_from_a_run
from torch_noiseinj.store.records import OUTDATED, Measurement, Results, RunRecord, TrialRecord, is_cut_short

RUN_FILE = "run.json"

Record = RunRecord | TrialRecord
BaselineScores = dict[str, dict[str, float]]  # by the baseline's name, and then by quantity


def _definition_of(record: Record) -> RunDefinition:
    """Return the configuration, the data and the folds that a record was made with."""
    digest = record.data.digest if isinstance(record, RunRecord) else record.digest
    return RunDefinition(record.config, digest, record.folds)


class _CachedTrial(NamedTuple):
    """A trial's file as it was last read."""

    stamp: tuple[int, ...]  # changes whenever the file is replaced
    trial: TrialRecord | None  # None if the file is missing or damaged
    measurements: dict[Point, Measurement]


class Store:
    """Reads and writes the records in one run's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.outputs = Outputs(folder)
        self._run_file = folder / RUN_FILE
        self._cache: dict[int, _CachedTrial] = {}
        self._committed: RunRecord | None = None

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Return the folder's lock, which must be held while anything is written to it."""
        return locked(self.folder)

    def run(self) -> RunRecord | None:
        """Return the stored record of the run, or ``None`` if it is missing or damaged."""
        return RunRecord.read(self._run_file)

    def load(self) -> RunRecord:
        """Return the stored record of the run, which must exist."""
        run = self.run()
        if run is None:
            raise ValueError(f"{self.folder} has no readable run.json; name a run's folder, or run its command again")
        return run

    def _any_record(self) -> Record | None:
        """Return the run's record or, if that is lost, the record of the first readable trial."""
        return self.run() or next(filter(None, map(self._read_trial, self._trial_numbers())), None)

    def definition(self) -> RunDefinition | None:
        """Return the configuration, the data's hash and the folds of the stored run, or ``None`` if there is no run."""
        record = self._any_record()
        return None if record is None else _definition_of(record)

    def outdated_by(self) -> str | None:
        """Return the change in how trials are computed that keeps the stored run from growing, if there is one."""
        record = self._any_record()
        return None if record is None else record.outdated_by

    def cannot_grow(self, outdated_by: str) -> ValueError:
        """Return the error that refuses to add to a run whose trials an earlier release computed differently."""
        return ValueError(
            f"the run in {self.folder} cannot be continued or changed, because {OUTDATED[outdated_by]}. New trials "
            "would not be comparable. It still opens with noiseinj report and ni.load_run, and its model still "
            "predicts. To run it anew, give its whole command with another out"
        )

    def open(self, run: RunRecord, outputs: list[str]) -> RunRecord:
        """Check that the run may start, continue or grow here, and that it is free to write the files ``outputs``.

        Return the run's record, completed by what is stored already: the tuned values of its points, the overlay files
        that its first command chose, its cross-validations on all rows, and its predictions if they still hold.
        """
        if self.folder.is_file():
            raise ValueError(f"out={self.folder} is a file; name a folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.lock():
            stored, trials = self._compatible_records(run)
            self.outputs.check_free(outputs, has_records=self._run_file.exists() or bool(trials))
        if stored is None:
            return _with_stored_tuning(run, trials)
        if stored.outdated_by:  # the command can only ask for its reports again
            return stored.model_copy(update={"config": run.config})
        run = _with_stored_tuning(run, [*trials, stored])
        on_all_rows = dict(zip(stored.points, stored.all_rows, strict=False))
        kept = {"choices": stored.choices, "all_rows": [on_all_rows.get(point, {}) for point in run.points]}
        run = run.model_copy(update=kept)
        return run.model_copy(update={"predictions": stored.predictions}) if _same_predictions(stored, run) else run

    def _compatible_records(self, run: RunRecord) -> tuple[RunRecord | None, list[TrialRecord]]:
        """Return the stored run and trials that ``run`` builds on. Raise if it contradicts any finished result.

        Trials that an earlier release computed differently (``outdated_by``) only allow a command that asks for nothing
        new. The stored run is returned as ``None`` if it is missing, or if it differs but has no result to lose.
        """
        stored, wanted = self.run(), _definition_of(run)
        by_number = {number: self._read_trial(number) for number in self._trial_numbers()}
        trials = [trial for trial in by_number.values() if trial is not None]
        if stored is None:
            self._refuse_foreign_files(by_number)
        if reasons := [trial.outdated_by for trial in trials if trial.outdated_by]:
            if stored is None or not _asks_for_nothing_new(run, stored):
                raise self.cannot_grow(reasons[0])
            return stored, trials

        finished: list[Record] = [*trials]
        if stored is not None and stored.config.schedule.trials == 0 and not trials:  # the theory alone is a result too
            finished.append(stored)
        definitions = {repr(earlier): earlier for earlier in map(_definition_of, finished)}  # most trials have the same
        for earlier in definitions.values():
            if reason := conflict(earlier, wanted):
                raise ValueError(f"out={self.folder} holds {reason}. For a separate run, choose another out")
        if stored is not None and (stored.outdated_by or conflict(_definition_of(stored), wanted)):
            stored = None  # it never finished a trial, so nothing is lost by replacing it
        return stored, trials

    def _refuse_foreign_files(self, trials: dict[int, TrialRecord | None]) -> None:
        """Raise if a file with a record's name may be someone else's, which the run would overwrite.

        This is for a folder without a readable run.json. ``trials`` has each trial's record, or ``None`` if it is
        unreadable. One readable trial clears all the trials' files. Any other unreadable file passes only if it looks
        like a record that a crash cut short, in a folder that has a run's subfolder ``trials``.
        """
        suspects = [self._run_file] if self._run_file.exists() else []
        if not any(trials.values()):
            suspects += map(self._trial_file, trials)
        for path in suspects:
            is_damaged_record = (self.folder / "trials").is_dir() and is_cut_short(path.read_bytes())
            if not is_damaged_record:
                raise not_from_a_run(self.folder, path.relative_to(self.folder).as_posix())

    def commit(self, run: RunRecord) -> None:
        """Write run.json, which makes the folder this run's. A repeated call does nothing. The lock must be held."""
        if self._committed is not None and self._committed.all_rows == run.all_rows:
            return
        stored, trials = self._compatible_records(run)  # another command may have written here since it was opened
        self.outputs.start_ledger()  # the list of the files that a run has written, and so may replace
        if stored is None and not trials and MODEL in self.outputs.unchanged():
            warn(
                f"{self.folder / MODEL} is of an earlier run in this folder. It stays until a run on your own data has "
                "finished all its trials here, and saved its model"
            )
        for trial in trials:
            # A trial of format 1 relies on the points in run.json, and so needs its own before those change.
            if trial.points is None and (points := self._points_of_old_trial(trial, run)) != run.points:
                self._write_trial(trial.model_copy(update={"points": points}))
        (self.folder / "trials").mkdir(exist_ok=True)
        if run != stored:
            write_atomically(self._run_file, run.model_dump_json(indent=1))
        self._committed = run

    def _trial_file(self, number: int) -> Path:
        return self.folder / "trials" / f"{number:06d}.json"

    def _trial_numbers(self) -> list[int]:
        """Return the numbers of the trials that have a file, in ascending order."""
        paths = [path for path in self.folder.glob("trials/*.json") if path.stem.isdecimal()]
        return sorted(int(path.stem) for path in paths if path == self._trial_file(int(path.stem)))

    def _read_trial(self, number: int) -> TrialRecord | None:
        """Return a trial's record, or ``None`` if its file is missing, is damaged or holds another trial."""
        trial = TrialRecord.read(self._trial_file(number))
        return trial if trial is not None and trial.index == number else None

    def _write_trial(self, trial: TrialRecord) -> None:
        write_atomically(self._trial_file(trial.index), trial.model_dump_json())

    def _points_of_old_trial(self, trial: TrialRecord, run: RunRecord) -> list[Point]:
        """Return the points of a trial in format 1, whose file does not list them.

        They are the points of a run with exactly the trial's configuration: this run, or else the one in run.json.
        """
        trial_identity = _definition_of(trial).identity
        if _definition_of(run).identity == trial_identity:
            return run.points
        stored = self.run()
        if stored is None or _definition_of(stored).identity != trial_identity:
            raise ValueError(
                f"{self._trial_file(trial.index)} is from a run with fewer settings, whose run.json is gone. Give the "
                "original command of that run once to restore it, and then add your settings"
            )
        return stored.points

    def _cached_trial(self, run: RunRecord, number: int) -> _CachedTrial:
        """Return a trial with its measurements. Its file is parsed again only if it has changed."""
        path = self._trial_file(number)
        if not path.exists():
            return _CachedTrial(stamp=(), trial=None, measurements={})
        status = path.stat()
        stamp = status.st_ino, status.st_mtime_ns, status.st_size
        if number not in self._cache or self._cache[number].stamp != stamp:
            self._cache[number] = _CachedTrial(stamp, *self._parse_trial(run, number))
        return self._cache[number]

    def _parse_trial(self, run: RunRecord, number: int) -> tuple[TrialRecord | None, dict[Point, Measurement]]:
        """Return a trial's record, and its measurements by their points. A damaged file counts as missing."""
        path = self._trial_file(number)
        if trial := self._read_trial(number):
            if reason := conflict(_definition_of(trial), _definition_of(run), may_shrink=True):
                raise ValueError(f"{path} is of {reason}")
            points = self._points_of_old_trial(trial, run) if trial.points is None else trial.points
            if len(points) == len(trial.measurements):
                return trial, dict(zip(points, trial.measurements, strict=True))
        print(f"notice: {path} is damaged; that trial counts as missing, and the next run redoes it", file=sys.stderr)
        return None, {}

    def measurements(self, run: RunRecord, number: int) -> dict[Point, Measurement]:
        """Return what the trial of that number has measured so far."""
        return self._cached_trial(run, number).measurements

    def baselines(self, run: RunRecord, number: int) -> BaselineScores:
        """Return the scores of the baselines that the trial of that number has fitted so far."""
        trial = self._cached_trial(run, number).trial
        return {} if trial is None else trial.baselines

    def add(self, run: RunRecord, number: int, measured: dict[Point, Measurement], baselines: BaselineScores) -> None:
        """Store new measurements of a trial beside those that it has."""
        with self.lock():
            self.commit(run)
            earlier = self._cached_trial(run, number).trial
            environments = [] if earlier is None else [*earlier.earlier_environments, earlier.environment]
            measurements = self.measurements(run, number) | measured
            trial = TrialRecord(
                index=number,
                config=run.config,
                environment=run.environment,
                earlier_environments=[versions for versions in environments if versions != run.environment],
                digest=run.data.digest,
                folds=run.folds,
                points=list(measurements),
                measurements=list(measurements.values()),
                baselines=self.baselines(run, number) | baselines,
            )
            self._write_trial(trial)

    def count_beyond(self, trials: int) -> int:
        """Return how many trials are stored besides the first ``trials``."""
        return sum(number >= trials for number in self._trial_numbers())

    def results(self, run: RunRecord) -> Results:
        """Return the stored measurements of the run's points. Trials beyond those that it asks for are left out."""
        numbers = [number for number in self._trial_numbers() if number < run.config.schedule.trials]
        by_trial = {number: self.measurements(run, number) for number in numbers}
        by_point = [
            {number: measured[point] for number, measured in by_trial.items() if point in measured}
            for point in run.points
        ]
        baselines: dict[str, dict[int, dict[str, float]]] = {}
        if run.config.diagnostics.baselines:
            for number in numbers:
                for name, scores in self.baselines(run, number).items():
                    baselines.setdefault(name, {})[number] = scores
        return Results(run, by_point, baselines)


def _with_stored_tuning(run: RunRecord, records: Sequence[Record]) -> RunRecord:
    """Return the run with the strengths and ridges that the theory chose for its points when they were stored.

    The theory might now choose slightly different ones, and the stored measurements would then belong to no point.
    """
    stored_points = {point.as_asked(): point for record in records for point in record.points or ()}
    return run.model_copy(update={"points": [stored_points.get(point.as_asked(), point) for point in run.points]})


def _asks_for_nothing_new(run: RunRecord, stored: RunRecord) -> bool:
    """Whether ``run`` asks for the same points as the stored run, on the same data, and for no more."""
    same_points = [point.as_asked() for point in stored.points] == [point.as_asked() for point in run.points]
    without_folds = _definition_of(run)._replace(folds=None)  # the outdated formats recorded none
    return same_points and not conflict(_definition_of(stored), without_folds)


def _same_predictions(stored: RunRecord, run: RunRecord) -> bool:
    """Whether the stored predictions are those that ``run`` would make."""

    def what_predictions_depend_on(record: RunRecord) -> tuple[object, ...]:
        grid, reporting = record.config.grid, record.config.reporting
        wanted = reporting.verdict, reporting.copies_margin, record.config.diagnostics.bias_variance
        return record.points, grid.x_axis, grid.panels, reporting.maps, reporting.map_axes, *wanted

    return what_predictions_depend_on(stored) == what_predictions_depend_on(run)
