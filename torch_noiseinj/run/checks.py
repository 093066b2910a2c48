"""Refusing points that cannot be trained or scored, before any trial starts."""

import math
from dataclasses import replace
from typing import Any

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.augment import AUGMENTATIONS, Augmentation
from torch_noiseinj.augment.base import SEVERAL, check_keeps_zeros
from torch_noiseinj.config.points import MODEL_KEYS, Point
from torch_noiseinj.data import Source
from torch_noiseinj.data.dataset import MIN_SAMPLES
from torch_noiseinj.features import FEATURE_MAPS, Frozen, check_preactivations
from torch_noiseinj.features.trainable import check_can_train
from torch_noiseinj.fit import FOLDS, check_can_average, check_has_limit, check_independent
from torch_noiseinj.fit.end_to_end.perturbations import check_passes_gradients
from torch_noiseinj.losses import LOSSES, SQUARED
from torch_noiseinj.run.memory import check_size
from torch_noiseinj.run.procedure import Procedure
from torch_noiseinj.run.schedule import trial_seed
from torch_noiseinj.store.configuration import Config


def _kind_of_fit(point: Point) -> tuple[Any, ...]:
    """Return the settings that decide whether a point can be trained, so that only one of a kind is checked."""
    regularisation = point.copies == math.inf, point.level is None, point.ridge is None, point.ridge == 0
    method = point.method, point.formulation, point.test_copies, point.plain_at_zero
    return *point.values(MODEL_KEYS), *method, point.samples, point.condition, *regularisation


def _check_inputs(procedure: Procedure, point: Point) -> None:
    """Refuse a point whose features, method or corruption do not suit the kind of samples, such as noise on text."""
    form, corruption = procedure.form_for(point.features), procedure.corruption(point.condition)
    kind = AUGMENTATIONS.get(point.method) if point.parameter is None else None
    if corruption is not None and corruption.stage != "input":
        raise ValueError(f"the corruption {point.corruption} must act on the inputs, but it acts inside the model")
    if kind is not None and kind.needs_images and (form is None or len(form.shape) < 2):
        raise ValueError(f"{point.method} needs images; set data=images, or leave it out of methods")
    if form is None or form.is_continuous:
        return
    if not issubclass(FEATURE_MAPS[point.features], Frozen):
        raise ValueError(f"text needs features=pretrained or features=network, not features={point.features}")
    if point.test_std or (kind is not None and kind.stage in ("input", SEVERAL)):
        raise ValueError(
            f"{'test_std' if point.test_std else point.method} perturbs numbers, but the inputs are text or IDs. "
            "Methods that act on the features are inverted_dropout and feature_noise"
        )


def _check_objective(procedure: Procedure, point: Point) -> None:
    """Refuse a loss, a formulation, a solver and a ridge that do not go together."""
    if point.train_features:
        return
    if procedure.solver.draws_copies and point.formulation != "augmented":
        raise ValueError(
            f"solver={procedure.solver.name} trains on real copies, so it cannot have formulation={point.formulation}. "
            "Leave one of the two keys out"
        )
    if point.loss == SQUARED.name:
        return
    if min(procedure.ridges(point)) == 0:
        raise ValueError(f"loss={point.loss} needs a ridge above 0, without which its minimum may not exist")
    if point.formulation == "limiting":
        raise ValueError(f"formulation=limiting is for loss=squared, not for loss={point.loss}; leave one of them out")
    if point.copies == math.inf and point.formulation != "augmented":
        raise ValueError(f"formulation={point.formulation} with loss={point.loss} needs a finite number of copies")


def _check_augmentation(source: Source, procedure: Procedure, point: Point, augmentation: Augmentation) -> None:
    """Refuse an augmentation that the point's features, its sparse inputs or its infinitely many copies rule out."""
    features, loss = FEATURE_MAPS[point.features], LOSSES[point.loss]
    if "preactivation" in augmentation.stages:
        check_preactivations(features, f"{point.method}, which acts on pre-activations,")
    if source.is_sparse and point.copies != math.inf:
        try:
            check_keeps_zeros(augmentation, has_limit=False)
        except ValueError as error:
            raise ValueError(f"{error}: 'methods=[none,input_dropout]'") from None
    is_linear = "identity" in (point.features, point.activation)
    check_can_average(features, augmentation, point.test_copies, is_linear, source.is_sparse)
    # SGD draws new copies at each step, so it needs no formula for infinitely many; but cross-validation does.
    needs_formula = not point.train_features and (procedure.validates(point) or not procedure.solver.draws_copies)
    if point.copies == math.inf and point.formulation == "augmented" and needs_formula:
        if loss is not SQUARED:
            check_independent(loss, augmentation, is_linear)
        check_has_limit(features, augmentation, is_linear)


def _check_trainable(source: Source, procedure: Procedure, point: Point) -> None:
    """Refuse a point whose settings contradict each other or the data."""
    _check_inputs(procedure, point)
    _check_objective(procedure, point)
    if procedure.validates(point) and not source.can_cross_validate:
        raise ValueError(
            f"{point.samples} training samples are too few to tune on: cross-validation needs {MIN_SAMPLES}, and two "
            "for each class. Give the ridge and each method's strength as numbers, as in ridge=1 noise.std=0.5"
            + ", and leave the features frozen"
            * point.train_features
        )
    if source.is_sparse and point.condition.is_corrupted:
        raise ValueError(
            "test_std and corruptions would fill in the zeros of sparse inputs, such as bags of words; leave them out"
        )
    for level in procedure.levels(point):
        if (augmentation := procedure.augmentation(point, level)) is not None:
            _check_augmentation(source, procedure, point, augmentation)
    if procedure.validates(point) and not point.train_features and (procedure.tuning.folds or 0) > point.samples:
        raise ValueError(
            f"tuning.folds={procedure.tuning.folds} is more than the {point.samples} training rows; lower it"
        )


def _check_gradients(source: Source, procedure: Procedure, points: list[Point]) -> None:
    """Refuse points of one model whose features cannot train, or whose augmentations cut off the gradients."""
    narrowest, examples = min(points, key=lambda point: point.num_features), procedure.user_objects.examples()
    if examples.shape[1] != narrowest.input_dim and procedure.theory is not None:  # another panel's size
        examples = examples.new_ones(len(examples), narrowest.input_dim)
    design = procedure.design(narrowest, examples, 0)
    check_can_train(design.features, examples[: procedure.trainer.batch_size].to(procedure.device))
    if source.is_sparse:
        raise ValueError("train_features=true needs dense inputs, but these are sparse, as bags of words are")
    for point in {point.method: point for point in points if point.parameter is not None}.values():
        for level in procedure.levels(point):
            check_passes_gradients(replace(design, augmentation=procedure.augmentation(point, level)), point.method)


def check_trials(config: Config, source: Source, procedure: Procedure, points: list[Point]) -> None:
    """Refuse points that cannot be trained or scored, before any trial starts."""
    for group in group_by(points, _kind_of_fit).values():
        _check_trainable(source, procedure, group[0])
    trained = [point for point in points if point.train_features]
    for group in group_by(trained, lambda point: point.values(MODEL_KEYS)).values():
        _check_gradients(source, procedure, group)
    if config.diagnostics.bias_variance and not any(point.loss == SQUARED.name for point in points):
        raise ValueError("bias_variance=true divides the squared error into its parts, so it needs loss=squared")
    if not source.is_sparse:
        check_size(config, source, procedure, points)
    if procedure.metric.needs_every_class:
        seeds = [trial_seed(config.schedule, index) for index in range(config.schedule.trials)]
        source.check_every_class(seeds, procedure.folds or FOLDS, f"metric={procedure.metric.name}")
