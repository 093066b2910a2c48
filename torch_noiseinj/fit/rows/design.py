"""The one source of the rows that a fit sees. A row holds the features of one copy of one sample.

A ``Design`` gives its rows in chunks, for a subset of the samples, or for infinitely many copies as moments. ``Blocks``
and ``Minibatches`` build on it, for the solvers that pass over the rows many times or draw them at random.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.streams import Stream, torch_stream
from torch_noiseinj._util.threads import check_wanted, in_parallel
from torch_noiseinj.activations import ACTIVATIONS
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.base import SEVERAL, acts_entrywise, check_keeps_zeros, staged
from torch_noiseinj.features import FeatureMap, Fixed, Identity, RandomLayer, is_layer, with_preactivations
from torch_noiseinj.fit.memory import FitSize
from torch_noiseinj.fit.rows.draws import fresh_copies, perturbed_copies
from torch_noiseinj.fit.rows.moments import CopyMoments, independent_moments, mean_features
from torch_noiseinj.fit.rows.thread_slices import thread_slices
from torch_noiseinj.fit.sizes import BLOCK, chunk_rows, input_block
from torch_noiseinj.samples.batches import Form
from torch_noiseinj.samples.sparse import take, with_values
from torch_noiseinj.samples.streamed import Rows, StreamedRows

# On a single thread, wide features come in smaller chunks, which lose less time in getting fresh memory. Such a chunk
# has about this many entries, but at least this many rows.
_ONE_THREAD_ENTRIES, _ONE_THREAD_LEAST_ROWS = 5_000_000, 2560

Copier = Callable[[slice], Tensor]  # from a slice of the copies to their features, as (copies, samples, width)
Summary = TypeVar("Summary")


class Chunk(NamedTuple):
    """The features of some copies of some samples."""

    copies: slice
    samples: slice
    features: Tensor  # (copies, samples, width)


class _ThroughStages(Augmentation):
    """Wraps a design's augmentation that acts at several stages, as one step from the inputs to perturbed features."""

    stage = "whole"
    level_name = "level"

    def __init__(self, design: "Design") -> None:
        super().__init__(1.0)
        self.design, self.augmentation = design, design.augmentation

    def forward(self, values: Any, generator: torch.Generator | None = None) -> Tensor:
        """Compute the features of the inputs ``values``, and apply the augmentation at each of its stages."""
        design, perturb_at = self.design, staged(self.augmentation, len(values))
        x = perturb_at("input", values)
        x = x if design.form is None else design.form.rows(x, design.x.new_zeros(0, dtype=design.dtype))
        x = x.to(design.dtype)
        if self.augmentation is not None and "preactivation" in self.augmentation.stages:
            preactivations = perturb_at("preactivation", design.layer.preactivations(x))
            return perturb_at("features", design.layer.activation(preactivations))
        return perturb_at("features", design.clean(x))


@dataclass(frozen=True)
class Design:
    """Makes the rows of a fit: the features of perturbed copies of the samples ``x``, in ``dtype``.

    ``x`` has a flat row for each sample. The same ``seed`` always gives the same copies.
    """

    x: Rows
    features: FeatureMap
    augmentation: Augmentation | None = None
    seed: int = 0
    dtype: torch.dtype = torch.float64
    form: Form | None = None  # the shape and dtype in which an augmentation sees a sample; None: flat, in ``dtype``

    @property
    def width(self) -> int:
        """The number of features."""
        return self.features.width

    @property
    def random(self) -> bool:
        """Whether the copies of a sample differ."""
        return self.augmentation is not None

    @property
    def is_sparse(self) -> bool:
        """Whether the rows are sparse. Then they are the inputs themselves, and only ``sparse_copies`` makes them."""
        return self.x.is_sparse

    @property
    def nests(self) -> bool:
        """Whether the rows of a narrower design are the leading columns of these rows."""
        augmentation = self.augmentation
        return augmentation is None or augmentation.stage == "input" or acts_entrywise(augmentation)

    @property
    def is_stateless(self) -> bool:
        """Whether only this package's code makes the rows, so that they may be made in threads, and kept.

        A user's function or module may draw from the global generators, or write each result over the last.
        """
        is_built_in = is_layer(self.features) and self.layer.activation in ACTIVATIONS.values()
        is_entrywise = self.augmentation is None or acts_entrywise(self.augmentation)
        is_in_memory = isinstance(self.x, Tensor)  # streamed rows share what they remember
        return is_in_memory and is_entrywise and (is_built_in or type(self.features) is Identity)

    @property
    def ternary(self) -> bool:
        """Whether the rows hold only -1, 0 and 1."""
        if self.augmentation is not None and self.augmentation.stage in ("features", SEVERAL):
            return False
        return is_layer(self.features) and self.layer.activation.ternary

    @property
    def layer(self) -> RandomLayer | Fixed:
        """The feature map as pre-activations and an activation. A map without those raises ``ValueError``."""
        return with_preactivations(self.features, f"{type(self.augmentation).__name__}, which acts on pre-activations,")

    @property
    def applied_augmentation(self) -> Augmentation | None:
        """The augmentation to apply to the result of ``before_augmentation``, before ``after_augmentation``."""
        return _ThroughStages(self) if self._stage == SEVERAL else self.augmentation

    @property
    def _stage(self) -> str:
        return "features" if self.augmentation is None else self.augmentation.stage

    @property
    def _perturbs_block_by_block(self) -> bool:
        """Whether the inputs are perturbed, and are so large that only one block of them is held at a time."""
        are_large = isinstance(self.x, StreamedRows) or input_block(self.x.shape[1]) < BLOCK
        return are_large and self._stage in ("input", SEVERAL)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one sample before it was flattened."""
        return self.x.shape[1:] if self.form is None else self.form.shape

    def distinct_copies(self, copies: float) -> float:
        """Return how many of that many ``copies`` differ: all of them, or only 1 if there is no augmentation."""
        return copies if self.random else 1

    def size(self, copies: float) -> FitSize:
        """Return the dimensions of a fit on that many ``copies``, from which its memory is estimated."""
        return FitSize(
            len(self.x),
            self.x.shape[1],
            self.width,
            copies,
            self.x.device,
            not isinstance(self.features, Fixed),
            isinstance(self.x, StreamedRows),
        )

    def narrowed(self, width: int) -> Self:
        """Return the design with only the first ``width`` features."""
        return self if width == self.width else replace(self, features=self.features.narrowed(width))

    def subset(self, samples: Tensor, seed: int) -> Self:
        """Return the design of these ``samples`` only, whose copies are drawn anew from ``seed``."""
        return replace(self, x=take(self.x, samples), seed=seed)

    def in_float64(self) -> Self:
        return replace(self, dtype=torch.float64)

    def of_each_row(self, x: Rows, compute: Callable[[Tensor], Tensor], name: str | None = None) -> Tensor:
        """Return ``compute`` of the dense rows ``x``, which it gets a bounded number at a time.

        Streamed rows remember the results for this feature map under ``name``, if there is one.
        """
        block_rows = input_block(x.shape[1])
        step = chunk_rows(x.shape[1], x.device) if isinstance(x, Tensor) and block_rows == BLOCK else block_rows

        def of_part(part: Rows) -> Tensor:
            if isinstance(part, Tensor) or name is None:
                return compute(part.to_dense().to(self.dtype))
            return part.remembered(lambda: of_part(part.to_dense()), (self.features,), name, self.dtype)

        results = [of_part(take(x, slice(start, start + step))) for start in range(0, max(len(x), 1), step)]
        return results[0] if len(results) == 1 and isinstance(x, Tensor) else torch.cat(results)

    def clean(self, x: Rows) -> Tensor:
        """Return the features of the inputs ``x`` without any augmentation. ``x`` may have leading axes.

        Sparse inputs are their own features.
        """
        if isinstance(x, StreamedRows):
            return self.of_each_row(x, self.features, "features")
        if x.is_sparse:
            return x.to(self.dtype)
        return self.of_each_row(x.reshape(-1, x.shape[-1]), self.features).reshape(*x.shape[:-1], -1)

    def perturbed(self, x: Rows, augmentation: Augmentation | None, seed: int) -> Rows:
        """Return the inputs ``x``, each perturbed once by ``augmentation``, as when test samples are corrupted."""
        if augmentation is None:
            return x

        def perturb(rows: Tensor, samples: slice) -> Tensor:
            return perturbed_copies(augmentation, rows, seed, slice(0, 1), samples, self.form)[0]

        if isinstance(x, StreamedRows):
            return x.mapped_in_blocks(perturb, input_block(x.shape[1]))
        return perturb(x, slice(0, len(x)))

    def chunks(self, first: int, last: int, samples: slice = slice(None)) -> Iterator[Chunk]:
        """Yield the rows of copies ``first`` to ``last`` - 1, in chunks of a bounded size.

        ``samples`` restricts them to a slice of the samples, which must consist of whole blocks.
        """
        rows = chunk_rows(self.width if self._perturbs_block_by_block else self.x.shape[1], self.x.device)
        if self.x.device.type == "cpu" and torch.get_num_threads() == 1:
            rows = min(rows, max(_ONE_THREAD_LEAST_ROWS, _ONE_THREAD_ENTRIES // self.width))
        copies_per_chunk = min(last - first, rows // min(len(self.x), BLOCK))
        samples_per_chunk = BLOCK * max(1, rows // (BLOCK * copies_per_chunk))
        begin, end, _ = samples.indices(len(self.x))
        for start in range(begin, end, samples_per_chunk):
            chunk_samples = slice(start, min(start + samples_per_chunk, end))
            make_copies = self.copier(chunk_samples)
            for copy in range(first, last, copies_per_chunk):
                check_wanted()
                copies = slice(copy, min(copy + copies_per_chunk, last))
                yield Chunk(copies, chunk_samples, make_copies(copies))

    def summarise(self, first: int, last: int, summary_of: Callable[[int, Iterator[Chunk]], Summary]) -> list[Summary]:
        """Pass once over copies ``first`` to ``last`` - 1, on several threads where that is safe and faster.

        The samples are divided into parts. ``summary_of`` is called with each part's number and its chunks, and its
        results are returned in that order.
        """
        parts = thread_slices(self.size(last - first)) if self.is_stateless else [slice(None)]
        if len(parts) == 1:
            return [summary_of(0, self.chunks(first, last))]

        @torch.inference_mode()  # a new thread has none of the caller's modes; in this one it may write to any tensor
        def summary_of_part(number: int) -> Summary:
            return summary_of(number, self.chunks(first, last, parts[number]))

        return in_parallel(summary_of_part, range(len(parts)), uses_torch=True)

    def materialised(self, copies: int) -> Tensor:
        """Return all rows at once, as (copies, samples, width)."""
        rows = self.x.new_zeros(copies, len(self.x), self.width, dtype=self.dtype)
        for chunk in self.chunks(0, copies):
            rows[chunk.copies, chunk.samples] = chunk.features
        return rows

    def sparse_copies(self, copies: Iterable[int]) -> Tensor:
        """Return the copies with these numbers of sparse inputs, stacked as a sparse (copies × samples, width) matrix.

        Only the stored entries are perturbed, so the augmentation must be one that leaves zeros as they are.
        """
        assert isinstance(self.x, Tensor)
        check_keeps_zeros(self.augmentation)
        matrices = []
        for copy in copies:
            values = self.x.values()
            if self.augmentation is not None:
                generator = torch_stream(values.device, self.seed, Stream.COPIES, copy)
                values = fresh_copies(self.augmentation, generator, None)(values)
            matrices.append(with_values(self.x, values))
        return torch.cat(matrices).coalesce()

    def limit(self, sample_weights: Tensor, covariance: Tensor, tolerance: float) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of the samples, each with its features averaged over infinitely many copies, in float64.

        Meanwhile, add each sample's weighted covariance to the lower triangle of ``covariance``. Under input noise
        that is right to the relative ``tolerance``.
        """
        assert self.augmentation is not None
        shape = self.sample_shape
        return mean_features(self.x, shape, self.features, self.augmentation, sample_weights, covariance, tolerance)

    def independent_limit(self) -> Iterator[tuple[slice, CopyMoments]]:
        """Yield slices of the samples, each with the means and variances of their copies, in float64.

        The augmentation must perturb entries independently, as ``check_independent`` verifies.
        """
        assert self.augmentation is not None
        span = len(self.x) if self.is_sparse else chunk_rows(max(self.x.shape[1], self.width), self.x.device)
        for start in range(0, len(self.x), span):
            samples = slice(start, start + span)
            x = self.x if isinstance(self.x, Tensor) and self.is_sparse else self.x[samples].double()
            yield samples, independent_moments(x, self.sample_shape, self.features, self.augmentation)

    def copier(self, samples: slice) -> Copier:
        """Return a function that makes any slice of the copies of ``samples``, as (copies, samples, width).

        The work that all copies share is done once, here. ``samples`` must consist of whole blocks.
        """
        if self._perturbs_block_by_block:
            return functools.partial(self._copies_block_by_block, samples)
        shared, augmentation = self.before_augmentation(take(self.x, samples)), self.applied_augmentation
        if augmentation is None:
            return lambda copies: shared.expand(copies.stop - copies.start, -1, -1)
        return lambda copies: self.after_augmentation(
            perturbed_copies(augmentation, shared, self.seed, copies, samples, self.form)
        )

    def _copies_block_by_block(self, samples: slice, copies: slice) -> Tensor:
        """Return the same copies as ``copier`` would, while holding the inputs of only one block of the samples."""
        step, (start, stop, _) = input_block(self.x.shape[1]), samples.indices(len(self.x))
        blocks = [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
        return torch.cat([self._copies_of_block(block, copies) for block in blocks], 1)

    def _copies_of_block(self, block: slice, copies: slice) -> Tensor:
        """Return the features of some copies of one block. Its inputs are read only if a copy is not remembered."""
        x, augmentation = take(self.x, block), required("an augmentation", self.applied_augmentation)
        inputs = functools.cache(lambda: x.to_dense().to(self.dtype))

        def make(copy: int) -> Tensor:
            check_wanted()
            perturbed = perturbed_copies(augmentation, inputs(), self.seed, slice(copy, copy + 1), block, self.form)
            return self.after_augmentation(perturbed)

        def remembered(copy: int) -> Tensor:
            if isinstance(x, Tensor):
                return make(copy)
            owners = self.features, self.augmentation
            return x.remembered(lambda: make(copy), owners, self.dtype, self.seed, block.start, copy)

        return torch.cat([remembered(copy) for copy in range(copies.start, copies.stop)])

    def before_augmentation(self, x: Rows) -> Tensor:
        """Take the inputs ``x`` up to what the augmentation perturbs: the inputs, pre-activations or features."""
        if self._stage == "features" or (self._stage == "preactivation" and isinstance(self.layer, Fixed)):
            return self.clean(x)
        if self._stage == "preactivation" and not x.is_sparse:
            return self.of_each_row(x, self.layer.preactivations, "preactivations")
        return (x.to_dense() if isinstance(x, StreamedRows) else x).to(self.dtype)

    def after_augmentation(self, values: Tensor) -> Tensor:
        """Take the perturbed ``values`` the rest of the way to features. It may overwrite them."""
        if self._stage == "preactivation":
            return self.layer.activation.overwriting(values)
        return self.clean(values) if self._stage == "input" else values
