"""How classes become targets, and how outputs are judged against targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from torch_noiseinj.checks import Array

Task = Literal["classification", "regression"]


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


METRICS: dict[Task, dict[str, Metric]] = {"classification": {}, "regression": {}}
ERROR = "error"  # the metric that every task has, and that the theory predicts


def register(metric: Metric) -> Metric:
    METRICS[metric.task][metric.name] = metric
    return metric


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return weights @ values.double() / weights.sum()


def _wrong_classes(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return weighted_mean(class_index(outputs) != class_index(y), weights)


def _squared_error(outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    return weighted_mean((outputs - y).square().mean(-1), weights)


WRONG_CLASSES = register(Metric(ERROR, "classification", "share of wrong classes", _wrong_classes))
SQUARED_ERROR = register(Metric(ERROR, "regression", "mean squared error", _squared_error))
