"""How much memory a trial takes, and refusing one that cannot fit. ``fit/memory.py`` has the terms for the fits."""

import math

import torch

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.types import TUNED
from torch_noiseinj.data import Source
from torch_noiseinj.features import FEATURE_MAPS, Fixed, Frozen, Identity
from torch_noiseinj.features.cache import CACHE_BYTES
from torch_noiseinj.fit import memory
from torch_noiseinj.fit.sizes import FOLDS, is_far_wider
from torch_noiseinj.losses import SQUARED
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.run.traces import draws_curves, has_curves
from torch_noiseinj.store.configuration import Config

_COPIES_OF_THE_DATA = 2  # the data and the matrix F each exist twice while they are made
_MOST_CACHED_COPIES = 1000  # of a sample; more would fill the cache of any network
_KEYS_OF_THE_DATA_SIZE = ("samples_per_dim", "input_dim", "test_samples", "data.max_rows", "data.image_size")


def _test_samples(config: Config) -> int:
    """Return how many test samples are generated. It is 0 for data that is not generated."""
    return config.source.test_samples if "test_samples" in config.source_kind.keys else 0


def _data_bytes(config: Config, source: Source, point: Point) -> float:
    """Estimate the memory of the point's training and test inputs, with their corrupted copies.

    Streamed inputs take none, unless the baselines read them.
    """
    if source.is_streamed and not config.diagnostics.baselines:
        return 0
    test_rows = _test_samples(config) if config.is_synthetic else source.test_rows
    copies = _COPIES_OF_THE_DATA + point.condition.is_corrupted
    return memory.FLOAT64_BYTES * copies * point.input_dim * (point.samples + test_rows)


def _fit_size(point: Point, source: Source, procedure: Procedure) -> memory.FitSize:
    copies, has_matrix = (
        1 if point.method == "none" else point.copies,
        not issubclass(FEATURE_MAPS[point.features], Fixed),
    )
    is_wide = is_far_wider(point.num_features, point.samples) and point.formulation == "augmented"
    if point.method != "none":
        is_wide = is_wide and copies == math.inf and point.features == Identity.name
    sizes = point.samples, point.input_dim, point.num_features, copies
    return memory.FitSize(*sizes, procedure.device, has_matrix, source.is_streamed, is_wide)


def _trained_bytes(config: Config, procedure: Procedure, point: Point, size: memory.FitSize, outputs: int) -> float:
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
    return memory.end_to_end_bytes(size, outputs, options.batch_size, candidates, dtype)


def _fit_bytes(config: Config, source: Source, procedure: Procedure, point: Point) -> float:
    """Estimate the peak memory of tuning and fitting one point, and of its learning curves."""
    size, outputs = _fit_size(point, source, procedure), source.outputs
    if point.train_features:
        return _trained_bytes(config, procedure, point, size, outputs)
    is_tuned, ridges = procedure.validates(point), len(procedure.ridges(point))
    if point.loss != SQUARED.name:
        fit = memory.lbfgs_bytes(size, outputs, (procedure.folds or FOLDS) if is_tuned else 0, ridges)
    else:
        fit = memory.selection_bytes(size, procedure.folds) if is_tuned else memory.closed_form_bytes(size)
    if draws_curves(source, config.diagnostics) and has_curves(point):
        fit = max(fit, memory.learning_curve_bytes(size))
    sgd = memory.sgd_bytes(size, _test_samples(config)) if procedure.solver.draws_copies else 0
    averaging = memory.averaging_bytes(size, is_tuned) if point.test_copies and point.method != "none" else 0
    return fit + memory.held_out_bytes(size, outputs, ridges) + sgd + averaging


def _point_bytes(config: Config, source: Source, procedure: Procedure, point: Point) -> float:
    """Estimate the peak memory of one point: its fits, its data, and the features that a network keeps."""
    rows = (point.samples + source.test_rows) * min(point.copies, _MOST_CACHED_COPIES)
    is_network = issubclass(FEATURE_MAPS[point.features], Frozen)
    cache = min(CACHE_BYTES, memory.FLOAT64_BYTES * rows * point.num_features) if is_network else 0
    return _fit_bytes(config, source, procedure, point) + _data_bytes(config, source, point) + cache


def _peak(config: Config, source: Source, procedure: Procedure, points: list[Point]) -> tuple[Point, float]:
    """Return the point that needs the most memory, and about how many bytes a trial of all the points takes."""
    largest = max(points, key=lambda point: _point_bytes(config, source, procedure, point))
    readouts = memory.readout_bytes(max(point.num_features for point in points), source.outputs, len(points))
    return largest, _point_bytes(config, source, procedure, largest) + readouts


def trial_memory(config: Config, source: Source, procedure: Procedure, points: list[Point]) -> float:
    """Estimate the bytes that one trial takes, which decides how many trials may run at once.

    It is infinite for sparse inputs, whose size is not estimated, and for a run without trials.
    """
    if source.is_sparse or not config.schedule.trials:
        return math.inf
    return _peak(config, source, procedure, points)[1]


def _what_to_lower(config: Config, procedure: Procedure, point: Point) -> list[str]:
    """List the settings with which a user can make ``point`` take less memory."""
    if issubclass(FEATURE_MAPS[point.features], Fixed):
        width = "the size of a sample" if point.features == Identity.name else "the network's width"
    else:
        width = "num_features" if point.fixed_width else "features_per_sample"
    data_keys = [key for key in _KEYS_OF_THE_DATA_SIZE if key in config.source_kind.keys]
    return [width, *data_keys, *(["copies"] if procedure.solver.draws_copies else [])]


def check_size(config: Config, source: Source, procedure: Procedure, points: list[Point]) -> None:
    """Raise ``MemoryError``, which names the settings to lower, if a trial of these points cannot fit in memory."""
    largest, peak_bytes = _peak(config, source, procedure, points)
    classes = f" for {source.outputs} classes" if source.outputs > 1 else ""
    advice = (
        f"{largest.num_features:,} features, {largest.samples:,} samples and {largest.input_dim:,} inputs are too many"
        f"{classes}; lower one of {', '.join(_what_to_lower(config, procedure, largest))}"
    )
    check_memory(peak_bytes, procedure.device, advice)
    # The data and the matrix F are made on the CPU, even for a fit on a GPU.
    has_matrix = _fit_size(largest, source, procedure).has_matrix
    matrix_bytes = has_matrix * _COPIES_OF_THE_DATA * memory.FLOAT64_BYTES * largest.input_dim * largest.num_features
    check_memory(_data_bytes(config, source, largest) + matrix_bytes, CPU, advice)
