"""From a configuration to its points, refusing what cannot run before any of it starts."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.checks import check_memory
from torch_noiseinj.experiment.config import MAX_POINTS, TUNED, Config, level_key
from torch_noiseinj.experiment.records import Point
from torch_noiseinj.experiment.tuned import tuned
from torch_noiseinj.fit.marginal import check_has_limit
from torch_noiseinj.fit.path import memory_needed
from torch_noiseinj.fit.selection import selection_memory
from torch_noiseinj.tables.table import Table

TABLE_FEATURES = 500

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def held_out_rows(config: Config, table: Table) -> int:
    rows = round(config.data.test_fraction * len(table.y))
    if not 1 <= rows <= len(table.y) - 5:
        raise ValueError(f"data.test_fraction leaves {rows} of the {len(table.y)} rows for testing")
    if (config.tuning.folds or 0) > len(table.y) - rows:
        raise ValueError(f"tuning.folds={config.tuning.folds} is more than the {len(table.y) - rows} training rows")
    return rows


def _need(sweep: dict[str, Any], key: str) -> Any:
    if sweep[key] is None:
        raise ValueError(f"{key} needs a value")
    return sweep[key]


def _rounded(key: str, ratio: float, base: int, unit: str) -> int:
    if not 0.5 < ratio * base < 1e18:
        problem = "rounds to zero" if ratio * base <= 0.5 else "cannot fit in memory"
        raise ValueError(f"{key}={ratio:g} gives {ratio * base:.2g} {unit}, which {problem}")
    return round(ratio * base)


def _sizes(config: Config, sweep: dict[str, Any], table: Table | None) -> Iterator[dict[str, Any]]:
    widths = sweep["num_features"]
    if table is None:
        inputs = _need(sweep, "input_dim")
        counts = [(_rounded("samples_per_dim", a, inputs, "samples"), a) for a in _need(sweep, "samples_per_dim")]
    else:
        inputs, rows = table.width, len(table.y) - held_out_rows(config, table)
        counts = [(rows, rows / inputs)]
        widths = widths or (None if sweep["features_per_sample"] else [TABLE_FEATURES])
    for samples, alpha in counts:
        shared = {"input_dim": inputs, "samples": samples, "samples_per_dim": alpha, "fixed_width": bool(widths)}
        for width in widths or ():
            yield shared | {"num_features": width, "features_per_sample": width / samples}
        for eta in () if widths else _need(sweep, "features_per_sample"):
            width = _rounded("features_per_sample", eta, samples, "features")
            yield shared | {"num_features": width, "features_per_sample": eta}


def _treatments(config: Config, sweep: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for method, formulation in itertools.product(_need(sweep, "methods"), _need(sweep, "formulation")):
        if config.solver == "sgd" and formulation != "augmented":
            raise ValueError(f"solver=sgd trains on real copies, so it cannot have formulation={formulation}")
        levels, copies = [0.0], [1.0]
        if method != "none":
            levels = _need(sweep, level_key(method))
            copies = [math.inf] if formulation == "limiting" else _need(sweep, "copies")
            if math.inf in copies and formulation == "augmented" and config.solver != "sgd" and config.trials:
                check_has_limit(AUGMENTATIONS[method])
        elif formulation == "limiting" and "augmented" in sweep["formulation"]:
            continue  # without copies the two are the same
        for level, count, ridge in itertools.product(levels, copies, _need(sweep, "ridge")):
            yield {
                "method": method,
                "formulation": formulation,
                "copies": count,
                "level": None if level == TUNED else level,
                "ridge": None if ridge == TUNED else ridge,
                "level_tuned": level == TUNED,
                "ridge_tuned": ridge == TUNED,
            }


def _points(config: Config, table: Table | None) -> Iterator[Point]:
    for panel, sweep in config.sweeps().items():
        for activation, matrix in itertools.product(_need(sweep, "activation"), _need(sweep, "feature_matrix")):
            for treatment in _treatments(config, sweep):
                for size in _sizes(config, sweep, table):
                    yield Point(panel=panel, activation=activation, feature_matrix=matrix, **treatment, **size)


def _check_size(config: Config, points: list[Point], device: torch.device) -> None:
    def needed(point: Point) -> float:
        shape = point.samples, point.input_dim, point.num_features, point.copies
        if not config.synthetic:
            return selection_memory(*shape, config.tuning.folds)
        size = memory_needed(*shape) + 16 * point.input_dim * (point.samples + config.test_samples)
        if config.solver == "sgd":  # it keeps its copies, and its prediction needs an eigendecomposition
            rows = point.samples * (1 if point.copies == math.inf else point.copies) + 2 * config.test_samples
            size += 8 * point.num_features * (rows + 5 * point.num_features)
        return size

    worst = max(points, key=needed)
    keys = "num_features" if worst.fixed_width else "features_per_sample"
    keys += ", samples_per_dim, input_dim, test_samples" * config.synthetic + ", copies" * (config.solver == "sgd")
    check_memory(
        needed(worst) + 24 * len(points) * max(point.num_features for point in points),
        device,
        f"{worst.num_features:,} features, {worst.samples:,} samples and {worst.input_dim:,} inputs are too many; "
        f"lower one of {keys}",
    )


def _tune(config: Config, points: list[Point]) -> list[Point]:
    open_points, found = [point for point in points if point.level_tuned or point.ridge_tuned], {}
    for group in group_by(open_points, lambda p: (p.activation, p.method, p.level_tuned, p.ridge_tuned)).values():
        found.update(dict(zip(group, tuned(group, config.teacher.build()), strict=True)))
    return [found.get(point, point) for point in points]


def make_points(config: Config, table: Table | None, device: torch.device) -> list[Point]:
    points = list(itertools.islice(_points(config, table), MAX_POINTS + 1))
    if len(points) > MAX_POINTS:
        raise ValueError(f"the lists and grids multiply to more than the limit of {MAX_POINTS:,} points")
    if config.trials:
        _check_size(config, points, device)
    return _tune(config, points) if table is None else points
