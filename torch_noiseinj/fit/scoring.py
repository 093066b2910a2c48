"""How classes become targets and outputs become errors, the same for every kind of run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj.checks import Array
from torch_noiseinj.fit.kernels import product


def class_targets(index: np.ndarray, classes: int) -> Array:
    """±1 targets: one column for two classes, else one for each."""
    targets = np.where(index[:, None] == np.arange(classes), 1.0, -1.0)
    return targets[:, 1:] if classes == 2 else targets


def class_index(outputs: Tensor) -> Tensor:
    return (outputs[..., 0] > 0).long() if outputs.shape[-1] == 1 else outputs.argmax(-1)


def losses(outputs: Tensor, y: Tensor, classifies: bool) -> Tensor:
    """For each sample, whether the class is wrong, or the squared error averaged over the last axis."""
    if classifies:
        return (class_index(outputs) != class_index(y)).double()
    return (outputs.double() - y).square().mean(-1)


class HeldOut(NamedTuple):
    """Clean test samples, with y as (samples, outputs)."""

    x: Tensor
    y: Tensor
    classifies: bool

    def errors(
        self,
        features: Callable[[Tensor], Tensor],
        width: int,
        readouts: Sequence[Tensor],
        intercepts: Sequence[Tensor] | None = None,
    ) -> list[float]:
        """The mean loss of each readout. A narrower one reads the leading features, which are made once."""
        stacked = self.x.new_zeros(width, len(readouts), self.y.shape[1])
        for index, readout in enumerate(readouts):
            stacked[: len(readout), index] = readout
        total = self.x.new_zeros(len(readouts))
        for x, y in zip(self.x.split(2048), self.y.split(2048), strict=True):
            rows = features(x)
            outputs = product(rows, stacked.flatten(1).to(rows.dtype)).view(len(x), *stacked.shape[1:])
            if intercepts is not None:
                outputs = outputs + torch.stack(list(intercepts))
            total += losses(outputs, y[:, None], self.classifies).sum(0)
        return (total / len(self.x)).tolist()
