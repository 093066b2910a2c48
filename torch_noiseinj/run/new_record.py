"""The record with which a run starts: what it knows of its data and its metrics, before any trial."""

import contextlib
import os
from pathlib import Path

from torch_noiseinj.config.points import Point
from torch_noiseinj.data import Source
from torch_noiseinj.losses import LOSSES
from torch_noiseinj.metrics import METRICS
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.store.configuration import Config
from torch_noiseinj.store.records import DataRecord, MetricRecord, RunRecord, environment

_NEGLIGIBLE_NOISE = 0.01  # as a share of the inputs' standard deviation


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


def new_record(config: Config, source: Source, procedure: Procedure, points: list[Point], folder: Path) -> RunRecord:
    """Return the record of a run that is about to start in ``folder``. It has no predictions yet."""
    teacher = config.source.teacher
    data = DataRecord(
        title=source.title(config.source),
        task=source.task,
        description=list(source.description),
        settings={"teacher.name": teacher.function or teacher.name} if config.is_synthetic else {},
        own_size="samples_per_dim" not in source.keys,
        overlap=source.overlap,
        decimals=source.decimals,
        digest=source.digest,
        location=_relative_path(source.path, folder),
        test_location=_relative_path(source.test_path, folder),
        training_share=source.training_share,
        training_rows=0 if config.is_synthetic else source.samples,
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
