"""Scoring many readouts on held-out samples, whose features are made once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.streams import Stream
from torch_noiseinj.augment import check_augmentation
from torch_noiseinj.fit.averaging.held_out import HeldOutFeatures
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.metrics import Metric
from torch_noiseinj.samples.streamed import Rows

_ENTRIES = 2**25  # outputs that are held at once


class HeldOut(NamedTuple):
    """Test samples, with y as (samples, outputs)."""

    x: Rows
    y: Tensor

    def outputs(self, design: Design, readouts: Sequence[Tensor], test_copies: float = 0) -> Iterator[Tensor]:
        """Yield each readout's outputs on these samples, in float64. A narrower readout uses the leading features.

        With ``test_copies``, each output is the mean over that many copies of the sample under the design's
        augmentation. The design's seed decides them, and they are independent of its training copies.
        """
        design = replace(design, augmentation=check_augmentation(design.augmentation) if test_copies else None)
        readouts_at_once = max(1, _ENTRIES // self.y.numel())
        for start in range(0, len(readouts), readouts_at_once):
            batch = readouts[start : start + readouts_at_once]
            # Readouts share their copies only if a narrower design would make the leading columns of the same ones.
            widths = [design.width if design.nests else len(readout) for readout in batch]
            outputs: dict[int, Tensor] = {}
            for width, indices in group_by(range(len(batch)), widths.__getitem__).items():
                together = self._outputs_together(design.narrowed(width), [batch[i] for i in indices], test_copies)
                outputs.update(zip(indices, together, strict=True))
            yield from (outputs[index] for index in range(len(batch)))

    def _outputs_together(self, design: Design, readouts: Sequence[Tensor], test_copies: float) -> Sequence[Tensor]:
        """Return each readout's outputs in float64, from one pass over the samples."""
        stacked = self.y.new_zeros(design.width, len(readouts), self.y.shape[1], dtype=design.dtype)
        for index, readout in enumerate(readouts):
            stacked[: len(readout), index] = readout
        outputs = HeldOutFeatures(design, self.x, test_copies, (Stream.TEST,)).times(stacked.flatten(1))
        return outputs.double().view(len(self.x), *stacked.shape[1:]).unbind(1)

    def scores(
        self,
        design: Design,
        metrics: Sequence[Metric],
        readouts: Sequence[Tensor],
        intercepts: Sequence[Tensor] | None = None,
        test_copies: float = 0,
    ) -> list[list[float]]:
        """Return, for each readout, the value of each metric on these samples."""
        weights, scores = self.y.new_ones(len(self.y)), []
        for index, outputs in enumerate(self.outputs(design, readouts, test_copies)):
            if intercepts is not None:
                outputs = outputs + intercepts[index]
            scores.append([float(metric.function(outputs, self.y, weights)) for metric in metrics])
        return scores
