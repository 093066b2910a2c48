"""Predicting held-out samples, in a test or in cross-validation: from clean or corrupted inputs, perhaps averaged."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj._util.products import product
from torch_noiseinj._util.streams import Stream, derive_seed
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.augment.own_draws import Calls
from torch_noiseinj.fit.averaging.by_contents import mean_by_contents
from torch_noiseinj.fit.averaging.exact import check_can_average, exact_mean
from torch_noiseinj.fit.memory import AVERAGED_KEPT_BYTES
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.moments import is_linear
from torch_noiseinj.fit.sizes import HELD_OUT_ROWS
from torch_noiseinj.metrics import Metric
from torch_noiseinj.samples.sparse import take
from torch_noiseinj.samples.streamed import Rows

_OUTPUTS_AT_ONCE = 2**25


def _mixes_samples(augmentation: Augmentation | None) -> bool:
    """Whether the augmentation has turned out to look at the other samples of a batch, as mixup does."""
    parts = () if augmentation is None else augmentation.modules()
    return any(getattr(part, "batching", None) is Calls.EACH_IN_GROUP for part in parts)


class HeldOutFeatures:
    """The features of a design's samples: clean, or averaged over that many ``copies`` of each.

    With ``keeps``, averages are made only once, if they take little enough memory.
    """

    def __init__(self, design: Design, copies: float, keeps: bool) -> None:
        self._design, self._copies = design, copies
        self._kept: Tensor | None = None
        if keeps and copies and design.bytes_of_one_copy() <= AVERAGED_KEPT_BYTES:
            self._kept = self.all()

    def of(self, samples: slice) -> Tensor:
        """Return the features of these samples, in the design's dtype. The slice must hold whole blocks."""
        if self._kept is not None:
            return take(self._kept, samples)
        design, of_samples = self._design, self._design.subset(samples)
        if not self._copies:
            return of_samples.clean_features()
        if self._copies == math.inf:
            means = of_samples.in_float64().of_each_sample(functools.partial(exact_mean, design))
        elif _mixes_samples(design.augmentation):
            # A saved model sees one sample at a time, and the score must be that model's.
            means = mean_by_contents(of_samples, self._copies)
        else:
            means = design.mean_of_copies(int(self._copies), samples)
        return means.to(design.dtype)

    def all(self) -> Tensor:
        """Return the features of all samples, in the design's dtype."""
        if self._kept is not None:
            return self._kept
        if not self._copies:
            return self._design.clean_features()
        first, *others = map(self.of, self._design.spans(HELD_OUT_ROWS))
        return torch.cat([first, *others]) if others else first

    def times(self, weights: Tensor) -> Tensor:
        """Return the features times ``weights``, without holding all features at once."""
        return torch.cat([product(self.of(samples), weights) for samples in self._design.spans(HELD_OUT_ROWS)])


class HeldOutInputs(NamedTuple):
    """How held-out samples are shown to a model: by which inputs, and averaged over how many copies of those."""

    x: Rows | None = None  # test inputs, or corrupted training inputs. None stands for the clean training inputs
    test_copies: float = 0  # with 0, a sample is predicted from its inputs as they are

    def is_averaged_under(self, augmentation: Augmentation | None) -> bool:
        """Whether a model that was trained with this augmentation predicts by a mean over copies."""
        return bool(self.test_copies) and augmentation is not None

    def under(self, augmentation: Augmentation | None) -> "HeldOutInputs":
        """Return these inputs without their averaging, if that would change nothing under the augmentation."""
        return self if self.is_averaged_under(augmentation) else HeldOutInputs(self.x)

    def are_the_rows_of(self, design: Design) -> bool:
        """Whether the samples are predicted from the very rows that the design trains on."""
        return self.x is None and not design.is_augmented

    def check(self, design: Design, augmentation: Augmentation | None) -> None:
        """Raise ``ValueError`` unless the design's features can be averaged as asked, under the augmentation."""
        check_can_average(type(design), design.features, augmentation, self.test_copies, is_linear(design.features))

    def features(
        self, design: Design, stream: tuple[int, ...], samples: Tensor | None = None, keeps: bool = False
    ) -> HeldOutFeatures:
        """Return the features of these inputs, or of only some ``samples`` of them, under the design's feature map.

        Any copies are real ones under the design's augmentation. They are independent of the copies that it trains on,
        and of those for another ``stream``. ``keeps`` says that the features will be needed several times.
        """
        x = design.x if self.x is None else self.x
        held_out = design.on(x if samples is None else take(x, samples))
        self.check(held_out, design.augmentation)
        seed = derive_seed(design.seed, Stream.TEST_COPIES, *stream)
        return HeldOutFeatures(replace(held_out, seed=seed), self.under(design.augmentation).test_copies, keeps)

    def outputs(self, design: Design, readouts: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield each readout's outputs on these inputs, in float64. A narrower readout uses the leading features.

        The readouts go in batches, which bounds the memory for their outputs. Within a batch, all readouts that can use
        the features of the same width share one pass over the samples.
        """
        augmentation = check_augmentation(design.augmentation) if self.test_copies else None
        design = replace(design, augmentation=augmentation)
        samples = len(design.x if self.x is None else self.x)
        readouts_at_once = max(1, _OUTPUTS_AT_ONCE // (samples * readouts[0].shape[1]))
        for start in range(0, len(readouts), readouts_at_once):
            batch = readouts[start : start + readouts_at_once]
            # Readouts share their copies only if a narrower design would make the leading columns of the same ones.
            widths = [design.width if design.serves_narrower_widths else len(readout) for readout in batch]
            outputs: dict[int, Tensor] = {}
            for width, positions in group_by(range(len(batch)), widths.__getitem__).items():
                together = self._outputs_together(design.narrowed(width), [batch[position] for position in positions])
                outputs.update(zip(positions, together, strict=True))
            yield from (outputs[position] for position in range(len(batch)))

    def _outputs_together(self, design: Design, readouts: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return each readout's outputs in float64, from one pass over the samples.

        The readouts are padded with zeros to the design's width, and stacked as (width, readouts, outputs).
        """
        stacked = readouts[0].new_zeros(design.width, len(readouts), readouts[0].shape[1], dtype=design.dtype)
        for index, readout in enumerate(readouts):
            stacked[: len(readout), index] = readout
        outputs = self.features(design, stream=(Stream.TEST,)).times(stacked.flatten(1))
        return outputs.double().view(-1, *stacked.shape[1:]).unbind(1)


CLEAN = HeldOutInputs()


class HeldOut(NamedTuple):
    """Test samples, with y as (samples, outputs)."""

    x: Rows
    y: Tensor

    def scores(self, design: Design, metric: Metric, readouts: Sequence[Tensor]) -> list[float]:
        """Return the metric of each readout, which has no intercept, on these samples."""
        weights = self.y.new_ones(len(self.y))
        all_outputs = HeldOutInputs(self.x).outputs(design, readouts)
        return [float(metric.function(outputs, self.y, weights)) for outputs in all_outputs]
