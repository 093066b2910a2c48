"""The lowest test error that any method can reach: that of the Bayes-optimal learner (Barbier et al., 2019).

The teacher's weights are taken to be Gaussian, with variances that the learner knows. Let e be the share of the
score's variance that the learner leaves unexplained, and ρ the inputs' shares of the signal, scaled to the mean 1. Then

    e = mean(ρ / (1 + ρ·q̂))

where q̂, the information that the labels give about one weight, itself depends on e. docs/reference/theory.md has more.
"""

import math
from typing import Any

import numpy as np
from scipy.special import ndtr

from torch_noiseinj._util.checks import Array, check_range
from torch_noiseinj._util.overrides import overridden
from torch_noiseinj._util.quadrature import REACH
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.labels import why_no_theory_for_teacher
from torch_noiseinj.theory.prediction import scalar_or_array
from torch_noiseinj.theory.variances import signal_shares

_LEAST_LOG_UNEXPLAINED = -80.0  # where the search for log e starts; an error below that is 0 for every purpose
_BISECTIONS = 56  # which narrow that range to the precision of float64
_NODES = np.linspace(-REACH, REACH, 181)  # of the trapezoid rule for a standard normal number
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


def has_best_possible(teacher: Teacher) -> bool:
    """Whether ``best_possible`` knows the answer for this teacher, as it does for the built-in sign and identity."""
    if not isinstance(teacher, Teacher):
        raise ValueError(why_no_theory_for_teacher(teacher))
    is_built_in = teacher.function is None and not overridden(teacher, Teacher, ["__call__"])
    return is_built_in and teacher.name in ("sign", "identity")


def _information_in_a_label(teacher: Teacher, unexplained: Array) -> Array:
    """Return q̂ at one sample for each input, for a learner that leaves the share e of the score ``unexplained``.

    For real labels that is 1/(noise_std² + e). For classes that are flipped with the probability θ, it is

        (1 - 2θ)²/(π·√e) · E[exp(-t²/2) / (θ + (1 - 2θ)·Φ(t))]      with t = √(1 - e)·z for a standard normal z
    """
    if not teacher.classifies:
        return 1 / (teacher.noise_std**2 + unexplained)
    # One factor φ(t) of the integrand is merged into the Gaussian, so that the nodes suit it however small e is.
    reliability = 1 - 2 * teacher.flip_prob
    t = np.sqrt(1 - unexplained)[..., None] * _NODES
    integral = (np.exp(-(t**2) / 2) / (teacher.flip_prob + reliability * ndtr(t))) @ _WEIGHTS
    return reliability**2 * integral / (math.pi * np.sqrt(unexplained))


def best_possible(*, teacher: Teacher, samples_per_dim: Any, variances: Any = None, alignment: Any = 1) -> Any:
    """Return the lowest test error that any method can reach with many Gaussian inputs, as a float or an array.

    It is known for the sign and the identity teacher. The learner is told each input's share of the signal, but not the
    teacher's weights, which are Gaussian. The arguments are those of ``predict``, and broadcast.
    """
    if not has_best_possible(teacher):
        raise ValueError(
            f"the best possible error is known only for Teacher('sign') and Teacher('identity'), got {teacher!r}. "
            "theory.tune gives the best error of one method for any teacher"
        )
    alpha = check_range("samples_per_dim", samples_per_dim, positive=True)
    shares = signal_shares([1.0] if variances is None else variances, alignment)
    shape = np.broadcast_shapes(alpha.shape, shares.shape[:-1])

    # Solve the equation at the top of this file for log e. Its right-hand side over e falls as e grows, so bisection
    # finds the only solution.
    low, high = np.full(shape, _LEAST_LOG_UNEXPLAINED), np.zeros(shape)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        information = alpha * _information_in_a_label(teacher, np.exp(middle))
        right_side = (shares / (1 + shares.shape[-1] * shares * information[..., None])).sum(-1)
        is_too_low = right_side > np.exp(middle)
        low, high = np.where(is_too_low, middle, low), np.where(is_too_low, high, middle)
    unexplained = np.where(low > _LEAST_LOG_UNEXPLAINED, np.exp(low), 0)

    if teacher.classifies:
        wrong = np.arcsin(np.sqrt(unexplained)) / math.pi
        return scalar_or_array(teacher.flip_prob + (1 - 2 * teacher.flip_prob) * wrong)
    return scalar_or_array(teacher.noise_std**2 + unexplained)
