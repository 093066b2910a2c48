"""How classes become targets, and how outputs are judged against targets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import Array
from torch_noiseinj.config.quantities import ERROR
from torch_noiseinj.losses import LOGISTIC

Task = Literal["classification", "regression"]
_ROUNDING = 1e-12  # of a difference between two sums in float64, relative to their size


def class_targets(index: np.ndarray, classes: int) -> Array:
    """±1 targets: one column for two classes, else one for each."""
    targets = np.where(index[:, None] == np.arange(classes), 1.0, -1.0)
    return targets[:, 1:] if classes == 2 else targets


def class_index(outputs: Tensor) -> Tensor:
    return (outputs[..., 0] > 0).long() if outputs.shape[-1] == 1 else outputs.argmax(-1)


@dataclass(frozen=True)
class Metric:
    """``function`` takes the outputs and the targets, both (samples, outputs), and the samples' weights."""

    name: str
    task: Task
    unit: str
    function: Callable[[Tensor, Tensor, Tensor], Tensor | float]
    higher_is_better: bool = False
    needs_logits: bool = False  # it applies only to a loss whose outputs are logits
    needs_every_class: bool = False  # it averages over the classes, and so is NaN where one of them is missing
    # Whether the weights may also be (sets, samples), which gives a score for each set. That only saves time.
    takes_weight_matrix: bool = False


METRICS: dict[Task, dict[str, Metric]] = {"classification": {}, "regression": {}}


def register(metric: Metric) -> Metric:
    METRICS[metric.task][metric.name] = metric
    return metric


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The mean over the samples. Weights of the shape (sets, samples) give one mean for each set."""
    sums, totals = weights @ values.double(), weights.sum(-1)
    return sums / totals[:, None] if weights.ndim == values.ndim == 2 else sums / totals


def class_totals(y: Tensor, weights: Tensor) -> Tensor:
    """The total weight of each class."""
    return weights.new_zeros(*weights.shape[:-1], max(y.shape[1], 2)).index_add_(-1, class_index(y), weights)


def balancing_weights(y: Tensor, weights: Tensor) -> Tensor:
    """``weights``, rescaled so that every class that occurs has a total of 1."""
    return weights / class_totals(y, weights)[class_index(y)]


def _wrong_classes(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return weighted_mean(class_index(outputs) != class_index(y), weights)


def _balanced_error(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    is_wrong = class_index(outputs) != class_index(y)
    return (class_totals(y, weights * is_wrong) / class_totals(y, weights)).mean(-1)


def _area_under_curve(scores: Tensor, positive: Tensor, weights: Tensor) -> Tensor:
    """The chance that a positive scores above a negative, with ties as a half. NaN unless there are both."""
    levels, level = scores.unique(return_inverse=True)
    positives, negatives = (
        weights.new_zeros(*weights.shape[:-1], len(levels)).index_add_(-1, level, weights * members)
        for members in (positive, ~positive)
    )
    return (positives * (negatives.cumsum(-1) - negatives / 2)).sum(-1) / (positives.sum(-1) * negatives.sum(-1))


def _auc(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    areas = [_area_under_curve(scores, column > 0, weights) for scores, column in zip(outputs.T, y.T, strict=True)]
    return torch.stack(areas).mean(0)


def _log_loss(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return weighted_mean(LOGISTIC.value(outputs, y).sum(-1), weights)


def _squared_error(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return weighted_mean((outputs - y).square().mean(-1), weights)


def _r2(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """NaN if the targets are all the same."""
    centred = y - y.mean(0)  # so that a large mean costs no precision
    mean_square = weighted_mean(centred.square(), weights)
    variance = mean_square - weighted_mean(centred, weights).square()
    is_constant = variance <= _ROUNDING * mean_square
    return (1 - weighted_mean((outputs - y).square(), weights) / variance.masked_fill(is_constant, math.nan)).mean(-1)


def _absolute_error(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return weighted_mean((outputs - y).abs().mean(-1), weights)


def _built_in(name: str, task: Task, unit: str, function: Callable[..., Tensor], **traits: bool) -> Metric:
    return register(Metric(name, task, unit, function, takes_weight_matrix=True, **traits))


WRONG_CLASSES = _built_in(ERROR, "classification", "share of wrong classes", _wrong_classes)
_built_in(
    "balanced_error",
    "classification",
    "share of wrong classes, averaged over the classes",
    _balanced_error,
    needs_every_class=True,
)
_built_in("auc", "classification", "area under the ROC curve", _auc, higher_is_better=True, needs_every_class=True)
_built_in("log_loss", "classification", "mean log-loss, in nats", _log_loss, needs_logits=True)
SQUARED_ERROR = _built_in(ERROR, "regression", "mean squared error", _squared_error)
_built_in("r2", "regression", "share of the variance explained", _r2, higher_is_better=True)
_built_in("mae", "regression", "mean absolute error", _absolute_error)
