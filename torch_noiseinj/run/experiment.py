"""A run from start to finish: plan it, predict, measure what is missing, and report."""

import contextlib
import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from torch_noiseinj._util.devices import full_precision, resolve_device
from torch_noiseinj._util.files import csv_text
from torch_noiseinj._util.printing import is_verbose, say, warn
from torch_noiseinj._util.threads import meanwhile
from torch_noiseinj.config.files import default_of
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.run import Schedule
from torch_noiseinj.data import Source
from torch_noiseinj.data.arrays import TextInputs
from torch_noiseinj.data.model_file import MODEL
from torch_noiseinj.data.synthetic import built_in_teacher
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.features.fingerprint import Fingerprint
from torch_noiseinj.losses import LOSSES
from torch_noiseinj.metrics import METRICS
from torch_noiseinj.report.render import main_files
from torch_noiseinj.run.best_model import save_best_model
from torch_noiseinj.run.checks import check_trials
from torch_noiseinj.run.memory import trial_memory
from torch_noiseinj.run.plan import make_points, tuned_by_sampled_theory
from torch_noiseinj.run.predict import predict
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.run.publish import publish, tensorboard_hint
from torch_noiseinj.run.sampled_theory import SampledTheory, sampled_theory
from torch_noiseinj.run.schedule import do_trials, trial_seed
from torch_noiseinj.run.theory_at import Theory
from torch_noiseinj.run.trial import Trials
from torch_noiseinj.run.user_code import PassedObjects
from torch_noiseinj.store.configuration import Config
from torch_noiseinj.store.folder import Store
from torch_noiseinj.store.identity import RunDefinition, identity
from torch_noiseinj.store.naming import RUNS, default_folder
from torch_noiseinj.store.outputs import SPLITS
from torch_noiseinj.store.panels import check_panels
from torch_noiseinj.store.records import DataRecord, MetricRecord, Results, RunRecord, environment

_NEGLIGIBLE_NOISE = 0.01  # as a share of the inputs' standard deviation


class Experiment(NamedTuple):
    """A run that is ready to start."""

    config: Config  # with the fingerprints of the user's code filled in
    source: Source
    procedure: Procedure
    points: list[Point]


def _fingerprints(procedure: Procedure, points: list[Point]) -> dict[str, str]:
    """Return the fingerprints of the user's code in a run, and warn if the seed does not make it repeatable.

    A fingerprint summarises what the code makes of a few example samples. It is taken twice with the same seed, so a
    difference shows that the code has a source of randomness of its own.
    """
    user_objects = procedure.user_objects
    if user_objects.is_empty:
        return {}
    widest_first = sorted(points, key=lambda point: -point.num_features)
    narrowest = {point.features: point for point in widest_first}  # the last point of each feature map stays
    designs = {name: procedure.design(point, user_objects.examples(), seed=0) for name, point in narrowest.items()}
    fingerprints, again = user_objects.fingerprints(designs), user_objects.fingerprints(designs)
    if unseeded := [label for label in fingerprints if Fingerprint(fingerprints[label]) != again[label]]:
        name = unseeded[0].partition(" at ")[0]  # a label is such as "mixup at 0.5 with random on cpu"
        warn(
            f"the seed does not control {name}, so this run can be neither repeated nor "
            "continued. Let your code draw from the global generator of torch, NumPy or random"
        )
    return fingerprints


def prepare(
    config: Config, make_source: Callable[[], Source] | None = None, passed: PassedObjects | None = None
) -> Experiment:
    """Read the data, build the user's objects, plan the points, and refuse whatever cannot be trained.

    A caller in Python gives ``make_source`` and ``passed`` in place of the files and the code that a command names.
    """
    resolve_device(config.schedule.device)  # refuse a wrong device before a large table is read
    source = config.source_kind(config.source) if make_source is None else make_source()
    config = replace(config, source=source.options)  # in which the source has filled in what was left to it
    has_texts = source.form is not None and source.form.is_text
    if has_texts and config.grid.methods == default_of("methods"):  # which would perturb the inputs
        config = replace(config, grid=config.grid.model_copy(update={"methods": list(TextInputs.default_methods)}))
    procedure = Procedure.of(config, source, passed)
    points = make_points(config, source, procedure)
    if config.schedule.trials:
        with full_precision(procedure.device):
            check_trials(config, source, procedure.with_shared_folds(source, points), points)
    points = tuned_by_sampled_theory(source, procedure, points)
    if config.schedule.trials:
        procedure = procedure.with_shared_folds(source, points)
    fingerprints = _fingerprints(procedure, points)
    if source.fingerprint is not None:
        fingerprints["teacher" if source.has_teacher else "data"] = source.fingerprint
    user_code = config.user_code.model_copy(update={"fingerprints": fingerprints})
    return Experiment(replace(config, user_code=user_code), source, procedure, points)


def _relative_path(path: Path | None, folder: Path) -> str | None:
    """Return the way from ``folder`` to ``path``, or ``None`` if there is no path or no such way."""
    with contextlib.suppress(ValueError):  # on Windows, no relative path leads to another drive
        return None if path is None else os.path.relpath(path.resolve(), folder.resolve())
    return None


def _noise_cautions(points: list[Point], spread: float) -> list[str]:
    """Return a caution if the noise on the test inputs is tiny beside ``spread``, their standard deviation."""
    std = max(point.test_std for point in points)
    if not 0 < std < _NEGLIGIBLE_NOISE * spread:
        return []
    return [
        f"test_std={std:g} is next to nothing for inputs with a standard deviation of {spread:.3g}. "
        "Raise test_std, or scale the inputs"
    ]


def _new_record(experiment: Experiment, folder: Path) -> RunRecord:
    """Return the record of a run that is about to start in ``folder``. It has no predictions yet."""
    config, source, procedure, points = experiment
    teacher = config.source.teacher
    own_dropout = procedure.user_objects.notes_on_own_dropout(any(point.train_features for point in points))
    data = DataRecord(
        title=source.title(config.source),
        task=source.task,
        description=list(source.description),
        settings={"teacher.name": teacher.function or teacher.name} if source.has_teacher else {},
        own_size="samples_per_dim" not in source.keys,  # whether the data itself fixes the number of samples
        overlap=source.test_train_ratio,
        decimals=source.decimals,
        digest=source.digest,
        location=_relative_path(source.path, folder),
        test_location=_relative_path(source.test_path, folder),
        training_share=source.training_share,
        model_rows=source.model_rows,
        classes=source.classes,
        training_rows=0 if config.is_synthetic else source.samples,
        test_rows=source.test_rows,
        rows_per_unit=source.rows_per_unit,
        test_blocks=source.test_blocks,
        repeated_test_rows=source.repeated_test_rows,
        cautions=[*source.cautions(), *_noise_cautions(points, source.spread), *own_dropout],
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


def measure(
    experiment: Experiment, store: Store, publishes: bool = True, choices: dict[str, str] | None = None
) -> RunRecord:
    """Open the run in its store, make its predictions, do the trials that are missing, and return its record.

    With ``publishes``, a run that the user interrupts still reports its finished trials. ``choices`` names the overlay
    files that the command chose, such as its experiment.
    """
    config, source, procedure, points = experiment
    if config.grid.panels and store.definition() is None:  # a stored run with such panels may still be continued
        check_panels(config)
    outputs = main_files(config.reporting.verdict) + ([MODEL] if source.saves_model else [])
    record = store.open(_new_record(experiment, store.folder).model_copy(update={"choices": choices or {}}), outputs)
    for line in record.data.description:
        say(line)
    if is_verbose():  # the closing text has the cautions too
        for caution in record.data.cautions:
            warn(caution)
    trials = Trials.of(source, procedure, config.diagnostics, record.points)
    if record.outdated_by:  # it cannot gain what its release did not measure, and is complete without that
        trials = replace(trials, with_curves=frozenset(), rivals_of_trained=frozenset())
    # The theory runs on the host, so a GPU need not wait for it. A user's code may not be safe in two threads, and a
    # wrong key of a map should be refused before any trial.
    in_a_thread = procedure.device.type != "cpu" and not (procedure.has_user_code or config.reporting.map_cells)
    make_predictions = functools.partial(with_predictions, record, procedure.theory, sampled_theory(source, procedure))
    # Two threads that change the warning filters can leave them mixed up, so they are restored.
    with warnings.catch_warnings(), meanwhile(make_predictions, in_a_thread) as predicted_record:
        if not in_a_thread:
            predicted_record()  # this computes the predictions now, and later calls return the same record
        try:
            with full_precision(procedure.device):
                trial_bytes = trial_memory(config, source, procedure, points)
                do_trials(store, record, trials, config.schedule, trial_bytes, predicted_record)
        except KeyboardInterrupt:
            if publishes:
                message = "\nInterrupted: reporting the finished trials. The same command finishes the rest."
                print(message, file=sys.stderr)
                publish(store, predicted_record(), commit=not record.outdated_by)
            raise
        return _with_all_rows(predicted_record(), store, trials)


def _with_all_rows(record: RunRecord, store: Store, trials: Trials) -> RunRecord:
    """Return the record with the cross-validation on all rows that the recommendation rests on, once it is due.

    That is when all trials on given data are done. Points that change the training part are about that part, and get
    none. Neither do those whose trials already train on all rows, beside a test part of the user's.
    """
    procedure, schedule = trials.procedure, record.config.schedule
    is_due = trials.source.saves_model and not record.outdated_by and store.results(record).finished == schedule.trials
    if not is_due:
        return record
    by_point = dict(zip(record.points, record.all_rows or itertools.repeat({}), strict=False))
    wanted = [
        point
        for point in filter(procedure.cross_validates, record.points)
        if point.samples < record.data.model_rows and not point.condition.changes_training
    ]
    if missing := [point for point in wanted if not by_point[point]]:
        try:
            with full_precision(procedure.device), torch.no_grad():
                found = trials.on_all_rows(missing, schedule.seed)
        except NumericalError as error:  # the finished trials must still be reported
            warn(f"the recommendation rests on the trials, because cross-validation on all rows failed: {error}")
            return record
        by_point |= {point: {schedule.seed: measurement} for point, measurement in found.items()}
    return record.model_copy(update={"all_rows": [by_point[point] for point in record.points]})


def finish(experiment: Experiment, store: Store, record: RunRecord) -> float:
    """Write the reports, the splits and, once all trials are done, the model. Return the score for a sweeper."""
    config, source, procedure, _ = experiment
    # A run whose trials an earlier release computed differently keeps its records, its splits and its model.
    is_current = not record.outdated_by
    report, results = publish(store, record, commit=is_current), store.results(record)
    if is_current:
        _write_splits(
            store, source.at(max(record.points, key=lambda point: point.samples).data_settings), config.schedule
        )
    if is_current and source.saves_model and results.finished == config.schedule.trials:
        depends_on = identity(config, source.digest, procedure.folds).fixed, source.description
        with full_precision(procedure.device), torch.no_grad():
            save_best_model(store, results, source, procedure, depends_on)
    say(tensorboard_hint(store.folder, report))
    return report.score


def run(config: Config, choices: dict[str, str] | None = None, runs: Path = RUNS) -> float:
    """Carry out a whole run in its folder: ``out``, or else one under ``runs``.

    Return the score that a Hydra sweeper optimises, which the key ``objective`` chooses.
    """
    experiment = prepare(config)
    if config.reporting.objective == "estimated" and config.is_synthetic:
        raise ValueError("objective=estimated is the cross-validated score, so it needs data of your own")
    out = config.schedule.out
    definition = RunDefinition(experiment.config, experiment.source.digest, experiment.procedure.folds)
    store = Store(Path(out).expanduser() if out else default_folder(definition, runs))
    return finish(experiment, store, measure(experiment, store, choices=choices))


def stored_results(store: Store, record: RunRecord) -> Results:
    """Return a stored run's measurements, with its predictions made anew if it has stored none."""
    return store.results(with_predictions(record))


def report(folder: Path, style: str | None = None) -> None:
    """Make a run's reports again. Its records stay as they are."""
    store = Store(folder)
    written = publish(store, with_predictions(store.load()), commit=False, style=style)
    say(tensorboard_hint(folder, written))


def _write_splits(store: Store, source: Source, schedule: Schedule) -> None:
    """Write splits.csv, which says where each sample was in each trial. If the source has none, remove an old one."""
    splits = source.splits([trial_seed(schedule, index) for index in range(schedule.trials)])
    with store.lock():
        if splits is None:
            store.outputs.remove([SPLITS])
        else:
            store.outputs.write({SPLITS: csv_text(splits.to_dict("records")).encode()})


def with_predictions(
    record: RunRecord, theory: Theory | None = None, sampled: SampledTheory | None = None
) -> RunRecord:
    """Return the record with the theory's predictions, which are made only if it has none yet.

    ``theory`` is needed only if the run has a teacher or an activation of the user's, which are never imported here.
    """
    if record.predictions is not None:
        return record
    if theory is None and record.config.source_kind.has_teacher:
        theory = Theory(built_in_teacher(record.config.source.teacher.name))
    return record.model_copy(update={"predictions": predict(record, theory, sampled)})
