"""Samples that are arrays of any shape, images or texts: the kinds of their inputs, and their preprocessing.

A *row* is one sample, flattened. Its ``Form`` is the shape and the dtype that turn a row back into the sample. A
*reading* holds the rules by which samples become rows, so that new samples can be read in the same way.
"""

import functools
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from torch_noiseinj._util.schema import Model
from torch_noiseinj._util.tensors import is_sparse, real_tensor
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.dataset import Inputs, NewSamples, Preprocessing, is_for_linear_model
from torch_noiseinj.data.readers.folders import images_in
from torch_noiseinj.data.readers.images import PixelRange, is_image_file, read_new_images
from torch_noiseinj.data.readers.names import positional_name
from torch_noiseinj.data.readers.on_disk import OnDisk
from torch_noiseinj.data.sample_files import inputs_in
from torch_noiseinj.data.scaling import Scaling
from torch_noiseinj.features import Identity
from torch_noiseinj.fit.rows.design import Design, SparseDesign, StreamedDesign
from torch_noiseinj.samples.batches import LONGEST_TEXT, Form, are_texts, as_images, as_rows, scale_caution
from torch_noiseinj.samples.repeats import Comparable
from torch_noiseinj.samples.repeats.inputs import MOST_TABLE_COLUMNS
from torch_noiseinj.samples.repeats.vectors import sketched
from torch_noiseinj.samples.sparse import as_sparse, take
from torch_noiseinj.samples.streamed import Rows, StreamedRows, a_few, held_if_small, pieces

_VALUES_AT_ONCE = 2**24  # of new samples in files, which are read into memory together
MAX_BYTE = 255


def are_pillow_images(x: Any) -> bool:
    """Return whether ``x`` is a list or a tuple of Pillow's images, judging by its first item."""
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Image.Image)


def sample_shape(x: Any) -> tuple[int, ...]:
    """Return the shape of one sample in the batch ``x``, without converting the batch. That of a text is ()."""
    return np.shape(x[0]) if isinstance(x, list | tuple) and x else tuple(np.shape(x)[1:])


def is_dense_matrix(x: Any) -> bool:
    """Return whether ``x`` is a dense batch in which each sample is a flat row."""
    return len(sample_shape(x)) == 1 and not is_sparse(x)


def _image_files(path: Path) -> tuple[list[Path], list[str]]:
    """Return the images in the folder ``path``, or that one file, and the names to show beside their predictions."""
    if not path.is_dir():
        return [path], [path.name]
    if not (files := images_in(path)):
        raise ValueError(f"{str(path)!r} holds no images")
    return files, [file.relative_to(path).as_posix() for file in files]


class ArrayReading(Model):
    """How samples, as the user gives them, become flat rows before any scaling."""

    # "images" get their channels first and pixels in [0, 1]. "bytes" are images that go to a user's network as the
    # bytes that they were; their rows are in [0, 1] too.
    kind: Literal["arrays", "images", "bytes"]
    shape: tuple[int, ...] | None = None  # of one sample; None for text
    kept_columns: list[int] | None = None  # of a matrix, if some were left out
    deep_range: PixelRange | None = None  # the values that become 0 and 1, if the images had more than 8 bits
    first_index: int = 1  # from which a LIBSVM file counts its columns

    def flattened(self, x: Any) -> tuple[Tensor, Form]:
        """Return a dense batch as one flat row for each sample, on the CPU, and the form of a sample.

        The pixels of images are scaled to [0, 1]. If the training images had more than 8 bits, and ``x`` has values
        above 255 too, it is scaled by their ``deep_range``.
        """
        x = x.cpu() if torch.is_tensor(x) else x
        if self.kind == "images":
            if self.deep_range is not None and ((values := real_tensor("x", x).double()) > MAX_BYTE).any():
                low, high = self.deep_range
                x = (values - low) / (high - low)
            return as_rows("x", as_images("x", x))
        rows, form = as_rows("x", x, keeps_integers=True)
        if self.kind == "bytes":  # the form's dtype tells that the user's network gets these rows as bytes again
            return rows.float() / MAX_BYTE, form._replace(dtype=torch.uint8)
        return rows, form

    def with_shape(self, shape: tuple[int, ...] | None) -> Self:
        return self.model_copy(update={"shape": shape})


class ArrayPreprocessing(Preprocessing):
    """How arrays, images or texts become a matrix: ``reading`` flattens them, and ``scaling`` standardises them."""

    reading: ArrayReading
    span: tuple[float, float] | None = None  # the lowest and the highest value in the training samples' rows
    scaling: Any = Field(exclude=True)  # a ``Scaling``, which a model's file holds as arrays

    def encode(self, inputs: "ArrayInputs") -> Rows:
        return inputs.mapped(self.scaling.applied).rows

    def _encode_batch(self, x: Any, may_be_sparse: bool) -> Tensor:
        """Flatten and scale a batch of new samples, or a single one.

        A shape other than the training samples' is an error, and values on a very different scale give a warning.
        """
        shape = self.reading.shape
        # A single grey image may come without its axis of channels.
        is_single_sample = shape and (np.shape(x) == shape or (1, *np.shape(x)) == shape)
        if is_single_sample:
            x = x[None] if hasattr(x, "shape") else [x]
        inputs = kind_of(x).read(x, self.reading)
        if (new_shape := inputs.reading.shape) != shape:
            raise ValueError(f"the model takes a batch of samples like {shape or 'text'}, got {new_shape or 'text'}")
        inputs = inputs.with_columns(self.reading.kept_columns)
        if self.span and (caution := inputs.caution_on_scale("the new samples", self.span)):
            warnings.warn(caution, stacklevel=4)
        return self.scaling.applied(inputs.rows if may_be_sparse else inputs.rows.to_dense())

    def _batches(self, samples: Any) -> list[Any]:
        """Cut a list of images, or an array that is mapped from a file, into batches that fit in memory."""
        count = max(1, _VALUES_AT_ONCE // math.prod(self.reading.shape or ()))
        return [samples[start : start + count] for start in range(0, len(samples), count)]

    def read(self, x: Any, keep: Sequence[str], options: Mapping[str, Any], may_be_sparse: bool) -> NewSamples:
        """Read and encode new samples: a batch, Pillow's images, a file of arrays, an image file or a folder."""
        if keep or options:
            raise ValueError("--keep and the options for reading are for models of tables; leave them out")
        file_names = None  # is set if ``x`` becomes a list of image files
        if isinstance(x, str | os.PathLike):
            path = Path(x).expanduser()
            if path.is_dir() or is_image_file(path):
                x, file_names = _image_files(path)
            else:
                x = inputs_in(path, self.reading.first_index, self.reading.shape)
        if isinstance(x, np.memmap) and x.ndim > 1 and x.size > _VALUES_AT_ONCE:
            return NewSamples(self._encode_batch(batch, may_be_sparse) for batch in self._batches(x))
        if are_pillow_images(x) and self.reading.kind != "images":
            x = np.stack(x)  # such a model takes their raw pixels
        if file_names is None and not are_pillow_images(x):
            return NewSamples([self._encode_batch(x, may_be_sparse)])

        # What remains is a list of image files or of Pillow's images. They are decoded one batch at a time.
        if self.reading.kind != "images" or self.reading.shape is None:
            raise ValueError("this model was not fitted on images; give it an NPY, NPZ or .pt file")
        shape, deep_range = self.reading.shape, self.reading.deep_range
        batches = (
            self._encode_batch(read_new_images(images, shape, deep_range), may_be_sparse) for images in self._batches(x)
        )
        return NewSamples(batches, None if file_names is None else pd.DataFrame({"file": file_names}))


@dataclass(frozen=True)
class ArrayInputs(Inputs):
    """Dense arrays or images in memory, as flat rows before they are scaled. The other kinds are subclasses."""

    # What ``compare`` takes for this kind unless it is told otherwise. Without methods, those of the command hold.
    default_features: ClassVar[str] = "random"
    default_methods: ClassVar[tuple[str, ...]] = ()
    range_begins: ClassVar[str] = "from"  # the words before the lowest value in the ``summary``

    rows: Any  # a matrix with one flat row for each sample
    form: Form
    reading: ArrayReading

    @classmethod
    def read(cls, x: Any, reading: ArrayReading) -> "ArrayInputs":
        """Flatten a batch of this kind. The result's ``reading`` has the shape of its samples."""
        rows, form = reading.flattened(x)
        return cls(rows, form, reading.with_shape(form.shape))

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def examples(self) -> Tensor:
        """The values by which the scale of the samples is judged."""
        return self.rows

    @property
    def span(self) -> tuple[float, float] | None:
        """The lowest and the highest value, by which a change of units shows in new samples. ``None`` if it cannot."""
        return (float(self.examples.min()), float(self.examples.max())) if self.form.is_continuous else None

    def caution_on_scale(self, name: str, training_span: tuple[float, float]) -> str | None:
        """Return a warning's text if these samples, called ``name``, seem to be in other units than in training."""
        return scale_caution(name, self.examples, training_span)

    def check_options(self, options: SourceOptions) -> None:
        """Raise an error if the features or the scaling of the run do not suit this kind of inputs."""

    def summary(self, x: Any, remark: str) -> str:
        """Return the sentence that says how many samples the batch ``x`` had, and their shape and range.

        The range is written with 3 digits, or with as many as it takes for its two ends to differ.
        """
        low, high = map(float, self.examples.aminmax())
        digits = next((count for count in range(3, 17) if f"{low:.{count}g}" != f"{high:.{count}g}"), 3)
        noun = "samples" if self.reading.kind == "arrays" else "images"
        span = f"{self.range_begins} {low:.{digits}g} to {high:.{digits}g}"
        return f"{len(self.rows):,} {noun} of shape {self.form.shape}, {span}{remark}."

    def contents(self) -> list[np.ndarray]:
        """Return the arrays whose hash identifies these inputs."""
        return [self.rows.numpy()]

    def numbers(self) -> np.ndarray:
        """Return the rows as a NumPy matrix. For the other kinds of inputs it has no columns."""
        return self.rows.numpy()

    def possible_counters(self) -> dict[str, np.ndarray]:
        """Return by their names the columns that could count the rows."""
        numbers = self.numbers()
        return {positional_name(column + 1): numbers[:, column] for column in _where_counters_stand(numbers.shape[1])}

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return these inputs with their rows changed by a ``function`` that treats each row on its own."""
        return replace(self, rows=function(self.rows))

    def with_columns(self, columns: list[int] | None) -> "ArrayInputs":
        """Return only those columns of a matrix, or all for ``None``."""
        return self if columns is None else self.mapped(lambda rows: rows[:, columns])

    def aligned_with(self, test: "ArrayInputs") -> tuple["ArrayInputs", "ArrayInputs"]:
        """Return these training inputs and those of a ``test`` part, with the same columns and dtype in both."""
        if test.rows.is_sparse != self.rows.is_sparse:
            raise ValueError("its inputs and those for training must both be sparse, or both dense")
        return self, test.with_columns(self.reading.kept_columns).mapped(lambda rows: rows.to(self.rows.dtype))

    def take(self, rows: np.ndarray) -> "ArrayInputs":
        return replace(self, rows=take(self.rows, rows))

    def without(self, names: Sequence[str]) -> Self:
        """Return these inputs without the columns of those ``names``, and record in the ``reading`` which ones remain.

        The names are "column 1", "column 2", ... They count the columns of the original matrix, even if some are gone
        already.
        """
        if not names:
            return self
        originals = self.reading.kept_columns or range(self.width)  # each present column's original index
        kept = [place for place, column in enumerate(originals) if positional_name(column + 1) not in names]
        reading = self.reading.model_copy(update={"kept_columns": [originals[place] for place in kept]})
        rows = self.with_columns(kept).rows
        return replace(self, rows=rows, form=self.form._replace(shape=(len(kept),)), reading=reading)

    def learn(self, scaling: str) -> ArrayPreprocessing:
        learnt = Scaling.learn(self.rows, scaling, has_columns=len(self.form.shape) == 1)
        return ArrayPreprocessing(reading=self.reading, span=self.span, scaling=learnt)

    @functools.cached_property
    def _sketches(self) -> np.ndarray:
        return sketched(self.rows, like=self.rows)

    def comparable(self, following: Any = None) -> Comparable:
        """Return these samples, and then any ``following`` ones, in the form that the search for repeats takes.

        If some are on disk, each sample is replaced by its sketch, a short vector that keeps the distances between
        samples.
        """
        if isinstance(self, StreamedInputs) or isinstance(following, StreamedInputs):
            others = [] if following is None else [sketched(following.rows, like=self.rows)]
            return Comparable.of_numbers(np.vstack([self._sketches, *others]))
        return Comparable.of(self.rows if following is None else torch.cat([self.rows, following.rows]))


def _where_counters_stand(width: int) -> list[int]:
    """Return the columns of a matrix in which a row counter is sought: all, or in a wide one two at each end."""
    return list(range(width)) if width <= MOST_TABLE_COLUMNS else [0, 1, width - 2, width - 1]


class _WithoutPlainNumbers(ArrayInputs):
    """Base class of the kinds whose rows are no dense matrix of numbers in memory."""

    def numbers(self) -> np.ndarray:
        return np.empty((len(self.rows), 0))


class SparseInputs(_WithoutPlainNumbers):
    """A sparse matrix, which only a linear model takes."""

    default_features, default_methods = Identity.name, ("none", "input_dropout")
    is_wide = True
    span = None

    def design_kind(self, samples: int) -> type[Design]:
        return SparseDesign

    @classmethod
    def read(cls, x: Any, reading: ArrayReading) -> ArrayInputs:
        rows = as_sparse("x", x).cpu()
        return cls(rows, Form((x.shape[1],), torch.float64), reading.with_shape((x.shape[1],)))

    @property
    def examples(self) -> Tensor:
        return self.rows.values()

    def caution_on_scale(self, name: str, training_span: tuple[float, float]) -> None:
        return None

    def check_options(self, options: SourceOptions) -> None:
        if not is_for_linear_model(options) or options.data.scaling != "none":
            raise ValueError("sparse inputs need features=identity and no scaling; or make them dense, with toarray()")

    def contents(self) -> list[np.ndarray]:
        return [self.rows.indices().numpy(), self.rows.values().numpy()]

    def with_columns(self, columns: list[int] | None) -> ArrayInputs:
        return self if columns is None else ArrayInputs(self.rows.to_dense()[:, columns], self.form, self.reading)


class TextInputs(_WithoutPlainNumbers):
    """Texts for a network. A row holds the code points of one text, padded with zeros."""

    # Without a network, ``compare`` reads texts as bags of words instead. The methods are those for a network.
    default_features, default_methods = Identity.name, ("none", "inverted_dropout", "feature_noise")

    @classmethod
    def read(cls, x: Any, reading: ArrayReading) -> ArrayInputs:
        return cls(*reading.flattened(x), reading.with_shape(None))

    def check_options(self, options: SourceOptions) -> None:
        if options.data.scaling != "none":
            raise ValueError(f"data.scaling={options.data.scaling} is not for text; set data.scaling=none")

    def summary(self, x: Any, remark: str) -> str:
        too_long = sum(len(text) > LONGEST_TEXT for text in x)
        on_length = f" Of {too_long:,}, only the first {LONGEST_TEXT:,} characters count." if too_long else ""
        return f"{len(x):,} texts.{on_length}"

    def _padded(self, width: int) -> Self:
        return replace(self, rows=pad(self.rows, (0, width - self.width)), form=Form((width,), None))

    def aligned_with(self, test: Any) -> tuple[ArrayInputs, ArrayInputs]:
        width = max(self.width, test.width)
        return self._padded(width), test._padded(width)

    def comparable(self, following: Any = None) -> Comparable:
        following_texts = [] if following is None else self.form.batch(following.rows)
        return Comparable.of(self.form.batch(self.rows) + following_texts)


@dataclass(frozen=True)
class StreamedInputs(_WithoutPlainNumbers):
    """Arrays or images that stay on disk, and are flattened whenever they are read."""

    range_begins = "from about"  # since it is that of the examples

    on_disk: OnDisk

    @classmethod
    def read(cls, x: OnDisk, reading: ArrayReading) -> ArrayInputs:
        """Return inputs whose rows are read from ``x``, checked and flattened only when they are asked for.

        Image files are scaled to [0, 1] as they are decoded, and bytes have a fixed scale. For any other array of
        images, one scale is chosen here from all its pixels, so that it does not depend on which samples are read.
        """
        is_one_array = len(x.files) == 1
        needs_scale = reading.kind == "images" and is_one_array and x.dtype != np.uint8
        low, high = _pixel_range(x, reading.deep_range) if needs_scale else (0, 1)

        def flattened(positions: np.ndarray) -> tuple[Tensor, Form]:
            values = x[positions]
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                is_finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
                raise ValueError(f"x contains NaN or infinity, in sample {positions[~is_finite][0]}")
            return reading.flattened((values - low) / (high - low) if needs_scale else values)

        example, form = flattened(a_few(np.arange(len(x))))  # a few samples show the rows' length and dtype
        rows = StreamedRows(lambda positions: flattened(positions)[0], len(x), example.shape[1], example.dtype)
        return cls(rows, form, reading.with_shape(form.shape), on_disk=x)

    @functools.cached_property
    def examples(self) -> Tensor:
        return a_few(self.rows)

    def contents(self) -> list[np.ndarray]:
        return [np.array([self.on_disk.checksum(), self.on_disk.is_read_in_part, *self.rows.shape])]

    def possible_counters(self) -> dict[str, np.ndarray]:
        """Return by their names the columns that could count the rows, as 1, 2, 3, ... does.

        To save reading, a column is skipped if it has a fraction in the few samples of ``examples``.
        """
        has_fractions = self.examples.frac().any(0)
        columns = [column for column in _where_counters_stand(self.width) if not has_fractions[column]]
        if not columns:
            return {}
        values = torch.cat([piece[:, columns] for piece in pieces(self.rows)]).numpy()
        return {positional_name(column + 1): values[:, place] for place, column in enumerate(columns)}

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, rows=self.rows.mapped(function))

    def design_kind(self, samples: int) -> type[Design]:
        return Design if self.rows.subset(slice(samples)).is_small else StreamedDesign

    def take(self, rows: np.ndarray) -> ArrayInputs:
        """Return the inputs of the samples at those positions, in memory if they are few enough."""
        subset = self.rows.subset(rows)
        if subset.is_small:
            return ArrayInputs(held_if_small(subset), self.form, self.reading)
        return replace(self, rows=subset)


def _pixel_range(x: OnDisk, deep_range: PixelRange | None) -> PixelRange:
    """Return the values that become 0 and 1 in an array of images on disk, as they would if it were in memory.

    Values above 255 take the ``deep_range`` of images with more than 8 bits. Whole numbers up to 255 are taken for
    bytes. Any other values stay as they are.
    """
    _, highest, are_whole = x.extremes()
    if deep_range is not None and highest > MAX_BYTE:
        return deep_range
    return (0.0, MAX_BYTE) if are_whole and 1 < highest <= MAX_BYTE else (0.0, 1.0)


def kind_of(x: Any) -> type[ArrayInputs]:
    """Return the class that reads the batch ``x``. Only here are the kinds of inputs told apart."""
    if isinstance(x, OnDisk):
        return StreamedInputs
    if is_sparse(x):
        return SparseInputs
    return TextInputs if are_texts(x) else ArrayInputs
