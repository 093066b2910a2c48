"""``predict``, which gives the errors on Gaussian inputs, and the arguments that the other functions share with it."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, ParamSpec, TypeVar

import numpy as np

from torch_noiseinj._util.checks import Array, check_choice, check_copies, check_range
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.tensors import as_tensor
from torch_noiseinj.activations import ACTIVATIONS, Activation, Function, get_activation
from torch_noiseinj.augment import Augmentation, GaussianNoise
from torch_noiseinj.errors import AssumptionWarning
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.labels import LOSSES, why_no_theory_for_teacher
from torch_noiseinj.theory.moments import moments, scaled_moments
from torch_noiseinj.theory.setting import DOUBTFUL_CHANGE, Setting
from torch_noiseinj.theory.unequal import VarianceLists
from torch_noiseinj.theory.variances import (
    FEATURES,
    are_equal,
    check_mean_is_one,
    check_variances,
    signal_shares,
    why_no_prediction,
)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# These are shares of the largest eigenvalue in a user's spectrum. An eigensolver returns zeros as rounding errors.
_MOST_NEGATIVE_EIGENVALUE = -1e-5
_ZERO_EIGENVALUE = 1e-12
_SPECTRUM_MEAN_TOLERANCE = 0.1  # a spectrum whose mean is further from 1 gets a warning

DOUBT = (
    "the prediction is doubtful: the regularisation is so heavy that twice the samples, at the same ratios, would "
    f"change the predicted test error by more than {DOUBTFUL_CHANGE:.0%}. Measure the error, or regularise less"
)


@dataclass(frozen=True)
class Prediction:
    """The errors that ``predict`` returns: floats, or arrays of its arguments' broadcast shape.

    ``train_error`` is half the mean squared residual on the copies, or their mean log-loss. ``test_error`` is
    the mean squared error in regression, and the share of wrong signs in classification. ``doubtful`` is true where
    the prediction is unreliable: it depends too much on the number of samples, or the variances are too unequal.

    ``bias``, ``variance`` and ``noise`` sum to the mean squared error of the model's output, in classification too,
    where the labels are ±1. ``noise`` is the variance of a label given its input. ``variance`` is that of the output
    over training sets and copies, test copies included, for a fixed F and teacher. ``bias`` is the rest: the squared
    bias. All three are NaN for the logistic loss.
    """

    train_error: Any
    test_error: Any
    doubtful: Any = field(default=False, repr=False, compare=False)
    bias: Any = field(default=math.nan, repr=False, compare=False)
    variance: Any = field(default=math.nan, repr=False, compare=False)
    noise: Any = field(default=math.nan, repr=False, compare=False)


def scalar_or_array(array: np.ndarray) -> Any:
    """Return an array without axes as a Python scalar, and any other array as it is."""
    return array if np.ndim(array) else np.asarray(array).item()


def checked_setting(
    *,
    activation: str | Function | None = None,
    teacher: Teacher,
    samples_per_dim: Any,
    features_per_sample: Any = None,
    copies: Any = 1,
    spectrum: Any = None,
    test_std: Any = 0.0,
    loss: str = "squared",
    samples: Any = math.inf,
    variances: Any = None,
    alignment: Any = 1,
    test_copies: Any = 0,
    features: str = "random",
) -> Setting:
    """Make a setting from a user's arguments, or raise ``ValueError`` if the theory cannot use one of them.

    These are the arguments that the public functions share, and ``predict`` documents them. The setting has the ridge 0
    and no augmentation, for the caller to replace.
    """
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
    warn_if_uncorrelated(activation, stacklevel=5)
    # The distinct lists of input variances, and which of them each point has.
    variance_lists, list_id = _variance_lists_of(variances, alignment, is_linear)
    if variance_lists is not None and spectrum is not None:
        raise ValueError(
            "spectrum is for inputs of equal variance. With unequal variances, the theory needs a Gaussian or "
            "uniform F, so leave spectrum out"
        )
    if reason := why_no_prediction(variances, features):
        warnings.warn(f"{reason}. This prediction is doubtful", AssumptionWarning, stacklevel=4)
    test_std = check_range("test_std", test_std)
    return Setting(
        activation=activation,
        teacher=teacher,
        loss=loss,
        is_linear=is_linear,
        spectrum=None if spectrum is None else _check_spectrum(spectrum),
        variance_lists=variance_lists,
        mu=scaled_moments(activation, None, is_linear),
        test_mu=moments(activation, GaussianNoise(test_std)),  # a noisy test input is like one copy under that noise
        ridge=np.zeros(()),
        copies=check_copies(copies),
        samples_per_dim=samples_per_dim,
        features_per_sample=check_range("features_per_sample", features_per_sample, positive=True),
        samples=check_copies(samples, "samples"),
        test_std=test_std,
        test_copies=_check_test_copies(test_copies),
        list_id=list_id,
    )


def takes_shared_arguments(
    without: Collection[str] = (),
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Return a decorator for a public function that passes its ``**shared`` arguments on to ``checked_setting``.

    The function's signature then lists those arguments, apart from any named in ``without``, so that ``help`` and the
    manual show them. A wrong or missing keyword raises a ``TypeError`` that names the public function.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        own, shared = inspect.signature(function), inspect.signature(checked_setting)
        parameters = [each for each in own.parameters.values() if each.kind != each.VAR_KEYWORD]
        left_out = {*own.parameters, *without}
        parameters += [each for name, each in shared.parameters.items() if name not in left_out]
        signature = own.replace(parameters=parameters)

        @functools.wraps(function)
        def public_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            try:
                signature.bind_partial(*args, **kwargs)  # so that a mistyped keyword is named, and not the missing one
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(*args, **kwargs)

        public_function.__signature__ = signature  # type: ignore[attr-defined]
        return public_function

    return decorate


@takes_shared_arguments()
def predict(*, ridge: Any, augmentation: Augmentation | None = None, **shared: Any) -> Prediction:
    """Predict the errors of ``fit_ridge`` or of ``fit_logistic`` on independent Gaussian inputs.

    All numbers may be arrays, the augmentation's strength too, and they broadcast against each other. Raises
    ``NumericalError`` if the equations do not converge.

    Args:
        samples_per_dim: The number of training samples, divided by the number of inputs.
        features_per_sample: The number of features, divided by the number of training samples.
        ridge: The penalty on the readout. Under the squared loss, 0 stands for the limit of a vanishing ridge.
        augmentation: One that defines ``law``, or a ``Chain`` of one on the inputs and one of a later stage.
        copies: The number of perturbed copies of each sample. It may be ``math.inf`` (the paper's Lemma 1).
        spectrum: All eigenvalues of FᵀF, where F is the model's random matrix. The default is the Marchenko-Pastur
            law, which holds for Gaussian and uniform matrices.
        test_std: The standard deviation of Gaussian noise on the test inputs.
        loss: ``"squared"``, or for the sign teacher ``"logistic"``.
        samples: The number of training samples, which matters under heavy regularisation. Where it matters so much
            that the prediction is unreliable, the result is marked ``doubtful``, with an ``AssumptionWarning``.
        variances: The variance of each input, along a last axis; the other axes broadcast. By default all are 1.
            Random features need their mean to be 1. If ``why_no_prediction`` objects to them, the result is marked
            ``doubtful``, with an ``AssumptionWarning``.
        alignment: Where the teacher's signal lies: an input's share of it is proportional to variance^alignment.
        test_copies: Predict a test sample by the mean output for so many fresh copies of it. 0 uses the sample itself,
            and ``math.inf`` the exact mean. It cannot be combined with ``test_std``.
        features: ``"random"``, or ``"identity"`` for a linear model on the inputs, which takes no ``activation``,
            ``features_per_sample`` or ``spectrum``.
    """
    setting = replace(checked_setting(**shared).with_augmentation(augmentation), ridge=check_range("ridge", ridge))
    errors = setting.errors()
    depends_on_size = setting.depends_on_size(errors.test)
    if depends_on_size.any():
        warnings.warn(DOUBT, AssumptionWarning, stacklevel=3)
    doubtful = depends_on_size | setting.has_too_unequal_variances()
    noise = np.full_like(errors.test, setting.teacher.noise_variance if setting.loss == "squared" else math.nan)
    return Prediction(*map(scalar_or_array, (errors.train, errors.test, doubtful, errors.bias, errors.variance, noise)))


def _refuse_layer_arguments(activation: Any, features_per_sample: Any, spectrum: Any) -> None:
    """Raise ``ValueError`` if the linear model is given an argument that describes random features."""
    is_identity = activation is None or get_activation(activation) is ACTIVATIONS["identity"]
    activation = None if is_identity else activation  # the linear model may be given the identity
    arguments = {"activation": activation, "features_per_sample": features_per_sample, "spectrum": spectrum}
    if given := [name for name, value in arguments.items() if value is not None]:
        raise ValueError(
            f"features='identity' is a linear model on the inputs, which has no {' and no '.join(given)}. Leave that "
            "out, or use features='random'"
        )


def _variance_lists_of(variances: Any, alignment: Any, is_linear: bool) -> tuple[VarianceLists | None, np.ndarray]:
    """Broadcast a user's variances against the alignments, and return the distinct ``VarianceLists`` that result.

    Also return, in the broadcast shape, the index of each point's list. Random features of inputs of equal variance
    need no lists, and get ``None``.
    """
    variances = np.ones(1) if variances is None else check_variances(variances)
    shares = signal_shares(variances, alignment)
    shape, inputs = shares.shape[:-1], shares.shape[-1]
    if not is_linear:
        check_mean_is_one(variances)
        if are_equal(variances).all():
            return None, np.zeros(shape, int)
    variances, shares = np.broadcast_to(variances, shares.shape).reshape(-1, inputs), shares.reshape(-1, inputs)

    contents = [both.tobytes() for both in np.hstack([variances, shares])]  # of each point's list
    index_by_contents = {content: index for index, content in enumerate(dict.fromkeys(contents))}
    list_id = np.array([index_by_contents[content] for content in contents], int)
    _, first_points = np.unique(list_id, return_index=True)
    return VarianceLists(variances[first_points], shares[first_points]), list_id.reshape(shape)


def _check_test_copies(test_copies: Any) -> Array:
    """Return one or several numbers of test copies as an array. Each must be 0, a whole number or infinity."""
    array = np.asarray(test_copies.detach().cpu() if hasattr(test_copies, "detach") else test_copies)
    if array.dtype.kind not in "iuf" or not ((array >= 0) & (array == np.floor(array))).all():
        raise ValueError(f"test_copies must be a whole number from 0 up, or inf, got {test_copies!r}")
    return array.astype(np.float64)


def warn_if_uncorrelated(activation: Activation, stacklevel: int = 4) -> None:
    """Warn if σ(z) is uncorrelated with a Gaussian z, since the theory then predicts that the model learns nothing."""
    if moments(activation).mu1_shared == 0:
        warnings.warn(
            f"activation {activation.name} is uncorrelated with its input (E[z·σ(z)] = 0), as even functions are. "
            "That breaks the paper's assumption 4, and the theory predicts that the model learns nothing. For a "
            "useful prediction, choose another activation",
            AssumptionWarning,
            stacklevel=stacklevel,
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
            stacklevel=5,
        )
    return np.where(eigenvalues > _ZERO_EIGENVALUE * largest, eigenvalues, 0.0)
