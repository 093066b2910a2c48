"""The sums over rows that define a ridge problem, in memory that need not grow with the rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_noiseinj._util.products import add_gram
from torch_noiseinj._util.threads import in_parallel
from torch_noiseinj.augment.base import acts_entrywise
from torch_noiseinj.fit.design import Chunk, Design, Targets
from torch_noiseinj.fit.marginal import DEFAULT_TOLERANCE
from torch_noiseinj.fit.shares import shares_of

EPSILON = torch.finfo(torch.float64).eps
_ROUGH_FROM = 3e8  # multiplications; below this, float32 saves nothing that matters
_ROUGH_BOUND = 0.1  # on the rounding of rough sums over the ridge. It is a worst case, which real errors stay far below
_FLOAT32_NORM = 1e15  # rows up to it cannot overflow in their products
NOT_FINITE = "the features contain NaN or overflow; check the activation and the scale of x"


class TooRoughError(Exception):
    """A ridge is too small for sums that were made in float32."""


def can_be_rough(design: Design, copies: float) -> bool:
    """Whether float32 gives the same copies up to rounding, and sooner."""
    if design.augmentation is None or design.ternary or design.features.is_costly or not 2 < copies < math.inf:
        return False
    return acts_entrywise(design.augmentation) and len(design.x) * copies * design.width**2 >= _ROUGH_FROM


@dataclass
class Sums:
    """Weighted sums in float64, for features X and targets T = [y, 1]."""

    gram: Tensor  # XᵀX; only the lower triangle is defined
    cross: Tensor  # XᵀT
    targets: Tensor  # TᵀT
    intercept: bool
    roundoff: float = EPSILON  # of the products that went into the Gram matrix
    roughness: float = 0.0  # about how far float32 has moved rough sums, in the spectral norm
    kept: list[Tensor] | None = None  # the weighted rows, if ``gram`` is only a guide: see ``kept_rows``

    @classmethod
    def empty(cls, width: int, targets: Targets, keeps_rows: bool = False) -> "Sums":
        zeros, columns = targets.y.new_zeros, targets.y.shape[1] + 1
        sums = zeros(width, width), zeros(width, columns), zeros(columns, columns)
        return cls(*sums, targets.intercept, kept=[] if keeps_rows else None)

    @classmethod
    def of(
        cls,
        design: Design,
        targets: Targets,
        copies: float,
        tolerance: float = DEFAULT_TOLERANCE,
        means: Tensor | None = None,
    ) -> "Sums":
        """The sums over all copies; for infinitely many, their expectation over one.

        Each sample's mean features are added to ``means``.
        """
        sums = cls.empty(design.width, targets)
        if copies < math.inf or not design.random:
            sums.add_copies(design, targets, 0, int(copies) if design.random else 1, means)
        else:
            for samples, mean in design.limit(targets.masses, sums.gram, tolerance):
                if means is not None:
                    means[samples] += mean
                sums.add(mean[None], targets.select(samples))
        return sums

    @classmethod
    def rough(cls, design: Design, targets: Targets, copies: float, means: Tensor | None = None) -> "Sums":
        """Like ``of``, with the copies in float32. That is good enough to rank candidates, if ``check_ridges`` passes.

        Only the scatter of the copies around their mean is multiplied in float32. It is the bulk of the work, but a
        small and well-conditioned part of the Gram matrix.
        """

        def add(sums: Sums, chunks: Iterator[Chunk]) -> None:
            scatter = torch.zeros_like(sums.gram)
            for _, samples, features in chunks:
                own, mean = targets.select(samples), features.mean(0)
                if means is not None:
                    means[samples] += mean.double() * (len(features) / copies)
                sums.add(mean.double()[None], own._replace(weights=own.masses * len(features)))
                features -= mean
                if own.weights is not None:
                    features *= own.weights.sqrt().float()[:, None]
                add_gram(scatter, features.flatten(0, 1))
            sums.gram += scatter
            sums.roughness = torch.finfo(torch.float32).eps * float(torch.linalg.matrix_norm(scatter.tril_()))

        total = cls.empty(design.width, targets)
        total._add_in_shares(add, replace(design, dtype=torch.float32), targets, 0, int(copies))
        return total

    def check_ridges(self, ridges: Sequence[float]) -> None:
        if self.roughness and not self.roughness < _ROUGH_BOUND * min(ridges) * float(self.targets[-1, -1]):
            raise TooRoughError

    def add(self, features: Tensor, targets: Targets, ternary: bool = False) -> None:
        """Add ``features`` of shape (copies, samples, width), whose samples have ``targets``."""
        t = torch.cat([targets.y, targets.y.new_ones(len(targets.y), 1)], 1)
        weighted = t * targets.masses[:, None]
        self.cross += features.sum(0).double().T @ weighted
        self.targets += len(features) * t.T @ weighted
        if targets.weights is not None:
            features, ternary = features * targets.weights.sqrt().to(features.dtype)[:, None], False
        rows = features.flatten(0, 1)
        if self.kept is not None:
            self.kept.append(rows)
            if torch.linalg.vector_norm(single := rows.float()) < _FLOAT32_NORM:
                rows = single
        if not ternary:
            self.roundoff = max(self.roundoff, torch.finfo(rows.dtype).eps)
        add_gram(self.gram, rows, ternary)

    def redo_in_float64(self) -> None:
        """Make the Gram matrix again from the kept rows, and keep no more."""
        self.gram.zero_()
        for rows in self.kept or ():
            add_gram(self.gram, rows)
        self.kept, self.roundoff = None, EPSILON

    def add_copies(self, design: Design, targets: Targets, first: int, last: int, means: Tensor | None = None) -> None:
        def add(sums: Sums, chunks: Iterator[Chunk]) -> None:
            for _, samples, features in chunks:
                if means is not None:
                    means[samples] += features.sum(0) / (last - first)
                sums.add(features, targets.select(samples), design.ternary)

        self._add_in_shares(add, design, targets, first, last)

    def _add_in_shares(
        self, add: Callable[["Sums", Iterator[Chunk]], None], design: Design, targets: Targets, first: int, last: int
    ) -> None:
        shares = shares_of(design, last - first)
        if len(shares) == 1:
            add(self, design.chunks(first, last))
            return

        @torch.inference_mode()  # a new thread has none of the caller's modes; this one may write to any tensor
        def summed(share: slice) -> Sums:
            sums = self if share.start == 0 else self.empty(design.width, targets, self.kept is not None)
            add(sums, design.chunks(first, last, share))
            return sums

        for sums in in_parallel(summed, shares, uses_torch=True)[1:]:
            self.merge(sums)

    def merge(self, other: "Sums") -> None:
        self.gram += other.gram
        self.cross += other.cross
        self.targets += other.targets
        self.roundoff = max(self.roundoff, other.roundoff)
        self.roughness += other.roughness
        if self.kept is not None:
            self.kept += other.kept or ()

    def normal_equations(self, width: int) -> "NormalEquations":
        """A fresh copy of the leading ``width`` equations, as means, and centred if there is an intercept."""
        mass = self.targets[-1, -1]
        gram = (self.gram[:width, :width] / mass).tril_()
        cross, targets = self.cross[:width] / mass, self.targets / mass
        size = float(torch.linalg.matrix_norm(gram))
        if not size < math.inf:
            raise ValueError(NOT_FINITE)
        if self.intercept:
            x_mean, y_mean = cross[:, -1], targets[-1, :-1]
            gram.addr_(x_mean, x_mean, alpha=-1)
        else:
            x_mean, y_mean = cross.new_zeros(width), cross.new_zeros(len(targets) - 1)
        rhs = cross[:, :-1] - torch.outer(x_mean, y_mean)
        energy = float(targets[:-1, :-1].trace() - y_mean @ y_mean)
        return NormalEquations(gram, rhs, energy, x_mean, y_mean, self.roundoff * size)


@dataclass
class NormalEquations:
    """The mean squared residual of w is energy - 2·rhsᵀw + wᵀ·gram·w."""

    gram: Tensor
    rhs: Tensor
    energy: float
    x_mean: Tensor
    y_mean: Tensor
    noise: float  # about how far rounding has moved the Gram matrix, in the spectral norm
