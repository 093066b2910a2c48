"""The plain ridge and the level of input noise that regularise as much as a given augmentation, such as dropout."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import brentq

from torch_noiseinj._util.checks import check_number, single
from torch_noiseinj.activations import Function
from torch_noiseinj.augment import Augmentation, GaussianNoise, check_augmentation
from torch_noiseinj.augment.coverage import joint_law, parts_of
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.moments import ScaledMoments
from torch_noiseinj.theory.setting import Setting

_SAME_ERROR = 1e-9  # two predicted errors that differ by this share are the same but for rounding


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


def _variance_between_samples(mu: ScaledMoments) -> float:
    """Return the part of a feature's variance that all copies of a sample share."""
    return mu.mu1_shared**2 + mu.mu2_sq


def _relative_penalty(mu: ScaledMoments, ridge: float) -> float:
    """Measure a fit's regularisation, as (ridge + a feature's variance between copies) / that between samples."""
    return (ridge + mu.mu1_copy**2 + mu.mu3_sq) / _variance_between_samples(mu)


def _std_with_penalty(setting: Setting, ridge: float, penalty: float) -> float:
    """Find the std of Gaussian input noise at which ``_relative_penalty``, with this ``ridge``, equals ``penalty``."""

    def excess(std: float) -> float:
        return _relative_penalty(setting.moments(GaussianNoise(std)), ridge) - penalty

    upper_bound = 1.0
    while excess(upper_bound) < 0:
        upper_bound *= 2
    return brentq(excess, 0, upper_bound)


def translate(
    augmentation: Augmentation,
    *,
    activation: str | Function | None = None,
    teacher: Teacher,
    samples_per_dim: float,
    features_per_sample: float | None = None,
    ridge: float,
    copies: float = math.inf,
    spectrum: Any = None,
    variances: Any = None,
    alignment: float = 1,
    test_copies: float = 0,
    features: str = "random",
) -> Translation:
    """Find the plain ridge, and the std of input noise, that regularise as heavily as ``augmentation`` does.

    Regularisation is measured for each feature, as (ridge + variance between copies) / (variance between samples).
    At infinitely many copies, the ridge is an exact match for inverted dropout. It is also one for the paper's dropout
    in classification, where shrinking the features changes no sign. The noise is an exact match for input dropout.
    With unequal ``variances`` that is no longer so, and the match only has the same mean variance. The other arguments
    are those of ``predict``, but must be single numbers, and ``test_copies`` must be 0.
    """
    ridge = check_number("ridge", ridge)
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
    )
    if np.any(setting.test_copies):
        raise ValueError(
            "translate matches how augmentations regularise the fit, and no ridge matches averaging at test time. "
            "Leave out test_copies, and compare such settings with predict"
        )
    augmented, clean = setting.moments(augmentation), setting.moments(None)
    checked = check_augmentation(augmentation)
    parts = [] if checked is None else parts_of(checked)
    law = joint_law(parts, [part.strength for part in parts])

    def predicted_error(mu: ScaledMoments, ridge: float) -> float:
        return single("each argument of translate", setting.test_error(mu, ridge))

    test_error = predicted_error(augmented, ridge)
    penalty = _relative_penalty(augmented, ridge)
    acts_after_inputs = bool(law.drop or law.added)

    plain_ridge = penalty * _variance_between_samples(clean)
    changes_nothing = not (law.std or acts_after_inputs)
    acts_as_ridge = not law.std and copies == math.inf and (teacher.classifies or not law.drops_to_rest)
    std = _std_with_penalty(setting, ridge, penalty) if acts_after_inputs else law.std
    ridge_error = predicted_error(clean, plain_ridge)
    noise_error = predicted_error(setting.moments(GaussianNoise(std)), ridge)
    if setting.profiles is None:
        ridge_is_exact, noise_is_exact = acts_as_ridge or changes_nothing, not acts_after_inputs
    else:  # with unequal variances or in the linear model, other matches are exact, so the errors decide
        ridge_is_exact, noise_is_exact = np.isclose([ridge_error, noise_error], test_error, _SAME_ERROR, 0).tolist()
    ridge_match = Match(plain_ridge, ridge_is_exact, ridge_error)
    return Translation(test_error, ridge_match, Match(std, noise_is_exact, noise_error))
