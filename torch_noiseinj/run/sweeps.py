"""Finding and reading the runs of a sweep."""

from pathlib import Path

from torch_noiseinj._util.printing import warn
from torch_noiseinj.run.experiment import stored_results
from torch_noiseinj.store.folder import RUN_FILE, Store
from torch_noiseinj.store.locking import LOCK_FILE
from torch_noiseinj.store.sweep import Sweep, sweep_of


def is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).exists()


def _jobs_in(folder: Path) -> list[Path]:
    """Return the subfolders that hold a sweep's jobs. That of a failed job may have only its lock file."""
    return sorted({path.parent for name in (RUN_FILE, LOCK_FILE) for path in folder.glob(f"*/{name}")})


def is_one_run(folders: list[Path]) -> bool:
    """Whether the folders name a single run, rather than a sweep or several runs."""
    return len(folders) == 1 and (is_run(folders[0]) or not _jobs_in(folders[0]))


def read_sweep(folders: list[Path], prefers_jobs: bool = False) -> Sweep:
    """Read the runs in some folders as one sweep. Each folder holds a run, or has the jobs of a sweep as subfolders.

    One that does both counts as the run, unless ``prefers_jobs``.
    """
    runs = {}
    for folder in folders:
        is_sweep = prefers_jobs or not is_one_run([folder])
        for path in _jobs_in(folder) if is_sweep else [folder]:
            store = Store(path)
            record = store.run() if is_sweep else store.load()
            if record is not None:
                runs[path.resolve()] = str(path), stored_results(store, record)
            elif not (path / "jobs.csv").exists():  # a merged result is no job
                warn(f"{path} has no finished trial, so it is left out")
    if not runs:
        raise ValueError(f"there is no finished run in {', '.join(map(str, folders)) or 'an empty list of folders'}")
    return sweep_of(dict(runs.values()))
