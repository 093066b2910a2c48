"""What a dropout setting amounts to, as a plain ridge and as a noise level."""

import math
from dataclasses import dataclass
from typing import Any

from scipy.optimize import brentq

from torch_noiseinj._util.checks import check_number, single
from torch_noiseinj.activations import Function
from torch_noiseinj.augment import Augmentation, GaussianNoise, check_augmentation
from torch_noiseinj.augment.base import law_of
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.moments import Moments, moments
from torch_noiseinj.theory.prediction import Setting


@dataclass(frozen=True)
class Match:
    """``exact`` says that the theory gives the same test error; otherwise compare ``test_error``."""

    value: float
    exact: bool
    test_error: float


@dataclass(frozen=True)
class Translation:
    test_error: float  # of the setting that was translated
    ridge: Match  # a ridge, without augmentation
    noise: Match  # a std, with the same ridge and copies


def _signal(mu: Moments) -> float:
    return mu.mu1_shared**2 + mu.mu2_sq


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
    """Find the plain ridge and the noise level that penalise as heavily as ``augmentation`` does.

    Weight is measured as (ridge + variance between copies) / (variance between samples), per feature. The
    ridge is exact at infinite copies for inverted dropout, and for the paper's dropout in classification,
    where shrunken features do not change a sign. The noise level is exact for input dropout.
    """
    ridge, law = check_number("ridge", ridge), law_of(check_augmentation(augmentation), "the theory")
    setting = Setting.checked(activation, teacher, copies, samples_per_dim, features_per_sample, spectrum)
    mu, clean = moments(setting.activation, augmentation), moments(setting.activation)

    def error(of: Moments, at: float) -> float:
        return single("each argument", setting.errors(of, at)[1])

    def weight(of: Moments) -> float:
        return (ridge + of.mu1_copy**2 + of.mu3_sq) / _signal(of)

    def noisy(std: float) -> Moments:
        return moments(setting.activation, GaussianNoise(std))

    own, plain, std = error(mu, ridge), weight(mu) * _signal(clean), law.std
    after_inputs = law.drop or law.added
    if after_inputs:
        top = 1.0
        while weight(noisy(top)) < weight(mu):
            top *= 2
        std = brentq(lambda std: weight(noisy(std)) - weight(mu), 0, top)
    only_a_ridge = not law.std and copies == math.inf and (teacher.classifies or not law.drops_to_rest)
    return Translation(
        own,
        Match(plain, only_a_ridge or not (law.std or after_inputs), error(clean, plain)),
        Match(std, not after_inputs, error(noisy(std), ridge)),
    )
