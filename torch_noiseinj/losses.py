"""The losses that a readout can be trained with."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from torch_noiseinj.config.choices import choices_of

Entrywise = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Loss:
    """A convex loss with its first two derivatives in the output, each as a function of (outputs, targets).

    They work entry by entry, and a sample's loss is the sum over its outputs. Classes are targets of ±1.
    """

    name: str
    value: Entrywise
    slope: Entrywise
    curvature: Entrywise
    classifies: bool = False  # its outputs are logits, which for many classes act on each other

    def comparable(self, outputs: Tensor) -> Tensor:
        """The outputs for the metrics. One logit of many says nothing alone, so those become log-probabilities."""
        return outputs.log_softmax(-1) if self.classifies and outputs.shape[-1] > 1 else outputs


LOSSES: dict[str, Loss] = choices_of("loss")


def register(loss: Loss) -> Loss:
    LOSSES[loss.name] = loss
    return loss


# Only this one has a closed form.
SQUARED = register(
    Loss(
        "squared",
        value=lambda outputs, y: (outputs - y).square() / 2,
        slope=lambda outputs, y: outputs - y,
        curvature=lambda outputs, y: torch.ones_like(outputs),
    )
)


def probabilities(logits: Tensor) -> Tensor:
    """Of each class. A single output is the log-odds of the second of two."""
    return torch.cat([-logits, logits], -1).sigmoid() if logits.shape[-1] == 1 else logits.softmax(-1)


def _log_loss(logits: Tensor, y: Tensor) -> Tensor:
    if logits.shape[-1] == 1:
        return functional.softplus(logits * -y, threshold=40)
    return torch.where(y > 0, -logits.log_softmax(-1), 0)


def _log_loss_slope(logits: Tensor, y: Tensor) -> Tensor:
    if logits.shape[-1] == 1:
        return (logits * -y).sigmoid_().mul_(-y)
    return logits.softmax(-1).sub_((y + 1) / 2)


def _log_loss_curvature(logits: Tensor, y: Tensor) -> Tensor:
    chances = logits.sigmoid() if logits.shape[-1] == 1 else logits.softmax(-1)
    return chances * (1 - chances)


LOGISTIC = register(Loss("logistic", _log_loss, _log_loss_slope, _log_loss_curvature, classifies=True))
