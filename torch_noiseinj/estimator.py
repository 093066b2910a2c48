"""scikit-learn estimators. They validate, and delegate to the package's own fits."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from torch_noiseinj.activations import Function
from torch_noiseinj.augment import make_augmentation
from torch_noiseinj.checks import Array, as_tensor, check_choice, check_copies, check_count, check_range, single
from torch_noiseinj.devices import CPU, resolve_device
from torch_noiseinj.fit.design import Targets
from torch_noiseinj.fit.ridge import checked_design
from torch_noiseinj.fit.selection import Validation
from torch_noiseinj.fit.training import Job, train
from torch_noiseinj.metrics import SQUARED_ERROR, WRONG_CLASSES, Metric, class_index, class_targets
from torch_noiseinj.model import RandomFeatures

__all__ = ["AugmentedRidgeClassifier", "AugmentedRidgeRegressor"]


def _candidates(name: str, value: Any) -> list[float]:
    values = check_range(name, value)
    if values.ndim > 1 or not values.size:
        raise ValueError(f"{name} must be a number or a list of numbers, got {value!r}")
    return values.ravel().tolist()


def _sample_weights(sample_weight: Any, samples: int) -> Array:
    if sample_weight is None:
        return np.ones(samples)
    given = check_range("sample_weight", as_tensor("sample_weight", sample_weight, CPU))
    if given.shape != (samples,):
        raise ValueError(f"sample_weight must have shape ({samples},), got {given.shape}")
    if not given.any():
        raise ValueError("sample_weight must not be all zero")
    return given


class _AugmentedRidge(BaseEstimator):
    """Ridge on random features of augmented copies. Standardise the inputs first.

    Args:
        num_features: Columns of the random matrix F.
        method: ``"noise"``, ``"dropout"``, ``"inverted_dropout"``, ``"input_dropout"`` or ``"none"``.
        level: The method's std or rate, or a list to choose from.
        copies: Copies of each sample; ``math.inf`` is the exact limit.
        ridge: The penalty ridge/2·‖w‖² on half the mean squared residual, or a list to choose from.
        activation: A name, or an elementwise function of tensors.
        fit_intercept: Whether to fit an unpenalised intercept.
        folds: Folds for choosing from lists. ``None`` leaves one sample out exactly, and takes five folds where
            that has no closed form.
        random_state: Fixes F, the copies and the folds.
        device: Where to fit: ``"cpu"``, ``"cuda"`` or ``"auto"``. The fitted model lives on the CPU.
        class_weight: For the classifier: ``"balanced"``, or a dict from labels to weights. It weights the fit, and
            not the held-out error.

    Attributes:
        model_: The fitted ``RandomFeatures``; the output is ``model_(X) + intercept_``.
        seed_: The seed of F and of the copies, as ``augmented_features`` takes it.
        level_, ridge_: The values used.
        cv_error_, cv_errors_, cv_scheme_: If a list was given: the chosen candidate's held-out error (mean
            squared error or error rate), that of all as (levels, ridges), and how they were estimated.
    """

    def __init__(
        self,
        num_features: int = 500,
        *,
        method: str = "noise",
        level: Any = 0.5,
        copies: float = 20,
        ridge: Any = 1e-3,
        activation: str | Function = "relu",
        fit_intercept: bool = True,
        folds: int | None = None,
        random_state: Any = None,
        device: str = "cpu",
    ) -> None:
        self.num_features = num_features
        self.method = method
        self.level = level
        self.copies = copies
        self.ridge = ridge
        self.activation = activation
        self.fit_intercept = fit_intercept
        self.folds = folds
        self.random_state = random_state
        self.device = device

    def _fit(self, x: Array, y: Array, sample_weight: Any, metric: Metric, class_weights: Array | None = None) -> Self:
        levels = [0.0] if self.method == "none" else _candidates("level", self.level)
        augmentations = [make_augmentation(self.method, level) for level in levels]
        ridges, copies = _candidates("ridge", self.ridge), single("copies", check_copies(self.copies))
        folds = None if self.folds is None else check_count("folds", self.folds, least=2)
        device, given = resolve_device(self.device), _sample_weights(sample_weight, len(x))
        in_fit = given if class_weights is None else given * class_weights
        if not (kept := in_fit > 0).any():
            raise ValueError("sample_weight and class_weight must not be all zero")
        x, y, in_metric = x[kept], y[kept], as_tensor("sample_weight", given[kept], device)
        unweighted = sample_weight is None and class_weights is None
        weights = None if unweighted else as_tensor("sample_weight", in_fit[kept], device)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        model = RandomFeatures(x.shape[1], self.num_features, self.activation, seed, device=device)
        design = checked_design(model, x, None, seed)
        targets = Targets(as_tensor("y", y, device).reshape(len(x), -1), weights, bool(self.fit_intercept))
        validation = Validation(metric, folds, in_metric) if np.ndim(self.level) or np.ndim(self.ridge) else None
        (fit,) = train(design, targets, [Job(design.width, copies, augmentations, ridges, validation)])
        model.set_readout(fit.solution.weights.view(-1, *y.shape[1:]))
        self.model_, self.seed_ = model.cpu().eval().requires_grad_(False), seed
        self.intercept_ = fit.solution.intercept.cpu().numpy().reshape(y.shape[1:])[()]
        self.level_, self.ridge_ = fit.level, fit.ridge
        self.cv_error_ = self.cv_errors_ = self.cv_scheme_ = None
        if (chosen := fit.selection) is not None:
            self.cv_error_, self.cv_errors_, self.cv_scheme_ = chosen.score, chosen.scores, chosen.scheme
        return self

    def _outputs(self, x: Any) -> Array:
        check_is_fitted(self, "model_")
        x = as_tensor("X", validate_data(self, x, reset=False), CPU)
        return torch.cat([self.model_(rows) for rows in x.split(4096)]).numpy() + self.intercept_


class AugmentedRidgeRegressor(MultiOutputMixin, RegressorMixin, _AugmentedRidge):
    __doc__ = _AugmentedRidge.__doc__

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True)
        return self._fit(X, y, sample_weight, SQUARED_ERROR)

    def predict(self, X: Any) -> Array:
        return self._outputs(X)


class AugmentedRidgeClassifier(ClassifierMixin, _AugmentedRidge):
    __doc__ = _AugmentedRidge.__doc__
    class_weight: Any = None  # for pickles that lack it

    def __init__(
        self,
        num_features: int = 500,
        *,
        method: str = "noise",
        level: Any = 0.5,
        copies: float = 20,
        ridge: Any = 1e-3,
        activation: str | Function = "relu",
        fit_intercept: bool = True,
        folds: int | None = None,
        random_state: Any = None,
        device: str = "cpu",
        class_weight: Any = None,
    ) -> None:
        super().__init__(
            num_features,
            method=method,
            level=level,
            copies=copies,
            ridge=ridge,
            activation=activation,
            fit_intercept=fit_intercept,
            folds=folds,
            random_state=random_state,
            device=device,
        )
        self.class_weight = class_weight

    def _class_weights(self, y: np.ndarray, sample_weight: Any) -> Array | None:
        """Of each class."""
        if self.class_weight is None:
            return None
        given = _sample_weights(sample_weight, len(y))
        if isinstance(self.class_weight, str):
            check_choice("class_weight", self.class_weight, ["balanced"])
            totals = np.array([given[y == label].sum() for label in self.classes_])
            return np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0)
        return check_range("class_weight", compute_class_weight(self.class_weight, classes=self.classes_, y=y))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y)
        check_classification_targets(y)
        self.classes_, index = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_[0]!r}; a classifier needs two or more")
        targets = class_targets(index, len(self.classes_))
        targets, weights = targets[:, 0] if targets.shape[1] == 1 else targets, self._class_weights(y, sample_weight)
        return self._fit(X, targets, sample_weight, WRONG_CLASSES, None if weights is None else weights[index])

    def decision_function(self, X: Any) -> Array:
        """Fitted ±1 targets: (n,) for two classes, else (n, classes)."""
        return self._outputs(X)

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        return self.classes_[class_index(torch.from_numpy(outputs).view(len(outputs), -1)).numpy()]
