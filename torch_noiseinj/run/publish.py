"""From the stored records, through the reports, to files. A report that cannot be written loses no trial."""

import shlex
import sys
from pathlib import Path

from torch_noiseinj._util.printing import say, warn
from torch_noiseinj.data.model_file import MODEL
from torch_noiseinj.report.render import Report, render
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.outputs import SPLITS, fallback_name
from torch_noiseinj.store.records import RunRecord


def tensorboard_hint(folder: Path, report: Report) -> str:
    """Return the text that tells the user how to start TensorBoard on a folder, and which address to open."""
    program = Path(sys.executable).with_name("tensorboard")  # it may be in an environment that is not active
    command = [str(program) if program.exists() else "tensorboard", "--logdir", str(folder / "tensorboard")]
    return f"TensorBoard: {shlex.join(command)}\n  then open {report.events.address}"


def _write(store: Store, report: Report) -> dict[str, Path]:
    """Write a report's files and its TensorBoard events into the folder. Return the path that each file went to."""
    written = store.outputs.write(report.files)
    try:
        report.events.write(store.folder / "tensorboard")
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        warn(f"TensorBoard's files are not up to date: {error}")
    return written


def replace_reports(store: Store, report: Report) -> None:
    """Write a report, and remove the reports of earlier commands that it does not replace, since they are stale.

    Files that the user has changed stay, and so do the model and the splits. The folder's lock must be held.
    """
    current = {path.name for path in _write(store, report).values()}
    from_data = MODEL, fallback_name(MODEL), SPLITS, fallback_name(SPLITS)  # the records cannot give these again
    store.outputs.remove(store.outputs.unchanged().keys() - {*current, *report.files, *from_data})


def publish(store: Store, record: RunRecord, *, commit: bool = True, style: str | None = None) -> Report:
    """Write every report of a run, and print its summary. With ``commit``, write its record too."""
    with store.lock():  # whoever writes last has seen every trial that finished before
        if commit:
            store.commit(record)
        store.outputs.start_ledger()  # the list of the files that a run has written, and so may replace
        report = render(store.results(record))
        report.draw(style or record.config.reporting.style)
        replace_reports(store, report)
    say(f"\n{report.text}\n\nResults and plots: {store.folder} (summary.txt has the details)")
    trials = record.config.schedule.trials
    if unused := store.count_beyond(trials):
        say(f"trials={trials} leaves {unused} stored trials out of the reports; raise trials to use them")
    return report


def publish_live(store: Store, record: RunRecord) -> None:
    """Update the tables and TensorBoard during a run. If they cannot be written, warn, and let the run go on."""
    try:
        with store.lock():
            store.commit(record)
            _write(store, render(store.results(record)))
    except OSError as error:
        warn(f"the reports could not be updated: {error}")
