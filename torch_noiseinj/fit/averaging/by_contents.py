"""Averaging for a model in use: each sample's copies are seeded by its contents, and made without any other sample.

So a sample gets the same prediction in any batch, at any position and in any call, while different samples still get
independent copies, as they did when the model was scored.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.base import keeps_zeros
from torch_noiseinj.features import FeatureMap, Identity
from torch_noiseinj.fit.averaging.exact import exact_mean
from torch_noiseinj.fit.rows.design import Design, design_of
from torch_noiseinj.fit.rows.draws import fresh_copies
from torch_noiseinj.samples.batches import Form, text_length, text_rows
from torch_noiseinj.samples.sparse import take, with_values

# A sample's copies are made this many at a time. It decides their random numbers, so saved models depend on it.
_COPIES_AT_ONCE = 128


def _generator_of(seed: int, columns: Tensor, values: Tensor) -> torch.Generator:
    """Return a generator that is seeded by ``seed`` and by one sample, given as its nonzero entries.

    The values count in float32, so that the precision in which a sample is given hardly ever matters.
    """
    contents = str(seed).encode() + columns.cpu().numpy().tobytes() + values.float().cpu().numpy().tobytes()
    sample_seed = int(np.frombuffer(hashlib.sha256(contents).digest(), "<u8")[0])
    return torch.Generator(values.device).manual_seed(sample_seed)


def _mean_of_copies(make_copies: Callable[[Tensor], Tensor], row: Tensor, copies: int) -> Tensor:
    """Pass that many ``copies`` of one ``row`` through ``make_copies``, and return their mean in float64."""

    def summed(count: int) -> Tensor:
        batch = row.repeat(max(count, 2), 1)  # a user's function may refuse a batch of one sample
        return make_copies(batch)[:count].sum(0, dtype=torch.float64)

    total = summed(min(copies, _COPIES_AT_ONCE))
    for made in range(_COPIES_AT_ONCE, copies, _COPIES_AT_ONCE):
        total += summed(min(copies - made, _COPIES_AT_ONCE))
    return total / copies


def _mean_of_nonzero_entries(design: Design, x: Tensor, copies: int) -> Tensor:
    """Return the mean of the copies of the sparse ``x``, for a linear model whose augmentation keeps zeros.

    Only the nonzero entries are perturbed, one sample at a time, with a generator that the sample's contents seed.
    """
    assert design.augmentation is not None
    samples, columns = x.indices()
    values = x.values().to(design.dtype)
    means = torch.zeros_like(values, dtype=torch.float64)
    nonzero = values.nonzero()[:, 0]  # positions in ``values``, which are sorted by sample
    count_by_sample = torch.bincount(samples[nonzero], minlength=len(x)).tolist()
    for of_sample in nonzero.split(count_by_sample):
        generator = _generator_of(design.seed, columns[of_sample], values[of_sample])
        perturb = fresh_copies(design.augmentation, generator, form=None)
        means[of_sample] = _mean_of_copies(perturb, values[of_sample], copies)
    return with_values(x, means)


def _with_room_for_text(row: Tensor, form: Form) -> tuple[Tensor, Form]:
    """Pad a text's row to the length of the training rows, or further if the text is longer. Return the new form too.

    The ``row`` comes padded to the longest text in its batch, and the copies must not depend on that batch.
    """
    texts = form.batch(row)
    length = max(form.shape[0], text_length(texts))
    return text_rows(texts, length).to(row), form._replace(shape=(length,))


def _mean_of_sample(design: Design, row: Tensor, copies: int) -> Tensor:
    """Return the mean features of the copies of one dense sample, whose ``row`` has the shape (1, inputs)."""
    if design.form is not None and design.form.is_text:
        row, form = _with_room_for_text(row, design.form)
        design = replace(design, form=form)
    of_sample = design.on(row)  # the design of this sample alone
    nonzero_columns = row[0].nonzero()[:, 0]
    make_copies = of_sample.fresh_copier(_generator_of(design.seed, nonzero_columns, row[0, nonzero_columns]))
    return _mean_of_copies(make_copies, of_sample.before_augmentation(), copies)


def mean_by_contents(design: Design, test_copies: float) -> Tensor:
    """Return the features of the design's samples in float64, each averaged over ``test_copies`` copies of it alone.

    The result is dense or sparse, and does not depend on which of the two the samples are.
    """
    assert design.augmentation is not None
    x = design.x if isinstance(design.x, Tensor) else design.x.to_dense()
    if test_copies == math.inf:
        return exact_mean(design, x)
    if type(design.features) is Identity and keeps_zeros(design.augmentation):
        return _mean_of_nonzero_entries(design, x.to_sparse().coalesce(), int(test_copies))
    rows = (take(x, slice(sample, sample + 1)).to_dense() for sample in range(len(x)))
    return torch.stack([_mean_of_sample(design, row, int(test_copies)) for row in rows])


class Averaging(NamedTuple):
    """How a fitted model averages over copies of each new sample."""

    augmentation: Augmentation
    test_copies: float
    seed: int
    form: Form | None  # in which the augmentation saw a training sample

    def features(self, features: FeatureMap, rows: Tensor) -> Tensor:
        """Return the ``features`` of the flat ``rows`` in float64, each averaged over its copies."""
        with torch.no_grad():
            design = design_of(rows, features, self.augmentation, self.seed, form=self.form)
            return mean_by_contents(design, self.test_copies)
