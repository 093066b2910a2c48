"""Samples that are arrays of any shape, images or texts: their data set, and their preprocessing."""

import hashlib
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from torch_noiseinj._util.schema import Model
from torch_noiseinj._util.tensors import is_sparse, real_tensor
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.columns.matrices import counter_columns, time_column
from torch_noiseinj.data.columns.units import time_note
from torch_noiseinj.data.dataset import (
    DIGEST_LENGTH,
    MIN_SAMPLES,
    Dataset,
    HeldOutPart,
    Inputs,
    NewSamples,
    Preprocessing,
)
from torch_noiseinj.data.readers.folders import images_in
from torch_noiseinj.data.readers.images import PixelRange, choose_pixel_range, is_image_file, read_new_images
from torch_noiseinj.data.sample_files import Labelled, Samples, inputs_in
from torch_noiseinj.data.scaling import Scaling
from torch_noiseinj.data.target import Target, describe_target, held_out_targets, target_of_array
from torch_noiseinj.features import FEATURE_MAPS, Frozen, Identity
from torch_noiseinj.samples.batches import (
    LONGEST_TEXT,
    Form,
    are_byte_images,
    as_images,
    as_rows,
    scale_caution,
    text_length,
    text_rows,
)
from torch_noiseinj.samples.partitions import Units, units_of_groups
from torch_noiseinj.samples.repeats import Comparable
from torch_noiseinj.samples.sparse import as_sparse, entries, take

_FILES_AT_ONCE = 1024  # how many new images are read into memory together
_SPREAD_ROWS = 1000  # the inputs' standard deviation is estimated from this many first samples
_MAX_BYTE = 255


def are_pillow_images(x: Any) -> bool:
    """Return whether ``x`` is a list or a tuple of Pillow's images, judging by its first item."""
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Image.Image)


def _exceeds_a_byte(x: Any) -> bool:
    """Return whether any value is above 255."""
    values = real_tensor("x", x)
    return bool(values.numel()) and float(values.max()) > _MAX_BYTE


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
        """Return a batch as one flat row for each sample, on the CPU, and the form of a sample.

        The pixels of images are scaled to [0, 1].
        """
        x = x.cpu() if torch.is_tensor(x) else x
        if is_sparse(x):
            return as_sparse("x", x), Form((x.shape[1],), torch.float64)
        if self.kind == "images":
            if self.deep_range is not None and _exceeds_a_byte(x):
                low, high = self.deep_range
                x = (real_tensor("x", x).double() - low) / (high - low)
            return as_rows("x", as_images("x", x))
        rows, form = as_rows("x", x, keeps_integers=True)
        return (rows.float() / _MAX_BYTE, form._replace(dtype=torch.uint8)) if self.kind == "bytes" else (rows, form)

    def select_columns(self, rows: Tensor) -> Tensor:
        """Return only the ``kept_columns`` of the rows, or all if none were left out."""
        return rows if self.kept_columns is None else rows.to_dense()[:, self.kept_columns]


class ArrayPreprocessing(Preprocessing):
    """How arrays, images or texts become a matrix: ``reading`` flattens them, and ``scaling`` standardises them."""

    reading: ArrayReading
    span: tuple[float, float] | None = None  # the lowest and the highest value in the training samples' rows
    scaling: Any = Field(exclude=True)  # a ``Scaling``, which a model's file holds as arrays

    def encode(self, inputs: "ArrayInputs") -> Tensor:
        return self.scaling.applied(inputs.rows)

    def _encode_batch(self, x: Any, may_be_sparse: bool) -> Tensor:
        """Flatten and scale a batch of new samples, or a single one.

        A shape other than the training samples' is an error, and values on a very different scale give a warning.
        """
        shape = self.reading.shape
        if shape and np.shape(x) in (shape, shape[1:] if shape[0] == 1 else None):
            x = x[None] if hasattr(x, "shape") else [x]  # a single sample
        rows, form = self.reading.flattened(x)
        if (new_shape := None if form.is_text else form.shape) != shape:
            raise ValueError(f"the model takes a batch of samples like {shape or 'text'}, got {new_shape or 'text'}")
        rows = self.reading.select_columns(rows)
        if self.span and not rows.is_sparse and (caution := scale_caution("the new samples", rows, self.span)):
            warnings.warn(caution, stacklevel=4)
        return self.scaling.applied(rows if may_be_sparse else rows.to_dense())

    def _image_batches(self, images: Sequence[Any]) -> list[Sequence[Any]]:
        """Cut a list of images into batches that fit in memory. Refuse it if the model is not for images."""
        if self.reading.kind != "images" or self.reading.shape is None:
            raise ValueError("this model was not fitted on images; give it an NPY, NPZ or .pt file")
        return [images[start : start + _FILES_AT_ONCE] for start in range(0, len(images), _FILES_AT_ONCE)]

    def read(self, x: Any, keep: Sequence[str], options: Mapping[str, Any], may_be_sparse: bool) -> NewSamples:
        """Read and encode new samples: a batch, Pillow's images, a file of arrays, an image file or a folder."""
        if keep or options:
            raise ValueError("--keep and the options for reading are for models of tables; leave them out")
        file_names = None
        if isinstance(x, str | os.PathLike):
            path = Path(x).expanduser()
            if path.is_dir() or is_image_file(path):
                x, file_names = _image_files(path)
            else:
                x = inputs_in(path, self.reading.first_index, self.reading.shape)
        if file_names is None and not (are_pillow_images(x) and self.reading.kind == "images"):
            return NewSamples([self._encode_batch(np.stack(x) if are_pillow_images(x) else x, may_be_sparse)])
        shape, deep_range = self.reading.shape or (), self.reading.deep_range
        batches = (
            self._encode_batch(read_new_images(images, shape, deep_range), may_be_sparse)
            for images in self._image_batches(x)
        )
        return NewSamples(batches, None if file_names is None else pd.DataFrame({"file": file_names}))


@dataclass(frozen=True)
class ArrayInputs(Inputs):
    """Arrays, images or texts as flat rows, before they are scaled."""

    rows: Tensor  # one flat row for each sample
    sample_form: Form
    reading: ArrayReading
    time_column: int | None = None  # the column of ``rows`` with the times that they are split by, if any

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def form(self) -> Form:
        return self.sample_form

    @property
    def is_sparse(self) -> bool:
        return self.rows.is_sparse

    @property
    def span(self) -> tuple[float, float] | None:
        """The lowest and the highest value, or ``None`` unless the rows are dense and hold continuous values."""
        if self.is_sparse or not self.form.is_continuous:
            return None
        return float(self.rows.min()), float(self.rows.max())

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, rows=take(self.rows, rows))

    def learn(self, scaling: str) -> ArrayPreprocessing:
        learnt = Scaling.learn(self.rows, scaling, has_columns=len(self.form.shape) == 1)
        return ArrayPreprocessing(reading=self.reading, span=self.span, scaling=learnt)

    def comparable(self, following: Self | None = None) -> Comparable:
        """Return these samples, and then any ``following`` ones, for the search for repeats, without their times."""
        rows = self.rows if following is None else torch.cat([self.rows, following.rows])
        if self.form.is_text:
            return Comparable.of(self.form.batch(rows))
        if self.time_column is not None and self.width > 1:  # a sample that comes again at another time is a repeat
            return Comparable.of(np.delete(rows.numpy(), self.time_column, 1))
        return Comparable.of(rows)

    def numbers(self) -> np.ndarray:
        """Return the rows as a NumPy matrix, which has no columns at all if they are sparse or texts."""
        return np.empty((len(self.rows), 0)) if self.is_sparse or self.form.is_text else self.rows.numpy()


def _choose_reading(samples: Samples, options: SourceOptions) -> ArrayReading:
    """Decide whether the samples are read as images, as bytes for the user's own network, or as plain arrays."""
    x, deep_range = samples.train.x, samples.deep_range
    if options.data.name == "images":
        holds_integers = "int" in str(getattr(x, "dtype", ""))
        if deep_range is None and holds_integers and _exceeds_a_byte(x):
            deep_range = choose_pixel_range(*(float(extreme) for extreme in real_tensor("x", x).double().aminmax()))
        return ArrayReading(kind="images", deep_range=deep_range)
    is_for_network = Frozen.name in options.features and options.data.scaling == "none"
    return ArrayReading(
        kind="bytes" if is_for_network and are_byte_images(x) else "arrays", first_index=samples.first_index
    )


def _training_inputs(samples: Samples, options: SourceOptions) -> ArrayInputs:
    """Flatten the training samples into rows, and refuse too few of them, or a scaling that does not suit them."""
    reading, scaling = _choose_reading(samples, options), options.data.scaling
    rows, form = reading.flattened(samples.train.x)
    if rows.is_sparse and (options.features != [Identity.name] or scaling != "none"):
        raise ValueError("sparse inputs need features=identity and no scaling; or make them dense, with toarray()")
    if len(rows) < MIN_SAMPLES:
        raise ValueError(f"there are {len(rows)} samples, but a run needs at least {MIN_SAMPLES}")
    if scaling != "none" and form.is_text:
        raise ValueError(f"data.scaling={scaling} is not for text; set data.scaling=none")
    if scaling != "none" and not form.is_continuous:
        form = form._replace(dtype=rows.dtype)
    if form.is_text and samples.test is not None:  # the rows must have room for the texts of both parts
        test_texts = [text for text in samples.test.x if isinstance(text, str)]
        form = Form((text_length([*samples.train.x, *test_texts]),), None)
        rows = text_rows(samples.train.x, form.shape[0])
    return ArrayInputs(rows, form, reading.model_copy(update={"shape": None if form.is_text else form.shape}))


def _without_counters(inputs: ArrayInputs) -> tuple[ArrayInputs, list[str]]:
    """Drop the columns of a matrix that count its rows. Return the inputs, and a note if any were dropped."""
    if not (counters := counter_columns(inputs.rows.numpy())):
        return inputs, []
    kept = [column for column in range(inputs.width) if column not in counters]
    reading = inputs.reading.model_copy(update={"kept_columns": kept})
    positions = ", ".join(str(column + 1) for column in counters)
    note = f"Left out, as row numbers (data.numeric keeps a column): column {positions}, counted from 1."
    return ArrayInputs(reading.select_columns(inputs.rows), inputs.form._replace(shape=(len(kept),)), reading), [note]


def _test_part(test: Labelled, inputs: ArrayInputs, target: Target, training_groups: Any) -> HeldOutPart:
    """Read a given test part as the training ``inputs`` were read, and check that its samples are like those."""
    try:
        rows, form = inputs.reading.flattened(test.x)
        if form.is_text and inputs.form.is_text:
            rows = text_rows(test.x, inputs.width)
        elif form.is_text or form.shape != inputs.reading.shape:
            shapes = [shape or "text" for shape in (None if form.is_text else form.shape, inputs.reading.shape)]
            raise ValueError(f"its samples have the shape {shapes[0]}, and those for training {shapes[1]}")
        if rows.is_sparse != inputs.is_sparse:
            raise ValueError("its inputs and those for training must both be sparse, or both dense")
        y = held_out_targets(test.y, len(rows), target)
    except ValueError as error:
        raise ValueError(f"the test part: {error}") from None
    test_inputs = replace(inputs, rows=inputs.reading.select_columns(rows).to(inputs.rows))
    if test.groups is None or training_groups is None:
        return HeldOutPart(test_inputs, y)
    return HeldOutPart(test_inputs, y, Units.of(test.groups), np.isin(test.groups, training_groups))


def _digest(
    inputs: ArrayInputs, target: Target, units: Units | None, test: HeldOutPart | None, stratifies: bool
) -> str:
    """Return a short hash of the samples, their targets and units, any test part, and whether splits are stratified."""

    def contents(rows: Tensor) -> list[np.ndarray]:
        return [rows.indices().numpy(), rows.values().numpy()] if rows.is_sparse else [rows.numpy()]

    digest = hashlib.sha256(repr((inputs.form, target.classes, target.classes is None or not stratifies)).encode())
    parts = [*contents(inputs.rows), target.y, *([] if units is None else [units.labels])]
    if test is not None:
        parts += [*contents(test.inputs.rows), test.y, *([] if test.groups is None else [test.groups.labels])]
    for part in parts:
        digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()[:DIGEST_LENGTH]


def _summary(inputs: ArrayInputs, samples: Samples, scaling: str) -> list[str]:
    """Return the sentences that tell the user how many samples there are, and their shape and range."""
    count, reading = len(inputs.rows), inputs.reading
    if inputs.form.is_text:
        too_long = sum(len(text) > LONGEST_TEXT for text in samples.train.x)
        on_length = f" Of {too_long:,}, only the first {LONGEST_TEXT:,} characters count." if too_long else ""
        return [f"{count:,} texts.{on_length}"]
    low, high = map(float, entries(inputs.rows).aminmax())
    digits = next(
        (count for count in range(3, 17) if f"{low:.{count}g}" != f"{high:.{count}g}"), 3
    )  # to tell them apart
    noun = "samples" if reading.kind == "arrays" else "images"
    scaled = "" if scaling == "none" else ", to be standardised (data.scaling)"
    lines = [f"{count:,} {noun} of shape {inputs.form.shape}, from {low:.{digits}g} to {high:.{digits}g}{scaled}."]
    if reading.kind == "bytes":
        lines.append("Your own code gets them as bytes. The strength of noise is a share of their range: 0.1 is 25.5.")
    if reading.deep_range is not None:
        low, high = reading.deep_range
        lines.append(f"Pixels have more than 8 bits. In all images, {low:g} became 0 and {high:g} became 1.")
    return lines


def _inspect_columns(
    inputs: ArrayInputs, units: Units | None, options: SourceOptions
) -> tuple[ArrayInputs, Units | None, list[str]]:
    """Drop a matrix's row counters and, unless it has ``units`` already, look for a column of times to split by.

    Return the inputs, the units, and notes on what was found.
    """
    notes: list[str] = []
    if not any(issubclass(FEATURE_MAPS[name], Frozen) for name in options.features):  # a network may well take IDs
        inputs, notes = _without_counters(inputs)
    if units is None and options.data.split == "auto" and (column := time_column(inputs.rows.numpy())) is not None:
        inputs = replace(inputs, time_column=column)
        units = Units.of(inputs.rows[:, column], timed=True)
        original_columns = inputs.reading.kept_columns or range(inputs.width)
        notes.append(time_note(f"column {original_columns[column] + 1}"))
    return inputs, units, notes


def array_dataset(samples: Samples, options: SourceOptions) -> Dataset:
    """Check samples that are arrays, images or texts, and return their data set."""
    data, train = options.data, samples.train
    inputs, notes = _training_inputs(samples, options), list(samples.notes)
    count = len(inputs.rows)
    units = None if train.groups is None else units_of_groups(train.groups, count)
    is_dense_matrix = len(inputs.form.shape) == 1 and not (inputs.form.is_text or inputs.is_sparse)
    if is_dense_matrix:
        inputs, units, column_notes = _inspect_columns(inputs, units, options)
        notes += column_notes
    target = target_of_array(train.y, count, data.task, inputs.numbers)
    test = None if samples.test is None else _test_part(samples.test, inputs, target, train.groups)
    span = inputs.span
    caution = scale_caution("the test samples", test.inputs.rows, span) if test and span else None
    return Dataset(
        inputs=inputs,
        target=target,
        units=units,
        test=test,
        sources=pd.Series(range(count), None if train.files is None else pd.Index(train.files, name="file")),
        digest=_digest(inputs, target, units, test, data.stratify),
        description=[*_summary(inputs, samples, data.scaling), *describe_target("Target", target, data.task), *notes],
        cautions=[caution] if caution else [],
        spread=float(inputs.rows[:_SPREAD_ROWS].std()) if span and data.scaling == "none" else 1.0,
    )
