"""A run from start to finish: plan it, do the trials that are missing, and report."""

import contextlib
import hashlib
import shlex
import sys
import time
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from torch_noiseinj.devices import resolve_device
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.experiment import table_trial, trial
from torch_noiseinj.experiment.config import Config
from torch_noiseinj.experiment.plan import held_out_rows, make_points
from torch_noiseinj.experiment.records import Results, RunRecord, TableRecord, TrialRecord, environment
from torch_noiseinj.experiment.report.write import write_reports
from torch_noiseinj.experiment.store import Store, identity
from torch_noiseinj.fit.kernels import full_precision
from torch_noiseinj.streams import Stream, derive_seed
from torch_noiseinj.tables.saved import load_model
from torch_noiseinj.tables.table import Table, load_table

LIVE_SECONDS = 60  # between updates of results.csv and TensorBoard during a run


def short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def tensorboard_hint(folder: Path) -> str:
    program = Path(sys.executable).with_name("tensorboard")  # it may be in an environment that is not active
    return (
        f"TensorBoard: {shlex.join([str(program) if program.exists() else 'tensorboard', '--logdir', str(folder)])}\n"
        "  then open http://localhost:6006/?smoothing=0#custom_scalars"
    )


def run(config: Config) -> float:
    """Return the lowest mean test error among the points; without trials, the lowest predicted one."""
    device = resolve_device(config.device)
    table = None if config.synthetic else load_table(config.data)
    record = _plan(config, table, device)
    name = short_hash(identity(config, record.table.digest if record.table else None))
    store = Store(Path(config.out or f"runs/{config.data.name}-{name}").expanduser())
    record = store.open(record)
    if table is not None:
        print(*table.description, sep="\n")
    try:
        with full_precision(device), torch.no_grad():
            _do_trials(store, record, table, device)
    except NumericalError:
        store.release_if_empty()
        raise
    except KeyboardInterrupt:
        print("\nInterrupted: reporting the finished trials. The same command finishes the rest.", file=sys.stderr)
        report(store, record)
        raise
    error = report(store, record)
    results = store.results(record)
    if table is not None and len(results.trials) == config.trials:
        _save_best_model(store, results, table, device)
    print(tensorboard_hint(store.folder / "tensorboard"))
    return error


def report(store: Store, record: RunRecord) -> float:
    with store.lock():  # whoever writes last has seen every trial that finished before
        text, error = write_reports(store.folder, store.results(record))
    print(f"\n{text}\n\nResults and plots: {store.folder}")
    return error


def _plan(config: Config, table: Table | None, device: torch.device) -> RunRecord:
    summary = None
    if table is not None:
        summary = TableRecord(
            digest=table.digest,
            classifies=table.classes is not None,
            test_rows=held_out_rows(config, table),
            description=table.description,
        )
    points = make_points(config, table, device)
    return RunRecord(config=config, environment=environment(device), table=summary, points=points)


def _do_trials(store: Store, record: RunRecord, table: Table | None, device: torch.device) -> None:
    config, versions = record.config, environment(device)
    mine = range(config.shard, config.trials, config.shards)
    missing = [index for index in mine if store.trial(record, index) is None]
    if not mine:
        return
    print(f"{len(record.points)} points on {device} in {config.dtype}; {len(missing)} of {len(mine)} trials to do")
    reported = time.monotonic()
    done, pause = len(mine) - len(missing), 0.1 if sys.stderr.isatty() else 30  # a log file keeps every update
    for index in tqdm(missing, "trials", len(mine), mininterval=pause, initial=done, unit="trial", disable=not missing):
        if store.trial(record, index) is not None:  # another process got there first
            continue
        seed = derive_seed(config.seed, Stream.TRIAL, index)
        if table is None:
            measurements = trial.measure(config, record.points, seed, device)
        else:
            measurements = table_trial.measure(config, record.points, table, seed, device)
        digest = record.table.digest if record.table else None
        store.add(
            TrialRecord(
                index=index, config=config, environment=versions, table_digest=digest, measurements=measurements
            )
        )
        if time.monotonic() - reported > LIVE_SECONDS and index != missing[-1]:
            with store.lock():
                write_reports(store.folder, store.results(record), figures=False)
            reported = time.monotonic()


def _save_best_model(store: Store, results: Results, table: Table, device: torch.device) -> None:
    """Refit the point with the lowest cross-validated error on all rows. The test rows have no say."""
    estimates = [[each.estimated_error for each in done.measurements] for done in results.trials]
    point, path = (results.run.points[np.array(estimates, dtype=float).mean(0).argmin()], store.folder / "model.npz")
    model = None
    with contextlib.suppress(FileNotFoundError, ValueError):
        model = load_model(path)
    if model is None or model.metadata.training["point"] != point.model_dump_json():
        with full_precision(device), torch.no_grad():
            model = table_trial.fit_on_all_rows(results.run.config, point, table, device)
        model.save(path)
    training = model.metadata.training
    print(
        f"Best by cross-validation, refitted on all rows: {point.method}, strength {training['level']:g}, "
        f"ridge {training['ridge']:.3g}\n  noiseinj predict {shlex.quote(str(path))} NEW_TABLE"
    )
