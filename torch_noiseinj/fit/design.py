"""The rows that a fit sees: the features of every copy of every sample, made a chunk at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torch_noiseinj._util.streams import Stream, torch_stream
from torch_noiseinj._util.threads import check_wanted
from torch_noiseinj.activations import ACTIVATIONS
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.base import SEVERAL, acts_entrywise, check_keeps_zeros, staged
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.features import FeatureMap, Fixed, Identity, RandomLayer, is_layer, with_preactivations
from torch_noiseinj.fit.draws import BLOCK, fresh_copies, perturbed_copies
from torch_noiseinj.fit.marginal import mean_features
from torch_noiseinj.samples.batches import Form
from torch_noiseinj.samples.sparse import with_values

CHUNK_ROWS = 6144  # smaller chunks lose time in handing the cores from torch to BLAS and back
_CHUNK_INPUTS = 2**24  # numbers; large samples come in fewer rows
# A single thread hands nothing over, and loses less time to fresh memory with wide features in fewer rows.
_THREAD_FEATURES, _LEAST_ROWS = 5_000_000, 2560
_GPU_CHUNKS = 4  # times as large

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

    def checked(self) -> "Targets":
        if not self.y.square().sum().isfinite():
            raise NumericalError(
                f"the squared error overflows with targets up to {self.y.abs().max():.3g}; rescale them"
            )
        return self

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


def chunk_rows(inputs: int, device: torch.device) -> int:
    return min(CHUNK_ROWS, max(BLOCK, _CHUNK_INPUTS // inputs)) * (1 if device.type == "cpu" else _GPU_CHUNKS)


class _ThroughStages(Augmentation):
    """An augmentation that acts at several stages, with the features between them."""

    stage = "whole"
    level_name = "level"

    def __init__(self, design: "Design") -> None:
        super().__init__(1.0)
        self.design, self.augmentation = design, design.augmentation

    def forward(self, values: Any, generator: torch.Generator | None = None) -> Tensor:
        design, at = self.design, staged(self.augmentation, len(values))
        x = at("input", values)
        x = (x if design.form is None else design.form.rows(x, design.x)).to(design.dtype)
        if self.augmentation is not None and "preactivation" in self.augmentation.stages:
            layer = design.layer
            return at("features", layer.activation(at("preactivation", layer.preactivations(x))))
        return at("features", design.clean(x))


@dataclass(frozen=True)
class Design:
    """Copies of ``x`` through a feature map. ``x`` has a flat row for each sample; the copies have ``dtype``."""

    x: Tensor
    features: FeatureMap
    augmentation: Augmentation | None = None
    seed: int = 0
    dtype: torch.dtype = torch.float64
    form: Form | None = None  # in which an augmentation sees the inputs; None: as they are, in ``dtype``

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
    def is_stateless(self) -> bool:
        """Whether rows may be made in threads, and kept.

        A user's function or module may draw from the global generators, or write each result over the last.
        """
        is_built_in = is_layer(self.features) and self.layer.activation in ACTIVATIONS.values()
        is_entrywise = self.augmentation is None or acts_entrywise(self.augmentation)
        return is_entrywise and (is_built_in or type(self.features) is Identity)

    @property
    def ternary(self) -> bool:
        """Whether the rows hold only -1, 0 and 1."""
        if self.augmentation is not None and self.augmentation.stage in ("features", SEVERAL):
            return False
        return is_layer(self.features) and self.layer.activation.ternary

    @property
    def layer(self) -> RandomLayer | Fixed:
        return with_preactivations(self.features, f"{type(self.augmentation).__name__}, which acts on pre-activations,")

    @property
    def acting(self) -> Augmentation | None:
        """What leads from ``before_augmentation`` to ``after_augmentation``."""
        return _ThroughStages(self) if self._stage == SEVERAL else self.augmentation

    @property
    def _stage(self) -> str:
        return "features" if self.augmentation is None else self.augmentation.stage

    def narrowed(self, width: int) -> Self:
        return self if width == self.width else replace(self, features=self.features.narrowed(width))

    def in_float64(self) -> Self:
        return replace(self, dtype=torch.float64)

    def clean(self, x: Tensor) -> Tensor:
        """The features of any inputs, which may have leading axes. Sparse ones are their own."""
        if x.is_sparse:
            return x.to(self.dtype)
        parts = x.reshape(-1, x.shape[-1]).split(chunk_rows(x.shape[-1], x.device))
        features = [self.features(part.to(self.dtype)) for part in parts]
        return (features[0] if len(parts) == 1 else torch.cat(features)).reshape(*x.shape[:-1], -1)

    def perturbed(self, x: Tensor, augmentation: Augmentation | None, seed: int) -> Tensor:
        """Any inputs, each perturbed once."""
        if augmentation is None:
            return x
        return perturbed_copies(augmentation, x, seed, slice(0, 1), slice(0, len(x)), self.form)[0]

    def chunks(self, first: int, last: int, share: slice = slice(None)) -> Iterator[Chunk]:
        """Copies ``first`` to ``last`` - 1 of the samples, in chunks whose size does not grow with either.

        A ``share`` of the samples must be whole blocks.
        """
        (begin, end, _), rows = share.indices(len(self.x)), chunk_rows(self.x.shape[1], self.x.device)
        if self.x.device.type == "cpu" and torch.get_num_threads() == 1:
            rows = min(rows, max(_LEAST_ROWS, _THREAD_FEATURES // self.width))
        group = min(last - first, rows // min(len(self.x), BLOCK))
        span = BLOCK * max(1, rows // (BLOCK * group))
        for start in range(begin, end, span):
            samples = slice(start, min(start + span, end))
            make = self.copier(samples)
            for copy in range(first, last, group):
                check_wanted()
                copies = slice(copy, min(copy + group, last))
                yield Chunk(copies, samples, make(copies))

    def materialised(self, copies: int) -> Tensor:
        """All rows at once, as (copies, samples, width)."""
        rows = self.x.new_empty(copies, len(self.x), self.width, dtype=self.dtype)
        for chunk in self.chunks(0, copies):
            rows[chunk.copies, chunk.samples] = chunk.features
        return rows

    def sparse_copies(self, copies: Iterable[int]) -> Tensor:
        """Of sparse inputs, as (copies × samples, width). Only their entries are drawn for, not their zeros."""
        check_keeps_zeros(self.augmentation)
        found = []
        for copy in copies:
            values = self.x.values()
            if self.augmentation is not None:
                generator = torch_stream(values.device, self.seed, Stream.COPIES, copy)
                values = fresh_copies(self.augmentation, generator, None)(values)
            found.append(with_values(self.x, values))
        return torch.cat(found).coalesce()

    def limit(self, masses: Tensor, covariance: Tensor, tolerance: float) -> Iterator[tuple[slice, Tensor]]:
        """Infinitely many copies, in float64: see ``marginal.mean_features``."""
        shape = self.x.shape[1:] if self.form is None else self.form.shape
        return mean_features(self.x, shape, self.features, self.augmentation, masses, covariance, tolerance)

    def copier(self, samples: slice) -> Copier:
        """A function from copies to the features of ``samples``, which must be whole blocks."""
        shared, augmentation = self.before_augmentation(self.x[samples]), self.acting
        if augmentation is None:
            return lambda copies: shared.expand(copies.stop - copies.start, -1, -1)
        return lambda copies: self.after_augmentation(
            perturbed_copies(augmentation, shared, self.seed, copies, samples, self.form)
        )

    def before_augmentation(self, x: Tensor) -> Tensor:
        """The stage that the augmentation perturbs, which all copies of a sample share."""
        if self._stage == "features":
            return self.clean(x)
        x = x.to(self.dtype)
        return self.layer.preactivations(x) if self._stage == "preactivation" else x

    def after_augmentation(self, values: Tensor) -> Tensor:
        if self._stage == "preactivation":
            return self.layer.activation.overwriting(values)
        return self.clean(values) if self._stage == "input" else values
