"""Predicted training and test errors on Gaussian inputs: in the limit of many inputs, and at a finite size."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_noiseinj._util.checks import check_range
from torch_noiseinj.activations import Function
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.errors import AssumptionWarning
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.labels import LOSSES
from torch_noiseinj.theory.setting import DOUBTFUL_CHANGE, Setting, warn_if_uncorrelated

__all__ = ["DOUBT", "LOSSES", "Prediction", "predict", "scalar_or_array", "warn_if_uncorrelated"]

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


def predict(
    *,
    activation: str | Function | None = None,
    teacher: Teacher,
    samples_per_dim: Any,
    features_per_sample: Any = None,
    ridge: Any,
    augmentation: Augmentation | None = None,
    copies: Any = 1,
    spectrum: Any = None,
    test_std: Any = 0.0,
    loss: str = "squared",
    samples: Any = math.inf,
    variances: Any = None,
    alignment: Any = 1,
    test_copies: Any = 0,
    features: str = "random",
) -> Prediction:
    """Predict the errors of ``fit_ridge`` or of ``fit_logistic`` on independent Gaussian inputs.

    All numbers may be arrays, the augmentation's strength too, and they broadcast against each other. Raises
    ``NumericalError`` if the equations do not converge.

    Args:
        samples_per_dim: The number of training samples, divided by the number of inputs.
        features_per_sample: The number of features, divided by the number of training samples.
        ridge: The penalty on the readout. Under the squared loss, 0 stands for the limit of a vanishing ridge.
        augmentation: One that has a law, or a ``Chain`` of one on the inputs and one of a later stage.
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
    setting = Setting.checked(
        activation=activation,
        teacher=teacher,
        copies=copies,
        samples_per_dim=samples_per_dim,
        features_per_sample=features_per_sample,
        spectrum=spectrum,
        features=features,
        variances=variances,
        alignment=alignment,
        test_copies=test_copies,
        test_std=test_std,
        loss=loss,
        samples=samples,
    )
    mu = setting.moments(augmentation)
    ridge = check_range("ridge", ridge)
    errors = setting.errors(mu, ridge)
    depends_on_size = setting.depends_on_size(mu, ridge, errors.test)
    if depends_on_size.any():
        warnings.warn(DOUBT, AssumptionWarning, stacklevel=2)
    doubtful = depends_on_size | setting.has_few_loud_inputs()
    noise = np.full_like(errors.test, teacher.noise_variance if loss == "squared" else math.nan)
    return Prediction(*map(scalar_or_array, (errors.train, errors.test, doubtful, errors.bias, errors.variance, noise)))
