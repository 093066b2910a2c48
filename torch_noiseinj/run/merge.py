"""Finding and reading the runs of a sweep, and writing their merged result."""

from pathlib import Path

from torch_noiseinj._util.hashing import short_hash
from torch_noiseinj._util.printing import warn
from torch_noiseinj.report.render import render
from torch_noiseinj.run.experiment import stored_results
from torch_noiseinj.run.publish import replace_reports, tensorboard_hint
from torch_noiseinj.store.folder import RUN_FILE, Store
from torch_noiseinj.store.locking import LOCK_FILE
from torch_noiseinj.store.naming import RUNS
from torch_noiseinj.store.sweep import Sweep, sweep_of


def _is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).exists()


def _jobs_in(folder: Path) -> list[Path]:
    """Return the subfolders that hold a sweep's jobs. That of a failed job may have only its lock file."""
    return sorted({path.parent for name in (RUN_FILE, LOCK_FILE) for path in folder.glob(f"*/{name}")})


def is_one_run(folders: list[Path]) -> bool:
    """Whether the folders name a single run, rather than a sweep or several runs."""
    return len(folders) == 1 and (_is_run(folders[0]) or not _jobs_in(folders[0]))


def read_sweep(folders: list[Path], prefers_jobs: bool = False) -> Sweep:
    """Read the runs in some folders as one sweep. Each folder holds a run, or has the jobs of a sweep as subfolders.

    A folder that holds both a run and jobs counts as the run, unless ``prefers_jobs`` is set.
    """
    runs = {}  # by the resolved path, so that a run which is named twice counts once
    for folder in folders:
        is_sweep = prefers_jobs or not is_one_run([folder])
        run_folders = _jobs_in(folder) if is_sweep else [folder]
        for path in run_folders:
            store = Store(path)
            record = store.run() if is_sweep else store.load()  # only ``load`` raises if there is no record
            if record is not None:
                runs[path.resolve()] = str(path), stored_results(store, record)
            elif not (path / "jobs.csv").exists():  # a merged result is no job
                warn(f"{path} has no finished trial, so it is left out")
    if not runs:
        raise ValueError(f"there is no finished run in {', '.join(map(str, folders)) or 'an empty list of folders'}")
    return sweep_of(dict(runs.values()))


def merge(folders: list[Path], out: Path | None, style: str | None = None) -> None:
    """Write one report for all the runs in some folders, into ``out``, and print its summary.

    Without ``out``, the report of one sweep goes into the sweep's own folder, and that of several into a new one.
    """
    sweep = read_sweep(folders, prefers_jobs=folders == [out])
    if out is None:
        name = f"compared-{short_hash(sorted(str(folder.resolve()) for folder in folders))}"
        out = folders[0] if len(folders) == 1 else RUNS / name
    if out.is_file():
        raise ValueError(f"--out {out} is a file; name a folder")
    if _is_run(out):  # the reports there are that run's
        out = out / "merged"
    report = render(sweep)
    report.draw(style or sweep.jobs[0].results.run.config.reporting.style)
    out.mkdir(parents=True, exist_ok=True)
    store = Store(out)
    with store.lock():
        replace_reports(store, report)
    print(f"\n{report.text}\n\nMerged results and plots: {out} (summary.txt has the details)")
    print(tensorboard_hint(out, report))
