"""The metrics that score a model's outputs against the targets, and the encoding of classes as ±1 targets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torch_noiseinj._util.checks import Array
from torch_noiseinj.config.quantities import ERROR
from torch_noiseinj.losses import LOGISTIC

Task = Literal["classification", "regression"]
_ROUNDING = 1e-12  # of a difference between two sums in float64, relative to their size


def class_targets(index: np.ndarray, classes: int) -> Array:
    """Encode each sample's class ``index`` as targets of ±1, given the number of ``classes``.

    Two classes give a single column, which is +1 for the second class. More give one column for each class.
    """
    targets = np.where(index[:, None] == np.arange(classes), 1.0, -1.0)
    return targets[:, 1:] if classes == 2 else targets


def class_index(outputs: Tensor) -> Tensor:
    """Return the class that outputs or ±1 targets point to: the largest column, or for a single column its sign."""
    return (outputs[..., 0] > 0).long() if outputs.shape[-1] == 1 else outputs.argmax(-1)


@dataclass(frozen=True)
class Metric:
    """A named score of a model's outputs, which runs report and can tune by.

    ``function`` takes the outputs and the targets, both of the shape (samples, outputs), and then the sample weights.
    ``unit`` says in words what the score measures.
    """

    name: str
    task: Task
    unit: str
    function: Callable[[Tensor, Tensor, Tensor], Tensor | float]
    higher_is_better: bool = False
    needs_logits: bool = False  # whether it applies only under a loss whose outputs are logits
    needs_every_class: bool = False  # whether it averages over the classes, and so is NaN if one of them is missing
    # Whether ``function`` also takes the outputs of several models, as (models, samples, outputs), and several sets of
    # sample weights, as (sets, samples), and then returns (models, sets). That is optional, and only saves time.
    is_batched: bool = False
    # Only for a metric that counts wrong classes: from the targets and the sample weights, the further weight that each
    # sample has in that count. Tuning then compares classifiers by their log-loss with those weights.
    class_weights: Callable[[Tensor, Tensor], Tensor] | None = None

    def cost(self, scores: Tensor) -> Tensor:
        """Return the scores with a sign that makes lower values better."""
        return -scores if self.higher_is_better else scores


METRICS: dict[Task, dict[str, Metric]] = {"classification": {}, "regression": {}}


def register(metric: Metric) -> Metric:
    """Make a metric available to the runs of its task, under its name, and return it."""
    METRICS[metric.task][metric.name] = metric
    return metric


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of ``values`` over the samples. Weights as (sets, samples) give a mean for each set."""
    sums, totals = weights @ values.double(), weights.sum(-1)
    return sums / totals[:, None] if weights.ndim == values.ndim == 2 else sums / totals


def _mean_over_samples(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean over the last axis. Weights as (sets, samples) put an axis of sets in its place."""
    return values.double() @ weights.t() / weights.sum(-1)


def class_totals(y: Tensor, weights: Tensor) -> Tensor:
    """Return the sum of the sample ``weights`` in each class, for the ±1 targets ``y``."""
    classes = max(y.shape[1], 2)  # two classes share a single column
    return weights.new_zeros(*weights.shape[:-1], classes).index_add_(-1, class_index(y), weights)


def balancing_weights(y: Tensor, weights: Tensor) -> Tensor:
    """Rescale the sample ``weights`` so that they sum to 1 in every class that occurs in the ±1 targets ``y``."""
    return weights / class_totals(y, weights)[class_index(y)]


def _wrong_classes(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted share of samples whose predicted class is wrong."""
    return _mean_over_samples(class_index(outputs) != class_index(y), weights)


def _balanced_error(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted share of wrong predictions within each class, averaged over the classes."""
    totals = class_totals(y, weights)
    balanced = weights / totals[..., class_index(y)]
    return _wrong_classes(outputs, y, balanced).masked_fill((totals == 0).any(-1), math.nan)


def _area_under_curve(scores: Tensor, is_positive: Tensor, weights: Tensor) -> Tensor:
    """Return the area under the ROC curve: the chance that a positive sample scores above a negative one.

    A tie counts as a half. The result is NaN unless there are samples of both kinds. ``scores`` is (samples,) or
    (models, samples), and ``weights`` (samples,) or (sets, samples). The result has any axes of models and of sets.
    """
    ascending, order = scores.contiguous().sort()
    positives, negatives = weights * is_positive, weights * ~is_positive
    # Entry i of the last axis is the weight of the negative samples among the i lowest scores.
    negatives_up_to = functional.pad(negatives[..., order].cumsum(-1), (1, 0))

    def negatives_below(with_ties: bool) -> Tensor:
        ranks = torch.searchsorted(ascending, ascending, right=with_ties)
        return negatives_up_to.gather(-1, ranks.expand(*weights.shape[:-1], *ranks.shape))

    twice_beaten = negatives_below(with_ties=False) + negatives_below(with_ties=True)  # a tie is counted only once
    pairs_in_order = (positives[..., order] * twice_beaten).sum(-1) / 2
    if weights.ndim > 1:  # the axis of sets goes last
        pairs_in_order = pairs_in_order.movedim(0, -1)
    return pairs_in_order / (positives.sum(-1) * negatives.sum(-1))


def _auc(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Return the area under the ROC curve of each class against the rest, averaged over the output columns."""
    areas = [_area_under_curve(outputs[..., column], y[:, column] > 0, weights) for column in range(y.shape[1])]
    return torch.stack(areas).mean(0)


def _log_loss(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean cross-entropy of the logits ``outputs``, for the ±1 targets ``y``."""
    return _mean_over_samples(LOGISTIC.value(outputs, y).sum(-1), weights)


def _squared_error(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return _mean_over_samples((outputs - y).square().mean(-1), weights)


def _r2(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted R², averaged over the outputs whose targets vary. It is NaN if none does."""
    centred = (y - y.mean(0)).T  # so that a large mean costs no precision
    mean_square = _mean_over_samples(centred.square(), weights)
    variance = mean_square - _mean_over_samples(centred, weights).square()
    is_constant = variance <= _ROUNDING * mean_square
    squared_error = _mean_over_samples((outputs - y).square().mT, weights)
    output_axis = -weights.ndim  # several sets of weights add an axis after it
    return (1 - squared_error / variance.masked_fill(is_constant, math.nan)).nanmean(output_axis)


def _absolute_error(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return _mean_over_samples((outputs - y).abs().mean(-1), weights)


def _built_in(name: str, task: Task, unit: str, function: Callable[..., Tensor], **traits: Any) -> Metric:
    """Register one of the package's own metrics, all of which are batched."""
    return register(Metric(name, task, unit, function, is_batched=True, **traits))


WRONG_CLASSES = _built_in(
    ERROR, "classification", "share of wrong classes", _wrong_classes, class_weights=lambda y, weights: y.new_ones(())
)
_built_in(
    "balanced_error",
    "classification",
    "share of wrong classes, averaged over the classes",
    _balanced_error,
    needs_every_class=True,
    class_weights=lambda y, weights: balancing_weights(y, weights) / weights,
)
_built_in("auc", "classification", "area under the ROC curve", _auc, higher_is_better=True, needs_every_class=True)
_built_in("log_loss", "classification", "mean log-loss, in nats", _log_loss, needs_logits=True)
SQUARED_ERROR = _built_in(ERROR, "regression", "mean squared error", _squared_error)
_built_in("r2", "regression", "share of the variance explained", _r2, higher_is_better=True)
_built_in("mae", "regression", "mean absolute error", _absolute_error)
