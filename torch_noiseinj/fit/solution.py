"""What a solver is asked for, and what it returns."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from torch import Tensor

from torch_noiseinj._util.grouping import group_by

NOT_FINITE = "the features contain NaN or overflow; check the activation and the scale of x"
UNEQUAL_SCALES = (
    "A likely cause is columns with very unequal scales, which data.scaling=each (or standardising the features) cures"
)


class FitRequest(NamedTuple):
    """One readout to solve for: on the first ``width`` features of the first ``copies`` copies, with this ``ridge``."""

    width: int
    copies: float
    ridge: float


class Descent(NamedTuple):
    """The progress of an SGD fit: its training error and its weights at each of the logged ``steps``."""

    lr: float
    steps: list[int]
    train_errors: list[float]
    weights: list[Tensor]


class TrainingHistory(NamedTuple):
    """How the chosen candidate did at some ``steps`` while its features trained without the validation samples."""

    steps: list[int]
    train_errors: list[float]  # the mean loss on the batches since the previous of these steps
    validation_losses: list[float]
    validation_scores: list[float]  # by the metric
    last_step: int  # at which it did best, and at which the final training stops


class Solution(NamedTuple):
    """A fitted readout, whose outputs are features @ weights + intercept."""

    weights: Tensor  # (width, outputs)
    intercept: Tensor  # (outputs,)
    train_error: float  # the mean loss on the copies, without the penalty
    solver: str  # the name of the method that found it
    descent: Descent | None = None

    def objective(self, ridge: float) -> float:
        """Return the training error plus the penalty ½·ridge·‖weights‖²."""
        return self.train_error + ridge * float(self.weights.square().sum()) / 2


def grouped(requests: Iterable[FitRequest], field: Literal["width", "copies", "ridge"]) -> list[list[FitRequest]]:
    """Group the requests that have the same value of ``field``.

    The groups come in ascending order of that value. Each is sorted by width, then by copies, then by ridge.
    """
    groups = group_by(sorted(requests), lambda request: getattr(request, field))
    return [groups[value] for value in sorted(groups)]
