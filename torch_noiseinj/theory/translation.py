"""The plain ridge and the level of input noise that regularise as much as a given augmentation, such as dropout."""

import math
from dataclasses import dataclass
from typing import Any

from scipy.optimize import brentq

from torch_noiseinj._util.checks import check_number, single
from torch_noiseinj.activations import Activation, Function
from torch_noiseinj.augment import Augmentation, GaussianNoise, check_augmentation
from torch_noiseinj.augment.base import law_of
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.moments import Moments, moments
from torch_noiseinj.theory.prediction import Setting


@dataclass(frozen=True)
class Match:
    """A ridge, or a std of input noise, that regularises as much as the augmentation given to ``translate``."""

    value: float
    exact: bool  # whether the theory gives it the very same test error as that augmentation
    test_error: float  # the one that is predicted with this value


@dataclass(frozen=True)
class Translation:
    """The result of ``translate``: two other ways to regularise as much as the augmentation does."""

    test_error: float  # the one that is predicted for the augmentation itself
    ridge: Match  # the matching ridge, without any augmentation
    noise: Match  # the matching std of input noise, with the same ridge and copies


def _variance_between_samples(mu: Moments) -> float:
    """Return the part of a feature's variance that all copies of a sample share."""
    return mu.mu1_shared**2 + mu.mu2_sq


def _relative_penalty(mu: Moments, ridge: float) -> float:
    """Measure a fit's regularisation, as (ridge + a feature's variance between copies) / that between samples."""
    return (ridge + mu.mu1_copy**2 + mu.mu3_sq) / _variance_between_samples(mu)


def _std_with_penalty(activation: Activation, ridge: float, penalty: float) -> float:
    """Find the std of Gaussian input noise at which ``_relative_penalty``, with this ``ridge``, equals ``penalty``."""

    def excess(std: float) -> float:
        return _relative_penalty(moments(activation, GaussianNoise(std)), ridge) - penalty

    upper_bound = 1.0
    while excess(upper_bound) < 0:
        upper_bound *= 2
    return brentq(excess, 0, upper_bound)


def translate(
    augmentation: Augmentation,
    *,
    activation: str | Function,
    teacher: Teacher,
    samples_per_dim: float,
    features_per_sample: float,
    ridge: float,
    copies: float = math.inf,
    spectrum: Any = None,
) -> Translation:
    """Find the plain ridge, and the std of input noise, that regularise as heavily as ``augmentation`` does.

    Regularisation is measured for each feature, as (ridge + variance between copies) / (variance between samples).
    At infinitely many copies, the ridge is an exact match for inverted dropout. It is also one for the paper's dropout
    in classification, where shrinking the features changes no sign. The noise is an exact match for input dropout.
    The other arguments are those of ``predict``, but must be single numbers.
    """
    ridge = check_number("ridge", ridge)
    law = law_of(check_augmentation(augmentation), "the theory")
    setting = Setting.checked(activation, teacher, copies, samples_per_dim, features_per_sample, spectrum)
    augmented, clean = moments(setting.activation, augmentation), moments(setting.activation)

    def predicted_error(mu: Moments, ridge: float) -> float:
        return single("each argument of translate", setting.test_error(mu, ridge))

    test_error = predicted_error(augmented, ridge)
    penalty = _relative_penalty(augmented, ridge)
    acts_after_inputs = bool(law.drop or law.added)

    plain_ridge = penalty * _variance_between_samples(clean)
    changes_nothing = not (law.std or acts_after_inputs)
    acts_as_ridge = not law.std and copies == math.inf and (teacher.classifies or not law.drops_to_rest)
    ridge_match = Match(plain_ridge, acts_as_ridge or changes_nothing, predicted_error(clean, plain_ridge))

    std = _std_with_penalty(setting.activation, ridge, penalty) if acts_after_inputs else law.std
    noisy = moments(setting.activation, GaussianNoise(std))
    noise_match = Match(std, not acts_after_inputs, predicted_error(noisy, ridge))
    return Translation(test_error, ridge_match, noise_match)
