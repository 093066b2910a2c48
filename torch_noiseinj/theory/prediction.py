"""Training and test errors in the limit of large input_dim (Theorem 1 and Lemma 1), and at a finite size."""

import functools
import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torch_noiseinj._util.checks import Array, check_choice, check_copies, check_range
from torch_noiseinj._util.claims import overridden, owner
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.tensors import as_tensor
from torch_noiseinj.activations import Activation, Function, get_activation
from torch_noiseinj.augment import Augmentation, GaussianNoise
from torch_noiseinj.errors import AssumptionWarning, NumericalError
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.logistic import LEAST_RIDGE, solve_logistic
from torch_noiseinj.theory.moments import Moments, moments
from torch_noiseinj.theory.saddle import solve

# ridge=0 is solved at this fraction of the smallest variance in the problem. Any lower, and rounding
# would swamp the equations on the interpolation peak.
_VANISHING = 1e-14
LOSSES = ("squared", "logistic")
SENSITIVE = 0.1  # how much of a test error may go with the offset, when the samples double
DOUBT = "the prediction is doubtful, because the regularisation is so heavy that the error hangs on the size itself"


@dataclass(frozen=True)
class Prediction:
    """Floats, or arrays of the arguments' broadcast shape.

    ``train_error`` is half the mean squared residual on the copies, or their mean log-loss. ``test_error`` is
    the mean squared error in regression, the share of wrong signs in classification.
    """

    train_error: Any
    test_error: Any
    doubtful: Any = field(default=False, repr=False, compare=False)


def unwrap(array: np.ndarray) -> Any:
    return array if np.ndim(array) else np.asarray(array).item()


@dataclass(frozen=True)
class Setting:
    """Everything about a problem except its regularisation, validated."""

    activation: Activation
    teacher: Teacher
    copies: Array
    alpha: Array
    eta: Array
    spectrum: Array | None
    test_std: Array
    loss: str
    samples: Array
    rough: bool = False  # the logistic loss may be integrated with few nodes

    @classmethod
    def checked(
        cls,
        activation: str | Function,
        teacher: Teacher,
        copies: Any,
        alpha: Any,
        eta: Any,
        spectrum: Any,
        test_std: Any = 0.0,
        loss: str = "squared",
        samples: Any = math.inf,
    ) -> "Setting":
        if not isinstance(teacher, Teacher):
            raise ValueError(f"teacher must be a Teacher, such as Teacher('sign'), got {teacher!r}")
        if changed := overridden(teacher, owner(teacher, "moments"), ("__call__", "classifies")):
            raise ValueError(
                f"the theory needs the moments of the teacher's labels, but {type(teacher).__name__} overrides "
                f"{' and '.join(changed)} and not moments"
            )
        check_choice("loss", loss, LOSSES)
        if loss == "logistic" and not teacher.classifies:
            raise ValueError(f"loss=logistic is for the sign teacher, but {teacher} gives real values")
        activation = get_activation(activation)
        warn_if_uncorrelated(activation)
        return cls(
            activation,
            teacher,
            check_copies(copies),
            check_range("samples_per_dim", alpha, positive=True),
            check_range("features_per_sample", eta, positive=True),
            None if spectrum is None else _check_spectrum(spectrum),
            check_range("test_std", test_std),
            loss,
            check_copies(samples, "samples"),
        )

    def with_copies(self, copies: Any) -> "Setting":
        return replace(self, copies=np.asarray(copies, dtype=np.float64))

    @functools.cached_property
    def _test_moments(self) -> Moments:
        """A noisy test input is like one copy under that noise."""
        return moments(self.activation, GaussianNoise(self.test_std) if self.test_std.any() else None)

    def errors(self, mu: Moments, ridge: Array | float) -> tuple[Array, Array]:
        """The training and the test error, broadcast over the moments, the ridge and this setting."""
        arrays = np.broadcast_arrays(*mu, *self._test_moments, self.copies, self.alpha, self.eta, self.samples, ridge)
        columns = np.array([array.ravel() for array in arrays], dtype=np.float64)
        if self.loss == "logistic" and (columns[-1] < LEAST_RIDGE).any():
            raise ValueError(f"the theory for loss=logistic needs a ridge of {LEAST_RIDGE:g} or more")
        variances = np.array([columns[1] ** 2, columns[2] ** 2, columns[3], columns[4]])
        smallest = np.where(variances > 0, variances, 1.0).min(0)
        vanishing = (columns[-1] < _VANISHING * smallest) & (self.loss == "squared")
        columns[-1, vanishing] = _VANISHING * smallest[vanishing]
        train, test, variance = self._evaluate(columns)
        if vanishing.any():
            # What still moves severalfold with the ridge down here is on its way to 0 or to infinity.
            coarse = columns[:, vanishing]
            coarse[-1] *= 100
            coarse_train, _, coarse_variance = self._evaluate(coarse)
            train[vanishing] = np.where(coarse_train > 3 * train[vanishing], 0, train[vanishing])
            peak = variance[vanishing] > 3 * coarse_variance
            test[vanishing] = np.where(peak, 0.5 if self.teacher.classifies else np.inf, test[vanishing])
        if not (np.all(train >= 0) and np.all(test >= 0)):
            raise NumericalError("the theory lost its precision at this setting; a larger ridge helps")
        return train.reshape(arrays[0].shape), test.reshape(arrays[0].shape)

    def doubtful(self, mu: Moments, ridge: Array | float, test_error: Array) -> np.ndarray:
        """Where the offset weighs so much that the other effects of a finite size, which are left out, may too."""
        doubled = replace(self, samples=2 * self.samples).errors(mu, ridge)[1]
        return ~np.isclose(test_error, doubled, rtol=SENSITIVE, atol=0)

    def _evaluate(self, columns: Array) -> tuple[Array, Array, Array]:
        """The two errors (equation 12), and the variance of the test output."""
        gamma1, gamma2, gamma3 = labels = self.teacher.moments
        mu, (copies, alpha, eta, samples, ridge) = Moments(*columns[:5]), columns[10:]
        if self.loss == "squared":
            w = solve(mu, labels, copies, alpha, eta, samples, ridge, self.spectrum)
        else:
            w = solve_logistic(
                mu, self.teacher.flip_prob, copies, alpha, eta, samples, ridge, self.spectrum, self.rough
            )
        t = Moments(*columns[5:10])
        mean, covariance = t.mu0 * w.total, t.mu1_shared * w.overlap
        variance = (t.mu1_shared**2 + t.mu1_copy**2) * w.input_norm_sq + (t.mu2_sq + t.mu3_sq) * w.norm_sq
        variance += t.mu0**2 * w.total_variance
        if self.teacher.classifies:
            cosine = np.divide(covariance, np.sqrt(variance), out=np.zeros_like(mean), where=variance != 0)
            flip = self.teacher.flip_prob
            test = flip + (1 - 2 * flip) * np.arccos(np.clip(cosine, -1, 1)) / np.pi
        else:
            test = np.maximum(gamma1 - 2 * gamma2 * covariance - 2 * gamma3 * mean + variance + mean**2, 0)
        return w.train_error, test, variance


def warn_if_uncorrelated(activation: Activation) -> None:
    if moments(activation).mu1_shared == 0:
        warnings.warn(
            f"activation {activation.name} has E[z·σ(z)] = 0, as even functions do, which breaks the paper's "
            "assumption 4: the theory predicts that nothing is learnt",
            AssumptionWarning,
            stacklevel=4,
        )


def _check_spectrum(spectrum: Any) -> Array:
    kappa = as_tensor("spectrum", spectrum, CPU).numpy()
    if kappa.ndim != 1 or not kappa.size or kappa.max() <= 0 or kappa.min() < -1e-5 * kappa.max():
        raise ValueError("spectrum must list the eigenvalues of FᵀF, zeros included: none can be negative")
    if abs(kappa.mean() - 1) > 0.1:
        warnings.warn(
            f"spectrum has mean {kappa.mean():.3g}, but the theory assumes columns of F with norm 1, which "
            "makes it 1. Are its zeros included?",
            AssumptionWarning,
            stacklevel=4,
        )
    return np.where(kappa > 1e-12 * kappa.max(), kappa, 0.0)  # an eigensolver returns zeros as rounding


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

    All numbers broadcast, the augmentation's level among them. Raises ``NumericalError`` if the equations do not
    converge.

    Args:
        copies: ``math.inf`` is Lemma 1.
        ridge: 0 is the limit of a vanishing ridge, for the squared loss.
        spectrum: All eigenvalues of FᵀF. The default is the Marchenko-Pastur law of Gaussian and uniform matrices.
        test_std: Of Gaussian noise on the test inputs.
        loss: ``"squared"``, or for the sign teacher ``"logistic"``.
        samples: Their number n in training, which matters under heavy regularisation. Where even that prediction
            is doubtful, it is marked so, with an ``AssumptionWarning``.
    """
    setting = Setting.checked(
        activation, teacher, copies, samples_per_dim, features_per_sample, spectrum, test_std, loss, samples
    )
    mu, ridge = moments(setting.activation, augmentation), check_range("ridge", ridge)
    train, test = setting.errors(mu, ridge)
    doubtful = setting.doubtful(mu, ridge, test) if np.isfinite(setting.samples).any() else np.zeros_like(test, bool)
    if doubtful.any():
        warnings.warn(DOUBT, AssumptionWarning, stacklevel=2)
    return Prediction(unwrap(train), unwrap(test), unwrap(doubtful))
