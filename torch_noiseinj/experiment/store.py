"""A run folder: one record of the run, and one file for each finished trial.

A trial depends only on the configuration and its own number, and its file appears atomically under that
number. So processes that share a folder need no coordination to lose no trial and count none twice.
"""

import json
import sys
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from torch_noiseinj.experiment.config import Config
from torch_noiseinj.experiment.records import FORMAT, Results, RunRecord, TrialRecord
from torch_noiseinj.files import write_atomically

Record = TypeVar("Record", RunRecord, TrialRecord)


def _read(path: Path, kind: type[Record]) -> Record | None:
    """The record, or ``None`` if the file is missing or damaged."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] <= FORMAT:
            return kind.model_validate(stored)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    raise ValueError(f"{path} has format {stored['format']}, from a newer torch_noiseinj; upgrade to open it")


def identity(config: Config, table_digest: str | None) -> dict[str, Any]:
    return config.identity() | {"data.path (its contents)": table_digest}


def _run_identity(run: RunRecord) -> dict[str, Any]:
    return identity(run.config, run.table.digest if run.table else None)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._record = folder / "run.json"
        self._trials: dict[int, TrialRecord] = {}
        self._damaged: set[int] = set()

    def lock(self) -> FileLock:
        """Held while the run record or the reports are written. The system frees it if its holder dies."""
        return FileLock(self.folder / ".lock")

    def open(self, run: RunRecord) -> RunRecord:
        """Start the run here, or join the same run. Return it with the points that its trials measure."""
        if self.folder.is_file():
            raise ValueError(f"out={self.folder} is a file; name a folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.lock():
            stored = _read(self._record, RunRecord)
            if stored is not None:
                self._check_same(_run_identity(stored), run)
                run = stored.model_copy(update={"config": run.config})
            elif (self.folder / "results.csv").exists() and not (self.folder / "trials").exists():
                raise ValueError(f"out={self.folder} has a results.csv that is not from a run; choose another out")
            for index in self._indices():
                self.trial(run, index)  # refuses the trials of another run, even if its record is gone
            if run != stored:
                (self.folder / "trials").mkdir(exist_ok=True)
                write_atomically(self._record, run.model_dump_json(indent=1))
        return run

    def release_if_empty(self) -> None:
        """Free the folder for a corrected configuration."""
        with self.lock():
            if not self._indices():
                self._record.unlink(missing_ok=True)

    def load(self) -> RunRecord:
        run = _read(self._record, RunRecord)
        if run is None:
            raise ValueError(f"{self.folder} has no readable run.json; name a run's folder, or run its command again")
        return run

    def _check_same(self, stored: dict[str, Any], run: RunRecord) -> None:
        wanted = _run_identity(run)
        if keys := sorted(key for key in stored.keys() | wanted.keys() if stored.get(key) != wanted.get(key)):
            changes = "; ".join(f"{key} was {stored.get(key)!s:.40}, is now {wanted.get(key)!s:.40}" for key in keys)
            raise ValueError(f"out={self.folder} holds a different run ({changes}). Choose another out")

    def _path(self, index: int) -> Path:
        return self.folder / "trials" / f"{index:06d}.json"

    def _indices(self) -> list[int]:
        return sorted({int(path.stem) for path in self.folder.glob("trials/*.json") if path.stem.isdecimal()})

    def trial(self, run: RunRecord, index: int) -> TrialRecord | None:
        path = self._path(index)
        if index not in self._trials and path.exists():
            trial = _read(path, TrialRecord)
            if trial is not None:
                self._check_same(identity(trial.config, trial.table_digest), run)
            if trial is not None and trial.index == index and len(trial.measurements) == len(run.points):
                self._trials[index] = trial
            elif index not in self._damaged:
                self._damaged.add(index)
                print(f"notice: {path} is damaged; it counts as missing, and a run recomputes it", file=sys.stderr)
        return self._trials.get(index)

    def add(self, trial: TrialRecord) -> None:
        write_atomically(self._path(trial.index), trial.model_dump_json())
        self._trials[trial.index] = trial

    def results(self, run: RunRecord) -> Results:
        """The finished trials among the first ``trials``, in order."""
        trials = (self.trial(run, index) for index in self._indices() if index < run.config.trials)
        return Results(run, [trial for trial in trials if trial is not None])
