"""Predicted training and test errors on Gaussian inputs: in the limit of many inputs, and at a finite size."""

import functools
import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torch_noiseinj._util.checks import Array, check_choice, check_copies, check_range
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.overrides import overridden, owner
from torch_noiseinj._util.tensors import as_tensor
from torch_noiseinj.activations import Activation, Function, get_activation
from torch_noiseinj.augment import Augmentation, GaussianNoise
from torch_noiseinj.errors import AssumptionWarning, NumericalError
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.logistic import LEAST_RIDGE, solve_logistic
from torch_noiseinj.theory.moments import Moments, moments
from torch_noiseinj.theory.saddle import solve_squared

LOSSES = ("squared", "logistic")  # those that the theory covers

# ridge=0 is solved at this fraction of the smallest variance in the problem. Any lower, and rounding
# would swamp the equations on the interpolation peak.
_VANISHING_RIDGE = 1e-14
# A quantity that changes by more than _TREND_FACTOR when so small a ridge is multiplied by _RIDGE_FACTOR has not
# settled. It is taken to be on its way to 0 or to infinity.
_RIDGE_FACTOR = 100
_TREND_FACTOR = 3

_DOUBTFUL_CHANGE = 0.1  # a prediction is doubtful if twice the samples would change its test error by this share
DOUBT = (
    "the prediction is doubtful: the regularisation is so heavy that twice the samples, at the same ratios, would "
    f"change the predicted test error by more than {_DOUBTFUL_CHANGE:.0%}. Measure the error, or regularise less"
)

# These are shares of the largest eigenvalue in a user's spectrum. An eigensolver returns zeros as rounding errors.
_MOST_NEGATIVE_EIGENVALUE = -1e-5
_ZERO_EIGENVALUE = 1e-12
_SPECTRUM_MEAN_TOLERANCE = 0.1  # a spectrum whose mean is further from 1 gets a warning


@dataclass(frozen=True)
class Prediction:
    """The errors that ``predict`` returns: floats, or arrays of its arguments' broadcast shape.

    ``train_error`` is half the mean squared residual on the copies, or their mean log-loss. ``test_error`` is
    the mean squared error in regression, and the share of wrong signs in classification. ``doubtful`` is true where
    the test error depends so much on the number of samples that the prediction is unreliable.
    """

    train_error: Any
    test_error: Any
    doubtful: Any = field(default=False, repr=False, compare=False)


def scalar_or_array(array: np.ndarray) -> Any:
    """Return an array without axes as a Python scalar, and any other array as it is."""
    return array if np.ndim(array) else np.asarray(array).item()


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
    loss: str
    samples: Array
    rough: bool = False  # whether to integrate the logistic loss with few nodes, which is enough for a search

    @classmethod
    def checked(
        cls,
        activation: str | Function,
        teacher: Teacher,
        copies: Any,
        samples_per_dim: Any,
        features_per_sample: Any,
        spectrum: Any,
        test_std: Any = 0.0,
        loss: str = "squared",
        samples: Any = math.inf,
    ) -> "Setting":
        """Make a setting from a user's arguments, or raise ``ValueError`` if the theory cannot use one of them."""
        _check_teacher_and_loss(teacher, loss)
        activation = get_activation(activation)
        warn_if_uncorrelated(activation)
        return cls(
            activation,
            teacher,
            check_copies(copies),
            check_range("samples_per_dim", samples_per_dim, positive=True),
            check_range("features_per_sample", features_per_sample, positive=True),
            None if spectrum is None else _check_spectrum(spectrum),
            check_range("test_std", test_std),
            loss,
            check_copies(samples, "samples"),
        )

    def with_copies(self, copies: Any) -> "Setting":
        return replace(self, copies=np.asarray(copies, dtype=np.float64))

    @functools.cached_property
    def _test_moments(self) -> Moments:
        """The five moments of the test features. A noisy test input is like one copy under that noise."""
        return moments(self.activation, GaussianNoise(self.test_std) if self.test_std.any() else None)

    def errors(self, mu: Moments, ridge: Array | float) -> tuple[Array, Array]:
        """Predict the training and the test error of a fit with this ``ridge``, on copies with the moments ``mu``.

        The moments, the ridge and the arrays of this setting broadcast against each other. Under the squared loss,
        a ridge of 0 stands for the limit of a vanishing ridge.
        """
        sizes = self.copies, self.samples_per_dim, self.features_per_sample, self.samples
        arrays = np.broadcast_arrays(*mu, *self._test_moments, *sizes, ridge)
        table = np.array([array.ravel() for array in arrays], dtype=np.float64)
        points, ridges = table[:-1], table[-1]
        if self.loss == "squared":
            train, test = self._errors_down_to_zero_ridge(points, ridges)
        elif (ridges < LEAST_RIDGE).any():
            raise ValueError(f"the theory for loss=logistic needs a ridge of {LEAST_RIDGE:g} or more")
        else:
            train, test, _ = self._evaluate(points, ridges)
        if not (np.all(train >= 0) and np.all(test >= 0)):
            raise NumericalError(
                "rounding made the predicted error negative or NaN at this setting. Try a larger ridge"
            )
        return train.reshape(arrays[0].shape), test.reshape(arrays[0].shape)

    def test_error(self, mu: Moments, ridge: Array | float) -> Array:
        """Predict the test error of a fit with this ``ridge``, on copies with the moments ``mu``."""
        return self.errors(mu, ridge)[1]

    def doubtful(self, mu: Moments, ridge: Array | float, test_error: Array) -> np.ndarray:
        """Return where twice the samples, at the same ratios, would change the predicted ``test_error`` by over 10%.

        The theory models only one effect of a finite size, that on the output's offset. Where this effect is so large,
        the ones that it leaves out may be large too.
        """
        with_twice_the_samples = replace(self, samples=2 * self.samples).test_error(mu, ridge)
        return ~np.isclose(test_error, with_twice_the_samples, rtol=_DOUBTFUL_CHANGE, atol=0)

    def _errors_down_to_zero_ridge(self, points: Array, ridges: Array) -> tuple[Array, Array]:
        """Predict the training and the test error of the ``points``, taking the limit where the ridge is (nearly) 0.

        Such a point is solved at a tiny ridge, and again at a larger one to see the trend. A training error that still
        falls steeply becomes 0. An output variance that still rises steeply marks the interpolation peak, where the
        test error is infinite, or that of guessing in classification.
        """
        mu = Moments(*points[:5])
        variances = np.array([mu.mu1_shared**2, mu.mu1_copy**2, mu.mu2_sq, mu.mu3_sq])
        least_ridges = _VANISHING_RIDGE * np.where(variances > 0, variances, 1.0).min(0)
        vanishes = ridges < least_ridges
        train, test, variance = self._evaluate(points, np.maximum(ridges, least_ridges))
        if vanishes.any():
            larger_ridges = _RIDGE_FACTOR * least_ridges[vanishes]
            train_at_larger, _, variance_at_larger = self._evaluate(points[:, vanishes], larger_ridges)
            interpolates = train_at_larger > _TREND_FACTOR * train[vanishes]
            is_on_peak = variance[vanishes] > _TREND_FACTOR * variance_at_larger
            train[vanishes] = np.where(interpolates, 0, train[vanishes])
            test[vanishes] = np.where(is_on_peak, 0.5 if self.teacher.classifies else np.inf, test[vanishes])
        return train, test

    def _evaluate(self, points: Array, ridges: Array) -> tuple[Array, Array, Array]:
        """Solve the theory at ridges above 0. Return the training error, the test error and the test output's variance.

        ``points`` has a column for each point. Its rows are the five moments of a training copy, the five of a test
        sample, and then the copies, the samples per dimension, the features per sample and the samples.
        """
        mu, test_mu = Moments(*points[:5]), Moments(*points[5:10])
        copies, alpha, eta, samples = points[10:]
        if self.loss == "squared":
            fit = solve_squared(mu, self.teacher.moments, copies, alpha, eta, samples, ridges, self.spectrum)
        else:
            flip_prob = self.teacher.flip_prob
            fit = solve_logistic(mu, flip_prob, copies, alpha, eta, samples, ridges, self.spectrum, self.rough)

        # The output at a test sample is Gaussian, with these moments (equation 12).
        mean = test_mu.mu0 * fit.sum_mean
        covariance = test_mu.mu1_shared * fit.overlap  # with the teacher's score
        variance = (test_mu.mu1_shared**2 + test_mu.mu1_copy**2) * fit.input_norm_sq
        variance += (test_mu.mu2_sq + test_mu.mu3_sq) * fit.norm_sq
        variance += test_mu.mu0**2 * fit.sum_variance
        return fit.train_error, _error_of_gaussian_output(self.teacher, mean, covariance, variance), variance


def _error_of_gaussian_output(teacher: Teacher, mean: Array, covariance: Array, variance: Array) -> Array:
    """Return the test error of a Gaussian output with this mean, variance, and covariance with the teacher's score.

    It is the share of wrong signs if the teacher classifies, and else the mean squared error.
    """
    if teacher.classifies:
        correlation = np.divide(covariance, np.sqrt(variance), out=np.zeros_like(mean), where=variance != 0)
        return teacher.flip_prob + (1 - 2 * teacher.flip_prob) * np.arccos(np.clip(correlation, -1, 1)) / np.pi
    label_square, label_slope, label_mean = teacher.moments
    return np.maximum(label_square - 2 * label_slope * covariance - 2 * label_mean * mean + variance + mean**2, 0)


def _check_teacher_and_loss(teacher: Teacher, loss: str) -> None:
    """Raise ``ValueError`` unless the theory knows the moments of this teacher's labels, and covers this loss."""
    if not isinstance(teacher, Teacher):
        raise ValueError(f"teacher must be a Teacher, such as Teacher('sign'), got {teacher!r}")
    if changed := overridden(teacher, owner(teacher, "moments"), ("__call__", "classifies")):
        raise ValueError(
            f"the theory needs the moments of the teacher's labels, but {type(teacher).__name__} overrides "
            f"{' and '.join(changed)} and not moments. Override the property moments too, so that it describes the "
            "new labels"
        )
    check_choice("loss", loss, LOSSES)
    if loss == "logistic" and not teacher.classifies:
        raise ValueError(
            f"loss=logistic is for the sign teacher, whose labels are classes, but {teacher} gives real values. "
            "Use loss=squared with it"
        )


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


def predict(
    *,
    activation: str | Function,
    teacher: Teacher,
    samples_per_dim: Any,
    features_per_sample: Any,
    ridge: Any,
    augmentation: Augmentation | None = None,
    copies: Any = 1,
    spectrum: Any = None,
    test_std: Any = 0.0,
    loss: str = "squared",
    samples: Any = math.inf,
) -> Prediction:
    """Predict the errors of ``fit_ridge`` or of ``fit_logistic`` on standard Gaussian inputs.

    All numbers may be arrays, the augmentation's strength too, and they broadcast against each other. Raises
    ``NumericalError`` if the equations do not converge.

    Args:
        samples_per_dim: The number of training samples, divided by the number of inputs.
        features_per_sample: The number of features, divided by the number of training samples.
        ridge: The penalty on the readout. Under the squared loss, 0 stands for the limit of a vanishing ridge.
        copies: The number of perturbed copies of each sample. It may be ``math.inf`` (the paper's Lemma 1).
        spectrum: All eigenvalues of FᵀF, where F is the model's random matrix. The default is the Marchenko-Pastur
            law, which holds for Gaussian and uniform matrices.
        test_std: The standard deviation of Gaussian noise on the test inputs.
        loss: ``"squared"``, or for the sign teacher ``"logistic"``.
        samples: The number of training samples, which matters under heavy regularisation. Where it matters so much
            that the prediction is unreliable, the result is marked ``doubtful``, with an ``AssumptionWarning``.
    """
    setting = Setting.checked(
        activation, teacher, copies, samples_per_dim, features_per_sample, spectrum, test_std, loss, samples
    )
    mu = moments(setting.activation, augmentation)
    ridge = check_range("ridge", ridge)
    train, test = setting.errors(mu, ridge)
    doubtful = setting.doubtful(mu, ridge, test) if np.isfinite(setting.samples).any() else np.zeros_like(test, bool)
    if doubtful.any():
        warnings.warn(DOUBT, AssumptionWarning, stacklevel=2)
    return Prediction(scalar_or_array(train), scalar_or_array(test), scalar_or_array(doubtful))
