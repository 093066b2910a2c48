"""How a run tunes and fits its points. Its trials and its saved model follow the same procedure."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.devices import resolve_device
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.augment import AUGMENTATIONS, Augmentation, FeatureNoise, GaussianNoise, make_augmentation
from torch_noiseinj.config.points import Condition, Point
from torch_noiseinj.config.training import Tuning
from torch_noiseinj.data import Source
from torch_noiseinj.diagnostics.formulations import FORMULATIONS
from torch_noiseinj.features import FEATURE_MAPS, DeepLayers, FeatureMap, Identity
from torch_noiseinj.fit.averaging.held_out import HeldOutInputs
from torch_noiseinj.fit.closed_form.path import has_closed_form
from torch_noiseinj.fit.rows.design import Design, design_of
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection.judge import Validation
from torch_noiseinj.fit.selection.ridge_scale import RELATIVE_RIDGES, ridge_unit, typical_variance
from torch_noiseinj.fit.sizes import FOLDS, MOST_ROWS
from torch_noiseinj.fit.solver import Candidates, Fit, Solver
from torch_noiseinj.losses import LOSSES
from torch_noiseinj.metrics import METRICS, Metric, Task, balancing_weights
from torch_noiseinj.run.theory_at import Theory
from torch_noiseinj.run.user_code import PassedObjects, UserObjects
from torch_noiseinj.samples.batches import Form
from torch_noiseinj.samples.partitions import Units
from torch_noiseinj.samples.streamed import Rows
from torch_noiseinj.store.configuration import Config

_LEAST_RIDGE_WITHOUT_FOLDS = 1e-6  # below this, rounding can spoil the formula for leaving one sample out


def map_class_of(point: Point) -> type[FeatureMap]:
    """Return the class of a point's feature map."""
    return DeepLayers if point.depth > 1 else FEATURE_MAPS[point.features]


def feature_map_of(point: Point) -> tuple[Hashable, ...]:
    """Return a key that is equal for those points which can share one drawn feature map."""
    kind = map_class_of(point)
    width = None if kind.can_be_narrowed() else point.num_features  # one wide map can serve all narrower points
    return point.features, point.values(kind.settings), width


def width_of(point: Point, design: Design) -> int:
    """Return the number of features that a point is fitted with.

    A linear model has the columns of the training part, which may lack some of the table's categories or words.
    """
    return design.width if point.features == Identity.name else point.num_features


def _check_suits_task(config: Config, task: Task) -> None:
    """Refuse a metric, class weights or a loss that do not suit the task, or each other."""
    training, metrics = config.training, METRICS[task]
    if training.metric not in metrics:
        raise ValueError(f"metric={training.metric} is not for {task}; choose from {', '.join(metrics)}")
    if training.class_weight and task != "classification":
        raise ValueError(
            f"class_weight={training.class_weight} is for classification, but this is {task}; leave it out"
        )
    for loss in (LOSSES[name] for name in config.grid.all_values("loss")):
        if loss.classifies and task != "classification":
            raise ValueError(f"loss={loss.name} is for classification, but this is {task}; use loss=squared")
        if metrics[training.metric].needs_logits and not loss.classifies:
            raise ValueError(f"metric={training.metric} needs probabilities, which only loss=logistic gives")


@dataclass(frozen=True)
class Procedure:
    """The settings and the objects with which every point of a run is tuned and fitted."""

    config: Config
    device: torch.device
    intercept: bool
    metric: Metric
    folds: int | None  # None leaves one sample out, or takes as many folds as the groups or times allow
    theory: Theory | None  # the closed form, which needs a teacher
    estimates_errors: bool  # whether even the fixed points are cross-validated, as they are on given data
    user_objects: UserObjects
    form: Form | None  # of the source's samples
    has_user_code: bool  # an augmentation, a network, an activation or a source, which may not be safe in threads
    has_one_validation_part: bool = False  # whether frozen features hold out the same samples as trained ones

    @classmethod
    def of(cls, config: Config, source: Source, passed: PassedObjects | None = None) -> Self:
        """Set up the procedure that a configuration asks for on this data, and build the user's own objects."""
        _check_suits_task(config, source.task)
        device = resolve_device(config.schedule.device)
        user_objects, teacher = UserObjects.of(config, source, passed, device), source.clean_teacher
        return cls(
            config=config,
            device=device,
            intercept=source.intercept,
            metric=METRICS[source.task][config.training.metric],
            folds=config.training.tuning.folds,
            theory=None if teacher is None else Theory(teacher, user_objects.activations),
            estimates_errors=not source.is_generated and source.can_cross_validate,
            user_objects=user_objects,
            form=source.form,
            has_user_code=not user_objects.is_empty or source.runs_user_code,
        )

    @property
    def tuning(self) -> Tuning:
        return self.config.training.tuning

    def solver_of(self, point: Point) -> Solver:
        return self.config.solver_of(vars(point))

    def with_shared_folds(self, source: Source, points: list[Point]) -> Self:
        """Return the procedure with k-fold cross-validation for all points, if any of them cannot leave one sample out.

        Estimates from two kinds of cross-validation could not be compared.
        """
        if self.folds or source.has_groups_or_times:
            return self
        validation = Validation(
            self.metric, form=self.tuning.leave_one_out, most_samples=MOST_ROWS, least_ridge=_LEAST_RIDGE_WITHOUT_FOLDS
        )
        for point in filter(self.cross_validates, points):
            is_closed_form = has_closed_form(source.design_kind, LOSSES[point.loss])
            candidates = self.augmentations(point), point.copies, self.ridges(point)
            if validation.needs_folds(is_closed_form, point.samples, source.most_repeats, *candidates):
                return replace(self, folds=FOLDS)
        return self

    def validates(self, point: Point) -> bool:
        """Whether the trials score this point on held-out training samples: to tune it, or to estimate its error."""
        return (self.estimates_errors and point.shots != 1) or point.level is None or point.ridge is None

    def cross_validates(self, point: Point) -> bool:
        """Whether the trials cross-validate this point. Trained features have a single validation part instead."""
        return self.validates(point) and self.solver_of(point).cross_validates

    def levels(self, point: Point) -> list[float]:
        """Return the strengths to try for a point: its own, or the candidates if cross-validation chooses it."""
        if point.level is not None:
            return [point.level]
        is_relative = self.tuning.relative_std and point.method == FeatureNoise.method and not point.has_custom_method
        unit = self._spreads.get(point.features, 1.0) if is_relative else 1.0
        return [unit * level for level in self.strengths_to_try(point.method)]

    @functools.cached_property
    def _spreads(self) -> dict[str, float]:
        """The typical standard deviation of the features of each fixed map, on a few samples, as a power of 2."""
        examples, spreads = self.user_objects.examples(), {}
        for name in self.config.grid.all_values("features"):
            if (features := self.fixed_features(name, examples.shape[1])) is not None:
                spreads[name] = 2.0 ** round(math.log2(typical_variance(features(examples))) / 2)
        return spreads

    def strengths_to_try(self, method: str) -> list[float]:
        """Return the candidates for a method's strength, where that is tuned."""
        if method in self.user_objects.custom:
            return list(self.user_objects.custom[method])
        name = AUGMENTATIONS[method].level_name
        return required(f"tuning.{name}", getattr(self.tuning, name))

    def may_end_early(self, point: Point) -> bool:
        """Whether the search through a point's ascending strengths may stop once the error has kept rising.

        The search must go on at a fixed ridge, where the error can fall again past a peak. It must also go on for a
        user's own method, whose parameter need not perturb more at larger values.
        """
        levels = self.levels(point)
        return not point.has_custom_method and len(self.ridges(point)) > 1 and levels == sorted(levels)

    def level_of(self, point: Point, fit: Fit) -> float:
        """Return the strength that a point's fit was made with."""
        return self.levels(point)[0 if fit.selection is None else fit.selection.row]

    def augmentation(self, point: Point, level: float) -> Augmentation | None:
        """Return a point's augmentation at a strength, or ``None`` if that leaves the samples as they are."""
        if point.method in self.user_objects.custom:
            return self.user_objects.custom[point.method][level]
        if level == 0 and point.plain_at_zero:
            return None
        return make_augmentation(point.method, level, **point.method_settings)

    def augmentations(self, point: Point) -> list[Augmentation | None]:
        """Return a point's augmentation at each of the strengths to try."""
        return [self.augmentation(point, level) for level in self.levels(point)]

    def needs_labels(self, point: Point) -> bool:
        """Whether a point's copies depend on the training labels, as those of class noise do."""
        return any(each is not None and each.needs_labels for each in self.augmentations(point))

    def corruption(self, condition: Condition) -> Augmentation | None:
        """Return what is applied to the test inputs under a condition, or ``None`` if they stay clean."""
        if condition.corruption:
            return next(iter(self.user_objects.custom[condition.corruption].values()))
        return GaussianNoise(condition.test_std) if condition.test_std else None

    def corrupted(self, design: Design, x: Rows, condition: Condition, part: Stream) -> Rows:
        """Return the inputs ``x`` as the condition corrupts them.

        ``part`` says whether they are training or test inputs. Within a part, all strengths of noise scale one draw.
        """
        if (corruption := self.corruption(condition)) is None:
            return x
        return design.on(x).corrupted(corruption, derive_seed(design.seed, Stream.CORRUPTION, part))

    def fixed_features(self, name: str, inputs: int) -> FeatureMap | None:
        """Return the feature map of that name if all trials share it, or ``None`` if each draws its own."""
        return Identity(inputs) if name == Identity.name else self.user_objects.frozen.get(name)

    def form_for(self, features: str) -> Form | None:
        """Return the shape and the type in which a feature map gets its samples.

        Only a network can take whole numbers as IDs. The other feature maps get them as floats.
        """
        if features in self.user_objects.frozen:
            return self.user_objects.frozen[features].form
        if self.form is None or self.form.is_continuous or self.form.is_text:
            return self.form
        return self.form._replace(dtype=torch.float64)

    def ridges(self, point: Point, feature_variance: float = 1.0) -> list[float]:
        """Return the ridges to try for a point: its own, or the candidates if cross-validation chooses it.

        The candidates of ``tuning.ridge=auto`` are multiples of ``feature_variance``, rounded to 12 digits.
        """
        if point.ridge is not None:
            return [point.ridge]
        candidates = self.solver_of(point).ridge_candidates(self.config.training)
        if candidates == "auto":
            return [float(f"{feature_variance * multiple:.12g}") for multiple in RELATIVE_RIDGES]
        return candidates

    def weights(self, y: Tensor) -> Tensor | None:
        """Return sample weights of mean 1 that balance the classes, or ``None`` without ``class_weight=balanced``.

        They act only in the fit. The metrics do not use them.
        """
        if self.config.training.class_weight is None:
            return None
        weights = balancing_weights(y, y.new_ones(len(y)))
        return weights / weights.mean()

    def design(self, point: Point, x: Rows, seed: int) -> Design:
        """Return the inputs ``x`` with the point's feature map, drawn from the trial's seed, and no augmentation."""
        kind = map_class_of(point)
        settings = {key: getattr(point, key) for key in kind.settings}
        if point.activation in self.user_objects.activations:
            settings["activation"] = self.user_objects.activations[point.activation]
        features = self.fixed_features(kind.name, x.shape[1])
        if features is None:
            features = kind.draw(x.shape[1], point.num_features, seed, **settings)
        if kind is not Identity and features.width != point.num_features:
            raise ValueError(
                f"features={kind.name} was asked for {point.num_features} features, but drew {features.width}"
            )
        dtype = getattr(torch, self.config.training.dtype)
        return design_of(x.to(self.device), features.to(self.device), None, seed, dtype, self.form_for(kind.name))

    def train(self, design: Design, y: Tensor, points: list[Point], units: Units | None = None) -> list[Fit]:
        """Tune and fit several points at once, and return a fit for each.

        The points must share their samples, their formulation and their model; they may differ in method, strength,
        copies, ridge and width. ``units`` tells which samples cross-validation has to keep together.
        """
        built: dict[Hashable, Augmentation | None] = {}

        def augmentation(point: Point, level: float) -> Augmentation | None:
            """Return the same object for the same augmentation, which lets points share a pass over the rows."""
            key = point.method, level, *point.method_settings.values()
            if key not in built:
                built[key] = self.augmentation(point, level)
            return built[key]

        y, solver = y.to(self.device), self.solver_of(points[0])
        has_relative_ridges = solver.ridge_candidates(self.config.training) == "auto"
        tunes_ridge = any(point.ridge is None for point in points)
        feature_variance = ridge_unit(design) if has_relative_ridges and tunes_ridge else 1.0
        validation = Validation(
            self.metric,
            self.folds,
            weights=y.new_ones(len(y)),  # class weights count in the fit, but not in the metric
            units=units,
            form=self.tuning.leave_one_out,
            extends=self.tuning.extend_ridge,
            falls_back=False,
            ridge_unit=feature_variance,
            has_one_part=self.has_one_validation_part,
            in_float32=self.tuning.dtype == "float32",
        )

        @functools.cache  # points with the same object can share their fits
        def validation_for(ends_early: bool, tunes_ridge: bool) -> Validation:
            # At a fixed ridge no method is calibrated, since one with a tuned strength would win by that alone.
            return validation._replace(patience=self.tuning.patience if ends_early else None, calibrates=tunes_ridge)

        conditions = {point.condition for point in points if point.condition.is_corrupted and self.validates(point)}
        corrupted = {condition: self.corrupted(design, design.x, condition, Stream.TRAIN) for condition in conditions}

        def candidates_of(point: Point) -> Candidates:
            """Return the augmentations and the ridges that a point chooses from, and how they are compared."""
            augmentations = [augmentation(point, level) for level in self.levels(point)]
            ridges = self.ridges(point, feature_variance)
            inputs = HeldOutInputs(corrupted.get(point.condition), point.test_copies)
            candidates = Candidates(width_of(point, design), point.copies, augmentations, ridges, inputs=inputs)
            if not self.validates(point):
                return candidates
            return candidates._replace(validation=validation_for(self.may_end_early(point), point.ridge_tuned))

        # The formulations "gaussian" and "limiting" are designs that replace the real copies by a model of them.
        design_class = FORMULATIONS[points[0].formulation]
        training_design = design if design_class.has_real_copies else design_class(**vars(design))
        targets = Targets(y, self.weights(y), self.intercept)
        return solver.train(training_design, targets, list(map(candidates_of, points)), LOSSES[points[0].loss])
