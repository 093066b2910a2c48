"""Refusing points that cannot be trained or scored, before any trial starts."""

import math
from dataclasses import replace
from typing import Any

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.augment import AUGMENTATIONS, Augmentation
from torch_noiseinj.augment.base import SEVERAL, would_fill_in_zeros
from torch_noiseinj.augment.class_noise import NEEDS_CLASSES, NEEDS_DENSE, NEEDS_TWO, has_class_noise
from torch_noiseinj.config.points import MODEL_KEYS, Point
from torch_noiseinj.data import Source
from torch_noiseinj.data.dataset import MIN_SAMPLES
from torch_noiseinj.features import FEATURE_MAPS, Frozen, check_preactivations
from torch_noiseinj.fit.averaging.exact import check_can_average
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.moments import check_has_limit, check_independent
from torch_noiseinj.fit.sizes import FOLDS
from torch_noiseinj.losses import LOSSES, SQUARED
from torch_noiseinj.run.memory import check_size
from torch_noiseinj.run.procedure import Procedure, map_class_of
from torch_noiseinj.run.schedule import trial_seed
from torch_noiseinj.store.configuration import Config

_SAMPLES_FOR_LAYERS = 7  # a prime, so that another axis of a layer's outputs is seldom taken for that of the samples


def _kind_of_fit(point: Point) -> tuple[Any, ...]:
    """Return the settings that decide whether a point can be trained, so that only one of a kind is checked."""
    regularisation = point.copies == math.inf, point.level is None, point.ridge is None, point.ridge == 0
    method = point.method, point.formulation, point.test_copies, point.plain_at_zero
    return *point.values(MODEL_KEYS), *method, point.samples, point.condition, *regularisation


def _check_inputs(procedure: Procedure, point: Point) -> None:
    """Refuse a point whose features, method or corruption do not suit the kind of samples, such as noise on text.

    ``form`` is the shape and the dtype of a sample, or ``None`` for plain rows of numbers. ``built_in`` is the class of
    the point's augmentation, if that is one of the package's.
    """
    form, corruption = procedure.form_for(point.features), procedure.corruption(point.condition)
    built_in = None if point.has_custom_method else AUGMENTATIONS.get(point.method)
    if corruption is not None and corruption.stage != "input":
        raise ValueError(f"the corruption {point.corruption} must act on the inputs, but it acts inside the model")
    if built_in is not None and built_in.needs_images and (form is None or len(form.shape) < 2):
        raise ValueError(f"{point.method} needs images; set data=images, or leave it out of methods")
    if form is None or form.is_continuous:
        return
    if not issubclass(FEATURE_MAPS[point.features], Frozen):
        raise ValueError(f"text needs features=pretrained or features=network, not features={point.features}")
    if point.test_std or (built_in is not None and built_in.stage in ("input", SEVERAL)):
        raise ValueError(
            f"{'test_std' if point.test_std else point.method} perturbs numbers, but the inputs are text or IDs. "
            "Methods that act on the features are inverted_dropout and feature_noise"
        )


def _check_class_noise(source: Source, point: Point, augmentation: Augmentation) -> None:
    """Refuse class noise where no fit can estimate it from the labels, or where a prediction would need it."""
    refusals = {
        NEEDS_CLASSES: source.task != "classification",
        NEEDS_TWO: point.samples <= source.classes,
        NEEDS_DENSE: not source.design_kind.has_dense_rows,
        "ClassNoise cannot be a part of another augmentation; pass it by itself": not augmentation.needs_labels,
        "class_noise is for frozen features, so it cannot have train_features=true": point.train_features,
        "class_noise leaves a prediction's mean as it is, so leave test_copies out": point.averages_predictions,
    }
    for message, applies in refusals.items():
        if applies:
            raise ValueError(message)


def _check_augmentation(source: Source, procedure: Procedure, point: Point, augmentation: Augmentation) -> None:
    """Refuse an augmentation that the point's features, its sparse inputs or its infinitely many copies rule out."""
    features, loss = map_class_of(point), LOSSES[point.loss]
    if "preactivation" in augmentation.stages and point.depth == 1:
        check_preactivations(features, f"{point.method}, which acts on pre-activations,")
    if has_class_noise(augmentation):
        _check_class_noise(source, point, augmentation)
    if point.copies != math.inf and not source.design_kind.can_draw_copies(augmentation):
        raise ValueError(f"{would_fill_in_zeros(augmentation, has_limit=False)}: 'methods=[none,input_dropout]'")
    is_linear = "identity" in (point.features, point.activation)
    check_can_average(source.design_kind, features, augmentation, point.test_copies, is_linear)
    # A solver that draws new copies at each step needs no formula for infinitely many; but cross-validation does.
    needs_formula = procedure.cross_validates(point) or not procedure.solver_of(point).draws_copies
    if point.copies == math.inf and point.formulation == "augmented" and needs_formula:
        if loss is not SQUARED:
            check_independent(loss, augmentation, is_linear)
        check_has_limit(features, augmentation, is_linear)


def _check_layers(procedure: Procedure, point: Point) -> None:
    """Refuse a method that perturbs layers which the point's features do not have, do not call, or cannot perturb."""
    augmentation = procedure.augmentation(point, max(procedure.levels(point)))
    if augmentation is not None and augmentation.layers:
        design = procedure.design(point, procedure.user_objects.examples()[:_SAMPLES_FOR_LAYERS], seed=0)
        for pattern in augmentation.layers:
            design.features.check_layer(pattern)
        if not has_class_noise(augmentation):  # which is refused later
            replace(design, augmentation=augmentation).materialised(copies=1)


def _check_trainable(source: Source, procedure: Procedure, point: Point) -> None:
    """Refuse a point whose settings contradict each other or the data."""
    _check_inputs(procedure, point)
    procedure.solver_of(point).check_settings(point, procedure.ridges(point))
    if procedure.validates(point) and (not source.can_cross_validate or point.shots == 1):
        needed = "two of each class" if source.can_cross_validate else f"{MIN_SAMPLES}, and two for each class"
        raise ValueError(
            f"{point.samples} training samples are too few to tune on: cross-validation needs {needed}. Give the "
            "ridge and each method's strength as numbers, or fit only the plain model, with ridge=1 methods=none"
            f"{'' if procedure.cross_validates(point) else ', and leave the features frozen'}"
        )
    if not source.design_kind.has_dense_rows and point.condition.is_corrupted:
        raise ValueError(
            "test_std and corruptions would fill in the zeros of sparse inputs, such as bags of words; leave them out"
        )
    for augmentation in procedure.augmentations(point):
        if augmentation is not None:
            _check_augmentation(source, procedure, point, augmentation)
    if procedure.cross_validates(point) and (procedure.tuning.folds or 0) > point.samples:
        raise ValueError(
            f"tuning.folds={procedure.tuning.folds} is more than the {point.samples} training rows; lower it"
        )


def _check_model(source: Source, procedure: Procedure, points: list[Point]) -> None:
    """Let the solver refuse the model that the ``points`` share, or the user's own augmentations in that model.

    The solver may try them on a few example samples. It gets a function that makes their design, with the fewest
    features that any of the points has.
    """
    narrowest = min(points, key=lambda point: point.num_features)

    def design_of_examples() -> Design:
        examples = procedure.user_objects.examples()
        are_of_another_panel = source.is_generated and examples.shape[1] != narrowest.input_dim
        if are_of_another_panel:
            examples = examples.new_ones(len(examples), narrowest.input_dim)
        return procedure.design(narrowest, examples, seed=0)

    own_methods = {point.method: procedure.augmentations(point) for point in points if point.has_custom_method}
    procedure.solver_of(narrowest).check_model(source.design_kind, design_of_examples, own_methods)


def check_trials(config: Config, source: Source, procedure: Procedure, points: list[Point]) -> None:
    """Refuse points that cannot be trained or scored, before any trial starts."""
    for group in group_by(points, lambda point: (point.features, point.method, point.layer)).values():
        _check_layers(procedure, group[0])
    for group in group_by(points, _kind_of_fit).values():
        _check_trainable(source.at(group[0].data_settings), procedure, group[0])
    for group in group_by(points, lambda point: point.values(MODEL_KEYS)).values():
        _check_model(source, procedure, group)
    if config.diagnostics.bias_variance and not any(point.loss == SQUARED.name for point in points):
        raise ValueError("bias_variance=true divides the squared error into its parts, so it needs loss=squared")
    check_size(config, source, procedure, points)
    if procedure.metric.needs_every_class:
        seeds = [trial_seed(config.schedule, index) for index in range(config.schedule.trials)]
        source.check_every_class(seeds, procedure.folds or FOLDS, f"metric={procedure.metric.name}")
