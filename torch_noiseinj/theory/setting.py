"""A validated setting of the theory, and the step from the statistics of a fit to its errors."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from torch_noiseinj._util.checks import Array
from torch_noiseinj.activations import Activation
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.labels import share_of_wrong_classes, squared_error
from torch_noiseinj.theory.logistic import LEAST_RIDGE, solve_logistic
from torch_noiseinj.theory.moments import Moments, ScaledMoments, scaled_moments
from torch_noiseinj.theory.saddle import FitProblem, solve_squared
from torch_noiseinj.theory.spectrum import EqualVariances, Geometry, Matrix, matrix_sum
from torch_noiseinj.theory.unequal import LinearModel, UnequalVariances, VarianceLists
from torch_noiseinj.theory.variances import are_too_unequal

# The fields of a setting, besides the moments, that have an entry for each point.
_ARRAYS = ("ridge", "copies", "samples_per_dim", "features_per_sample", "samples", "test_std", "test_copies", "list_id")

# ridge=0 is solved at this fraction of the smallest variance in the problem. Any lower, and rounding
# would swamp the equations on the interpolation peak.
_VANISHING_RIDGE = 1e-14
# A quantity that changes by more than _TREND_FACTOR when so small a ridge is multiplied by _RIDGE_FACTOR has not
# settled. It is taken to be on its way to 0 or to infinity.
_RIDGE_FACTOR = 100
_TREND_FACTOR = 3
_LEAST_PEAK = 1e-9  # a variance below this share of the labels' mean square is rounding, whatever its trend

DOUBTFUL_CHANGE = 0.1  # a prediction is doubtful if twice the samples would change its test error by this share
_POINTS_PER_BATCH = 4096  # with unequal variances, where each point needs a few dozen numbers in the processor's cache


class Errors(NamedTuple):
    """The predicted errors of some points. ``Prediction`` says what they mean."""

    train: Array
    test: Array
    bias: Array
    variance: Array


class _TestFeatures(NamedTuple):
    """The features from which a test sample is predicted: its own, or their mean over some copies of it."""

    mu0: Array  # their mean
    mu1: Array  # the coefficient of the part that is linear in the clean inputs
    covariance: Matrix
    shared_covariance: Matrix  # the part of that which does not come from drawing the test copies


@dataclass(frozen=True)
class Setting:
    """The validated arguments of ``predict``, with the augmentation and the noise on test inputs as their moments.

    The moments and the arrays broadcast against each other. Each entry of the result is one *point* to predict.
    """

    activation: Activation
    teacher: Teacher
    loss: str
    is_linear: bool  # whether the features are the inputs themselves
    spectrum: Array | None
    variance_lists: VarianceLists | None  # of the inputs; None for random features of inputs of equal variance
    mu: ScaledMoments  # of a training copy
    test_mu: Moments  # of a test sample
    ridge: Array  # under the squared loss, 0 stands for the limit of a vanishing ridge
    copies: Array
    samples_per_dim: Array
    features_per_sample: Array
    samples: Array
    test_std: Array
    test_copies: Array
    list_id: np.ndarray  # for each point, the position of its list in ``variance_lists``
    few_nodes: bool = False  # whether to integrate with few nodes, which is precise enough for a search

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the grid of points."""
        return np.broadcast(*self.mu, *self.test_mu, *(getattr(self, name) for name in _ARRAYS)).shape

    def map_arrays(self, function: Callable[[Any], Any]) -> Self:
        """Return the setting with ``function`` applied to each moment and each array, such as to select points."""
        arrays = {name: function(getattr(self, name)) for name in _ARRAYS}
        mu, test_mu = ScaledMoments(*map(function, self.mu)), Moments(*map(function, self.test_mu))
        return replace(self, mu=mu, test_mu=test_mu, **arrays)

    def flat_batches(self, size: int | None) -> list[Self]:
        """Flatten the grid of points, and divide it into batches of this ``size``. ``None`` gives a single batch."""
        shape = self.shape
        flat = self.map_arrays(lambda array: np.full(shape, array).ravel())
        if size is None or math.prod(shape) <= size:
            return [flat]
        batches = [slice(start, start + size) for start in range(0, math.prod(shape), size)]
        return [flat.map_arrays(operator.itemgetter(batch)) for batch in batches]

    def with_augmentation(self, augmentation: Augmentation | None) -> Self:
        """Return the setting for training with this ``augmentation``, or raise if the test cannot average it."""
        if check_augmentation(augmentation) is not None:
            self.check_can_average()
        return replace(self, mu=scaled_moments(self.activation, augmentation, self.is_linear))

    def check_can_average(self) -> None:
        """Raise ``ValueError`` if some point asks for the mean over copies of a noisy test input."""
        if ((self.test_std > 0) & (self.test_copies > 0)).any():
            raise ValueError(
                "the theory does not cover test_copies together with test_std, that is, averaging over copies of a "
                "noisy test input. Set one of them to 0"
            )

    def refuse_averaging(self, reason: str) -> None:
        """Raise a ``ValueError`` with this ``reason`` if some point asks for the mean over copies of a test input."""
        if self.test_copies.any():
            raise ValueError(f"{reason}. Leave out test_copies, and compare such settings with predict")

    def errors(self) -> Errors:
        """Predict the errors at each point, as arrays of this setting's shape.

        The points are flattened and solved in batches. Inputs of unequal variance take more memory for each point, so
        only they need more than one batch.
        """
        if self.loss == "logistic" and np.any(self.ridge < LEAST_RIDGE):
            raise ValueError(f"the theory for loss=logistic needs a ridge of {LEAST_RIDGE:g} or more")
        solve = Setting._errors_down_to_zero_ridge if self.loss == "squared" else Setting._errors_at_positive_ridge
        batch_size = None if self.variance_lists is None else _POINTS_PER_BATCH  # there are lists if variances differ
        batches = self.flat_batches(batch_size)
        by_field = np.concatenate([solve(batch) for batch in batches], axis=1)  # (fields of ``Errors``, points)
        errors = Errors._make(by_field.reshape(len(by_field), *self.shape))
        if not (np.all(errors.train >= 0) and np.all(errors.test >= 0)):
            raise NumericalError(
                "rounding made the predicted error negative or NaN at this setting. Try a larger ridge"
            )
        return errors

    def test_error(self, **changes: Any) -> Array:
        """Predict the test error at each point, with any ``changes`` to the fields of this setting."""
        return replace(self, **changes).errors().test

    def depends_on_size(self, test_error: Array) -> np.ndarray:
        """Return where twice the samples, at the same ratios, would change the predicted ``test_error`` by over 10%.

        The theory models only one effect of a finite size, that on the output's offset. Where this effect is so large,
        the ones that it leaves out may be large too.
        """
        if np.isinf(self.samples).all():
            return np.zeros_like(test_error, bool)
        return ~np.isclose(test_error, self.test_error(samples=2 * self.samples), rtol=DOUBTFUL_CHANGE, atol=0)

    def has_too_unequal_variances(self) -> np.ndarray:
        """Return, for each point, whether its inputs' variances are too unequal for the theory of random features."""
        if self.variance_lists is None or self.is_linear:
            return np.zeros_like(self.list_id, bool)
        return are_too_unequal(self.variance_lists.variances)[self.list_id]

    def _geometry(self) -> Geometry:
        """Return the object that computes the theory's averages for this kind of inputs and features.

        For inputs of unequal variance, it sums over the inputs by quadrature ``rules``, one for each list of variances.
        """
        if self.variance_lists is None:
            return EqualVariances(self.spectrum)
        rules = self.variance_lists.rules_with_few_nodes if self.few_nodes else self.variance_lists.precise_rules
        kind = LinearModel if self.is_linear else UnequalVariances
        return kind(rules, self.list_id)

    def _errors_down_to_zero_ridge(self) -> Errors:
        """Predict the errors of a flat batch of points, taking the limit where the ridge is (nearly) 0.

        Such a point is solved at a tiny ridge, and again at a larger one to see the trend. A training error that still
        falls steeply becomes 0. A variance that still rises steeply marks the interpolation peak, where the test error
        is infinite, or that of guessing in classification.
        """
        mu = self.mu
        # The tiny ridge is a fixed fraction of the smallest positive variance in the features.
        variances = np.array([mu.mu1_shared**2, mu.mu1_copy**2, mu.mu2_sq, mu.mu3_sq])
        least_ridges = _VANISHING_RIDGE * np.where(variances > 0, variances, 1.0).min(0)
        if self.variance_lists is not None:
            least_ridges *= self.variance_lists.least_variances[self.list_id]
        vanishes = self.ridge < least_ridges
        errors = replace(self, ridge=np.maximum(self.ridge, least_ridges))._errors_at_positive_ridge()
        if vanishes.any():
            train, test, _, variance = errors  # which are corrected in place
            larger = replace(self, ridge=_RIDGE_FACTOR * least_ridges).map_arrays(operator.itemgetter(vanishes))
            at_larger = larger._errors_at_positive_ridge()
            interpolates = at_larger.train > _TREND_FACTOR * train[vanishes]
            label_square, _, _ = self.teacher.moments
            is_on_peak = variance[vanishes] > _TREND_FACTOR * at_larger.variance + _LEAST_PEAK * label_square
            train[vanishes] = np.where(interpolates, 0, train[vanishes])
            test[vanishes] = np.where(is_on_peak, 0.5 if self.teacher.classifies else np.inf, test[vanishes])
            variance[vanishes] = np.where(is_on_peak, np.inf, variance[vanishes])
        return errors

    def _errors_at_positive_ridge(self) -> Errors:
        """Solve the theory for a flat batch of points, and turn the statistics of each fitted readout into errors."""
        geometry, teacher = self._geometry(), self.teacher
        problem = FitProblem(self.mu, self.copies, self.samples_per_dim, self.features_per_sample, self.ridge, geometry)
        test = self._test_features(geometry)
        if self.loss == "squared":
            fit = solve_squared(problem, teacher.moments, self.samples, test.covariance, test.shared_covariance)
        else:
            fit = solve_logistic(problem, teacher.flip_prob, self.samples, test.covariance, self.few_nodes)

        # The output at a test sample is Gaussian, with these moments (equation 12).
        mean = test.mu0 * fit.sum_mean
        covariance = test.mu1 * fit.along_teacher  # with the teacher's score
        variance = fit.test_norm_sq + test.mu0**2 * fit.sum_variance
        error_of = share_of_wrong_classes if teacher.classifies else squared_error

        # The output's mean over training sets and copies has the same mean and covariance, but less variance.
        systematic = fit.systematic_test_norm_sq + test.mu0**2 * fit.systematic_sum_variance
        bias = np.maximum(squared_error(teacher, mean, covariance, systematic) - teacher.noise_variance, 0)
        test_error = error_of(teacher, mean, covariance, variance)
        return Errors(fit.train_error, test_error, bias, np.maximum(variance - systematic, 0))

    def _test_features(self, geometry: Geometry) -> _TestFeatures:
        """Describe the features of a test sample: its own, or where it is averaged, their mean over its copies.

        Its own features have the moments ``test_mu``. Averaged ones have the moments ``mu`` of a training copy, with
        less of the covariance between copies.
        """
        mu, test_mu = self.mu, self.test_mu
        # Only a model without augmentation may have both noise and copies at test time. It has nothing to average.
        is_averaged = (self.test_copies > 0) & (self.test_std == 0)
        own = geometry.matrix(test_mu.mu1_shared**2, test_mu.mu1_copy**2, test_mu.mu2_sq + test_mu.mu3_sq)
        coefficients = zip(mu.shared_covariance(geometry), own, strict=True)
        shared = tuple(np.where(is_averaged, if_averaged, if_not) for if_averaged, if_not in coefficients)
        # A mean over T copies keeps 1/T of the covariance between them.
        kept_share = np.where(is_averaged, 1 / np.maximum(self.test_copies, 1), 0)
        covariance = matrix_sum(shared, mu.copy_covariance(geometry), kept_share)
        mu0 = np.where(is_averaged, mu.mu0, test_mu.mu0)
        mu1 = np.where(is_averaged, mu.mu1_shared, test_mu.mu1_shared)
        return _TestFeatures(mu0, mu1, covariance, shared)
