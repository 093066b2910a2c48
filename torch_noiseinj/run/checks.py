"""Refusing points that cannot be trained or scored, before any trial starts."""

import math
from typing import Any

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.augment.base import check_keeps_zeros
from torch_noiseinj.config.points import MODEL_KEYS, Point
from torch_noiseinj.data import Source
from torch_noiseinj.features import FEATURE_MAPS, Frozen, check_preactivations
from torch_noiseinj.fit import FOLDS, check_has_limit, check_independent
from torch_noiseinj.losses import LOSSES, SQUARED
from torch_noiseinj.run.memory import check_size
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.run.schedule import trial_seed
from torch_noiseinj.store.configuration import Config


def _kind_of_fit(point: Point) -> tuple[Any, ...]:
    """All that ``_check_trainable`` depends on."""
    regularisation = point.copies == math.inf, point.level is None, point.ridge is None, point.ridge == 0
    return *point.values(MODEL_KEYS), point.method, point.formulation, point.samples, point.condition, *regularisation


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
    features, loss, draws_copies = FEATURE_MAPS[point.features], LOSSES[point.loss], procedure.solver.draws_copies
    _check_inputs(procedure, point)
    augmentations = [each for level in procedure.levels(point) if (each := procedure.augmentation(point.method, level))]
    if any("preactivation" in each.stages for each in augmentations):
        check_preactivations(features, f"{point.method}, which acts on pre-activations,")
    if draws_copies and point.formulation != "augmented":
        raise ValueError(
            f"solver={procedure.solver.name} trains on real copies, so it cannot have formulation={point.formulation}"
        )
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
        if is_limit and point.formulation == "augmented" and (procedure.validates(point) or not draws_copies):
            if loss is not SQUARED:
                check_independent(loss, each, is_linear, source.outputs)
            check_has_limit(features, each, is_linear)
    if procedure.validates(point) and (procedure.tuning.folds or 0) > point.samples:
        raise ValueError(f"tuning.folds={procedure.tuning.folds} is more than the {point.samples} training rows")


def check_trials(config: Config, source: Source, procedure: Procedure, points: list[Point]) -> None:
    """Refuse points that cannot be trained or scored, before any trial starts."""
    for group in group_by(points, _kind_of_fit).values():
        _check_trainable(source, procedure, group[0])
    if not source.is_sparse:
        check_size(config, procedure, points, source.outputs)
    if procedure.metric.needs_every_class:
        seeds = [trial_seed(config.schedule, index) for index in range(config.schedule.trials)]
        source.check_every_class(seeds, procedure.folds or FOLDS, f"metric={procedure.metric.name}")
