"""The rows that a fit sees: the features of every copy of every sample, made a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.base import acts_entrywise
from torch_noiseinj.features import FeatureMap, RandomLayer, as_layer, is_layer
from torch_noiseinj.fit.draws import BLOCK, perturbed_copies
from torch_noiseinj.fit.marginal import mean_features

CHUNK_ROWS = 6144  # smaller chunks lose time in handing the cores from torch to BLAS and back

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

    def centre(self, values: Tensor) -> Tensor:
        """What the intercept takes out of ``values``: their weighted mean over the samples, or else nothing."""
        if not self.intercept:
            return values.new_zeros(values.shape[1:])
        return torch.tensordot(self.masses, values, dims=1) / self.masses.sum()

    def centred(self) -> tuple["Targets", Tensor]:
        """The targets without their centre, so that a large mean costs no precision, and that centre."""
        centre = self.centre(self.y)
        return self._replace(y=self.y - centre), centre


@dataclass(frozen=True)
class Design:
    """Copies of ``x`` through a feature map. ``x`` is float64; the rows have ``dtype``."""

    x: Tensor
    features: FeatureMap
    augmentation: Augmentation | None = None
    seed: int = 0
    dtype: torch.dtype = torch.float64

    @property
    def width(self) -> int:
        return self.features.width

    @property
    def random(self) -> bool:
        """Whether the copies of a sample differ."""
        return self.augmentation is not None

    @property
    def nested(self) -> bool:
        """Whether a narrower design has the leading columns of these rows."""
        augmentation = self.augmentation
        return augmentation is None or augmentation.stage == "input" or acts_entrywise(augmentation)

    @property
    def ternary(self) -> bool:
        """Whether the rows hold only -1, 0 and 1."""
        if self.augmentation is not None and self.augmentation.stage == "features":
            return False
        return is_layer(self.features) and self._layer.activation.ternary

    @property
    def _layer(self) -> RandomLayer:
        return as_layer(self.features, f"{type(self.augmentation).__name__}, which acts on pre-activations,")

    @property
    def _stage(self) -> str:
        return "features" if self.augmentation is None else self.augmentation.stage

    def narrowed(self, width: int) -> Self:
        return self if width == self.width else replace(self, features=self.features.narrowed(width))

    def in_float64(self) -> Self:
        return replace(self, dtype=torch.float64)

    def clean(self, x: Tensor) -> Tensor:
        """The features of any inputs, which may have leading axes."""
        return self.features(x.to(self.dtype).reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)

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
        return mean_features(self.x, self.features, self.augmentation, masses, covariance, tolerance)

    def copier(self, samples: slice) -> Copier:
        """A function from copies to the features of ``samples``, which must be whole blocks."""
        shared, augmentation = self.before_augmentation(self.x[samples]), self.augmentation
        if augmentation is None:
            return lambda copies: shared.expand(copies.stop - copies.start, -1, -1)
        return lambda copies: self.after_augmentation(
            perturbed_copies(augmentation, shared, self.seed, copies, samples)
        )

    def before_augmentation(self, x: Tensor) -> Tensor:
        """The stage that the augmentation perturbs, which all copies of a sample share."""
        if self._stage == "features":
            return self.clean(x)
        x = x.to(self.dtype)
        return self._layer.preactivations(x) if self._stage == "preactivation" else x

    def after_augmentation(self, values: Tensor) -> Tensor:
        if self._stage == "preactivation":
            return self._layer.activation.overwriting(values)
        return self.clean(values) if self._stage == "input" else values
