"""The features from which held-out samples are predicted, in a test or in cross-validation."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj._util.products import product
from torch_noiseinj._util.streams import Stream, derive_seed, torch_stream
from torch_noiseinj._util.threads import check_wanted
from torch_noiseinj.augment.own_draws import Calls
from torch_noiseinj.fit.averaging.by_contents import mean_by_contents
from torch_noiseinj.fit.averaging.exact import check_can_average, exact_mean
from torch_noiseinj.fit.memory import AVERAGED_KEPT_BYTES, bytes_of_one_copy
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.draws import fresh_copies
from torch_noiseinj.fit.rows.moments import is_linear
from torch_noiseinj.fit.sizes import HELD_OUT_ROWS
from torch_noiseinj.samples.sparse import take, with_values
from torch_noiseinj.samples.streamed import Rows


class HeldOutInputs(NamedTuple):
    """How cross-validation shows the held-out samples to a fit."""

    corrupted: Rows | None = None  # their inputs, if not the clean ones
    test_copies: float = 0  # over how many copies of those inputs a prediction is averaged


def _mixes_samples(design: Design) -> bool:
    """Whether the design's augmentation has turned out to look at the other samples of a batch, as mixup does."""
    parts = () if design.augmentation is None else design.augmentation.modules()
    return any(getattr(part, "batching", None) is Calls.EACH_IN_GROUP for part in parts)


def _sparse_mean(design: Design, copies: int) -> Tensor:
    """Return the mean of that many ``copies`` of the design's sparse samples, in float64."""
    assert design.augmentation is not None and isinstance(design.x, Tensor)
    values = design.x.values().double()
    perturb = fresh_copies(design.augmentation, torch_stream(values.device, design.seed, Stream.COPIES), None)
    total = torch.zeros_like(values)
    for _ in range(copies):
        check_wanted()
        total += perturb(values)
    return with_values(design.x, total / copies)


def _dense_mean(design: Design, samples: slice, copies: int) -> Tensor:
    """Return the mean features of that many ``copies`` of some whole blocks of the design's samples, in float64."""
    total = design.x.new_zeros(len(take(design.x, samples)), design.width, dtype=torch.float64)
    for _, part, features in design.chunks(0, copies, samples):
        total[part.start - samples.start : part.stop - samples.start] += features.sum(0)
    return total.div_(copies)


class HeldOutFeatures:
    """The features of the inputs ``x``: clean, or averaged over ``test_copies`` copies under the design's augmentation.

    The copies are independent of the design's own, and of those for another ``stream``. They are real copies even if
    the design trains on a stand-in for them. With ``keeps``, averages are made only once, if they are few enough.
    """

    def __init__(
        self, design: Design, x: Rows, test_copies: float, stream: tuple[int, ...], keeps: bool = False
    ) -> None:
        features, augmentation = design.features, design.augmentation
        check_can_average(features, augmentation, test_copies, is_linear(features), x.is_sparse)
        seed = derive_seed(design.seed, Stream.TEST_COPIES, *stream)
        self._design = Design(x, features, augmentation, seed, design.dtype, design.form)
        self._copies = test_copies if design.random else 0
        are_few = bytes_of_one_copy(design.x, design.width, design.dtype) <= AVERAGED_KEPT_BYTES
        self._kept: Tensor | None = None
        if keeps and are_few and self._copies:
            self._kept = self.all()

    def _spans(self) -> list[slice]:
        return [slice(start, start + HELD_OUT_ROWS) for start in range(0, len(self._design.x), HELD_OUT_ROWS)]

    def of(self, samples: slice) -> Tensor:
        """Return the features of these dense samples, in the design's dtype. The slice must hold whole blocks."""
        design, x = self._design, take(self._design.x, samples)
        if self._kept is not None:
            return self._kept[samples]
        if not self._copies:
            return design.clean(x)
        if self._copies == math.inf:
            means = design.in_float64().of_each_row(x, functools.partial(exact_mean, design))
        elif _mixes_samples(design):  # a saved model sees one sample at a time, and the score must be that model's
            means = mean_by_contents(replace(design, x=x), self._copies)
        else:
            means = _dense_mean(design, samples, int(self._copies))
        return means.to(design.dtype)

    def all(self) -> Tensor:
        """Return the features of all samples, in the design's dtype. They are sparse if the inputs are."""
        design = self._design
        if self._kept is not None:
            return self._kept
        if not self._copies:
            return design.clean(design.x)
        if not (isinstance(design.x, Tensor) and design.is_sparse):
            return torch.cat([self.of(samples) for samples in self._spans()])
        means = exact_mean(design, design.x) if self._copies == math.inf else _sparse_mean(design, int(self._copies))
        return means.to(design.dtype)

    def times(self, weights: Tensor) -> Tensor:
        """Return the features times ``weights``, without holding all dense features at once."""
        if self._design.is_sparse:
            return self.all() @ weights
        return torch.cat([product(self.of(samples), weights) for samples in self._spans()])
