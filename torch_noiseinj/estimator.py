"""scikit-learn estimators. They validate, and delegate to the package's own fits."""

import copy
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from torch_noiseinj._util.checks import Array, check_choice, check_count, check_drawn_copies, check_range, number_list
from torch_noiseinj._util.devices import resolve_device
from torch_noiseinj._util.tensors import as_numpy_if_tensor, as_tensor, is_sparse, sample_weights
from torch_noiseinj.activations import Function
from torch_noiseinj.augment import Augmentation, check_augmentation, make_augmentation
from torch_noiseinj.augment.family import family_of
from torch_noiseinj.fit.arguments import ReadoutModel, checked_design
from torch_noiseinj.fit.averaging.by_contents import Averaging
from torch_noiseinj.fit.averaging.exact import check_test_copies
from torch_noiseinj.fit.averaging.held_out import HeldOutInputs
from torch_noiseinj.fit.memory import FitSize, check_width_fits, closed_form_bytes
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.selection import leave_one_out
from torch_noiseinj.fit.selection.judge import Validation
from torch_noiseinj.fit.selection.search import Selection
from torch_noiseinj.fit.sizes import MOST_ROWS
from torch_noiseinj.fit.solver import Candidates, ClosedForm, Fit, Readout
from torch_noiseinj.losses import LOGISTIC, SQUARED, Loss, probabilities
from torch_noiseinj.metrics import SQUARED_ERROR, WRONG_CLASSES, Metric, class_index, class_targets
from torch_noiseinj.model import RandomFeatures
from torch_noiseinj.probe import FrozenFeatures
from torch_noiseinj.samples.batches import are_texts
from torch_noiseinj.samples.partitions import Units, units_of_groups, with_repeats
from torch_noiseinj.samples.repeats import Comparable, find_repeats

__all__ = ["AugmentedLogisticClassifier", "AugmentedRidgeClassifier", "AugmentedRidgeRegressor"]

_SOLVER = ClosedForm(tolerance=1e-18)  # scikit-learn expects equivalent fits to agree to seven digits
_PREDICTED_AT_ONCE = 4096  # samples, which bounds the memory of their features


@dataclass(eq=False, repr=False)
class _Augmented(BaseEstimator):
    """A readout of frozen features of augmented copies. For random features, standardise the inputs first.

    Args:
        num_features: Columns of the random matrix F.
        features: ``"random"``, ``"identity"`` for a linear model, which takes sparse inputs too, or a network as
            ``FrozenFeatures`` takes it.
        method: ``"noise"``, ``"dropout"``, another method or ``"none"``; or any augmentation, module or function.
        level: The strength of a named method, or a list to choose from. An augmentation has its own, or its own list.
        copies: Copies of each sample; ``math.inf`` is the limit, as in ``fit_ridge`` and ``fit_logistic``.
        test_copies: Predict by the mean output over this many copies of the input, in cross-validation too. 0 is the
            clean input, and ``math.inf`` the exact mean. A sample gets the same copies in any batch and any call.
        ridge: The penalty ridge/2·‖w‖² on half the mean squared residual or the mean log-loss; or a list of them.
        activation: A name, or an elementwise function of tensors.
        bias_std: Of the random bias in the features σ(xF + b). 0 gives the paper's model.
        fit_intercept: Whether to fit an unpenalised intercept.
        folds: Folds for choosing from lists. ``None`` leaves one sample out, and takes five folds where that does
            not apply: for the logistic loss, sparse inputs, and the ``groups`` of ``fit``, which stay together.
        leave_one_out: Its form: ``"exact"``, the faster ``"rank_one"``, or ``"auto"`` for the latter only where it is
            accurate.
        repeats: With ``"auto"``, exact and near duplicates, as after oversampling, are held out together.
            ``"same_inputs"`` adds the rows that have the same inputs but targets of their own. ``"independent"`` takes
            every row for a sample of its own. Other related rows stay together only if ``groups`` says so.
        random_state: Fixes F, b, the copies and the folds.
        device: Where to fit: ``"cpu"``, ``"cuda"`` or ``"auto"``. The fitted readout lives on the CPU, but a network
            still runs on that device if it is there.
        class_weight: For the classifiers: ``"balanced"``, or a dict from labels to weights. It weights the fit, and
            not the held-out error.
        ridge_per_output: For the regressor: whether each output chooses its own ridge from the list. They share
            the level.

    Attributes:
        model_: The fitted ``RandomFeatures`` or ``FrozenFeatures``; the output is ``model_(X) + intercept_``,
            or with ``test_copies`` the mean of that over the copies.
        seed_: The seed of F and of the copies, as ``augmented_features`` takes it.
        level_, ridge_: The values used. With ``ridge_per_output``, ``ridge_`` is an array.
        cv_error_, cv_errors_, cv_scheme_: If a list was given: the chosen candidate's held-out error (mean
            squared error or error rate), that of all as (levels, ridges), and how they were estimated. A classifier is
            chosen by its held-out log-loss at the best scale of its outputs, and predicts at that scale.
        nested_cv_error_: The error to expect on new samples. As that of the best of many, ``cv_error_`` tends to lie
            below that. This one scores each block of samples by the candidate that is best on the other blocks. It
            is ``None`` with ``ridge_per_output``.
    """

    num_features: int = 500
    _: KW_ONLY
    features: Any = "random"
    method: Any = "noise"
    level: Any = 0.5
    copies: float = 20
    test_copies: float = 0
    ridge: Any = 1e-3
    activation: str | Function = "relu"
    bias_std: float = 0.5
    fit_intercept: bool = True
    folds: int | None = None
    leave_one_out: str = "auto"
    repeats: str = "auto"
    random_state: Any = None
    device: str = "cpu"

    _loss: ClassVar[Loss] = SQUARED
    # The parameters that pickles of earlier releases lack, with the values that their fits had. They lack
    # ``repeats`` too, which takes its default, so that a new fit does not leak.
    _OF_EARLIER_PICKLES: ClassVar[dict[str, Any]] = {"bias_std": 0.0, "leave_one_out": "exact", "test_copies": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(self._OF_EARLIER_PICKLES | state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.features == "identity"
        return tags

    def _checked(self, x: Any, y: Any = "no_validation", *, reset: bool = True, **settings: Any) -> Any:
        """Validate ``x``, and ``y`` if it is given, as scikit-learn's ``validate_data`` does. Return them as arrays.

        If the features are a network, ``x`` may also be texts.
        """
        x, y = as_numpy_if_tensor(x), as_numpy_if_tensor(y)
        if not isinstance(self.features, str) and are_texts(x):
            has_targets = not isinstance(y, str)  # scikit-learn marks their absence by the text "no_validation"
            return (np.array(x, object), np.asarray(y)) if has_targets else np.array(x, object)
        if is_sparse(x) and self.features != "identity":
            raise TypeError("sparse inputs need features='identity'; or make them dense, with toarray()")
        return validate_data(self, x, y, reset=reset, allow_nd=True, accept_sparse="csr", **settings)

    def _augmentations(self) -> tuple[list[float], list[Augmentation | None], bool]:
        """Return the strengths to try, the augmentation at each, and whether they were given as a list."""
        if not isinstance(self.method, str):
            if np.ndim(self.level) or self.level != type(self).level:  # it is not at its default
                raise ValueError(
                    "level is for a method's name, but method is an augmentation here. Leave level out, and give the "
                    "strength, or a list of strengths, to the augmentation itself"
                )
            members = family_of(self.method).members
            return list(members), [check_augmentation(member) for member in members.values()], len(members) > 1
        levels = [0.0] if self.method == "none" else number_list("level", self.level)
        return levels, [make_augmentation(self.method, level) for level in levels], np.ndim(self.level) > 0

    def _model(self, x: Array, seed: int, device: torch.device) -> ReadoutModel:
        """Make the untrained model that ``features`` asks for, for inputs like ``x``."""
        if isinstance(self.features, FrozenFeatures):
            return FrozenFeatures(self.features.network, batch_size=self.features.batch_size, device=device)
        if not isinstance(self.features, str):
            return FrozenFeatures(self.features, device=device)
        check_choice("features", self.features, ["random", "identity"])
        if self.features == "identity":
            return FrozenFeatures(device=device)
        width = check_count("num_features", self.num_features)
        copies = 1 if self.method == "none" else float(self.copies)
        size = FitSize(samples=len(x), inputs=x[0].size, width=width, copies=copies, device=device)
        check_width_fits(closed_form_bytes(size), size)  # before F is drawn, which may itself be too large
        # A module moves with its model, so the model gets a copy.
        activation = copy.deepcopy(self.activation) if isinstance(self.activation, torch.nn.Module) else self.activation
        return RandomFeatures(x[0].size, self.num_features, activation, seed, bias_std=self.bias_std, device=device)

    def _validation(self, metric: Metric, weights: torch.Tensor, units: Units | None) -> Validation:
        """Check the parameters of cross-validation, and return how candidates are compared. Many samples get folds."""
        check_choice("leave_one_out", self.leave_one_out, leave_one_out.FORMS)
        folds = None if self.folds is None else check_count("folds", self.folds, least=2)
        most_samples = math.inf if self.leave_one_out == "exact" else MOST_ROWS
        validation = Validation(metric, folds, weights, units, self.leave_one_out, most_samples=most_samples)
        # Logistic fits that only rank candidates need no more than float32.
        return validation._replace(in_float32=True) if self._loss is LOGISTIC else validation

    def _units(self, x: Array, y: Array, groups: Units | None, metric: Metric) -> Units | None:
        """Return which samples cross-validation must hold out together: their ``groups``, joined with their repeats."""
        if self.repeats == "independent":
            return groups
        repeats = find_repeats(Comparable.of(x), y.reshape(len(y), -1), metric.task == "classification")
        return with_repeats(groups, repeats.kept_together(self.repeats))

    def _record_selection(self, chosen: Selection | None, units: Units | None) -> None:
        """Set the attributes that describe the cross-validation. They are ``None`` if there was none."""
        self.cv_error_ = self.cv_errors_ = self.cv_scheme_ = self.nested_cv_error_ = None
        if chosen is not None:
            self.cv_error_, self.cv_errors_ = chosen.score, chosen.scores
            self.nested_cv_error_ = float(chosen.nested.scores[0])
            self.cv_scheme_ = chosen.scheme
            if units is not None and units.are_repeats:
                self.cv_scheme_ += f", over {units.size} samples with their repeats"

    def _refit_each_output(self, design: Design, targets: Targets, tried: Candidates, chosen: Selection) -> list[Fit]:
        """Return a fit for each output, at the ridge that suits it best and at the strength that suits all of them.

        ``chosen.losses`` has half the held-out mean squared error of every candidate. This also sets ``cv_error_``.
        """
        squared_errors = np.nan_to_num(2 * chosen.losses, nan=np.inf)  # as (strengths, ridges, outputs)
        at_best_ridges = squared_errors.min(1).mean(1)  # for each strength, the mean over the outputs
        best_strength = int(at_best_ridges.argmin())
        self.cv_error_, self.nested_cv_error_ = float(at_best_ridges[best_strength]), None
        ridges = [tried.ridges[position] for position in squared_errors[best_strength].argmin(0)]
        fixed = tried._replace(augmentations=[tried.augmentations[best_strength]], validation=None)
        by_ridge = {ridge: fixed._replace(ridges=[ridge]) for ridge in ridges}
        fits = dict(zip(by_ridge, _SOLVER.train(design, targets, list(by_ridge.values())), strict=True))
        return [fits[ridge] for ridge in ridges]

    def _keep_model(self, model: ReadoutModel, of_output: list[Readout], output_shape: tuple[int, ...]) -> None:
        """Give the model each output's column from that output's readout, and set ``model_`` and ``intercept_``."""
        readout = torch.stack([weights[:, output] for output, (weights, _) in enumerate(of_output)], 1)
        intercepts = [float(intercept[output]) for output, (_, intercept) in enumerate(of_output)]
        model.set_readout(readout.view(-1, *output_shape))
        if isinstance(model, FrozenFeatures):
            model.network_device = readout.device  # the network goes on running there, though the readout moves
        self.model_ = model.cpu().eval().requires_grad_(False)
        self.intercept_ = np.reshape(intercepts, output_shape)[()]  # [()] makes a scalar of an array without axes

    def _fit(
        self,
        x: Array,
        y: Array,
        sample_weight: Any,
        groups: Any,
        metric: Metric,
        *,
        class_weights: Array | None = None,
        per_output: bool = False,
    ) -> Self:
        """Choose the strength and the ridge by ``metric``, fit the model on validated data, and set the attributes.

        ``y`` holds real targets, or classes as ±1. ``class_weights`` has a further factor for each sample's weight,
        which counts in the fit but not in the held-out error. Samples of weight 0 are dropped.
        """
        levels, augmentations, has_levels = self._augmentations()
        ridges, copies = number_list("ridge", self.ridge), check_drawn_copies(self.copies)
        inputs = HeldOutInputs(test_copies=check_test_copies(self.test_copies))
        device, metric_weights = resolve_device(self.device), sample_weights(sample_weight, len(y))
        fit_weights = metric_weights if class_weights is None else metric_weights * class_weights
        if not (kept := fit_weights > 0).any():
            raise ValueError("sample_weight and class_weight together give every sample the weight zero")
        units = None if groups is None else units_of_groups(groups, len(y)).select(kept)
        x, y = x[kept], y[kept]

        is_tuned = has_levels or np.ndim(self.ridge) > 0
        check_choice("repeats", self.repeats, ["auto", "same_inputs", "independent"])
        units = self._units(x, y, units, metric) if is_tuned else units
        validation = self._validation(metric, as_tensor("sample_weight", metric_weights[kept], device), units)
        validation = validation._replace(calibrates=len(augmentations) * len(ridges) > 1)

        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        model = self._model(x, seed, device)
        design = checked_design(model, x, None, seed)
        for augmentation in map(check_augmentation, augmentations):
            inputs.check(design, augmentation)
        is_weighted = sample_weight is not None or class_weights is not None
        weights = as_tensor("sample_weight", fit_weights[kept], device) if is_weighted else None
        targets = Targets(as_tensor("y", y, device).reshape(len(y), -1), weights, bool(self.fit_intercept))
        candidates = Candidates(design.width, copies, augmentations, ridges, validation if is_tuned else None, inputs)
        (fit,) = _SOLVER.train(design, targets, [candidates], self._loss)
        self._record_selection(fit.selection, units)
        fit_of_output, readouts = [fit] * targets.y.shape[1], [fit.readout] * targets.y.shape[1]
        if per_output and fit.selection is not None:
            fit_of_output = self._refit_each_output(design, targets, candidates, fit.selection)
            readouts = [each.readout for each in fit_of_output]

        self._keep_model(model, readouts, y.shape[1:])
        self.seed_, self._sample_shape = seed, x.shape[1:]
        self.level_ = levels[augmentations.index(fit_of_output[0].augmentation)]
        self.ridge_: Any = fit.ridge
        if per_output:  # an array with a ridge for each output, or a scalar if y is flat
            self.ridge_ = np.reshape([each.ridge for each in fit_of_output], y.shape[1:])[()]
        self._averaging = None
        if inputs.test_copies and (chosen := check_augmentation(fit_of_output[0].augmentation)) is not None:
            # A copy, so that later changes to the user's object do not reach the fitted model.
            self._averaging = Averaging(copy.deepcopy(chosen), inputs.test_copies, seed, design.form)
        return self

    def _batch_outputs(self, x: Any) -> torch.Tensor:
        """Return the outputs for a batch of validated inputs, without the intercept."""
        averaging = getattr(self, "_averaging", None)  # which pickles of earlier releases lack
        if averaging is None:
            return self.model_(x)
        design = checked_design(self.model_, x, None, self.seed_)
        return averaging.features(design.features, design.x) @ self.model_.readout

    def _outputs(self, x: Any) -> Array:
        """Validate the inputs ``x``, and return the fitted model's outputs for them, including the intercept."""
        check_is_fitted(self, "model_")
        x = self._checked(x, reset=False)
        fitted_shape = getattr(self, "_sample_shape", x.shape[1:])  # which a pickle in format 1 lacks
        if x.shape[1:] != fitted_shape:
            raise ValueError(f"the samples have the shape {x.shape[1:]}, but those of the fit had {fitted_shape}")
        starts = range(0, x.shape[0], _PREDICTED_AT_ONCE)
        outputs = [self._batch_outputs(x[start : start + _PREDICTED_AT_ONCE]) for start in starts]
        return torch.cat(outputs).numpy() + self.intercept_


@dataclass(eq=False, repr=False, kw_only=True)
class AugmentedRidgeRegressor(MultiOutputMixin, RegressorMixin, _Augmented):
    __doc__ = _Augmented.__doc__
    ridge_per_output: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        X, y = self._checked(X, y, multi_output=True, y_numeric=True)
        return self._fit(X, y, sample_weight, groups, SQUARED_ERROR, per_output=bool(self.ridge_per_output))

    def predict(self, X: Any) -> Array:
        return self._outputs(X)


@dataclass(eq=False, repr=False, kw_only=True)
class _AugmentedClassifier(ClassifierMixin, _Augmented):
    class_weight: Any = None

    def _class_weights(self, y: np.ndarray, sample_weight: Any) -> Array | None:
        """Return the weight that ``class_weight`` gives each class in ``classes_``, or ``None`` if it is unset."""
        if self.class_weight is None:
            return None
        weights = sample_weights(sample_weight, len(y))
        if isinstance(self.class_weight, str):
            check_choice("class_weight", self.class_weight, ["balanced"])
            totals = np.array([weights[y == label].sum() for label in self.classes_])
            return np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0)
        return check_range("class_weight", compute_class_weight(self.class_weight, classes=self.classes_, y=y))

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Choose from any lists by cross-validation, and fit on all samples. ``groups`` are held out whole."""
        X, y = self._checked(X, y)
        check_classification_targets(y)
        self.classes_, index = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_[0]!r}; a classifier needs two or more")
        targets = class_targets(index, len(self.classes_))
        targets = targets[:, 0] if targets.shape[1] == 1 else targets
        by_class = self._class_weights(y, sample_weight)
        by_sample = None if by_class is None else by_class[index]
        return self._fit(X, targets, sample_weight, groups, WRONG_CLASSES, class_weights=by_sample)

    def decision_function(self, X: Any) -> Array:
        """Return the class scores, as (n,) for two classes and else as (n, classes).

        They are logits, except that a ridge classifier without a choice of candidates gives its fitted ±1 targets.
        """
        return self._outputs(X)

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        return self.classes_[class_index(torch.from_numpy(outputs).view(len(outputs), -1)).numpy()]


class AugmentedRidgeClassifier(_AugmentedClassifier):
    __doc__ = _Augmented.__doc__


class AugmentedLogisticClassifier(_AugmentedClassifier):
    __doc__ = _Augmented.__doc__
    _loss = LOGISTIC

    def predict_log_proba(self, X: Any) -> Array:
        return np.log(self.predict_proba(X))

    def predict_proba(self, X: Any) -> Array:
        """Return each sample's probabilities, with a column for each of ``classes_``."""
        outputs = self._outputs(X)
        return probabilities(torch.from_numpy(outputs).view(len(outputs), -1)).numpy()
