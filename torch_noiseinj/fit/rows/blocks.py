"""The rows for L-BFGS, which passes over them many times. They are kept if they are few, and else made anew."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj._util.threads import check_wanted
from torch_noiseinj.fit.memory import LBFGS_KEPT_BYTES
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.samples.sparse import Matrix

_CENTRE_SAMPLES = 256  # whose mean features serve as the centre, which need only be roughly right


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
    subtracted from dense rows, so that a large mean costs no precision. The rows are in float64.
    """

    def __init__(self, design: Design, copies: float, centres: bool, kept_bytes: int = LBFGS_KEPT_BYTES) -> None:
        self.design = design = design.in_float64()
        self.centre = torch.zeros(design.width, dtype=design.dtype, device=design.x.device)
        if centres and design.has_dense_rows:
            self.centre = design.subset(slice(_CENTRE_SAMPLES)).clean_features().mean(0)
        self.is_limit = design.distinct_copies(copies) == math.inf
        self.rows_per_sample = 1 if self.is_limit else int(design.distinct_copies(copies))
        needed = self.rows_per_sample * design.bytes_of_one_copy(for_lbfgs=True)
        self._kept = list(self._make()) if needed <= kept_bytes else None

    @property
    def are_kept(self) -> bool:
        return self._kept is not None

    def __iter__(self) -> Iterator[Block]:
        check_wanted()
        return self._make() if self._kept is None else iter(self._kept)

    def _centred(self, rows: Tensor) -> Matrix:
        return Matrix(rows - self.centre.to(rows) if self.design.has_dense_rows else rows)

    def _make(self) -> Iterator[Block]:
        """Compute the blocks from the design: the moments of infinitely many copies, or else the copies themselves."""
        if not self.is_limit:
            for samples, rows in self.design.matrices(self.rows_per_sample):
                yield Block(samples, self._centred(rows))
            return
        all_samples = torch.arange(len(self.design.x), device=self.design.x.device)
        for part, (means, variances, mixing) in self.design.independent_limit():
            mixing_matrix = None if mixing is None else Matrix(mixing)
            yield Block(all_samples[part], self._centred(means), Matrix(variances), mixing_matrix)
