"""A run from start to finish: plan it, predict, measure what is missing, and report."""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from torch_noiseinj._util.devices import full_precision, resolve_device
from torch_noiseinj._util.files import csv_text
from torch_noiseinj._util.printing import warn
from torch_noiseinj._util.schema import flatten
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.run import Schedule
from torch_noiseinj.data import Source
from torch_noiseinj.data.model_file import MODEL
from torch_noiseinj.losses import LOSSES
from torch_noiseinj.metrics import METRICS
from torch_noiseinj.report.render import main_files
from torch_noiseinj.run.best_model import save_best_model
from torch_noiseinj.run.checks import check_trials
from torch_noiseinj.run.memory import trial_memory
from torch_noiseinj.run.plan import make_points
from torch_noiseinj.run.predict import predict
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.run.publish import publish, tensorboard_hint
from torch_noiseinj.run.schedule import do_trials, trial_seed
from torch_noiseinj.run.trial import Trials
from torch_noiseinj.run.user_code import Objects
from torch_noiseinj.store.configuration import Config
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.identity import Work, identity
from torch_noiseinj.store.naming import RUNS, default_folder
from torch_noiseinj.store.outputs import SPLITS
from torch_noiseinj.store.records import DataRecord, MetricRecord, Results, RunRecord, environment


class Experiment(NamedTuple):
    """A run that is ready to start."""

    config: Config  # with the fingerprints of its own code
    source: Source
    procedure: Procedure
    points: list[Point]


def prepare(config: Config, source: Callable[[], Source] | None = None, given: Objects | None = None) -> Experiment:
    """``source`` and ``given`` take the place of the files and the code that ``config`` would name."""
    resolve_device(config.schedule.device)  # before a large table is read
    samples = config.source_kind(config.source) if source is None else source()
    procedure = Procedure.of(config, samples, given)
    points, own = make_points(config, samples, procedure), procedure.own
    if config.schedule.trials:
        procedure = procedure.with_shared_folds(samples, points)
        check_trials(config, samples, procedure, points)
    fingerprints = {}
    if own.custom or own.frozen:
        narrowest = {point.features: point for point in sorted(points, key=lambda point: -point.num_features)}
        designs = {name: procedure.design(point, own.sample(), 0) for name, point in narrowest.items()}
        fingerprints, again = own.fingerprints(designs), own.fingerprints(designs)
        if unseeded := [name for name in fingerprints if fingerprints[name] != again[name]]:
            warn(
                f"the seed does not control {unseeded[0].partition(' at ')[0]}, so this run can be neither repeated "
                "nor continued. Draw from the global generator of torch, NumPy or random"
            )
    config = replace(config, user_code=config.user_code.model_copy(update={"fingerprints": fingerprints}))
    return Experiment(config, samples, procedure, points)


def measure(
    experiment: Experiment, store: Store, publishes: bool = True, choices: dict[str, str] | None = None
) -> RunRecord:
    """Do the trials that ``store`` lacks. With ``publishes``, an interrupted run reports them."""
    config, source, procedure, points = experiment
    outputs = main_files(config.reporting.verdict) + ([MODEL] if source.saves_model else [])
    record = _record(experiment, store.folder)
    record = store.open(record.model_copy(update={"choices": choices or {}}), outputs)
    for line in record.data.description:
        print(line)
    for caution in record.data.cautions:
        warn(caution)
    record = with_predictions(record)
    trials = Trials.of(source, procedure, config.diagnostics, record.points)
    try:
        with full_precision(procedure.device):
            do_trials(store, record, trials, config.schedule, trial_memory(config, source, procedure, points))
    except KeyboardInterrupt:
        if publishes:
            print("\nInterrupted: reporting the finished trials. The same command finishes the rest.", file=sys.stderr)
            publish(store, record, commit=not record.outdated_by)
        raise
    return record


def finish(experiment: Experiment, store: Store, record: RunRecord) -> float:
    """Write the reports, the splits and the model. Return the best score."""
    config, source, procedure, _ = experiment
    is_current = not record.outdated_by  # or else its records, its splits and its model stay as they are
    report, results = publish(store, record, commit=is_current), store.results(record)
    if is_current:
        _write_splits(store, source, config.schedule)
    if is_current and source.saves_model and results.finished == config.schedule.trials:
        depends_on = identity(config, source.digest, procedure.folds).fixed, source.description
        with full_precision(procedure.device), torch.no_grad():
            save_best_model(store, results, source, procedure, depends_on)
    print(tensorboard_hint(store.folder, report))
    return report.score


def run(config: Config, choices: dict[str, str] | None = None, runs: Path = RUNS) -> float:
    """Return the score that a sweeper gets, which ``objective`` chooses."""
    experiment = prepare(config)
    if config.reporting.objective == "estimated" and config.teacher is not None:
        raise ValueError("objective=estimated is the cross-validated score, so it needs data of your own")
    out, work = config.schedule.out, Work(experiment.config, experiment.source.digest, experiment.procedure.folds)
    store = Store(Path(out).expanduser() if out else default_folder(work, runs))
    return finish(experiment, store, measure(experiment, store, choices=choices))


def stored_results(store: Store, record: RunRecord) -> Results:
    return store.results(with_predictions(record))


def report(folder: Path, style: str | None = None) -> None:
    """Make a run's reports again. Its records stay as they are."""
    store = Store(folder)
    record = store.load()
    written = publish(store, with_predictions(record), commit=False, style=style)
    print(tensorboard_hint(folder, written))


def _write_splits(store: Store, source: Source, schedule: Schedule) -> None:
    splits = source.splits([trial_seed(schedule, index) for index in range(schedule.trials)])
    with store.lock():
        if splits is None:
            store.outputs.remove([SPLITS])
        else:
            store.outputs.write({SPLITS: csv_text(splits.to_dict("records")).encode()})


def with_predictions(record: RunRecord) -> RunRecord:
    if record.predictions is not None:
        return record
    return record.model_copy(update={"predictions": predict(record, record.config.teacher, record.config.reporting)})


def _location(path: Path | None, folder: Path) -> str | None:
    with contextlib.suppress(ValueError):  # on Windows, no relative path leads to another drive
        return None if path is None else os.path.relpath(path.resolve(), folder.resolve())
    return None


def _noise_cautions(points: list[Point], spread: float) -> list[str]:
    if not 0 < (std := max(point.test_std for point in points)) < 0.01 * spread:
        return []
    return [f"test_std={std:g} is next to nothing for inputs with a standard deviation of {spread:.3g}; scale them"]


def _record(experiment: Experiment, folder: Path) -> RunRecord:
    config, source, procedure, points = experiment
    data = DataRecord(
        title=source.title(config.source),
        task=source.task,
        description=list(source.description),
        settings=flatten({"teacher": config.source.teacher.model_dump()}) if "teacher" in source.keys else {},
        own_size="samples_per_dim" not in source.keys,
        overlap=source.overlap,
        decimals=source.decimals,
        digest=source.digest,
        location=_location(source.path, folder),
        test_location=_location(source.test_path, folder),
        training_share=source.training_share,
        test_rows=source.test_rows,
        rows_per_unit=source.rows_per_unit,
        test_blocks=source.test_blocks,
        repeated_test_rows=source.repeated_test_rows,
        cautions=[*source.cautions(), *_noise_cautions(points, source.spread)],
    )
    metrics = [
        MetricRecord(name=metric.name, unit=metric.unit, higher_is_better=metric.higher_is_better)
        for metric in METRICS[source.task].values()
        if not metric.needs_logits or any(LOSSES[point.loss].classifies for point in points)
    ]
    return RunRecord(
        config=config,
        environment=environment(procedure.device),
        data=data,
        metrics=metrics,
        points=points,
        folds=procedure.folds,
        predictions=None,
    )
