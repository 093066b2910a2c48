"""The target, wherever it came from: whether it holds classes or values, and how it becomes ``y``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import betainc

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.tensors import as_numpy_if_tensor, as_tensor
from torch_noiseinj.data.readers.names import listed
from torch_noiseinj.metrics import class_index, class_targets
from torch_noiseinj.samples.row_order import is_monotonic

MAX_CLASSES = 1000
FEW_CLASSES = 20  # whole numbers with at most so many values are classes, whatever else they look like
_MIN_CLASS_SIZE = 5  # the rows that each value needs on average, for whole numbers to be taken for classes
_MIN_COVERAGE = 0.9  # many class numbers must include this share of the whole numbers in their range
# A target behaves like a count if the largest 1/_TAIL_PARTS of its values are _TAIL_RARITY times rarer than average.
_TAIL_PARTS = 5
_TAIL_RARITY = 4
# It behaves like a score if a straight line explains more than _TREND_R2 of how some input's average varies with it,
# and the chance of that is below _TREND_P_VALUE. About _MAX_TREND_COLUMNS inputs at most are tried.
_TREND_R2 = 0.6
_TREND_P_VALUE = 1e-3
_MAX_TREND_COLUMNS = 2000
_RARE_CLASS = 0.15  # a class with less than this share of the rows of the most common one gets a note
_SHOWN_CLASSES = 10  # in the description of the target
_SHOWN_CHARACTERS = 30  # of each label there


class Target(NamedTuple):
    """The targets of a data set, as a readout is fitted to them."""

    y: Array  # (samples, outputs): the values, or ±1 for the classes
    classes: list[Any] | None  # the labels of the classes, in order; None for regression

    @property
    def class_numbers(self) -> np.ndarray | None:
        """Each sample's class as a number from 0; ``None`` for regression."""
        return None if self.classes is None else class_numbers(self.y)

    @property
    def is_sorted_by_class(self) -> bool:
        """Whether there are classes, and the samples of each follow each other in one stretch."""
        return self.classes is not None and int(np.count_nonzero(np.diff(class_numbers(self.y)))) < len(self.classes)

    def of_rows(self, rows: np.ndarray) -> "Target":
        return self._replace(y=self.y[rows])

    def with_label_noise(self, amount: float, rng: np.random.Generator) -> Array:
        """Return ``y`` with noise on its labels.

        For classes, ``amount`` is the share of the samples that get another class at random. For regression, it is the
        standard deviation of Gaussian noise, relative to that of ``y``. The labels that a smaller amount changes are
        among those that a larger one changes, so that differences between the settings are not swamped by chance.
        """
        if self.classes is None:
            return self.y + amount * self.y.std(0) * rng.standard_normal(self.y.shape)
        true_classes, class_count, samples = class_numbers(self.y), len(self.classes), len(self.y)
        is_changed = rng.permutation(samples) < round(amount * samples)
        wrong_classes = (true_classes + rng.integers(1, class_count, samples)) % class_count
        return class_targets(np.where(is_changed, wrong_classes, true_classes), class_count)


def _has_trend(values: np.ndarray, inputs: np.ndarray) -> bool:
    """Return whether the average of some input rises or falls with the target's ``values``.

    Such a trend suggests a quantity, since the numbers of classes are in no meaningful order. Each input is averaged
    over the samples of each distinct value, and those averages are correlated with the values. With m distinct values,
    the p-value of a squared correlation r² is the incomplete beta function I((m - 2)/2, 1/2) at 1 - r².
    """
    inputs = inputs[:, :: 1 + inputs.shape[1] // _MAX_TREND_COLUMNS]  # of very many columns, evenly spaced ones
    if is_monotonic(values):  # in a file that is sorted by class, a row counter rises with the class numbers
        inputs = inputs[:, [not is_monotonic(column) for column in inputs.T]]
    averages = pd.DataFrame(inputs).groupby(values).mean()  # (distinct values, inputs)
    with np.errstate(invalid="ignore", divide="ignore"):  # for a constant input
        best_r2 = float(averages.corrwith(averages.index.to_series()).pow(2).max())
    p_value = betainc((len(averages) - 2) / 2, 0.5, 1 - min(best_r2, 1))
    return bool(best_r2 > _TREND_R2 and inputs.shape[1] * p_value < _TREND_P_VALUE)  # each input is one more chance


def _look_like_class_numbers(distinct: np.ndarray, counts: np.ndarray, has_test: bool) -> bool:
    """Return whether ``distinct`` whole numbers, with those ``counts`` of samples, are spread as classes would be.

    ``distinct`` is ascending. Classes are usually numbered from 0 or 1 with few gaps, and have similar sizes. A
    quantity, such as a count, has uneven sizes, and its largest values are rare. ``has_test`` says whether a test part
    is given.
    """
    has_few_gaps = len(distinct) >= _MIN_COVERAGE * (distinct[-1] - distinct[0] + 1)
    are_consecutive = has_few_gaps and distinct[0] in (0, 1)
    if counts.max() == 1:  # classes of one sample each cannot be split, and so need a given test part
        return bool(are_consecutive and has_test)
    if counts.min() == counts.max():  # as in few-shot data, whose classes may have been drawn from a larger set
        are_drawn = not has_few_gaps and distinct[0] >= 0 and distinct[-1] <= MAX_CLASSES
        return bool(are_consecutive or are_drawn or len(distinct) <= FEW_CLASSES)
    if counts.mean() < _MIN_CLASS_SIZE:  # so few samples of a quantity would be spread less evenly
        return bool(are_consecutive and counts.min() > 1 and counts.max() <= 2 * counts.min())
    counts_of_largest_values = counts[-len(counts) // _TAIL_PARTS :]
    return bool(are_consecutive and counts_of_largest_values.mean() >= counts.mean() / _TAIL_RARITY)


def _are_class_numbers(values: np.ndarray, numeric_inputs: Callable[[], np.ndarray], has_test: bool) -> bool:
    """Whether numbers stand for classes, rather than for a quantity.

    A few whole numbers do, if each has several samples. Others do if they look like the numbers of classes, and if no
    input rises or falls with them, as it would with a count or a score.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if (distinct % 1).any() or len(distinct) > MAX_CLASSES:
        return False
    if len(distinct) <= 2 or (len(distinct) <= FEW_CLASSES and counts.mean() >= _MIN_CLASS_SIZE):
        return True
    return _look_like_class_numbers(distinct, counts, has_test) and not _has_trend(values, numeric_inputs())


def _sorted_classes(labels: np.ndarray) -> list[Any]:
    """Return the distinct labels in order. Texts that are all numbers are ordered as numbers."""
    classes = sorted(pd.unique(labels).tolist())
    numbers = pd.to_numeric(pd.Series(classes, dtype=object), errors="coerce")
    return classes if numbers.isna().any() else [classes[i] for i in np.argsort(numbers.to_numpy(), kind="stable")]


def decide_target(
    values: np.ndarray | None,
    labels: np.ndarray | None,
    task: str,
    numeric_inputs: Callable[[], np.ndarray],
    name: str,
    *,
    has_test: bool,
) -> Target:
    """Decide between regression on ``values`` and classification by ``labels``, and encode the target for it.

    Both are the same target, and either is ``None`` if it cannot be read that way. ``task`` is the key ``data.task``.
    ``numeric_inputs`` is called only if the inputs must settle the question. ``name`` is what messages call the target.
    ``has_test`` says whether the user has given a test part, so that a class may have a single training sample.
    """
    targets = np.asarray(labels if values is None else values)
    if len(pd.unique(targets.ravel())) < 2:
        only_value = targets.ravel()[:1].tolist()[0]
        raise ValueError(f"{name} has a single class or value, {only_value!r}, so there is nothing to learn")
    are_classes = labels is not None and task != "regression"
    if are_classes and values is not None and task == "auto":
        are_classes = _are_class_numbers(values, numeric_inputs, has_test)
    if not are_classes:
        return Target(as_tensor(name, targets, CPU).reshape(len(targets), -1).numpy(), None)
    classes = _sorted_classes(np.asarray(labels))
    fewest_rows_per_class = 1 if has_test else 2
    if len(classes) > min(MAX_CLASSES, len(targets) / fewest_rows_per_class):
        raise ValueError(
            f"{name} has {len(classes):,} different values in {len(targets):,} rows, like an ID or free text, so check "
            f"data.target. The limit is {MAX_CLASSES:,} classes, and without a test part half the rows"
        )
    return Target(class_targets(pd.Index(classes).get_indexer(labels), len(classes)), classes)


def _as_target_array(y: Any, samples: int, takes_one_hot: bool) -> np.ndarray:
    """Check that ``y`` has a target for each sample, and return it as (samples,) or (samples, outputs).

    With ``takes_one_hot``, one-hot rows become class numbers.
    """
    y = np.asarray(as_numpy_if_tensor(y))
    y = y.astype(str) if y.dtype.kind == "S" else y  # bytes become text
    if y.ndim not in (1, 2) or len(y) != samples:
        raise ValueError(f"there are {samples:,} samples, but their targets have the shape {y.shape}")
    if pd.isna(y).any():
        raise ValueError(f"the target of sample {np.argwhere(pd.isna(y))[0, 0]} is missing; leave such samples out")
    y = np.array(y.tolist()) if y.dtype == object else y  # lets NumPy infer a dtype
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    is_one_hot = y.ndim == 2 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()
    return y.argmax(1) if is_one_hot and takes_one_hot else y


def target_of_array(
    y: Any, samples: int, task: str, numeric_inputs: Callable[[], np.ndarray], *, has_test: bool
) -> Target:
    """Return the ``Target`` for an array, a tensor or a list with one entry for each sample."""
    labels = _as_target_array(y, samples, takes_one_hot=task != "regression")
    if labels.ndim == 2 and task == "classification":
        raise ValueError("classification needs one label for each sample, or one-hot rows")
    values = labels if labels.dtype.kind in "iuf" else None
    possible_classes = labels if labels.ndim == 1 else None
    return decide_target(values, possible_classes, task, numeric_inputs, "the target", has_test=has_test)


def check_not_hidden(targets: pd.Series, classes: list[Any] | None) -> None:
    """Raise an error if all test targets are one value that is not a class, as when the true ones are withheld."""
    if len(targets) > 1 and targets.nunique() == 1 and (only := targets.tolist()[0]) not in (classes or ()):
        shown = f"{only:g}" if isinstance(only, float) else only
        raise ValueError(
            f"every test target is {shown}, which looks like a placeholder for hidden targets. Leave this test part "
            "out, and get its predictions from noiseinj predict after the run"
        )


def held_out_targets(y: Any, samples: int, training: Target) -> Array:
    """Encode a test part's targets as the ``training`` targets were, and refuse unknown classes or other shapes."""
    classes = training.classes
    labels = _as_target_array(y, samples, takes_one_hot=classes is not None)
    check_not_hidden(pd.Series(labels.ravel()), classes)
    if classes is None:
        values = as_tensor("the target", labels, CPU).reshape(samples, -1).numpy()
    elif labels.ndim == 1:
        index = pd.Index(classes).get_indexer(labels.tolist())
        if (index < 0).any():
            unknown, names = labels[index < 0].tolist()[0], listed(map(str, classes))
            if str(unknown) in map(str, classes):  # such as the text '0' and the number 0
                names += f", of the type {type(classes[0]).__name__} and not {type(unknown).__name__}"
            raise ValueError(
                f"a test sample has the class {unknown!r}, but the training classes are {names}. "
                "Correct that label, or remove those test samples"
            )
        values = class_targets(index, len(classes))
    else:
        raise ValueError("the test targets must have one label for each sample, or one-hot rows")
    if samples < 2 or values.shape[1] != training.y.shape[1]:
        raise ValueError(f"it needs 2 samples or more, with {training.y.shape[1]} targets each")
    return values


def class_numbers(y: Array) -> np.ndarray:
    """Return each sample's class as a number from 0, given targets of ±1."""
    return class_index(torch.from_numpy(y)).numpy()


def describe_target(name: str, target: Target, task: str) -> list[str]:
    """Return the sentences that tell the user which task it is, and how large the classes are."""
    remark = " Set data.task if that is wrong." if task == "auto" else ""
    if target.classes is None:
        return [f"{name}: regression.{remark}"]
    classes = [str(label)[:_SHOWN_CHARACTERS] for label in target.classes]
    counts = np.bincount(class_numbers(target.y))
    shown = [f"{label!r} {count:,}" for label, count in zip(classes[:_SHOWN_CLASSES], counts, strict=False)]
    lines = [
        f"{name}: classification into {len(classes)} classes ({listed(classes, _SHOWN_CLASSES)}).{remark}",
        f"Rows in each class: {', '.join(shown)}" + (", ..." if len(classes) > len(shown) else "."),
    ]
    if counts.min() < _RARE_CLASS * counts.max():
        lines.append(
            f"Class {classes[counts.argmin()]!r} has only {counts.min() / len(target.y):.1%} of the rows, so the share "
            "of wrong classes says little of it. Consider metric=balanced_error or auc, and class_weight=balanced."
        )
    return lines
