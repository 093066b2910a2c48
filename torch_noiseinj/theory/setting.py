"""A validated setting of the theory, and the step from the statistics of a fit to its errors."""

import functools
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array, check_choice, check_copies, check_range
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.tensors import as_tensor
from torch_noiseinj.activations import ACTIVATIONS, Activation, Function, get_activation
from torch_noiseinj.augment import Augmentation, GaussianNoise, check_augmentation
from torch_noiseinj.errors import AssumptionWarning, NumericalError
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.labels import LOSSES, share_of_wrong_classes, squared_error, why_no_theory_for_teacher
from torch_noiseinj.theory.logistic import LEAST_RIDGE, solve_logistic
from torch_noiseinj.theory.moments import Moments, ScaledMoments, moments, scaled_moments
from torch_noiseinj.theory.saddle import solve_squared
from torch_noiseinj.theory.spectrum import EqualVariances, Geometry, Matrix
from torch_noiseinj.theory.unequal import LinearModel, Profiles, UnequalVariances
from torch_noiseinj.theory.variances import (
    FEATURES,
    are_equal,
    check_mean_is_one,
    check_variances,
    has_few_loud_inputs,
    signal_shares,
    why_no_prediction,
)

# The fields of a setting that broadcast against each other.
ARRAY_FIELDS = ("copies", "samples_per_dim", "features_per_sample", "samples", "test_std", "test_copies", "profile")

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

# These are shares of the largest eigenvalue in a user's spectrum. An eigensolver returns zeros as rounding errors.
_MOST_NEGATIVE_EIGENVALUE = -1e-5
_ZERO_EIGENVALUE = 1e-12
_SPECTRUM_MEAN_TOLERANCE = 0.1  # a spectrum whose mean is further from 1 gets a warning


class Errors(NamedTuple):
    """The predicted errors of some points. ``Prediction`` says what they mean."""

    train: Array
    test: Array
    bias: Array
    variance: Array


@dataclass(frozen=True)
class Setting:
    """The validated arguments of ``predict``, except the augmentation and the ridge.

    Those two are passed to the methods, so that a search can try many of them in one setting.
    """

    activation: Activation
    teacher: Teacher
    copies: Array
    samples_per_dim: Array
    features_per_sample: Array
    spectrum: Array | None
    test_std: Array
    test_copies: Array
    loss: str
    samples: Array
    is_linear: bool  # whether the features are the inputs themselves
    profiles: Profiles | None  # the variances and shares of the signal; None for random features of equal inputs
    profile: Array  # for each point, its row in ``profiles``
    rough: bool = False  # whether to integrate with few nodes, which is enough for a search

    @classmethod
    def checked(
        cls,
        *,
        activation: str | Function | None,
        teacher: Teacher,
        copies: Any,
        samples_per_dim: Any,
        features_per_sample: Any,
        spectrum: Any,
        features: str,
        variances: Any,
        alignment: Any,
        test_copies: Any,
        test_std: Any = 0.0,
        loss: str = "squared",
        samples: Any = math.inf,
    ) -> "Setting":
        """Make a setting from a user's arguments, or raise ``ValueError`` if the theory cannot use one of them."""
        check_choice("loss", loss, LOSSES)
        if reason := why_no_theory_for_teacher(teacher, loss):
            raise ValueError(reason)
        samples_per_dim = check_range("samples_per_dim", samples_per_dim, positive=True)
        check_choice("features", features, FEATURES)
        is_linear = features == "identity"
        if is_linear:
            _refuse_layer_arguments(activation, features_per_sample, spectrum)
            activation, features_per_sample = ACTIVATIONS["identity"], 1 / samples_per_dim
        if activation is None or features_per_sample is None:
            missing = "activation" if activation is None else "features_per_sample"
            raise ValueError(f"random features need {missing}. Give it, or features='identity' for a linear model")
        activation = get_activation(activation)
        warn_if_uncorrelated(activation)
        profiles, profile = _profiles_of(variances, alignment, is_linear)
        if profiles is not None and spectrum is not None:
            raise ValueError(
                "spectrum is for inputs of equal variance. With unequal variances, the theory needs a Gaussian or "
                "uniform F, so leave spectrum out"
            )
        if reason := why_no_prediction(variances, features):
            warnings.warn(f"{reason}. This prediction is doubtful", AssumptionWarning, stacklevel=3)
        return cls(
            activation=activation,
            teacher=teacher,
            copies=check_copies(copies),
            samples_per_dim=samples_per_dim,
            features_per_sample=check_range("features_per_sample", features_per_sample, positive=True),
            spectrum=None if spectrum is None else _check_spectrum(spectrum),
            test_std=check_range("test_std", test_std),
            test_copies=_check_test_copies(test_copies),
            loss=loss,
            samples=check_copies(samples, "samples"),
            is_linear=is_linear,
            profiles=profiles,
            profile=profile,
        )

    def with_copies(self, copies: Any) -> "Setting":
        return replace(self, copies=np.asarray(copies, dtype=np.float64))

    def moments(self, augmentation: Augmentation | None) -> ScaledMoments:
        """Return the moments of a training copy under ``augmentation``, or raise if the test cannot average it."""
        if check_augmentation(augmentation) is not None:
            self.check_can_average()
        return scaled_moments(self.activation, augmentation, self.is_linear)

    def check_can_average(self) -> None:
        """Raise ``ValueError`` if some point asks for the mean over copies of a noisy test input."""
        if ((self.test_std > 0) & (self.test_copies > 0)).any():
            raise ValueError(
                "the theory does not cover test_copies together with test_std, that is, averaging over copies of a "
                "noisy test input. Set one of them to 0"
            )

    @functools.cached_property
    def _test_moments(self) -> Moments:
        """The five moments of the test features. A noisy test input is like one copy under that noise."""
        return moments(self.activation, GaussianNoise(self.test_std) if self.test_std.any() else None)

    def errors(self, mu: ScaledMoments, ridge: Array | float) -> Errors:
        """Predict the errors of a fit with this ``ridge``, on copies with the moments ``mu``.

        The moments, the ridge and the arrays of this setting broadcast against each other. Under the squared loss,
        a ridge of 0 stands for the limit of a vanishing ridge.
        """
        arrays = *mu, *self._test_moments, *(getattr(self, name) for name in ARRAY_FIELDS), ridge
        shape = np.broadcast(*arrays).shape
        table = np.empty((len(arrays), *shape))
        for row, array in enumerate(arrays):
            table[row] = array
        table = table.reshape(len(arrays), -1)
        if self.loss == "logistic" and (table[-1] < LEAST_RIDGE).any():
            raise ValueError(f"the theory for loss=logistic needs a ridge of {LEAST_RIDGE:g} or more")
        solve = self._errors_down_to_zero_ridge if self.loss == "squared" else self._evaluate
        if self.profiles is None:
            columns: Any = solve(table[:-1], table[-1])
        else:
            batches = np.array_split(table, 1 + table.shape[1] // _POINTS_PER_BATCH, 1)
            columns = np.concatenate([solve(batch[:-1], batch[-1]) for batch in batches], 1)
        errors = Errors(*(column.reshape(shape) for column in columns))
        if not (np.all(errors.train >= 0) and np.all(errors.test >= 0)):
            raise NumericalError(
                "rounding made the predicted error negative or NaN at this setting. Try a larger ridge"
            )
        return errors

    def test_error(self, mu: ScaledMoments, ridge: Array | float) -> Array:
        """Predict the test error of a fit with this ``ridge``, on copies with the moments ``mu``."""
        return self.errors(mu, ridge).test

    def depends_on_size(self, mu: ScaledMoments, ridge: Array | float, test_error: Array) -> np.ndarray:
        """Return where twice the samples, at the same ratios, would change the predicted ``test_error`` by over 10%.

        The theory models only one effect of a finite size, that on the output's offset. Where this effect is so large,
        the ones that it leaves out may be large too.
        """
        if np.isinf(self.samples).all():
            return np.zeros_like(test_error, bool)
        with_twice_the_samples = replace(self, samples=2 * self.samples).test_error(mu, ridge)
        return ~np.isclose(test_error, with_twice_the_samples, rtol=DOUBTFUL_CHANGE, atol=0)

    def has_few_loud_inputs(self) -> np.ndarray:
        """Return where the variances are too unequal for the theory of random features, in the shape of ``profile``."""
        if self.profiles is None or self.is_linear:
            return np.zeros_like(self.profile, bool)
        return has_few_loud_inputs(self.profiles.variances)[self.profile.astype(int)]

    def _geometry(self, profile: Array) -> Geometry:
        """Return what computes the theory's averages, for points with these rows of ``profiles``."""
        if self.profiles is None:
            return EqualVariances(self.spectrum)
        rules = self.profiles.rough_rules if self.rough else self.profiles.precise_rules
        return (LinearModel if self.is_linear else UnequalVariances)(rules, profile.astype(int))

    def _errors_down_to_zero_ridge(self, points: Array, ridges: Array) -> Errors:
        """Predict the errors of the ``points``, taking the limit where the ridge is (nearly) 0.

        Such a point is solved at a tiny ridge, and again at a larger one to see the trend. A training error that still
        falls steeply becomes 0. A variance that still rises steeply marks the interpolation peak, where the test error
        is infinite, or that of guessing in classification.
        """
        mu = Moments(*points[:5])
        variances = np.array([mu.mu1_shared**2, mu.mu1_copy**2, mu.mu2_sq, mu.mu3_sq])
        least_ridges = _VANISHING_RIDGE * np.where(variances > 0, variances, 1.0).min(0)
        if self.profiles is not None:
            least_ridges *= self.profiles.least_variances[points[-1].astype(int)]
        vanishes = ridges < least_ridges
        errors = self._evaluate(points, np.maximum(ridges, least_ridges))
        if vanishes.any():
            train, test, _, variance = errors
            at_larger = self._evaluate(points[:, vanishes], _RIDGE_FACTOR * least_ridges[vanishes])
            interpolates = at_larger.train > _TREND_FACTOR * train[vanishes]
            is_on_peak = variance[vanishes] > _TREND_FACTOR * at_larger.variance + _LEAST_PEAK * self.teacher.moments[0]
            train[vanishes] = np.where(interpolates, 0, train[vanishes])
            test[vanishes] = np.where(is_on_peak, 0.5 if self.teacher.classifies else np.inf, test[vanishes])
            variance[vanishes] = np.where(is_on_peak, np.inf, variance[vanishes])
        return errors

    def _evaluate(self, points: Array, ridges: Array) -> Errors:
        """Solve the theory at ridges above 0.

        ``points`` has a column for each point. Its rows are the six moments of a training copy, the five of a test
        sample, and then the ``ARRAY_FIELDS``.
        """
        mu, test_mu = ScaledMoments(*points[:6]), Moments(*points[6:11])
        copies, alpha, eta, samples, test_std, test_copies, profile = points[11:]
        geometry, teacher = self._geometry(profile), self.teacher
        test = _test_features(geometry, mu, test_mu, np.where(test_std > 0, 0, test_copies))
        sizes = copies, alpha, eta, samples
        if self.loss == "squared":
            fit = solve_squared(mu, teacher.moments, *sizes, ridges, geometry, test.covariance, test.shared_covariance)
        else:
            fit = solve_logistic(mu, teacher.flip_prob, *sizes, ridges, geometry, test.covariance, self.rough)

        # The output at a test sample is Gaussian, with these moments (equation 12).
        mean = test.mu0 * fit.sum_mean
        covariance = test.mu1 * fit.overlap  # with the teacher's score
        variance = fit.test_norm_sq + test.mu0**2 * fit.sum_variance
        error_of = share_of_wrong_classes if teacher.classifies else squared_error

        # The output's mean over training sets and copies has the same mean and covariance, but less variance.
        systematic = fit.systematic_test_norm_sq + test.mu0**2 * fit.systematic_sum_variance
        bias = np.maximum(squared_error(teacher, mean, covariance, systematic) - teacher.noise_variance, 0)
        test_error = error_of(teacher, mean, covariance, variance)
        return Errors(fit.train_error, test_error, bias, np.maximum(variance - systematic, 0))


class _TestFeatures(NamedTuple):
    """The features from which a test sample is predicted: its own, or their mean over some copies of it."""

    mu0: Array  # their mean
    mu1: Array  # the coefficient of the part that is linear in the clean inputs
    covariance: Matrix
    shared_covariance: Matrix  # the part of that which does not come from drawing the test copies


def _test_features(geometry: Geometry, mu: ScaledMoments, test_mu: Moments, test_copies: Array) -> _TestFeatures:
    """Describe the test features: by ``test_mu`` where ``test_copies`` is 0, and else by the copies' ``mu``."""
    own = geometry.matrix(test_mu.mu1_shared**2, test_mu.mu1_copy**2, test_mu.mu2_sq + test_mu.mu3_sq)
    is_averaged = test_copies > 0
    if not is_averaged.any():
        return _TestFeatures(test_mu.mu0, test_mu.mu1_shared, own, own)
    shared = tuple(np.where(is_averaged, *pair) for pair in zip(mu.shared_covariance(geometry), own, strict=True))
    weight = is_averaged / np.maximum(test_copies, 1)
    covariance = tuple(a + weight * b for a, b in zip(shared, mu.copy_covariance(geometry), strict=True))
    mu0, mu1 = np.where(is_averaged, (mu.mu0, mu.mu1_shared), (test_mu.mu0, test_mu.mu1_shared))
    return _TestFeatures(mu0, mu1, covariance, shared)


def _refuse_layer_arguments(activation: Any, features_per_sample: Any, spectrum: Any) -> None:
    """Raise ``ValueError`` if the linear model is given an argument that describes random features."""
    is_identity = activation is None or get_activation(activation) is ACTIVATIONS["identity"]
    arguments = {
        "activation": None if is_identity else activation,
        "features_per_sample": features_per_sample,
        "spectrum": spectrum,
    }
    if given := [name for name, value in arguments.items() if value is not None]:
        raise ValueError(
            f"features='identity' is a linear model on the inputs, which has no {' and no '.join(given)}. Leave that "
            "out, or use features='random'"
        )


def _profiles_of(variances: Any, alignment: Any, is_linear: bool) -> tuple[Profiles | None, Array]:
    """Broadcast a user's variances against the alignments. Return the profiles, and their numbers in that shape."""
    variances = np.ones(1) if variances is None else check_variances(variances)
    shares = signal_shares(variances, alignment)
    shape, inputs = shares.shape[:-1], shares.shape[-1]
    if not is_linear:
        check_mean_is_one(variances)
        if are_equal(variances).all():
            return None, np.zeros(shape)
    rows = np.hstack([np.broadcast_to(variances, shares.shape).reshape(-1, inputs), shares.reshape(-1, inputs)])
    numbers: dict[bytes, int] = {}
    profile = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows], dtype=np.float64)
    distinct = rows[np.unique(profile, return_index=True)[1]]
    return Profiles(distinct[:, :inputs], distinct[:, inputs:]), profile.reshape(shape)


def _check_test_copies(test_copies: Any) -> Array:
    """Return one or several numbers of test copies as an array. Each must be 0, a whole number or infinity."""
    array = np.asarray(test_copies.detach().cpu() if hasattr(test_copies, "detach") else test_copies)
    if array.dtype.kind not in "iuf" or not ((array >= 0) & (array == np.floor(array))).all():
        raise ValueError(f"test_copies must be a whole number from 0 up, or inf, got {test_copies!r}")
    return array.astype(np.float64)


def warn_if_uncorrelated(activation: Activation) -> None:
    """Warn if σ(z) is uncorrelated with a Gaussian z, since the theory then predicts that the model learns nothing."""
    if moments(activation).mu1_shared == 0:
        warnings.warn(
            f"activation {activation.name} is uncorrelated with its input (E[z·σ(z)] = 0), as even functions are. "
            "That breaks the paper's assumption 4, and the theory predicts that the model learns nothing. For a "
            "useful prediction, choose another activation",
            AssumptionWarning,
            stacklevel=4,
        )


def _check_spectrum(spectrum: Any) -> Array:
    """Validate a user's eigenvalues of FᵀF, and return them as an array in which rounding errors around 0 are 0."""
    eigenvalues = as_tensor("spectrum", spectrum, CPU).numpy()
    largest = eigenvalues.max(initial=0)
    if eigenvalues.ndim != 1 or largest <= 0 or eigenvalues.min() < _MOST_NEGATIVE_EIGENVALUE * largest:
        raise ValueError(
            "spectrum must be a flat list of all eigenvalues of FᵀF, zeros included, where F is the model's random "
            "matrix. None can be negative, and at least one must be positive"
        )
    if abs(eigenvalues.mean() - 1) > _SPECTRUM_MEAN_TOLERANCE:
        warnings.warn(
            f"the eigenvalues in spectrum have the mean {eigenvalues.mean():.3g}, but the theory assumes a matrix F "
            "whose columns have norm 1, which makes that mean 1. Check the scale of F, and that spectrum includes "
            "the zeros",
            AssumptionWarning,
            stacklevel=4,
        )
    return np.where(eigenvalues > _ZERO_EIGENVALUE * largest, eigenvalues, 0.0)
