"""How much memory a trial takes, and refusing one that cannot fit. ``fit/memory.py`` has the terms for the fits."""

import math

import torch

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.types import TUNED
from torch_noiseinj.data import Source
from torch_noiseinj.features import FEATURE_MAPS, Fixed, Identity
from torch_noiseinj.fit import memory
from torch_noiseinj.losses import SQUARED
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.store.configuration import Config

_BYTES_PER_DRAWN_NUMBER = 2 * memory.FLOAT64_BYTES  # the data and the matrix F each exist twice while they are made
_KEYS_OF_THE_DATA_SIZE = ("samples_per_dim", "input_dim", "test_samples", "data.max_rows", "data.image_size")


def _test_samples(config: Config) -> int:
    """Return how many test samples are generated. It is 0 for data that is not generated."""
    return config.source.test_samples if "test_samples" in config.source_kind.keys else 0


def _data_bytes(config: Config, point: Point) -> float:
    """Estimate the memory of the point's training inputs and generated test inputs."""
    return _BYTES_PER_DRAWN_NUMBER * point.input_dim * (point.samples + _test_samples(config))


def _fit_size(point: Point, procedure: Procedure) -> memory.FitSize:
    return memory.FitSize(point.samples, point.input_dim, point.num_features, point.copies, procedure.device)


def _trained_bytes(config: Config, procedure: Procedure, point: Point, outputs: int) -> float:
    """Estimate the memory of the batched network that a trained point is part of, with the other methods' candidates.

    What a user's network needs for its gradients is not known.
    """
    if issubclass(FEATURE_MAPS[point.features], Fixed):
        return 0
    lists, options, augmentations = config.grid.by_panel[point.panel], procedure.trainer, 1
    for method in set(lists["methods"]) - {"none"}:
        for level in config.levels(lists, method) or ():
            augmentations += len(procedure.strengths_to_try(method)) if level == TUNED else 1
    candidates, dtype = augmentations * len(options.weight_decay), getattr(torch, options.dtype)
    return memory.end_to_end_bytes(_fit_size(point, procedure), outputs, options.batch_size, candidates, dtype)


def _point_bytes(config: Config, procedure: Procedure, point: Point, outputs: int) -> float:
    """Estimate the peak memory of tuning and fitting one point, including its data."""
    size = _fit_size(point, procedure)
    if point.train_features:
        return _data_bytes(config, point) + _trained_bytes(config, procedure, point, outputs)
    is_tuned = procedure.validates(point)
    fit = memory.selection_bytes(size, procedure.folds) if is_tuned else memory.closed_form_bytes(size)
    held_out = memory.held_out_bytes(size, outputs, len(procedure.ridges(point)))
    sgd = memory.sgd_bytes(size, _test_samples(config)) if procedure.solver.draws_copies else 0
    averaging = memory.averaging_bytes(size, is_tuned) if point.test_copies and point.method != "none" else 0
    return fit + held_out + sgd + averaging + _data_bytes(config, point)


def _peak(config: Config, procedure: Procedure, points: list[Point], outputs: int) -> tuple[Point, float]:
    """Return the point that needs the most memory, and about how many bytes a trial of all the points takes."""
    largest = max(points, key=lambda point: _point_bytes(config, procedure, point, outputs))
    readouts = memory.readout_bytes(max(point.num_features for point in points), outputs, len(points))
    return largest, _point_bytes(config, procedure, largest, outputs) + readouts


def trial_memory(config: Config, source: Source, procedure: Procedure, points: list[Point]) -> float:
    """Estimate the bytes that one trial takes, which decides how many trials may run at once.

    It is infinite for sparse inputs, whose size is not estimated, and for a run without trials.
    """
    if source.is_sparse or not config.schedule.trials:
        return math.inf
    lbfgs_sizes = [
        _fit_size(point, procedure) for point in points if point.loss != SQUARED.name and not point.train_features
    ]
    _, peak_bytes = _peak(config, procedure, points, source.outputs)
    return peak_bytes + max(map(memory.lbfgs_rows_bytes, lbfgs_sizes), default=0)


def _what_to_lower(config: Config, procedure: Procedure, point: Point) -> list[str]:
    """List the settings with which a user can make ``point`` take less memory."""
    if issubclass(FEATURE_MAPS[point.features], Fixed):
        width = "the size of a sample" if point.features == Identity.name else "the network's width"
    else:
        width = "num_features" if point.fixed_width else "features_per_sample"
    data_keys = [key for key in _KEYS_OF_THE_DATA_SIZE if key in config.source_kind.keys]
    return [width, *data_keys, *(["copies"] if procedure.solver.draws_copies else [])]


def check_size(config: Config, procedure: Procedure, points: list[Point], outputs: int) -> None:
    """Raise ``MemoryError``, which names the settings to lower, if a trial of these points cannot fit in memory."""
    largest, peak_bytes = _peak(config, procedure, points, outputs)
    classes = f" for {outputs} classes" if outputs > 1 else ""
    advice = (
        f"{largest.num_features:,} features, {largest.samples:,} samples and {largest.input_dim:,} inputs are too many"
        f"{classes}; lower one of {', '.join(_what_to_lower(config, procedure, largest))}"
    )
    check_memory(peak_bytes, procedure.device, advice)
    # The data and the matrix F are made on the CPU, even for a fit on a GPU.
    matrix_bytes = _BYTES_PER_DRAWN_NUMBER * largest.input_dim * largest.num_features
    check_memory(_data_bytes(config, largest) + matrix_bytes, CPU, advice)
