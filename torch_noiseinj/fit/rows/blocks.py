"""The rows for L-BFGS, which passes over them many times. They are kept if they are few, and else made anew."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj._util.threads import check_wanted
from torch_noiseinj.fit.memory import LBFGS_KEPT_BYTES, bytes_of_one_copy
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.samples.sparse import compressed, take

_SPARSE_ENTRIES = 2**21  # the most stored entries in a block of several sparse copies
_MOST_ROUGH_OFFSET = 100  # standard deviations; a larger mean would leave float32 too few digits
_CENTRE_SAMPLES = 256  # whose mean features serve as the centre, which need only be roughly right


class Matrix:
    """A dense or sparse matrix that multiplies tensors with any trailing axes, as it is or transposed.

    Dense products are written with the thin operand on the left, where they are faster.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._compressed = (compressed(values), compressed(values.t())) if values.is_sparse else None

    def times(self, weights: Tensor) -> Tensor:
        """Return matrix @ weights: from (columns, ...) to (rows, ...)."""
        flat = weights.flatten(1).to(self.values.dtype)
        result = (flat.T @ self.values.T).T if self._compressed is None else self._compressed[0] @ flat
        return result.to(weights.dtype).contiguous().view(-1, *weights.shape[1:])

    def transposed_times(self, by_row: Tensor) -> Tensor:
        """Return matrixᵀ @ by_row: from (rows, ...) to (columns, ...)."""
        flat = by_row.flatten(1).to(self.values.dtype)
        result = (flat.T @ self.values).T if self._compressed is None else self._compressed[1] @ flat
        return result.to(by_row.dtype).reshape(-1, *by_row.shape[1:])


class Block(NamedTuple):
    """Some rows of a fit. If it has ``variances``, each row is the mean of infinitely many copies of a sample.

    ``variances`` and ``mixing`` are then as in ``CopyMoments``.
    """

    samples: Tensor  # the sample that each row belongs to
    rows: Matrix
    variances: Matrix | None = None
    mixing: Matrix | None = None

    def entry_weights(self, weights: Tensor) -> Tensor:
        """Convert weights on the features to the equivalent weights on the entries that are perturbed."""
        return weights if self.mixing is None else self.mixing.times(weights)

    def output_variances(self, squared_weights: Tensor) -> Tensor:
        """Return, for each row, the sum over its perturbed entries of their variances times the ``squared_weights``."""
        assert self.variances is not None
        return self.variances.times(squared_weights)

    def summed_variances(self, factors: Tensor) -> Tensor:
        """Return, for each perturbed entry, the sum over the rows of its variance times the row's factor."""
        assert self.variances is not None
        same_in_all_rows = len(self.variances.values) == 1
        return self.variances.transposed_times(factors.sum(0, keepdim=True) if same_in_all_rows else factors)


class Blocks:
    """All rows of a fit, as an iterable of blocks that can be passed over any number of times.

    They are kept if they take at most ``kept_bytes``. If ``centres`` is true, the approximate mean ``centre`` is
    subtracted from dense rows, so that a large mean costs no precision. The rows are in float64, unless ``rough``
    allows float32, in which a pass over them takes half the time.
    """

    def __init__(
        self, design: Design, copies: float, centres: bool, kept_bytes: int = LBFGS_KEPT_BYTES, rough: bool = False
    ) -> None:
        design = design.in_float64()
        self.centre = torch.zeros(design.width, dtype=design.dtype, device=design.x.device)
        if centres and not design.is_sparse:
            features = design.clean(take(design.x, slice(_CENTRE_SAMPLES)))
            self.centre = features.mean(0)
            rough = rough and bool((self.centre.abs() <= _MOST_ROUGH_OFFSET * features.std(0).max()).all())
        if rough:
            design, self.centre = replace(design, dtype=torch.float32), self.centre.float().double()
        self.design, self.is_rough = design, rough
        self.is_limit = design.distinct_copies(copies) == math.inf
        self.rows_per_sample = 1 if self.is_limit else int(design.distinct_copies(copies))
        needed = self.rows_per_sample * bytes_of_one_copy(design.x, design.width, design.dtype, for_lbfgs=True)
        self._kept = list(self._make()) if needed <= kept_bytes else None

    @property
    def are_kept(self) -> bool:
        return self._kept is not None

    def __iter__(self) -> Iterator[Block]:
        check_wanted()
        return self._make() if self._kept is None else iter(self._kept)

    def _make(self) -> Iterator[Block]:
        """Compute the blocks from the design: moments for infinitely many copies, or else sparse or dense copies."""
        design, samples = self.design, torch.arange(len(self.design.x), device=self.design.x.device)
        if self.is_limit:
            for part, (means, variances, mixing) in design.independent_limit():
                rows = Matrix(means if means.is_sparse else means - self.centre)
                yield Block(samples[part], rows, Matrix(variances), None if mixing is None else Matrix(mixing))
        elif isinstance(design.x, Tensor) and design.is_sparse:
            copies_per_block = max(1, _SPARSE_ENTRIES // (len(design.x.values()) + 1))
            for first in range(0, self.rows_per_sample, copies_per_block):
                copies = range(first, min(first + copies_per_block, self.rows_per_sample))
                yield Block(samples.repeat(len(copies)), Matrix(design.sparse_copies(copies)))
        else:
            for _, part, features in design.chunks(0, self.rows_per_sample):
                yield Block(
                    samples[part].repeat(len(features)), Matrix((features - self.centre.to(features)).flatten(0, 1))
                )
