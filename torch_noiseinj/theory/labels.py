"""Which teachers the theory covers, and the error of a Gaussian output against a teacher's labels."""

import math

import numpy as np
from scipy.special import ndtr, owens_t

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.overrides import overridden, owner
from torch_noiseinj.teacher import Teacher

LOSSES = ("squared", "logistic")  # those that the theory covers
_NEARLY_ZERO = 1e-100  # stands in for a limit of 0 in Owen's formula, which divides by it
_LARGEST_CORRELATION = 1 - 1e-15  # keeps 1 - correlation² above 0 there
_SAME_THRESHOLD = 1e-12  # a change of class this close to the score 0 is taken to be at 0


def _is_sign(teacher: Teacher) -> bool:
    """Whether a classifier's labels, before any flips, are the sign of the score."""
    lowest_class, changes = teacher.class_changes
    return lowest_class == -1 and len(changes) == 1 and abs(changes[0]) < _SAME_THRESHOLD


def why_no_theory_for_teacher(teacher: Teacher, loss: str = "squared") -> str | None:
    """Say why the theory cannot predict a fit to this teacher's labels under ``loss``. Return ``None`` if it can."""
    if not isinstance(teacher, Teacher):
        return f"teacher must be a Teacher, such as Teacher('sign'), got {teacher!r}"
    if changed := overridden(teacher, owner(teacher, "moments"), ("__call__", "classifies")):
        return (
            f"the theory needs the moments of the teacher's labels, but {type(teacher).__name__} overrides "
            f"{' and '.join(changed)} and not moments. Override the property moments too, so that it describes the "
            "new labels"
        )
    if teacher.several_classes:
        return "the closed form is for at most two classes. A run predicts more from samples"
    if loss not in LOSSES:
        return f"the theory does not cover loss={loss}"
    try:
        moments = teacher.moments
    except ValueError as error:
        return f"the theory needs the moments of the labels, but {error}"
    has_own_classes = overridden(teacher, Teacher, ["__call__"]) and teacher.classifies
    if has_own_classes and not np.allclose(moments, Teacher("sign", flip_prob=teacher.flip_prob).moments):
        return (
            f"the theory needs to know at which scores the class changes, which {type(teacher).__name__} does not "
            "say. Pass the function of the score itself, as Teacher(function)"
        )
    if loss == "logistic" and not teacher.classifies:
        return (
            f"loss=logistic is for the sign teacher, whose labels are classes, but {teacher} gives real values. "
            "Use loss=squared with it"
        )
    if loss == "logistic" and not _is_sign(teacher):
        return (
            f"the theory of loss=logistic is for the sign teacher, but the classes of {teacher.name} are not the sign "
            "of the score. Use loss=squared with it"
        )
    return None


def squared_error(teacher: Teacher, mean: Array, covariance: Array, variance: Array) -> Array:
    """Return the mean squared error of an output with this mean, variance, and covariance with the teacher's score."""
    label_square, label_slope, label_mean = teacher.moments
    return np.maximum(label_square - 2 * label_slope * covariance - 2 * label_mean * mean + variance + mean**2, 0)


def _both_below(h: Array | float, k: Array, correlation: Array) -> Array:
    """Return the probability that two correlated standard normal numbers are below h and k, by Owen's formula."""
    h, k = (np.where(np.abs(limit) < _NEARLY_ZERO, _NEARLY_ZERO, limit) for limit in (h, k))
    correlation = np.clip(correlation, -_LARGEST_CORRELATION, _LARGEST_CORRELATION)
    rest = np.sqrt(1 - correlation**2)
    wedges = owens_t(h, (k / h - correlation) / rest) + owens_t(k, (h / k - correlation) / rest)
    return (ndtr(h) + ndtr(k)) / 2 - wedges - np.where(h * k < 0, 0.5, 0)


def share_of_wrong_classes(teacher: Teacher, mean: Array, covariance: Array, variance: Array) -> Array:
    """Return how often the sign of a Gaussian output differs from the label of a teacher that classifies.

    The output has this mean, variance, and covariance with the teacher's score.
    """
    correlation = np.divide(covariance, np.sqrt(variance), out=np.zeros_like(mean), where=variance != 0)
    if _is_sign(teacher):  # its labels have the mean 0, and so has the output
        return teacher.flip_prob + (1 - 2 * teacher.flip_prob) * np.arccos(np.clip(correlation, -1, 1)) / math.pi

    # The output is negative where its standardised value is below ``limit``. Start as if all scores had the lowest
    # class. Above each change of class, the label flips, so wrong and right outputs swap there. For the new label +1
    # that adds P(above, output negative) - P(above, output positive), and for -1 the opposite.
    limit = -mean / np.maximum(np.sqrt(variance), _NEARLY_ZERO)
    label, changes = teacher.class_changes
    wrong = ndtr(label * limit)
    for change in changes:
        label = -label
        above_and_negative = _both_below(-change, limit, -correlation)
        wrong = wrong + label * (2 * above_and_negative - ndtr(-change))
    return teacher.flip_prob + (1 - 2 * teacher.flip_prob) * np.clip(wrong, 0, 1)
