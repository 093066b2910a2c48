"""The losses that a readout can be trained with."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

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


LOSSES: dict[str, Loss] = {}


def register(loss: Loss) -> Loss:
    LOSSES[loss.name] = loss
    return loss


# The closed form, SGD and the theory are for this loss. Any other is minimised by Newton's method.
SQUARED = register(
    Loss(
        "squared",
        value=lambda outputs, y: (outputs - y).square() / 2,
        slope=lambda outputs, y: outputs - y,
        curvature=lambda outputs, y: torch.ones_like(outputs),
    )
)
