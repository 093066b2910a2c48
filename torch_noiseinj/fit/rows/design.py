"""The one source of the rows that a fit sees. A row holds the features of one copy of one sample.

A ``Design`` gives its rows in chunks, for a subset of the samples, or for infinitely many copies as moments. Its two
subclasses here do the same for samples that stay on disk and for sparse ones, and ``design_of`` chooses the kind.
``Blocks`` and ``Minibatches`` build on it, for the solvers that pass over the rows many times or draw them at random.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.streams import Stream, derive_seed, torch_stream
from torch_noiseinj._util.threads import check_wanted
from torch_noiseinj.activations import ACTIVATIONS
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.base import (
    LAYER,
    SEVERAL,
    InputsToFeatures,
    acts_entrywise,
    check_keeps_zeros,
    keeps_zeros,
    staged,
)
from torch_noiseinj.features import DeepLayers, FeatureMap, Fixed, Identity, RandomLayer, is_layer, with_preactivations
from torch_noiseinj.fit.memory import LBFGS_SPARSE_ENTRY_BYTES, SPARSE_ENTRY_BYTES, FitSize
from torch_noiseinj.fit.rows.draws import fresh_copies, perturbed_copies
from torch_noiseinj.fit.rows.moments import CopyMoments, independent_moments, mean_features, moments_of_entries
from torch_noiseinj.fit.sizes import BLOCK, chunk_rows, input_block
from torch_noiseinj.samples.batches import Form
from torch_noiseinj.samples.sparse import take, with_values
from torch_noiseinj.samples.streamed import Rows, StreamedRows

_SPARSE_ENTRIES = 2**21  # the most stored entries in a matrix of several sparse copies

Copier = Callable[[slice], Tensor]  # from a slice of the copies to their features, as (copies, samples, width)


class Chunk(NamedTuple):
    """The features of some copies of some samples."""

    copies: slice
    samples: slice
    features: Tensor  # (copies, samples, width)


@dataclass(frozen=True)
class Design:
    """Makes the rows of a fit: the features of perturbed copies of the samples ``x``, in ``dtype``.

    ``x`` has a flat row for each sample, and for this class is a dense tensor. The same ``seed`` always gives the same
    copies.
    """

    x: Rows
    features: FeatureMap
    augmentation: Augmentation | None = None
    seed: int = 0
    dtype: torch.dtype = torch.float64
    form: Form | None = None  # the shape and dtype in which an augmentation sees a sample; None: flat, in ``dtype``

    has_dense_rows: ClassVar[bool] = True  # so that they can be centred, and a matrix over their columns can be formed
    has_real_copies: ClassVar[bool] = True  # and not one of the theory's stand-ins for them
    holds_samples: ClassVar[bool] = True  # in memory

    # What the rows are like

    @property
    def width(self) -> int:
        """The number of features."""
        return self.features.width

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one sample before it was flattened."""
        return self.x.shape[1:] if self.form is None else self.form.shape

    @property
    def layer(self) -> RandomLayer | Fixed:
        """The feature map as pre-activations and an activation. A map without those raises ``ValueError``."""
        if isinstance(self.features, DeepLayers):
            return self.features
        return with_preactivations(self.features, f"{type(self.augmentation).__name__}, which acts on pre-activations,")

    @property
    def is_augmented(self) -> bool:
        """Whether the copies of a sample differ."""
        return self.augmentation is not None

    @property
    def needs_labels(self) -> bool:
        """Whether the copies depend on the training labels, so that each fold must make its own."""
        return self.augmentation is not None and self.augmentation.needs_labels

    @property
    def serves_narrower_widths(self) -> bool:
        """Whether the rows of a narrower design are the leading columns of these rows."""
        augmentation = self.augmentation
        return augmentation is None or augmentation.stage == "input" or acts_entrywise(augmentation)

    @property
    def is_stateless(self) -> bool:
        """Whether only this package's code makes the rows, so that they may be made in threads, and kept.

        A user's function or module may draw from the global generators, or write each result over the last. Samples on
        disk share one cache of their results.
        """
        is_random = is_layer(self.features) or type(self.features) is DeepLayers
        is_built_in = is_random and self.layer.activation in ACTIVATIONS.values()
        is_entrywise = self.augmentation is None or acts_entrywise(self.augmentation)
        return self.holds_samples and is_entrywise and (is_built_in or type(self.features) is Identity)

    @property
    def has_ternary_rows(self) -> bool:
        """Whether the rows hold only -1, 0 and 1."""
        if self.augmentation is not None and self.augmentation.stage in ("features", SEVERAL):
            return False
        return is_layer(self.features) and self.layer.activation.ternary

    @classmethod
    def can_draw_copies(cls, augmentation: Augmentation) -> bool:
        """Whether samples of this kind can be perturbed by the augmentation."""
        return True

    def distinct_copies(self, copies: float) -> float:
        """Return how many of that many ``copies`` differ: all of them, or only 1 if there is no augmentation."""
        return copies if self.is_augmented else 1

    def size(self, copies: float) -> FitSize:
        """Return the dimensions of a fit on that many ``copies``, from which its memory is estimated."""
        samples, inputs = self.x.shape
        has_matrix = not isinstance(self.features, Fixed)
        return FitSize(samples, inputs, self.width, copies, self.x.device, has_matrix, not self.holds_samples)

    def bytes_of_one_copy(self, for_lbfgs: bool = False) -> int:
        """Return the memory that the rows of one copy of all samples take."""
        return len(self.x) * self.width * self.dtype.itemsize

    # Related designs

    def narrowed(self, width: int) -> Self:
        """Return the design with only the first ``width`` features."""
        return self if width == self.width else replace(self, features=self.features.narrowed(width))

    def subset(self, samples: Tensor | slice, seed: int | None = None) -> Self:
        """Return the design of these ``samples`` only. Their copies are drawn anew, from any other ``seed``."""
        return replace(self, x=take(self.x, samples), seed=self.seed if seed is None else seed)

    def on(self, x: Rows) -> "Design":
        """Return the design of real copies of other samples ``x``, which may be of another kind."""
        return design_of(x, self.features, self.augmentation, self.seed, self.dtype, self.form)

    def in_float64(self) -> Self:
        return replace(self, dtype=torch.float64)

    # The samples without augmentation

    def clean(self, x: Rows) -> Tensor:
        """Return the features of any inputs ``x``, without augmentation."""
        return self.on(x).clean_features()

    def clean_features(self) -> Tensor:
        """Return the features of the design's own samples, without augmentation."""
        return self.of_each_sample(self.features, "features")

    def of_each_sample(self, compute: Callable[[Tensor], Tensor], name: str | None = None) -> Tensor:
        """Return ``compute`` of the samples, which it gets as dense rows, a bounded number at a time.

        A design that reads its samples from disk remembers the results under ``name``, if there is one.
        """
        block_rows = input_block(self.x.shape[1])
        # Large samples have blocks of fewer than BLOCK rows, and go a block at a time. Others go a chunk at a time.
        step = block_rows if block_rows < BLOCK else chunk_rows(self.x.shape[1], self.width, self.x.device)
        results = [compute(part.to(self.dtype)) for part in self.x.to_dense().split(step)]
        return results[0] if len(results) == 1 else torch.cat(results)

    def corrupted(self, corruption: Augmentation, seed: int) -> Rows:
        """Return the samples, each perturbed once by a ``corruption`` of the inputs."""
        return perturbed_copies(corruption, self.x.to_dense(), seed, slice(0, 1), slice(0, len(self.x)), self.form)[0]

    # The three steps from a sample to the features of a copy

    @property
    def _stage(self) -> str:
        """Where the augmentation acts. One within a network needs the whole pass, as one of several stages does."""
        if self.augmentation is None:
            return "features"
        return SEVERAL if self.augmentation.stage == LAYER else self.augmentation.stage

    def before_augmentation(self) -> Tensor:
        """Take the samples up to what the augmentation perturbs: the inputs, pre-activations or features."""
        # A fixed feature map, such as a network, has no activation of its own. Its pre-activations are its features.
        if self._stage == "features" or (self._stage == "preactivation" and isinstance(self.layer, Fixed)):
            return self.clean_features()
        if self._stage == "preactivation":
            return self.of_each_sample(self.layer.preactivations, "preactivations")
        return self.x.to_dense().to(self.dtype)

    def _augmentation_in_one_step(self) -> Augmentation:
        """Return the augmentation. One that acts at several stages is joined with the model between those."""
        augmentation = required("an augmentation", self.augmentation)
        if self._stage == SEVERAL:
            return InputsToFeatures(self._through_all_stages, augmentation.title)
        return augmentation

    def _through_all_stages(self, batch: Any) -> Tensor:
        """Compute the features of a ``batch`` of inputs, and apply the augmentation at each of its stages."""
        perturb_at = staged(self.augmentation, len(batch), self.x.device)
        x = perturb_at("input", batch)
        if self.form is not None:  # back to flat rows; the empty tensor gives their dtype and device
            x = self.form.rows(x, self.x.new_zeros(0, dtype=self.dtype))
        x = x.to(self.dtype)
        if draws := perturb_at(LAYER, ()):  # a network's pre-activations are its features
            return perturb_at("features", perturb_at("preactivation", self.features.with_perturbed_layers(x, draws)))
        if self.augmentation is not None and "preactivation" in self.augmentation.stages:
            preactivations = perturb_at("preactivation", self.layer.preactivations(x))
            features = self.layer.from_preactivations(
                preactivations, lambda _, later: perturb_at("preactivation", later)
            )
            return perturb_at("features", features)
        return perturb_at("features", self.clean(x))

    def _after_augmentation(self, values: Tensor, perturb_later_layer: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Turn the perturbed ``values``, which may have leading axes, into features. It may overwrite them."""
        if self._stage == "preactivation":
            return self.layer.from_preactivations(values, perturb_later_layer)
        if self._stage == "input":
            return self.clean(values.flatten(0, -2)).reshape(*values.shape[:-1], -1)
        return values

    # Copies

    def fresh_copier(self, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        """Return a function from rows of ``before_augmentation`` to the features of a new random copy of each."""
        perturb = fresh_copies(self._augmentation_in_one_step(), generator, self.form)
        return lambda rows: self._after_augmentation(perturb(rows), lambda _, later: perturb(later))

    def copier(self, samples: slice) -> Copier:
        """Return a function that makes any slice of the copies of ``samples``, as (copies, samples, width).

        The work that all copies share is done once, here. ``samples`` must consist of whole blocks.
        """
        if self._perturbs_block_by_block:
            return functools.partial(self._copies_block_by_block, samples)
        shared = self.subset(samples).before_augmentation()
        if not self.is_augmented:
            return lambda copies: shared.expand(copies.stop - copies.start, -1, -1)
        return functools.partial(self._copies_from, shared, samples)

    def _copies_from(self, shared: Tensor, samples: slice, copies: slice) -> Tensor:
        """Return the features of some ``copies`` of some ``samples``, given their rows of ``before_augmentation``."""
        augmentation = self._augmentation_in_one_step()

        def perturb_later_layer(layer: int, values: Tensor) -> Tensor:
            seed = derive_seed(self.seed, Stream.COPIES, layer)
            for copy, of_copy in enumerate(values, copies.start):  # each has pre-activations of its own by now
                of_copy[:] = perturbed_copies(augmentation, of_copy, seed, slice(copy, copy + 1), samples, None)[0]
            return values

        perturbed = perturbed_copies(augmentation, shared, self.seed, copies, samples, self.form)
        return self._after_augmentation(perturbed, perturb_later_layer)

    @property
    def _perturbs_block_by_block(self) -> bool:
        """Whether the inputs are perturbed, and are so large that only one block of them is held at a time."""
        are_large = not self.holds_samples or input_block(self.x.shape[1]) < BLOCK
        return are_large and self._stage in ("input", SEVERAL)

    def _copies_block_by_block(self, samples: slice, copies: slice) -> Tensor:
        """Return the same copies as ``copier`` would, while holding the inputs of only one block of the samples."""
        step = input_block(self.x.shape[1])
        start, stop, _ = samples.indices(len(self.x))
        blocks = [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
        return torch.cat([self._copies_of_block(block, copies) for block in blocks], 1)

    def _copies_of_block(self, block: slice, copies: slice) -> Tensor:
        """Return the features of some copies of one block. Its inputs are read only if a copy is not remembered."""
        of_block = self.subset(block)
        inputs = functools.cache(of_block.before_augmentation)

        def make(copy: int) -> Tensor:
            return self._copies_from(inputs(), block, slice(copy, copy + 1))

        features = []
        for copy in range(copies.start, copies.stop):
            check_wanted()
            features.append(of_block._remembered(functools.partial(make, copy), block.start, copy))
        return torch.cat(features)

    def _remembered(self, make_copy: Callable[[], Tensor], *which: Hashable) -> Tensor:
        """Return the result of ``make_copy``. A design of samples on disk remembers it, by ``which`` copy it is."""
        return make_copy()

    def chunks(self, first: int, last: int, samples: slice = slice(None)) -> Iterator[Chunk]:
        """Yield the rows of copies ``first`` to ``last`` - 1, in chunks of a bounded size.

        ``samples`` restricts them to a slice of the samples, which must consist of whole blocks.
        """
        values_per_row = self.width if self._perturbs_block_by_block else self.x.shape[1]  # that a chunk holds
        rows = chunk_rows(values_per_row, self.width, self.x.device)
        # A chunk takes as many copies of one block as fit. If all of them fit, it takes several blocks.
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

    def matrices(self, copies: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the rows of that many ``copies`` in matrices of a bounded size, each after the sample of every row."""
        all_samples = torch.arange(len(self.x), device=self.x.device)
        for _, samples, features in self.chunks(0, copies):
            yield all_samples[samples].repeat(len(features)), features.flatten(0, 1)

    def materialised(self, copies: int) -> Tensor:
        """Return all rows at once, as (copies, samples, width)."""
        rows = self.x.new_zeros(copies, len(self.x), self.width, dtype=self.dtype)
        for chunk in self.chunks(0, copies):
            rows[chunk.copies, chunk.samples] = chunk.features
        return rows

    def stacked(self, copies: int) -> Tensor:
        """Return all rows as one matrix of (copies × samples, width)."""
        return self.materialised(copies).flatten(0, 1)

    def mean_of_copies(self, copies: int, samples: slice) -> Tensor:
        """Return the mean features of that many ``copies`` of some whole blocks of the ``samples``, in float64."""
        start, stop, _ = samples.indices(len(self.x))
        total = self.x.new_zeros(stop - start, self.width, dtype=torch.float64)
        for _, part, features in self.chunks(0, copies, samples):
            total[part.start - start : part.stop - start] += features.sum(0)
        return total.div_(copies)

    def spans(self, most_samples: int) -> list[slice]:
        """Divide the samples into slices of ``most_samples`` or fewer, whose features can be held at once."""
        return [slice(start, min(start + most_samples, len(self.x))) for start in range(0, len(self.x), most_samples)]

    # Infinitely many copies

    def limit(self, sample_weights: Tensor, covariance: Tensor, tolerance: float) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of the samples, each with its features averaged over infinitely many copies, in float64.

        Meanwhile, add each sample's weighted covariance to the lower triangle of ``covariance``. Under input noise
        that is right to the relative ``tolerance``.
        """
        augmentation, shape = required("an augmentation", self.augmentation), self.sample_shape
        return mean_features(self.x, shape, self.features, augmentation, sample_weights, covariance, tolerance)

    def independent_limit(self) -> Iterator[tuple[slice, CopyMoments]]:
        """Yield slices of the samples, each with the means and variances of their copies, in float64.

        The augmentation must perturb entries independently, as ``check_independent`` verifies.
        """
        augmentation = required("an augmentation", self.augmentation)
        for samples in self.spans(chunk_rows(max(self.x.shape[1], self.width), self.width, self.x.device)):
            yield samples, independent_moments(self.x[samples].double(), self.sample_shape, self.features, augmentation)


@dataclass(frozen=True)
class StreamedDesign(Design):
    """The design of samples that stay on disk. They are read a block at a time, and their features are remembered."""

    x: StreamedRows
    holds_samples = False

    def of_each_sample(self, compute: Callable[[Tensor], Tensor], name: str | None = None) -> Tensor:
        """Return ``compute`` of the samples, read a block at a time. With a ``name``, each result is remembered."""

        def read_and_compute(block: StreamedRows) -> Tensor:
            return compute(block.to_dense().to(self.dtype))

        results = []
        for samples in self.spans(input_block(self.x.shape[1])):
            block = self.x.subset(samples)
            make = functools.partial(read_and_compute, block)
            results.append(make() if name is None else block.remembered(make, (self.features,), name, self.dtype))
        return torch.cat(results)

    def corrupted(self, corruption: Augmentation, seed: int) -> Rows:
        def perturb(rows: Tensor, samples: slice) -> Tensor:
            return perturbed_copies(corruption, rows, seed, slice(0, 1), samples, self.form)[0]

        return self.x.mapped_in_blocks(perturb, input_block(self.x.shape[1]))

    def _remembered(self, make_copy: Callable[[], Tensor], *which: Hashable) -> Tensor:
        return self.x.remembered(make_copy, (self.features, self.augmentation), self.dtype, self.seed, *which)


@dataclass(frozen=True)
class SparseDesign(Design):
    """The design of sparse samples, such as bags of words, which are their own features.

    Only the stored entries are perturbed, so that the rows stay sparse. They do not come in ``chunks``.
    """

    x: Tensor
    has_dense_rows = False

    @classmethod
    def can_draw_copies(cls, augmentation: Augmentation) -> bool:
        return keeps_zeros(augmentation)

    def bytes_of_one_copy(self, for_lbfgs: bool = False) -> int:
        return len(self.x.values()) * (LBFGS_SPARSE_ENTRY_BYTES if for_lbfgs else SPARSE_ENTRY_BYTES)

    def spans(self, most_samples: int) -> list[slice]:
        return [slice(0, len(self.x))]

    def clean_features(self) -> Tensor:
        return self.x.to(self.dtype)

    def of_each_sample(self, compute: Callable[[Tensor], Tensor], name: str | None = None) -> Tensor:
        return compute(self.clean_features())

    def before_augmentation(self) -> Tensor:
        return self.clean_features()

    def fresh_copier(self, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        perturb = fresh_copies(required("an augmentation", self.augmentation), generator, None)
        return lambda rows: with_values(rows, perturb(rows.values()))

    def _copy(self, number: int) -> Tensor:
        """Return the copy with that number of all samples."""
        if not self.is_augmented:
            return self.x
        return self.fresh_copier(torch_stream(self.x.device, self.seed, Stream.COPIES, number))(self.x)

    def matrices(self, copies: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield sparse matrices of a few whole copies each, as (the sample of every row, the matrix)."""
        check_keeps_zeros(self.augmentation)
        all_samples = torch.arange(len(self.x), device=self.x.device)
        copies_at_once = max(1, _SPARSE_ENTRIES // (len(self.x.values()) + 1))
        for first in range(0, copies, copies_at_once):
            some_copies = [self._copy(number) for number in range(first, min(first + copies_at_once, copies))]
            yield all_samples.repeat(len(some_copies)), torch.cat(some_copies).coalesce()

    def materialised(self, copies: int) -> Tensor:
        check_keeps_zeros(self.augmentation)
        return torch.stack([self._copy(number) for number in range(copies)])

    def stacked(self, copies: int) -> Tensor:
        check_keeps_zeros(self.augmentation, has_limit=False)
        return torch.cat([self._copy(number) for number in range(copies)]).coalesce().to(self.dtype)

    def mean_of_copies(self, copies: int, samples: slice) -> Tensor:
        """Return the mean of that many ``copies`` of the ``samples``, as a sparse tensor in float64."""
        x = take(self.x, samples).double()
        make_copy = self.fresh_copier(torch_stream(self.x.device, self.seed, Stream.COPIES))
        total = torch.zeros_like(x.values())
        for _ in range(copies):
            check_wanted()
            total += make_copy(x).values()
        return with_values(x, total / copies)

    def independent_limit(self) -> Iterator[tuple[slice, CopyMoments]]:
        augmentation = required("an augmentation", self.augmentation)
        yield slice(0, len(self.x)), CopyMoments(*moments_of_entries(self.x, augmentation, self.sample_shape))


def design_of(x: Rows, *arguments: Any, **named_arguments: Any) -> Design:
    """Return the kind of design that suits the samples ``x``. The other arguments are those of ``Design``."""
    if isinstance(x, StreamedRows):
        return StreamedDesign(x, *arguments, **named_arguments)
    return (SparseDesign if x.is_sparse else Design)(x, *arguments, **named_arguments)
