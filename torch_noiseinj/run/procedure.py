"""How a run tunes and fits its points. Its trials and its saved model follow the same procedure."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.devices import resolve_device
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.augment import AUGMENTATIONS, Augmentation, GaussianNoise, make_augmentation
from torch_noiseinj.config.points import Condition, Point
from torch_noiseinj.config.training import TrainerOptions, Tuning
from torch_noiseinj.data import Source
from torch_noiseinj.data.synthetic import Synthetic
from torch_noiseinj.diagnostics.formulations import FORMULATIONS
from torch_noiseinj.features import FEATURE_MAPS, FeatureMap, Identity
from torch_noiseinj.fit import (
    FOLDS,
    MOST_ROWS,
    RELATIVE_RIDGES,
    SOLVERS,
    Candidates,
    Design,
    Fit,
    Solver,
    Targets,
    Validation,
    ridge_unit,
    train,
    train_end_to_end,
    usable_form,
)
from torch_noiseinj.losses import LOSSES, SQUARED
from torch_noiseinj.metrics import METRICS, Metric, Task, balancing_weights
from torch_noiseinj.run.theory_at import Theory
from torch_noiseinj.run.user_code import PassedObjects, UserObjects
from torch_noiseinj.samples.batches import Form
from torch_noiseinj.samples.partitions import Units
from torch_noiseinj.samples.streamed import Rows
from torch_noiseinj.store.configuration import Config

_LEAST_RIDGE_TO_LEAVE_ONE_OUT = 1e-6  # below this, rounding can spoil the formula for leaving one sample out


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

    device: torch.device
    dtype: torch.dtype
    intercept: bool
    metric: Metric
    balances_classes: bool
    tuning: Tuning
    folds: int | None  # None leaves one sample out, or takes as many folds as the groups or times allow
    theory: Theory | None  # None for given data
    estimates_errors: bool  # whether even the fixed points are cross-validated, as they are on given data
    solver: Solver  # of the points whose features stay frozen
    trainer: TrainerOptions  # of those whose features train
    user_objects: UserObjects
    form: Form | None  # of the source's samples

    @classmethod
    def of(cls, config: Config, source: Source, passed: PassedObjects | None = None) -> Self:
        """Set up the procedure that a configuration asks for on this data, and build the user's own objects."""
        _check_suits_task(config, source.task)
        training, metrics = config.training, METRICS[source.task]
        device = resolve_device(config.schedule.device)
        user_objects = UserObjects.of(config, source, passed, device)
        return cls(
            device=device,
            dtype=getattr(torch, training.dtype),
            intercept=source.intercept,
            metric=metrics[training.metric],
            balances_classes=training.class_weight == "balanced",
            tuning=training.tuning,
            folds=training.tuning.folds,
            theory=Theory(source.clean_teacher, user_objects.activations) if isinstance(source, Synthetic) else None,
            estimates_errors=source.can_cross_validate and not isinstance(source, Synthetic),
            solver=SOLVERS[training.solver].configured(training),
            trainer=training.trainer,
            user_objects=user_objects,
            form=source.form,
        )

    def with_shared_folds(self, source: Source, points: list[Point]) -> Self:
        """Return the procedure with k-fold cross-validation for all points, if any of them cannot leave one sample out.

        Estimates from two kinds of cross-validation could not be compared.
        """
        if self.folds or source.has_groups_or_times:
            return self
        validated = (point for point in points if self.validates(point) and not point.train_features)
        needs_folds = any(source.is_sparse or self._needs_folds(point, source.most_repeats) for point in validated)
        return replace(self, folds=FOLDS) if needs_folds else self

    def _needs_folds(self, point: Point, most_repeats: int) -> bool:
        """Whether no formula for leaving one sample out applies to the point, so that it needs k folds instead."""
        if (
            point.samples > MOST_ROWS
            or point.loss != SQUARED.name
            or max(self.ridges(point)) < _LEAST_RIDGE_TO_LEAVE_ONE_OUT
        ):
            return True
        augmentations = (self.augmentation(point, level) for level in self.levels(point))
        form = self.tuning.leave_one_out
        return not all(usable_form(form, candidate, point.copies, most_repeats) for candidate in augmentations)

    def validates(self, point: Point) -> bool:
        """Whether the trials cross-validate this point: to tune it, or to estimate its error on real data."""
        return self.estimates_errors or point.level is None or point.ridge is None or point.train_features

    def draws_copies(self, point: Point) -> bool:
        """Whether a point's final fit draws its copies as it goes, so that ``copies=inf`` needs no formula."""
        return point.train_features or self.solver.draws_copies

    def levels(self, point: Point) -> list[float]:
        """Return the strengths to try for a point: its own, or the candidates if cross-validation chooses it."""
        return self.strengths_to_try(point.method) if point.level is None else [point.level]

    def strengths_to_try(self, method: str) -> list[float]:
        """Return the candidates for a method's strength, where that is tuned."""
        if method in self.user_objects.custom:
            return list(self.user_objects.custom[method])
        name = AUGMENTATIONS[method].level_name
        return required(f"tuning.{name}", getattr(self.tuning, name))

    def _may_end_early(self, point: Point) -> bool:
        """Whether the search through a point's strengths may stop once the error has kept rising.

        It may not at a fixed ridge, where the error can fall again past a peak; nor for a user's parameter, whose
        larger values need not perturb more.
        """
        levels = self.levels(point)
        return point.parameter is None and len(self.ridges(point)) > 1 and levels == sorted(levels)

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

    def corruption(self, condition: Condition) -> Augmentation | None:
        """Return what is applied to the test inputs under a condition, or ``None`` if they stay clean."""
        if condition.corruption:
            return next(iter(self.user_objects.custom[condition.corruption].values()))
        return GaussianNoise(condition.test_std) if condition.test_std else None

    def corrupted(self, design: Design, x: Rows, condition: Condition, part: Stream) -> Rows:
        """Return the inputs ``x`` as the condition corrupts them.

        ``part`` says whether they are training or test inputs. Within a part, all strengths of noise scale one draw.
        """
        return design.perturbed(x, self.corruption(condition), derive_seed(design.seed, Stream.CORRUPTION, part))

    def fixed_features(self, name: str, inputs: int) -> FeatureMap | None:
        """Return the feature map of that name if all trials share it, or ``None`` if each draws its own."""
        return Identity(inputs) if name == Identity.name else self.user_objects.frozen.get(name)

    def form_for(self, features: str) -> Form | None:
        """Return the shape and the type in which a feature map gets its samples.

        Only a network can take whole numbers as IDs. The other feature maps get them as floats.
        """
        if features in self.user_objects.frozen:
            return self.user_objects.frozen[features].form
        is_whole = self.form is not None and not (self.form.is_continuous or self.form.is_text)
        return self.form._replace(dtype=torch.float64) if self.form is not None and is_whole else self.form

    def ridges(self, point: Point, unit: float = 1.0) -> list[float]:
        """Return the ridges to try for a point: its own, or the candidates if cross-validation chooses it.

        The candidates of ``tuning.ridge=auto`` are multiples of ``unit``, which is the features' variance.
        """
        if point.ridge is not None:
            return [point.ridge]
        if point.train_features:
            return self.trainer.weight_decay
        if self.tuning.ridge == "auto":
            return [float(f"{unit * multiple:.12g}") for multiple in RELATIVE_RIDGES]
        return self.tuning.ridge

    def weights(self, y: Tensor) -> Tensor | None:
        """Return sample weights of mean 1 that balance the classes, or ``None`` without ``class_weight=balanced``.

        They act only in the fit. The metrics do not use them.
        """
        if not self.balances_classes:
            return None
        weights = balancing_weights(y, y.new_ones(len(y)))
        return weights / weights.mean()

    def design(self, point: Point, x: Rows, seed: int) -> Design:
        """Return the inputs ``x`` with the point's feature map, drawn from the trial's seed, and no augmentation."""
        kind = FEATURE_MAPS[point.features]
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
        return Design(x.to(self.device), features.to(self.device), None, seed, self.dtype, self.form_for(kind.name))

    def train(self, design: Design, y: Tensor, points: list[Point], units: Units | None = None) -> list[Fit]:
        """Tune and fit several points at once, and return a fit for each.

        The points must share their samples, their formulation and their model; they may differ in method, strength,
        copies, ridge and width. ``units`` tells which samples cross-validation has to keep together.
        """
        built: dict[Hashable, Augmentation | None] = {}

        def augmentation(point: Point, level: float) -> Augmentation | None:
            """Return the same object for the same augmentation, which lets jobs share a pass over the rows."""
            key = point.method, level, *point.method_settings.values()
            if key not in built:
                built[key] = self.augmentation(point, level)
            return built[key]

        y = y.to(self.device)
        scales_ridges = self.tuning.ridge == "auto" and any(
            point.ridge is None and not point.train_features for point in points
        )
        unit = ridge_unit(design) if scales_ridges else 1.0
        validation = Validation(
            self.metric,
            self.folds,
            y.new_ones(len(y)),
            units,
            form=self.tuning.leave_one_out,
            extends=self.tuning.extend_ridge,
            falls_back=False,
            ridge_unit=unit,
            rough=self.tuning.dtype == "float32",
        )
        impatient = validation._replace(patience=self.tuning.patience)
        conditions = {point.condition for point in points if point.condition.is_corrupted and self.validates(point)}
        corrupted = {condition: self.corrupted(design, design.x, condition, Stream.TRAIN) for condition in conditions}
        jobs = [
            Candidates(
                width_of(point, design),
                point.copies,
                [augmentation(point, level) for level in self.levels(point)],
                self.ridges(point, unit),
                (impatient if self._may_end_early(point) else validation) if self.validates(point) else None,
                corrupted.get(point.condition),
                point.test_copies,
            )
            for point in points
        ]
        targets, loss = Targets(y, self.weights(y), self.intercept), LOSSES[points[0].loss]
        if points[0].train_features:
            return train_end_to_end(design, targets, jobs, loss, self.trainer)
        return train(FORMULATIONS[points[0].formulation](**vars(design)), targets, jobs, loss, self.solver)
