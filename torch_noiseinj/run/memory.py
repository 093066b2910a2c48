"""How much memory a trial takes, and refusing one that cannot fit."""

import math

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj.config.points import Point
from torch_noiseinj.data import Source
from torch_noiseinj.features import FEATURE_MAPS, Fixed, Identity
from torch_noiseinj.fit.path import memory_needed
from torch_noiseinj.fit.selection import selection_memory
from torch_noiseinj.losses import SQUARED
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.store.configuration import Config


def _data_memory(config: Config, point: Point) -> float:
    test_samples = config.source.test_samples if "test_samples" in config.source_kind.keys else 0
    return 16 * point.input_dim * (point.samples + test_samples)


def _largest(config: Config, procedure: Procedure, points: list[Point], outputs: int) -> tuple[Point, float]:
    """The point that needs the most memory, and about how many bytes its trial takes."""
    test_samples = config.source.test_samples if "test_samples" in config.source_kind.keys else 0

    def needed(point: Point) -> float:
        shape = point.samples, point.input_dim, point.num_features, point.copies, procedure.device
        size = selection_memory(*shape, procedure.folds) if procedure.validates(point) else memory_needed(*shape)
        size += _data_memory(config, point)
        # Cross-validation holds each sample's outputs for every ridge, and a few copies of them.
        size += 32 * outputs * len(procedure.ridges(point)) * (point.samples + point.num_features)
        if procedure.solver.draws_copies:  # it keeps its copies, and its prediction needs an eigendecomposition
            rows = point.samples * (1 if point.copies == math.inf else point.copies) + 2 * test_samples
            size += 8 * point.num_features * (rows + 5 * point.num_features)
        return size

    worst = max(points, key=needed)
    return worst, needed(worst) + 24 * outputs * len(points) * max(point.num_features for point in points)


def trial_memory(config: Config, source: Source, procedure: Procedure, points: list[Point]) -> float:
    """In bytes. It is infinite for sparse inputs, whose size is not estimated."""
    if source.is_sparse or not config.schedule.trials:
        return math.inf
    # L-BFGS keeps the copies, up to a limit.
    iterative = [each for each in points if each.loss != SQUARED.name]
    kept = [
        8 * each.samples * each.num_features * (2 if each.copies == math.inf else each.copies) for each in iterative
    ]
    return _largest(config, procedure, points, source.outputs)[1] + max(kept, default=0)


def check_size(config: Config, procedure: Procedure, points: list[Point], outputs: int) -> None:
    source_keys, (worst, size) = config.source_kind.keys, _largest(config, procedure, points, outputs)
    keys = ["num_features" if worst.fixed_width else "features_per_sample"]
    if issubclass(FEATURE_MAPS[worst.features], Fixed):
        keys = ["the size of a sample" if worst.features == Identity.name else "the network's width"]
    keys += [
        key
        for key in ("samples_per_dim", "input_dim", "test_samples", "data.max_rows", "data.image_size")
        if key in source_keys
    ]
    if procedure.solver.draws_copies:
        keys.append("copies")
    classes = f" for {outputs} classes" if outputs > 1 else ""
    advice = (
        f"{worst.num_features:,} features, {worst.samples:,} samples and {worst.input_dim:,} inputs are too many"
        f"{classes}; lower one of {', '.join(keys)}"
    )
    check_memory(size, procedure.device, advice)
    check_memory(_data_memory(config, worst) + 16 * worst.input_dim * worst.num_features, CPU, advice)  # made there
