"""The plain ridge and the level of input noise that regularise as much as a given augmentation, such as dropout."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import brentq

from torch_noiseinj._util.checks import check_number, single
from torch_noiseinj.augment import Augmentation, GaussianNoise, check_augmentation
from torch_noiseinj.augment.coverage import joint_distribution, parts_of
from torch_noiseinj.theory.moments import ScaledMoments
from torch_noiseinj.theory.prediction import checked_setting, takes_shared_arguments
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


def _std_with_penalty(plain: Setting, ridge: float, penalty: float) -> float:
    """Find the std of Gaussian input noise at which ``_relative_penalty``, with this ``ridge``, equals ``penalty``."""

    def excess(std: float) -> float:
        return _relative_penalty(plain.with_augmentation(GaussianNoise(std)).mu, ridge) - penalty

    upper_bound = 1.0
    while excess(upper_bound) < 0:
        upper_bound *= 2
    return brentq(excess, 0, upper_bound)


@takes_shared_arguments(without=("test_std", "loss", "samples"))
def translate(augmentation: Augmentation, *, ridge: float, copies: float = math.inf, **shared: Any) -> Translation:
    """Find the plain ridge, and the std of input noise, that regularise as heavily as ``augmentation`` does.

    Regularisation is measured for each feature, as (ridge + variance between copies) / (variance between samples).
    At infinitely many copies, the ridge is an exact match for inverted dropout. It is also one for the paper's dropout
    in classification, where shrinking the features changes no sign. The noise is an exact match for input dropout.
    With unequal ``variances`` that is no longer so, and the match only has the same mean variance. The other arguments
    are those of ``predict``, but must be single numbers, and must not ask for averaging at test time.
    """
    ridge = check_number("ridge", ridge)
    plain = checked_setting(copies=copies, **shared)
    plain.refuse_averaging(
        "translate matches how augmentations regularise the fit, and no ridge matches averaging at test time"
    )
    augmented = plain.with_augmentation(augmentation)
    test_error = single("each argument of translate", augmented.test_error(ridge=ridge))
    penalty = _relative_penalty(augmented.mu, ridge)
    checked = check_augmentation(augmentation)
    parts = [] if checked is None else parts_of(checked)
    distribution = joint_distribution(parts, [part.strength for part in parts])
    acts_after_inputs = bool(distribution.drop or distribution.added)

    plain_ridge = penalty * _variance_between_samples(plain.mu)
    ridge_error = float(plain.test_error(ridge=plain_ridge))
    std = _std_with_penalty(plain, ridge, penalty) if acts_after_inputs else distribution.std
    noise_error = float(plain.with_augmentation(GaussianNoise(std)).test_error(ridge=ridge))

    if plain.variance_lists is None:  # random features of inputs of equal variance
        changes_nothing = not (distribution.std or acts_after_inputs)
        # The paper's dropout, which ``drops_to_rest``, also shrinks the features. That changes no class.
        shrinking_is_harmless = plain.teacher.classifies or not distribution.drops_to_rest
        acts_as_ridge = not distribution.std and copies == math.inf and shrinking_is_harmless
        ridge_is_exact, noise_is_exact = acts_as_ridge or changes_nothing, not acts_after_inputs
    else:  # with unequal variances or in the linear model, other matches are exact, so the errors decide
        ridge_is_exact, noise_is_exact = np.isclose([ridge_error, noise_error], test_error, _SAME_ERROR, 0).tolist()
    ridge_match = Match(plain_ridge, ridge_is_exact, ridge_error)
    return Translation(test_error, ridge_match, Match(std, noise_is_exact, noise_error))
