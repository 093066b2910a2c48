"""The rows of an iterative fit, which passes over them many times: kept if they are few, and else made anew."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj._util.threads import check_wanted
from torch_noiseinj.fit.design import Design
from torch_noiseinj.fit.independent import independent_moments
from torch_noiseinj.samples.sparse import compressed

KEPT_BYTES = 2**28
_SPARSE_ENTRIES = 2**21  # in a block
_CACHED_ENTRIES = 2**19  # in a dense block, which then stays in the processor's cache between its two products


class Matrix:
    """Dense or sparse, and ready for products from both sides."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._compressed = (compressed(values), compressed(values.t())) if values.is_sparse else None

    def times(self, weights: Tensor) -> Tensor:
        """From (columns, ...) to (rows, ...)."""
        flat = weights.flatten(1)
        found = (flat.T @ self.values.T).T if self._compressed is None else self._compressed[0] @ flat
        return found.contiguous().view(-1, *weights.shape[1:])

    def back(self, slopes: Tensor) -> Tensor:
        """From (rows, ...) to (columns, ...)."""
        flat = slopes.flatten(1)
        found = (flat.T @ self.values).T if self._compressed is None else self._compressed[1] @ flat
        return found.reshape(-1, *slopes.shape[1:])


class Block(NamedTuple):
    """With ``variances``, a row stands for infinitely many copies: see ``independent``."""

    samples: Tensor  # of each row
    rows: Matrix
    variances: Matrix | None = None
    mixing: Tensor | None = None


class Blocks:
    def __init__(self, design: Design, copies: float, centres: bool, kept_bytes: int = KEPT_BYTES) -> None:
        """With ``centres``, dense rows are without ``centre``, so that a large mean costs no precision."""
        self.design = design = design.in_float64()
        self.centre = torch.zeros(design.width, dtype=design.dtype, device=design.x.device)
        if centres and not design.x.is_sparse:
            self.centre = design.clean(design.x[:256]).mean(0)
        self._copies = copies if design.random else 1
        self.rows_per_sample = 1 if self._copies == math.inf else int(self._copies)
        # A sparse entry has its value and its indices in three layouts.
        size = 56 * len(design.x.values()) if design.x.is_sparse else 8 * len(design.x) * design.width
        self._kept = list(self._made()) if self.rows_per_sample * size <= kept_bytes else None

    @property
    def are_kept(self) -> bool:
        return self._kept is not None

    def __iter__(self) -> Iterator[Block]:
        check_wanted()
        return self._made() if self._kept is None else iter(self._kept)

    def _made(self) -> Iterator[Block]:
        design, samples = self.design, torch.arange(len(self.design.x), device=self.design.x.device)
        if self._copies == math.inf:
            for part, means, variances, mixing in independent_moments(design):
                yield Block(
                    samples[part], Matrix(means if means.is_sparse else means - self.centre), Matrix(variances), mixing
                )
        elif design.x.is_sparse:
            group = max(1, _SPARSE_ENTRIES // (len(design.x.values()) + 1))
            for first in range(0, self.rows_per_sample, group):
                copies = range(first, min(first + group, self.rows_per_sample))
                yield Block(samples.repeat(len(copies)), Matrix(design.sparse_copies(copies)))
        else:
            for _, part, features in design.chunks(0, self.rows_per_sample):
                index, rows = samples[part].repeat(len(features)), (features - self.centre).flatten(0, 1)
                size = max(256, _CACHED_ENTRIES // design.width) if rows.device.type == "cpu" else len(rows)
                yield from map(Block, index.split(size), map(Matrix, rows.split(size)))
