"""Scoring many readouts on held-out samples, whose features are made once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj._util.products import product
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.metrics import Metric

_ROWS = 2048  # whose features are held at once
_ENTRIES = 2**25  # outputs that are held at once


def outputs_of(design: Design, x: Tensor, weights: Tensor) -> Tensor:
    """Return the clean features of ``x`` times ``weights``, without holding all features at once."""
    if x.is_sparse:
        return design.clean(x) @ weights
    return torch.cat([product(design.clean(part), weights) for part in x.split(_ROWS)])


class HeldOut(NamedTuple):
    """Test samples, with y as (samples, outputs)."""

    x: Tensor
    y: Tensor

    def outputs(self, design: Design, readouts: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield each readout's outputs on these samples, in float64. A narrower readout uses the leading features."""
        readouts_at_once = max(1, _ENTRIES // self.y.numel())
        for start in range(0, len(readouts), readouts_at_once):
            batch = readouts[start : start + readouts_at_once]
            stacked = self.y.new_zeros(design.width, len(batch), self.y.shape[1], dtype=design.dtype)
            for index, readout in enumerate(batch):
                stacked[: len(readout), index] = readout
            outputs = outputs_of(design, self.x, stacked.flatten(1))
            yield from outputs.double().view(len(self.x), *stacked.shape[1:]).unbind(1)

    def scores(
        self,
        design: Design,
        metrics: Sequence[Metric],
        readouts: Sequence[Tensor],
        intercepts: Sequence[Tensor] | None = None,
    ) -> list[list[float]]:
        """Return, for each readout, the value of each metric on these samples."""
        weights, scores = self.y.new_ones(len(self.y)), []
        for index, outputs in enumerate(self.outputs(design, readouts)):
            if intercepts is not None:
                outputs = outputs + intercepts[index]
            scores.append([float(metric.function(outputs, self.y, weights)) for metric in metrics])
        return scores
