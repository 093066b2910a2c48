"""The random batches on which SGD trains, and the stored rows on which its progress is judged."""

import math

import torch
from torch import Tensor

from torch_noiseinj._util.memory import check_memory
from torch_noiseinj._util.streams import Stream, torch_stream
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.samples.sparse import take

SCORING_ROWS = 2**14  # training on fresh copies is judged on at least this many stored ones


class Minibatches:
    """Batches of rows, drawn with replacement and in proportion to the sample weights.

    With finitely many ``copies`` they come from the stored copies, which are those of the closed form. With infinitely
    many, each batch is perturbed afresh. If ``centres`` is true, the mean ``centre`` is subtracted from dense rows.
    """

    def __init__(self, design: Design, copies: float, sample_weights: Tensor | None, centres: bool) -> None:
        self.design = design
        self.generator = torch_stream(design.x.device, design.seed, Stream.BATCHES)
        self.are_fresh = design.distinct_copies(copies) == math.inf
        self._make_copies = design.fresh_copier(self.generator) if self.are_fresh else None
        if self.are_fresh:
            self.stored_copies = math.ceil(SCORING_ROWS / len(design.x))
        else:
            self.stored_copies = int(design.distinct_copies(copies))

        self.stored = self._stored_rows()
        self.stored_weights = None  # of each stored row, with the mean 1
        if sample_weights is not None:
            self.stored_weights = (sample_weights / sample_weights.mean()).repeat(self.stored_copies)
        self.centre = torch.zeros(design.width, dtype=design.dtype, device=design.x.device)
        if centres and design.has_dense_rows:
            self.centre = self.weighted(self.stored).mean(0)
            self.stored -= self.centre

        # Batches are drawn from these rows: the samples that are still to be perturbed, or the stored copies.
        self._source = design.before_augmentation() if self.are_fresh else self.stored
        self._cumulative_weights = None
        if self.stored_weights is not None:
            self._cumulative_weights = self.stored_weights[: len(self._source)].cumsum(0)

    def _stored_rows(self) -> Tensor:
        """Make the stored copies, as (copies × samples, width), or raise ``MemoryError`` if they cannot fit."""
        design = self.design
        held_copies = self.stored_copies + 1 if self.are_fresh else self.stored_copies  # fresh ones need the samples
        needed = held_copies * design.bytes_of_one_copy()
        advice = "SGD keeps its fixed copies in memory; lower copies or num_features, or use copies=inf"
        check_memory(needed, design.x.device, advice)
        return design.stacked(self.stored_copies)

    def weighted(self, values: Tensor) -> Tensor:
        """Multiply ``values``, as (stored rows, columns), by the rows' weights. Their mean is then a weighted mean."""
        return values if self.stored_weights is None else values * self.stored_weights.to(values.dtype)[:, None]

    def _random_positions(self, count: int) -> Tensor:
        """Draw ``count`` positions among the rows that batches come from, in proportion to the rows' weights."""
        device, cumulative = self.design.x.device, self._cumulative_weights
        if cumulative is None:
            return torch.randint(len(self._source), (count,), device=device, generator=self.generator)
        uniform = torch.rand(count, dtype=cumulative.dtype, device=device, generator=self.generator)
        return torch.searchsorted(cumulative, (1 - uniform) * cumulative[-1])

    def draw(self, size: int) -> tuple[Tensor, Tensor]:
        """Draw a batch of ``size`` rows. Return their features, and the sample that each row is a copy of."""
        positions = self._random_positions(size)
        rows = take(self._source, positions)
        if self._make_copies is not None:
            rows = self._make_copies(rows)
            rows = rows - self.centre if self.design.has_dense_rows else rows
        return rows, positions % len(self.design.x)
