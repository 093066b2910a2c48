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
    """A convex loss (``value``), with its first and second derivatives in the output (``slope`` and ``curvature``).

    Each is a function of (outputs, targets) that gives one number for each output. A sample's loss is the sum over its
    outputs. Classes are given as targets of ±1.
    """

    name: str
    value: Entrywise
    slope: Entrywise
    curvature: Entrywise
    classifies: bool = False  # whether the outputs are logits; with more than two classes, a softmax couples them

    def comparable(self, outputs: Tensor) -> Tensor:
        """Return the outputs in the form that the metrics need, in which one class can be compared across samples.

        The logits of more than two classes have an arbitrary offset in each sample, so they become log-probabilities.
        All other outputs stay as they are.
        """
        return outputs.log_softmax(-1) if self.classifies and outputs.shape[-1] > 1 else outputs


LOSSES: dict[str, Loss] = choices_of("loss")


def register(loss: Loss) -> Loss:
    """Make a loss available under its name, as a value of the key ``loss``, and return it."""
    LOSSES[loss.name] = loss
    return loss


# This is the only loss whose minimum has a closed form.
SQUARED = register(
    Loss(
        "squared",
        value=lambda outputs, y: (outputs - y).square() / 2,
        slope=lambda outputs, y: outputs - y,
        curvature=lambda outputs, y: torch.ones_like(outputs),
    )
)


def probabilities(logits: Tensor) -> Tensor:
    """Turn logits into the probability of each class. A single logit is the log-odds of the second of two classes."""
    return torch.cat([-logits, logits], -1).sigmoid() if logits.shape[-1] == 1 else logits.softmax(-1)


def _log_loss(logits: Tensor, y: Tensor) -> Tensor:
    """Return the cross-entropy for the ±1 targets ``y``. With several logits, only the true class's entry is not 0."""
    if logits.shape[-1] == 1:
        return functional.softplus(logits * -y, threshold=40)  # the default threshold leaves a jump of 2e-9
    return torch.where(y > 0, -logits.log_softmax(-1), 0)


def _log_loss_slope(logits: Tensor, y: Tensor) -> Tensor:
    """Return the derivative of a sample's cross-entropy in each of its logits, for the ±1 targets ``y``."""
    if logits.shape[-1] == 1:
        return (logits * -y).sigmoid_().mul_(-y)
    return logits.softmax(-1).sub_((y + 1) / 2)


def _log_loss_curvature(logits: Tensor, y: Tensor) -> Tensor:
    """Return the second derivative of a sample's cross-entropy in each of its logits: the diagonal of its Hessian."""
    probability = logits.sigmoid() if logits.shape[-1] == 1 else logits.softmax(-1)
    return probability * (1 - probability)


LOGISTIC = register(Loss("logistic", _log_loss, _log_loss_slope, _log_loss_curvature, classifies=True))
