"""Writing the merged result of several runs."""

from pathlib import Path

from torch_noiseinj._util.hashing import short_hash
from torch_noiseinj.report.sweep import render_sweep
from torch_noiseinj.run.publish import replace_reports, tensorboard_hint
from torch_noiseinj.run.sweeps import is_run, read_sweep
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.naming import RUNS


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
    if is_run(out):  # the reports there are that run's
        out = out / "merged"
    report = render_sweep(sweep)
    report.draw(style or sweep.jobs[0].results.run.config.reporting.style)
    out.mkdir(parents=True, exist_ok=True)
    store = Store(out)
    with store.lock():
        replace_reports(store, report)
    print(f"\n{report.text}\n\nMerged results and plots: {out}\n{tensorboard_hint(out, report)}")
