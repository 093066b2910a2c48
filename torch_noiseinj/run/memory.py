"""How much memory a trial takes, and refusing one that cannot fit. ``fit/memory.py`` has the terms for the fits."""

import functools
import math

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.types import TUNED
from torch_noiseinj.data import Source
from torch_noiseinj.features import FEATURE_MAPS, Fixed, Frozen, Identity
from torch_noiseinj.features.cache import CACHE_BYTES
from torch_noiseinj.fit import memory
from torch_noiseinj.fit.closed_form.wide import suits_dual_form
from torch_noiseinj.fit.solver import Workload
from torch_noiseinj.losses import LOSSES
from torch_noiseinj.run.procedure import Procedure, map_class_of
from torch_noiseinj.store.configuration import Config

_TIMES_HELD = 2  # the data and the matrix F each exist twice while they are made
_MOST_CACHED_COPIES = 1000  # of a sample; more would fill the cache of any network
_KEYS_OF_THE_DATA_SIZE = ("samples_per_dim", "input_dim", "test_samples", "data.max_rows", "data.image_size")


def _test_samples(config: Config) -> int:
    """Return how many test samples are generated. It is 0 for data that is not generated."""
    return config.source.test_samples if "test_samples" in config.source_kind.keys else 0


def _data_bytes(config: Config, source: Source, point: Point) -> float:
    """Estimate the memory of the point's training and test inputs, with their corrupted copies.

    Streamed inputs take none, unless the baselines read them.
    """
    if not source.design_kind.holds_samples and not config.diagnostics.baselines:
        return 0
    test_rows = _test_samples(config) if config.is_synthetic else source.test_rows
    times_held = _TIMES_HELD + 1 if point.condition.is_corrupted else _TIMES_HELD
    return memory.FLOAT64_BYTES * times_held * point.input_dim * (point.samples + test_rows)


def _fit_size(point: Point, source: Source, procedure: Procedure) -> memory.FitSize:
    """Return the dimensions of the point's fits."""
    features = map_class_of(point)
    size = memory.FitSize(
        point.samples,
        point.input_dim,
        point.num_features,
        copies=1 if point.method == "none" else point.copies,
        device=procedure.device,
        has_matrix=not issubclass(features, Fixed),
        is_streamed=not source.design_kind.holds_samples,
    )
    in_dual_form = all(suits_dual_form(size, features, each) for each in procedure.augmentations(point))
    in_dual_form |= procedure.needs_labels(point) and size.samples < size.width  # which stays in the samples' span
    return size._replace(is_wide=in_dual_form and point.formulation == "augmented")


def _count_augmentations(config: Config, procedure: Procedure, point: Point) -> int:
    """Count the strengths of all methods in the point's panel, and one more for training without augmentation."""
    panel, count = config.grid.by_panel[point.panel], 1
    for method in set(panel["methods"]) - {"none"}:
        for level in config.levels(panel, method) or ():
            count += len(procedure.strengths_to_try(method)) if level == TUNED else 1
    return count


def _fit_bytes(config: Config, source: Source, procedure: Procedure, point: Point) -> float:
    """Estimate the peak memory of tuning and fitting one point, and of averaging its predictions."""
    workload = Workload(
        size=_fit_size(point, source, procedure),
        outputs=source.at(point.data_settings).outputs,
        loss=LOSSES[point.loss],
        ridges=len(procedure.ridges(point)),
        is_validated=procedure.validates(point),
        folds=procedure.folds,
        count_augmentations=functools.partial(_count_augmentations, config, procedure, point),
        test_samples=_test_samples(config),
    )
    peak = procedure.solver_of(point).peak_bytes(workload)
    peak += _TIMES_HELD * memory.FLOAT64_BYTES * (point.depth - 1) * point.num_features**2
    if point.averages_predictions:
        peak += memory.averaging_bytes(workload.size, workload.is_validated)
    return peak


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
    if not source.design_kind.has_dense_rows or not config.schedule.trials:
        return math.inf
    return _peak(config, source, procedure, points)[1]


def _what_to_lower(config: Config, procedure: Procedure, point: Point) -> list[str]:
    """List the settings with which a user can make ``point`` take less memory."""
    if issubclass(FEATURE_MAPS[point.features], Fixed):
        width = "the size of a sample" if point.features == Identity.name else "the network's width"
    else:
        width = "num_features" if point.fixed_width else "features_per_sample"
    data_keys = [key for key in _KEYS_OF_THE_DATA_SIZE if key in config.source_kind.keys]
    solver = procedure.solver_of(point)
    # SGD holds all its copies. A solver that sets ``copies`` for itself ignores the user's value.
    stores_copies = solver.draws_copies and "copies" not in solver.own_settings
    return [width, *data_keys, *(["copies"] if stores_copies else [])]


def check_size(config: Config, source: Source, procedure: Procedure, points: list[Point]) -> None:
    """Raise ``MemoryError``, which names the settings to lower, if a trial of these points cannot fit in memory."""
    if not source.design_kind.has_dense_rows:  # the size of sparse inputs is not estimated
        return
    largest, peak_bytes = _peak(config, source, procedure, points)
    classes = f" for {source.outputs} classes" if source.outputs > 1 else ""
    advice = (
        f"{largest.num_features:,} features, {largest.samples:,} samples and {largest.input_dim:,} inputs are too many"
        f"{classes}; lower one of {', '.join(_what_to_lower(config, procedure, largest))}"
    )
    check_memory(peak_bytes, procedure.device, advice)
    # The data and the matrix F are made on the CPU, even for a fit on a GPU.
    has_matrix = _fit_size(largest, source, procedure).has_matrix
    matrix_entries = largest.input_dim * largest.num_features if has_matrix else 0
    matrix_bytes = _TIMES_HELD * memory.FLOAT64_BYTES * matrix_entries
    check_memory(_data_bytes(config, source, largest) + matrix_bytes, CPU, advice)
