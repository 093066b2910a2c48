"""The rows that a fit sees: the features of every copy of every sample, made a chunk at a time.

The randomness of a copy depends only on the seed, the copy's number and the sample's position. So fewer
copies or a narrower F give a part of the same rows, and the rows can be made again instead of kept.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_noiseinj.activations import Activation
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.fit.kernels import product
from torch_noiseinj.fit.marginal import mean_features
from torch_noiseinj.streams import Stream, torch_stream

# BLOCK and TILE decide which random numbers a seed gives, so stored runs depend on them.
BLOCK = 256  # samples that share a generator
TILE = 128  # features drawn in one call
CHUNK_ROWS = 6144  # smaller chunks lose time in handing the cores from torch to BLAS and back

Draw = Callable[[tuple[int, ...], torch.device, torch.Generator], Tensor]
Copier = Callable[[slice], Tensor]


class Chunk(NamedTuple):
    copies: slice
    samples: slice
    features: Tensor  # (copies, samples, width)


class Targets(NamedTuple):
    """y as (samples, outputs), optional weights of the samples, and whether to fit an intercept."""

    y: Tensor
    weights: Tensor | None = None
    intercept: bool = False

    def select(self, index: Tensor | slice) -> "Targets":
        return Targets(self.y[index], None if self.weights is None else self.weights[index], self.intercept)

    @property
    def masses(self) -> Tensor:
        return self.y.new_ones(len(self.y)) if self.weights is None else self.weights

    def average(self, values: Tensor) -> Tensor:
        """The weighted mean over the samples, which are the first axis."""
        return torch.tensordot(self.masses, values, dims=1) / self.masses.sum()


@dataclass(frozen=True)
class Design:
    """Copies of ``x`` through σ(·F). ``x`` and ``matrix`` are float64; the features have ``dtype``."""

    x: Tensor
    matrix: Tensor
    activation: Activation
    augmentation: Augmentation | None = None
    seed: int = 0
    dtype: torch.dtype = torch.float64

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    @property
    def random(self) -> bool:
        """Whether the copies of a sample differ."""
        return self.augmentation is not None

    @property
    def ternary(self) -> bool:
        rescaled = self.augmentation is not None and self.augmentation.stage == "features"
        return self.activation.ternary and not rescaled

    def narrowed(self, width: int) -> Self:
        return replace(self, matrix=self.matrix[:, :width].contiguous())

    def in_float64(self) -> Self:
        return replace(self, dtype=torch.float64)

    def clean(self, x: Tensor) -> Tensor:
        """σ(xF) of any inputs."""
        return self.activation.overwriting(product(x.to(self.dtype), self.matrix.to(self.dtype)))

    def chunks(self, first: int, last: int) -> Iterator[Chunk]:
        """Copies ``first`` to ``last`` - 1 of every sample, in chunks whose size does not grow with either."""
        count = len(self.x)
        group = min(last - first, CHUNK_ROWS // min(count, BLOCK))
        span = BLOCK * max(1, CHUNK_ROWS // (BLOCK * group))
        for start in range(0, count, span):
            samples = slice(start, min(start + span, count))
            make = self.copier(samples)
            for copy in range(first, last, group):
                copies = slice(copy, min(copy + group, last))
                yield Chunk(copies, samples, make(copies))

    def materialised(self, copies: int) -> Tensor:
        """All rows at once, as (copies, samples, width)."""
        rows = self.x.new_empty(copies, len(self.x), self.width, dtype=self.dtype)
        for chunk in self.chunks(0, copies):
            rows[chunk.copies, chunk.samples] = chunk.features
        return rows

    def limit(self, masses: Tensor, covariance: Tensor, tolerance: float) -> Iterator[tuple[slice, Tensor]]:
        """Infinitely many copies, in float64: see ``marginal.mean_features``."""
        return mean_features(self.x, self.matrix, self.activation, self.augmentation, masses, covariance, tolerance)

    def copier(self, samples: slice) -> Copier:
        """A function from copies to the features of ``samples``, which must be whole blocks."""
        x, augmentation = self.x[samples], self.augmentation
        if augmentation is None:
            return lambda copies: self.clean(x).expand(copies.stop - copies.start, -1, -1)
        shared, key = self.before_augmentation(x), (Stream.COPIES,)
        tiled = augmentation.stage != "input"
        return lambda copies: self.after_augmentation(
            augmentation.perturb(shared, self.randomness(augmentation.draw, key, copies, samples, tiled))
        )

    def before_augmentation(self, x: Tensor) -> Tensor:
        """The stage that the augmentation perturbs, which all copies of a sample share."""
        stage = "features" if self.augmentation is None else self.augmentation.stage
        if stage == "features":
            return self.clean(x)
        x = x.to(self.dtype)
        return x if stage == "input" else product(x, self.matrix.to(self.dtype))

    def after_augmentation(self, values: Tensor) -> Tensor:
        stage = "features" if self.augmentation is None else self.augmentation.stage
        if stage == "features":
            return values
        return self.clean(values) if stage == "input" else self.activation.overwriting(values)

    def randomness(self, draw: Draw, key: tuple[int, ...], copies: slice, samples: slice, tiled: bool) -> Tensor:
        """Draws of shape (copies, samples, features) if ``tiled``, else (copies, samples, inputs)."""
        device = self.x.device
        columns = self.width if tiled else self.x.shape[1]
        blocks = []
        for copy in range(copies.start, copies.stop):
            for start in range(samples.start, samples.stop, BLOCK):
                generator = torch_stream(device, self.seed, *key, copy, start // BLOCK)
                rows = min(BLOCK, samples.stop - start)
                if tiled:
                    tiles = [draw((rows, TILE), device, generator) for _ in range(0, columns, TILE)]
                    blocks.append(torch.cat(tiles, 1)[:, :columns])
                else:
                    blocks.append(draw((rows, columns), device, generator))
        return torch.cat(blocks).view(copies.stop - copies.start, -1, columns)
