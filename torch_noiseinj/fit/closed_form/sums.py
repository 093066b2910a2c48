"""The sums over rows that define a ridge problem, in memory that need not grow with the rows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_noiseinj._util.memory import capacity
from torch_noiseinj._util.products import MOST_UNTILED_COLUMNS, add_gram
from torch_noiseinj._util.threads import in_parallel
from torch_noiseinj.augment.base import acts_entrywise
from torch_noiseinj.fit.memory import FitSize, thread_bytes
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.moments import DEFAULT_TOLERANCE
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.sizes import BLOCK
from torch_noiseinj.fit.solution import NOT_FINITE

EPSILON = torch.finfo(torch.float64).eps
_FLOAT32_EPSILON = torch.finfo(torch.float32).eps
_FLOAT32_MOST_NORM = 1e15  # the products of rows with a smaller norm cannot overflow in float32

# For sums whose copies are made in float32:
_FLOAT32_FROM = 3e8  # multiplications; below this, float32 saves nothing that matters
_FLOAT32_BOUND = 0.1  # on their rounding error divided by the ridge. Real errors stay far below this worst case
_FLOAT32_OFFSET_MARGIN = 1e3  # rounding a large offset adds noise to the rows, whose variance counts this many times

# For dividing a pass among threads, each of which makes and sums the copies of its own slice of the samples. That is up
# to twice as fast as dividing each step of each chunk, where the threads wait for one another many times.
_MOST_SLICES = 4  # each holds a chunk and Gram matrices of its own
_LEAST_MULTIPLICATIONS, _LEAST_ROWS = 1e8, 2048  # that make a slice worth a thread
_MOST_IMBALANCE = 1.15  # the size of the largest slice, divided by the mean size
_MEMORY_FRACTION = 0.25  # of the machine's memory, which all slices together may take

# A feature whose mean is this many standard deviations from 0 loses two digits when the Gram matrix is centred.
_LARGE_OFFSET = 10
_OFFSET_SAMPLES = 256  # on which that is judged
_NORM_ROWS = 256  # of the Gram matrix, which are rescaled at once


class Float32TooCoarseError(Exception):
    """A ridge is too small for sums that were made in float32."""


def gains_from_float32(design: Design, copies: float) -> bool:
    """Whether making the copies in float32 gives the same ones up to rounding, and saves time.

    The time is saved in the product of many dense copies. Rows of -1, 0 and 1 are multiplied in a low precision anyway,
    and with a network, making the features takes most of the time.
    """
    if design.augmentation is None or not design.has_dense_rows or not 2 < copies < math.inf:
        return False
    if design.has_ternary_rows or design.features.is_costly:
        return False
    return acts_entrywise(design.augmentation) and len(design.x) * copies * design.width**2 >= _FLOAT32_FROM


def _most_slices(size: FitSize) -> int:
    """Return the largest number of threads for which there are enough cores, enough work and enough memory."""
    if size.device.type != "cpu" or size.width > MOST_UNTILED_COLUMNS:
        return 1
    rows = size.samples * int(size.copies)
    by_work = min(rows // _LEAST_ROWS, int(rows * size.width**2 / _LEAST_MULTIPLICATIONS))
    most = min(_MOST_SLICES, torch.get_num_threads(), by_work)
    if most < 2:
        return 1
    return min(most, int(_MEMORY_FRACTION * capacity(size.device) / thread_bytes(size)))


def thread_slices(size: FitSize) -> list[slice]:
    """Divide the samples into nearly equal slices of whole blocks, one for each thread.

    It takes the most slices that come out balanced, and among which torch's threads divide evenly. The result is a
    single slice of all samples where several threads would gain nothing.
    """
    samples = size.samples
    for count in range(_most_slices(size), 1, -1):
        ends = [BLOCK * round(samples * index / (count * BLOCK)) for index in range(count)] + [samples]
        slices = [slice(start, stop) for start, stop in itertools.pairwise(ends)]
        is_balanced = max(part.stop - part.start for part in slices) <= _MOST_IMBALANCE * samples / count
        if is_balanced and torch.get_num_threads() % count == 0:
            return slices
    return [slice(0, samples)]


def _large_offset(features: Tensor, sample_weights: Tensor) -> Tensor | None:
    """Return about the mean of ``features`` (samples, width) if in some column it dwarfs the spread; else ``None``."""
    rows, weights = features[:_OFFSET_SAMPLES].double(), sample_weights[:_OFFSET_SAMPLES]
    weights = weights / weights.sum()
    mean = weights @ rows
    variance = weights @ (rows - mean).square()
    if not (mean.square() > _LARGE_OFFSET**2 * variance).any():
        return None
    return mean.to(features.dtype).double()  # a value that rows of that dtype can hold


@dataclass
class NormalEquations:
    """A least-squares problem in which the weights w leave the mean squared residual y_square - 2·rhsᵀw + wᵀ·gram·w.

    With an intercept, all three are for centred features and targets, and the intercept is y_mean - x_meanᵀw. Without
    one, both means are zeros. Only the lower triangle of ``gram`` is defined.
    """

    gram: Tensor
    rhs: Tensor
    y_square: float  # the mean squared target, summed over the outputs
    x_mean: Tensor
    y_mean: Tensor
    has_intercept: bool
    rounding: float  # about how far rounding has moved the Gram matrix, in the spectral norm


@dataclass
class Sums:
    """Weighted sums over the rows, in float64, for the features X and the targets T = [y, 1].

    With an intercept, features that have a large offset are summed as X - ``origin``. Otherwise their variance would
    be a small difference of huge sums.
    """

    gram: Tensor  # XᵀX; only the lower triangle is defined
    cross: Tensor  # XᵀT
    target_gram: Tensor  # TᵀT
    intercept: bool
    origin: Tensor | None = None
    epsilon: float = EPSILON  # of the least precise products that went into the Gram matrix
    float32_error: float = 0.0  # about how far float32 has moved the sums, in the spectral norm
    kept_rows: list[Tensor] | None = None  # the weighted rows, if ``gram`` is only a float32 guide: see kept_rows.py
    is_empty: bool = True

    @classmethod
    def empty(cls, width: int, targets: Targets, keeps_rows: bool = False) -> "Sums":
        """Return the sums over no rows."""
        zeros, columns = targets.y.new_zeros, targets.y.shape[1] + 1
        gram, cross, target_gram = zeros(width, width), zeros(width, columns), zeros(columns, columns)
        return cls(gram, cross, target_gram, targets.intercept, kept_rows=[] if keeps_rows else None)

    @classmethod
    def of(
        cls,
        design: Design,
        targets: Targets,
        copies: float,
        tolerance: float = DEFAULT_TOLERANCE,
        means: Tensor | None = None,
        in_float32: bool = False,
    ) -> "Sums":
        """Return the sums over all copies of all samples; for infinitely many, the expected sums over one copy.

        If ``means`` is given, each sample's features, averaged over its copies, are added to its row of it. With
        ``in_float32``, the copies are made in float32, which suffices to rank candidates unless a ridge is tiny.
        """
        sums, copies = cls.empty(design.width, targets), design.distinct_copies(copies)
        if copies < math.inf:
            sums.add_copies(design, targets, range(int(copies)), means, in_float32)
            return sums
        for samples, mean in design.limit(targets.sample_weights, sums.gram, tolerance):
            if means is not None:
                means[samples] += mean
            sums.add(mean[None], targets.subset(samples))
        return sums

    @property
    def width(self) -> int:
        return len(self.gram)

    @property
    def total_weight(self) -> Tensor:
        """The sum of the weights of all rows."""
        return self.target_gram[-1, -1]

    def check_precise_enough(self, ridges: Sequence[float]) -> None:
        """Raise ``Float32TooCoarseError`` if the sums were made in float32, whose rounding rivals the least ridge."""
        if self.float32_error and not self.float32_error < _FLOAT32_BOUND * min(ridges) * float(self.total_weight):
            raise Float32TooCoarseError

    def add(self, features: Tensor, targets: Targets, ternary: bool = False) -> None:
        """Add ``features`` of shape (copies, samples, width), whose samples have ``targets``.

        ``ternary`` promises that the features hold only -1, 0 and 1. The first features decide the ``origin``.
        """
        if self.is_empty and self.intercept and not ternary:
            self.origin = _large_offset(features[0], targets.sample_weights)
        self.is_empty = False
        if self.origin is not None:
            features, ternary = features - self.origin.to(features.dtype), False
            self.kept_rows = None  # the corrections on kept rows do not allow for an origin
        y_and_one = torch.cat([targets.y, targets.y.new_ones(len(targets.y), 1)], 1)
        weighted = y_and_one * targets.sample_weights[:, None]
        self.cross += features.sum(0).double().T @ weighted
        self.target_gram += len(features) * y_and_one.T @ weighted
        if targets.weights is not None:
            features, ternary = features * targets.weights.sqrt().to(features.dtype)[:, None], False
        self._add_to_gram(features.flatten(0, 1), ternary)

    def _add_to_gram(self, rows: Tensor, ternary: bool) -> None:
        """Add rowsᵀ·rows to the Gram matrix. If rows are being kept, keep these too, and multiply them in float32."""
        if self.kept_rows is not None:
            self.kept_rows.append(rows)
            if torch.linalg.vector_norm(in_float32 := rows.float()) < _FLOAT32_MOST_NORM:
                rows = in_float32
        if not ternary:
            self.epsilon = max(self.epsilon, torch.finfo(rows.dtype).eps)
        add_gram(self.gram, rows, ternary)

    def redo_in_float64(self) -> None:
        """Make the Gram matrix again in float64 from the kept rows, and keep no more rows."""
        self.gram.zero_()
        for rows in self.kept_rows or ():
            add_gram(self.gram, rows)
        self.kept_rows, self.epsilon = None, EPSILON

    def add_copies(
        self, design: Design, targets: Targets, copies: range, means: Tensor | None = None, in_float32: bool = False
    ) -> None:
        """Add those ``copies`` of all samples, and add each sample's mean of them to its row of any ``means``.

        Where it is safe and faster, threads each sum a slice of the samples. See ``of`` for ``in_float32``.
        """
        design = replace(design, dtype=torch.float32) if in_float32 else design
        slices = thread_slices(design.size(len(copies))) if design.is_stateless else [slice(None)]
        add_slice = Sums._add_slice_in_float32 if in_float32 else Sums._add_slice
        if len(slices) == 1:
            add_slice(self, design, targets, copies, slices[0], means)
            return
        by_thread = [self, *(self.empty(design.width, targets, self.kept_rows is not None) for _ in slices[1:])]

        @torch.inference_mode()  # a new thread has none of the caller's modes; in this one it may write to any tensor
        def add_in_thread(thread: int) -> None:
            add_slice(by_thread[thread], design, targets, copies, slices[thread], means)

        in_parallel(add_in_thread, range(len(slices)), uses_torch=True)
        for sums in by_thread[1:]:
            self.merge(sums)

    def _add_slice(self, design: Design, targets: Targets, copies: range, part: slice, means: Tensor | None) -> None:
        """Add those ``copies`` of one ``part`` of the samples, chunk by chunk."""
        for _, samples, features in design.chunks(copies.start, copies.stop, part):
            if means is not None:
                means[samples] += features.sum(0) / len(copies)
            self.add(features, targets.subset(samples), design.has_ternary_rows)

    def _add_slice_in_float32(
        self, design: Design, targets: Targets, copies: range, part: slice, means: Tensor | None
    ) -> None:
        """Do what ``_add_slice`` does, for a design in float32, and record how large the rounding error may be.

        Only the scatter of the copies around their mean is multiplied in float32. It is the bulk of the work, but a
        small and well-conditioned part of the Gram matrix.

        The means themselves are added in float64, each with the weight of all the copies that it stands for.
        """
        scatter = torch.zeros_like(self.gram)
        for _, samples, features in design.chunks(copies.start, copies.stop, part):
            chunk_targets, mean = targets.subset(samples), features.mean(0)
            if means is not None:
                means[samples] += mean.double() * (len(features) / len(copies))
            weights_of_means = chunk_targets.sample_weights * len(features)
            self.add(mean.double()[None], chunk_targets._replace(weights=weights_of_means))
            features -= mean
            if chunk_targets.weights is not None:
                features *= chunk_targets.weights.sqrt().float()[:, None]
            add_gram(scatter, features.flatten(0, 1))
        self.gram += scatter
        self.float32_error = _FLOAT32_EPSILON * float(torch.linalg.matrix_norm(scatter.tril_()))
        if self.origin is not None:
            spacing = _FLOAT32_EPSILON * self.origin.abs().max()  # of float32's values around the offset
            self.float32_error += _FLOAT32_OFFSET_MARGIN * float(spacing**2 * self.total_weight)

    def merge(self, other: "Sums") -> None:
        """Add the rows that ``other`` has summed. If the two have different origins, the first one is kept."""
        if self.is_empty:
            self.origin, self.is_empty = other.origin, other.is_empty
        if self.origin is not None or other.origin is not None:
            for sums in (self, other):  # kept rows cannot follow a change of the origin
                if sums.kept_rows is not None:
                    sums.redo_in_float64()
            other = other.about(self.origin)
        self.gram += other.gram
        self.cross += other.cross
        self.target_gram += other.target_gram
        self.epsilon = max(self.epsilon, other.epsilon)
        self.float32_error += other.float32_error
        if self.kept_rows is not None:
            self.kept_rows += other.kept_rows or ()

    def about(self, origin: Tensor | None) -> "Sums":
        """Return the sums that the same rows would have given as X - ``origin``. ``None`` subtracts nothing.

        The summed rows move by ``shift``, which changes XᵀT and XᵀX by outer products. T's last column is all ones, so
        the last column of ``cross`` is the sum of the rows.
        """
        if origin is self.origin:
            return self
        zeros = self.gram.new_zeros(self.width)
        shift = (zeros if self.origin is None else self.origin) - (zeros if origin is None else origin)
        cross = torch.addr(self.cross, shift, self.target_gram[-1])
        gram = torch.addr(self.gram, self.cross[:, -1], shift).addr_(shift, cross[:, -1])
        return replace(self, gram=gram, cross=cross, origin=origin)

    def _mean_gram(self, width: int) -> Tensor:
        return (self.gram[:width, :width] / self.total_weight).tril_()

    def norm_and_y_square(self, width: int) -> tuple[float, float]:
        """Return the norm of the mean Gram matrix of the first ``width`` features, and the targets' mean square.

        With an intercept, that is the mean square of the centred targets. Both numbers leave a GPU together.
        """
        target_gram = self.target_gram / self.total_weight
        squared_mean = target_gram[-1, :-1].square().sum() if self.intercept else 0  # the last row holds y's means
        y_square = target_gram[:-1, :-1].trace() - squared_mean
        norm, mean_square = torch.stack([torch.linalg.matrix_norm(self._mean_gram(width)), y_square]).tolist()
        if not math.isfinite(norm):
            raise ValueError(NOT_FINITE)
        return norm, mean_square

    def normal_equations(self, width: int, norm_and_y_square: tuple[float, float] | None = None) -> NormalEquations:
        """Return the least-squares problem on the first ``width`` features, in new tensors that may be overwritten.

        Giving the ``norm_and_y_square``, if they are known already, spares the host a wait for a GPU.
        """
        norm, y_square = norm_and_y_square or self.norm_and_y_square(width)
        gram = self._mean_gram(width)
        cross, target_gram = self.cross[:width] / self.total_weight, self.target_gram / self.total_weight
        if self.intercept:  # the products with T's column of ones are the means
            x_mean, y_mean = cross[:, -1], target_gram[-1, :-1]
            gram.addr_(x_mean, x_mean, alpha=-1)
        else:
            x_mean, y_mean = cross.new_zeros(width), cross.new_zeros(len(target_gram) - 1)
        rhs = cross[:, :-1] - torch.outer(x_mean, y_mean)
        if self.origin is not None:
            x_mean = x_mean + self.origin[:width]
        return NormalEquations(gram, rhs, y_square, x_mean, y_mean, self.intercept, rounding=self.epsilon * norm)

    def scales_and_rounding(self, width: int, ridge: float) -> tuple[Tensor, float]:
        """Return the scale of each of the first ``width`` features, and the rounding error of the rescaled Gram matrix.

        A feature's scale is √(its mean square + ridge). Rounding moves each entry of the Gram matrix in proportion to
        the scales of its two features. So with each feature divided by its scale, the error is epsilon times the
        matrix's norm, and a huge column does not hide the small ones.
        """
        gram = self.gram[:width, :width]
        scales = (gram.diagonal() / self.total_weight + ridge).sqrt()
        scales = torch.where(scales > 0, scales, 1)
        squared_norm = gram.new_zeros(())
        for start in range(0, width, _NORM_ROWS):
            rows = slice(start, start + _NORM_ROWS)
            squared_norm += (gram[rows] / self.total_weight / scales[rows, None] / scales).tril_(start).square().sum()
        # The ridge, too, is rounded when it is added, so the norm is at least that of the unit diagonal.
        return scales, self.epsilon * max(float(squared_norm.sqrt()), 1.0)
