"""From a configuration to its points, refusing what cannot run before any of it starts."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.augment.base import check_keeps_zeros
from torch_noiseinj.checks import check_memory, count_from_ratio, required
from torch_noiseinj.data import Source
from torch_noiseinj.devices import CPU
from torch_noiseinj.experiment.config import Config
from torch_noiseinj.experiment.procedure import Procedure
from torch_noiseinj.experiment.records import Point
from torch_noiseinj.experiment.schedule import trial_seed
from torch_noiseinj.experiment.theory_at import theory_tunes, why_no_theory
from torch_noiseinj.experiment.tuned import tuned
from torch_noiseinj.features import FEATURE_MAPS, Fixed, Frozen, Identity, check_preactivations
from torch_noiseinj.fit.folds import FOLDS
from torch_noiseinj.fit.independent import check_independent
from torch_noiseinj.fit.marginal import check_has_limit
from torch_noiseinj.fit.path import memory_needed
from torch_noiseinj.fit.selection import selection_memory
from torch_noiseinj.grouping import group_by
from torch_noiseinj.losses import LOSSES, SQUARED
from torch_noiseinj.metrics import ERROR
from torch_noiseinj.schema import MAX_POINTS, TUNED

Fields = dict[str, Any]


def _values(sweep: Fields, key: str) -> Any:
    return required(key, sweep[key])


def _models(sweep: Fields) -> Iterator[Fields]:
    for features in _values(sweep, "features"):
        keys = FEATURE_MAPS[features].settings
        for values in itertools.product(*(_values(sweep, key) for key in keys)):
            settings = {"activation": None, "feature_matrix": None} | dict(zip(keys, values, strict=True))
            for loss in _values(sweep, "loss"):
                yield {"features": features, "loss": loss, **settings}


def _conditions(config: Config, sweep: Fields) -> Iterator[Fields]:
    yield from ({"test_std": std} for std in _values(sweep, "test_std"))
    yield from ({"corruption": name} for name in config.own.corruptions)


def _custom_fields(config: Config, procedure: Procedure, method: str) -> Fields:
    if (entry := config.own.entries().get(method)) is None:
        return {}
    return {"parameter": entry.parameter or "", "plain_at_zero": procedure.own.custom[method].get(0.0) is None}


def _treatments(config: Config, procedure: Procedure, sweep: Fields) -> Iterator[Fields]:
    for method, formulation in itertools.product(_values(sweep, "methods"), _values(sweep, "formulation")):
        levels, copies = [0.0], [1.0]
        if method != "none":
            levels = required(f"the strength of {method}", config.levels(sweep, method))
            copies = [math.inf] if formulation == "limiting" else _values(sweep, "copies")
        elif formulation == "limiting" and "augmented" in sweep["formulation"]:
            continue  # without copies the two are the same
        for level, count, ridge in itertools.product(levels, copies, _values(sweep, "ridge")):
            yield {
                "method": method,
                "formulation": formulation,
                "copies": count,
                "level": None if level == TUNED else level,
                "ridge": None if ridge == TUNED else ridge,
                "level_tuned": level == TUNED,
                "ridge_tuned": ridge == TUNED,
                **_custom_fields(config, procedure, method),
            }


def _sizes(sweep: Fields, source: Source, procedure: Procedure, features: str) -> Iterator[Fields]:
    widths = sweep["num_features"]
    if widths is None and sweep["features_per_sample"] is None and source.default_width:
        widths = [source.default_width]
    for inputs, samples, samples_per_dim in source.sizes(sweep["input_dim"], sweep["samples_per_dim"]):
        shared = {"input_dim": inputs, "samples": samples, "samples_per_dim": samples_per_dim}
        if (fixed := procedure.fixed_features(features, inputs)) is not None:
            widths = [fixed.width]
        if widths:
            pairs = [(width, width / samples) for width in widths]
        else:
            ratios = _values(sweep, "features_per_sample")
            pairs = [(count_from_ratio("features_per_sample", ratio, samples, "features"), ratio) for ratio in ratios]
        for width, ratio in pairs:
            yield shared | {"num_features": width, "features_per_sample": ratio, "fixed_width": bool(widths)}


def _points(config: Config, source: Source, procedure: Procedure) -> Iterator[Point]:
    for panel, sweep in config.grid.sweeps().items():
        for model, condition in itertools.product(_models(sweep), _conditions(config, sweep)):
            for treatment in _treatments(config, procedure, sweep):
                for size in _sizes(sweep, source, procedure, model["features"]):
                    yield Point(panel=panel, **model, **condition, **treatment, **size)


def _check_theory(config: Config, point: Point) -> None:
    """Refuse what rests on the theory where that does not apply."""
    needs = {
        "trials=0, the theory alone,": config.schedule.trials == 0,
        f"formulation={point.formulation}": point.formulation != "augmented",
        "equivalence=true": config.diagnostics.equivalence,
    }
    reason = why_no_theory(point.setup)
    if config.teacher is None:
        reason = f"data={config.source.data.name} is not Gaussian"
    for setting, is_set in needs.items():
        if is_set and reason:
            raise ValueError(f"{setting} does not apply here: {reason}")
    if config.schedule.trials == 0 and config.training.metric != ERROR:
        raise ValueError(f"trials=0 gives the theory alone, which does not predict metric={config.training.metric}")


def _kind_of_fit(point: Point) -> tuple[Any, ...]:
    """All that ``_check_trainable`` depends on."""
    regularisation = point.copies == math.inf, point.level is None, point.ridge is None, point.ridge == 0
    model = point.features, point.activation, point.loss
    return *model, point.method, point.formulation, point.samples, point.condition, *regularisation


def _check_inputs(procedure: Procedure, point: Point) -> None:
    """Whether the features, the method and the corruption suit the samples."""
    form, corruption = procedure.form_for(point.features), procedure.corruption(point.condition)
    kind = AUGMENTATIONS.get(point.method) if point.parameter is None else None
    if corruption is not None and corruption.stage != "input":
        raise ValueError(f"the corruption {point.corruption} must act on the inputs")
    if kind is not None and kind.needs_images and (form is None or len(form.shape) < 2):
        raise ValueError(f"{point.method} needs images; set data=images, or leave it out of methods")
    if form is None or form.is_continuous:
        return
    if not issubclass(FEATURE_MAPS[point.features], Frozen):
        raise ValueError(f"text needs features=pretrained or features=network, not features={point.features}")
    if point.test_std or (kind is not None and kind.stage == "input"):
        raise ValueError(
            f"{'test_std' if point.test_std else point.method} perturbs numbers, but the inputs are text or IDs. "
            "Methods that act on the features are inverted_dropout and feature_noise"
        )


def _check_trainable(source: Source, procedure: Procedure, point: Point) -> None:
    features, loss, by_sgd = FEATURE_MAPS[point.features], LOSSES[point.loss], procedure.descent is not None
    _check_inputs(procedure, point)
    augmentations = [each for level in procedure.levels(point) if (each := procedure.augmentation(point.method, level))]
    if any("preactivation" in each.stages for each in augmentations):
        check_preactivations(features, f"{point.method}, which acts on pre-activations,")
    if by_sgd and point.formulation != "augmented":
        raise ValueError(f"solver=sgd trains on real copies, so it cannot have formulation={point.formulation}")
    if loss is not SQUARED and min(procedure.ridges(point)) == 0:
        raise ValueError(f"loss={loss.name} needs a ridge above 0, without which its minimum may not exist")
    if loss is not SQUARED and point.formulation == "limiting":
        raise ValueError(f"formulation=limiting is for loss=squared, not for loss={loss.name}")
    if source.is_sparse and point.condition.is_corrupted:
        raise ValueError("test_std and corruptions would fill in the zeros of sparse inputs, such as bags of words")
    is_linear, is_limit = "identity" in (point.features, point.activation), point.copies == math.inf
    if is_limit and loss is not SQUARED and point.formulation != "augmented":
        raise ValueError(f"formulation={point.formulation} with loss={loss.name} needs a finite number of copies")
    for each in augmentations:
        if source.is_sparse and not is_limit:
            try:
                check_keeps_zeros(each, has_limit=False)
            except ValueError as error:
                raise ValueError(f"{error}: 'methods=[none,input_dropout]'") from None
        if is_limit and point.formulation == "augmented" and (procedure.validates(point) or not by_sgd):
            if loss is not SQUARED:
                check_independent(loss, each, is_linear, source.outputs)
            check_has_limit(features, each, is_linear)
    if procedure.validates(point) and (procedure.tuning.folds or 0) > point.samples:
        raise ValueError(f"tuning.folds={procedure.tuning.folds} is more than the {point.samples} training rows")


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
        if procedure.descent is not None:  # it keeps its copies, and its prediction needs an eigendecomposition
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


def _check_size(config: Config, procedure: Procedure, points: list[Point], outputs: int) -> None:
    source_keys, (worst, size) = config.source_kind.keys, _largest(config, procedure, points, outputs)
    keys = ["num_features" if worst.fixed_width else "features_per_sample"]
    if issubclass(FEATURE_MAPS[worst.features], Fixed):
        keys = ["the size of a sample" if worst.features == Identity.name else "the network's width"]
    keys += [
        key
        for key in ("samples_per_dim", "input_dim", "test_samples", "data.max_rows", "data.image_size")
        if key in source_keys
    ]
    if procedure.descent is not None:
        keys.append("copies")
    classes = f" for {outputs} classes" if outputs > 1 else ""
    advice = (
        f"{worst.num_features:,} features, {worst.samples:,} samples and {worst.input_dim:,} inputs are too many"
        f"{classes}; lower one of {', '.join(keys)}"
    )
    check_memory(size, procedure.device, advice)
    check_memory(_data_memory(config, worst) + 16 * worst.input_dim * worst.num_features, CPU, advice)  # made there


def _tuned_by_theory(config: Config, points: list[Point]) -> list[Point]:
    """The points that the theory cannot tune stay open, for cross-validation in each trial."""
    teacher, found = config.teacher, {}
    groups = group_by(points, lambda p: (p.setup, p.activation, p.level_tuned, p.ridge_tuned))
    for group in groups.values():
        first = group[0]
        if teacher is not None and first.tuned and theory_tunes(config, first.setup):
            found.update(dict(zip(group, tuned(group, teacher), strict=True)))
    return [found.get(point, point) for point in points]


def make_points(config: Config, source: Source, procedure: Procedure) -> list[Point]:
    points = list(itertools.islice(_points(config, source, procedure), MAX_POINTS + 1))
    if len(points) > MAX_POINTS:
        raise ValueError(f"the lists and grids multiply to more than the limit of {MAX_POINTS:,} points")
    for group in group_by(points, lambda p: (p.setup, p.formulation)).values():
        _check_theory(config, group[0])
    return _tuned_by_theory(config, points)


def check_trials(config: Config, source: Source, procedure: Procedure, points: list[Point]) -> None:
    """Refuse points that cannot be trained or scored, before any trial starts."""
    for group in group_by(points, _kind_of_fit).values():
        _check_trainable(source, procedure, group[0])
    if not source.is_sparse:
        _check_size(config, procedure, points, source.outputs)
    if procedure.metric.needs_every_class:
        seeds = [trial_seed(config.schedule, index) for index in range(config.schedule.trials)]
        source.check_every_class(seeds, procedure.folds or FOLDS, f"metric={procedure.metric.name}")
