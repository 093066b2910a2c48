"""Samples that are arrays of any shape, images or texts: their data set, and their preprocessing."""

import functools
import hashlib
import math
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

from torch_noiseinj._util.checks import required
from torch_noiseinj._util.schema import Model
from torch_noiseinj._util.tensors import is_sparse, real_tensor
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.columns.decide import AS_ROW_NUMBERS
from torch_noiseinj.data.counters import needless_counters
from torch_noiseinj.data.dataset import (
    DIGEST_LENGTH,
    MIN_SAMPLES,
    MIN_SAMPLES_WITH_TEST_PART,
    Dataset,
    HeldOutPart,
    Inputs,
    NewSamples,
    Preprocessing,
)
from torch_noiseinj.data.readers.folders import images_in
from torch_noiseinj.data.readers.images import PixelRange, choose_pixel_range, is_image_file, read_new_images
from torch_noiseinj.data.readers.names import listed, positional_name
from torch_noiseinj.data.readers.on_disk import OnDisk
from torch_noiseinj.data.sample_files import Labelled, Samples, inputs_in
from torch_noiseinj.data.scaling import Scaling
from torch_noiseinj.data.streaming import extremes, possible_counters, streamed_rows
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
from torch_noiseinj.samples.repeats.sketches import comparable_sketches, sketched
from torch_noiseinj.samples.row_order import is_certain_counter
from torch_noiseinj.samples.sparse import as_sparse, entries, take
from torch_noiseinj.samples.streamed import Rows, StreamedRows, a_few, held_if_small

_VALUES_AT_ONCE = 2**24  # of new samples in files, which are read into memory together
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

    def rows_of(self, x: Any) -> tuple[Rows, Form]:
        """Do what ``flattened`` does, but leave samples that are on disk there."""
        if not isinstance(x, OnDisk):
            return self.flattened(x)
        if self.kind != "images" or x.dtype == np.uint8 or len(x.files) > 1:
            return streamed_rows(x, self.flattened)
        # The scale of an array's pixels must be decided once for all, and not by each piece.
        low, (_, highest, are_whole) = 0.0, extremes(x)
        high = _MAX_BYTE if are_whole and 1 < highest <= _MAX_BYTE else 1.0
        if self.deep_range is not None and highest > _MAX_BYTE:
            low, high = self.deep_range
        return streamed_rows(x, lambda values: self.flattened((values - low) / (high - low)))

    def select_columns(self, rows: Any) -> Any:
        """Return only the ``kept_columns`` of the rows, or all if none were left out."""
        if self.kept_columns is None:
            return rows
        return (
            rows.mapped(self.select_columns)
            if isinstance(rows, StreamedRows)
            else rows.to_dense()[:, self.kept_columns]
        )


class ArrayPreprocessing(Preprocessing):
    """How arrays, images or texts become a matrix: ``reading`` flattens them, and ``scaling`` standardises them."""

    reading: ArrayReading
    span: tuple[float, float] | None = None  # the lowest and the highest value in the training samples' rows
    scaling: Any = Field(exclude=True)  # a ``Scaling``, which a model's file holds as arrays

    def encode(self, inputs: "ArrayInputs") -> Rows:
        rows = inputs.rows
        return rows.mapped(self.scaling.applied) if isinstance(rows, StreamedRows) else self.scaling.applied(rows)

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

    def _batches(self, samples: Any) -> list[Any]:
        """Cut a list of images, or an array that is mapped from a file, into batches that fit in memory."""
        count = max(1, _VALUES_AT_ONCE // math.prod(self.reading.shape or ()))
        return [samples[start : start + count] for start in range(0, len(samples), count)]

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
        if isinstance(x, np.memmap) and x.ndim > 1 and x.size > _VALUES_AT_ONCE:
            return NewSamples(self._encode_batch(batch, may_be_sparse) for batch in self._batches(x))
        if file_names is None and not (are_pillow_images(x) and self.reading.kind == "images"):
            return NewSamples([self._encode_batch(np.stack(x) if are_pillow_images(x) else x, may_be_sparse)])
        if self.reading.kind != "images" or self.reading.shape is None:
            raise ValueError("this model was not fitted on images; give it an NPY, NPZ or .pt file")
        shape, deep_range = self.reading.shape, self.reading.deep_range
        batches = (
            self._encode_batch(read_new_images(images, shape, deep_range), may_be_sparse) for images in self._batches(x)
        )
        return NewSamples(batches, None if file_names is None else pd.DataFrame({"file": file_names}))


@dataclass(frozen=True)
class ArrayInputs(Inputs):
    """Arrays, images or texts as flat rows, before they are scaled."""

    rows: Rows  # one flat row for each sample
    sample_form: Form
    reading: ArrayReading

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def form(self) -> Form:
        return self.sample_form

    @property
    def is_sparse(self) -> bool:
        return self.rows.is_sparse

    @functools.cached_property
    def examples(self) -> Tensor:
        """All rows if they are in memory, and else a few of them."""
        return a_few(self.rows) if isinstance(self.rows, StreamedRows) else self.rows

    @property
    def span(self) -> tuple[float, float] | None:
        """The lowest and the highest value of the ``examples``; ``None`` unless they are dense and continuous."""
        if self.is_sparse or not self.form.is_continuous:
            return None
        return float(self.examples.min()), float(self.examples.max())

    def stays_on_disk(self, samples: int) -> bool:
        return isinstance(self.rows, StreamedRows) and not self.rows.subset(slice(samples)).is_small

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, rows=held_if_small(take(self.rows, rows)))

    def without(self, names: Sequence[str]) -> Self:
        if not names:
            return self
        originals = self.reading.kept_columns or range(self.width)
        places = [place for place, column in enumerate(originals) if positional_name(column + 1) not in names]
        rows = self.rows[:, places] if isinstance(self.rows, Tensor) else self.rows.mapped(lambda x: x[:, places])
        reading = self.reading.model_copy(update={"kept_columns": [originals[place] for place in places]})
        return replace(self, rows=rows, sample_form=self.form._replace(shape=(len(places),)), reading=reading)

    def learn(self, scaling: str) -> ArrayPreprocessing:
        learnt = Scaling.learn(self.rows, scaling, has_columns=len(self.form.shape) == 1)
        return ArrayPreprocessing(reading=self.reading, span=self.span, scaling=learnt)

    @functools.cached_property
    def _sketches(self) -> np.ndarray:
        return sketched(self.rows, self.rows)

    def comparable(self, following: Self | None = None) -> Comparable:
        """Return these samples, and then any ``following`` ones, for the search for repeats."""
        parts = [part.rows for part in (self, following) if part is not None]
        held = [part for part in parts if isinstance(part, Tensor)]
        if len(held) < len(parts):
            return comparable_sketches(np.vstack([self._sketches, *(sketched(part, parts[0]) for part in parts[1:])]))
        rows = held[0] if following is None else torch.cat(held)
        return Comparable.of(self.form.batch(rows) if self.form.is_text else rows)

    def numbers(self) -> np.ndarray:
        """Return the rows as a NumPy matrix, which has no columns at all if they are sparse, streamed or texts."""
        if isinstance(self.rows, StreamedRows) or self.is_sparse or self.form.is_text:
            return np.empty((len(self.rows), 0))
        return self.rows.numpy()


def _choose_reading(samples: Samples, options: SourceOptions) -> ArrayReading:
    """Decide whether the samples are read as images, as bytes for the user's own network, or as plain arrays."""
    x, deep_range = samples.train.x, samples.deep_range
    if options.data.name == "images":
        holds_integers = "int" in str(getattr(x, "dtype", ""))
        if deep_range is None and holds_integers and not str(x.dtype).endswith("uint8") and len(x):
            low, high = extremes(x)[:2] if isinstance(x, OnDisk) else map(float, real_tensor("x", x).double().aminmax())
            deep_range = choose_pixel_range(low, high) if high > _MAX_BYTE else None
        return ArrayReading(kind="images", deep_range=deep_range)
    is_for_network = Frozen.name in options.features and options.data.scaling == "none"
    are_bytes = is_for_network and are_byte_images(a_few(x, 1) if isinstance(x, OnDisk) else x)
    return ArrayReading(kind="bytes" if are_bytes else "arrays", first_index=samples.first_index)


def _training_inputs(samples: Samples, options: SourceOptions) -> ArrayInputs:
    """Flatten the training samples into rows, and refuse too few of them, or a scaling that does not suit them."""
    reading, scaling = _choose_reading(samples, options), options.data.scaling
    rows, form = reading.rows_of(samples.train.x)
    if rows.is_sparse and (options.features != [Identity.name] or scaling != "none"):
        raise ValueError("sparse inputs need features=identity and no scaling; or make them dense, with toarray()")
    if len(rows) < (fewest := MIN_SAMPLES if samples.test is None else MIN_SAMPLES_WITH_TEST_PART):
        raise ValueError(f"there are {len(rows)} samples, but a run needs at least {fewest}")
    if scaling != "none" and form.is_text:
        raise ValueError(f"data.scaling={scaling} is not for text; set data.scaling=none")
    if scaling != "none" and not form.is_continuous:
        form = form._replace(dtype=rows.dtype)
    if form.is_text and samples.test is not None:  # the rows must have room for the texts of both parts
        test_texts = [text for text in samples.test.x if isinstance(text, str)]
        form = Form((text_length([*samples.train.x, *test_texts]),), None)
        rows = text_rows(samples.train.x, form.shape[0])
    return ArrayInputs(rows, form, reading.model_copy(update={"shape": None if form.is_text else form.shape}))


def _without_counters(
    inputs: ArrayInputs, target: Target, units: Units | None, options: SourceOptions
) -> tuple[ArrayInputs, list[str]]:
    """Drop the columns of a matrix that count its rows. Return the inputs, and a note if any were dropped."""
    is_dense_matrix = len(inputs.form.shape) == 1 and not (inputs.form.is_text or inputs.is_sparse)
    is_for_network = any(issubclass(FEATURE_MAPS[name], Frozen) for name in options.features)  # which may take IDs
    if is_for_network or not is_dense_matrix:
        return inputs, []
    columns = possible_counters(inputs.rows)
    counters = [name for name, values in columns.items() if is_certain_counter(name, values)]
    if len(counters) == inputs.width:
        return inputs, []
    doubtful = {name: values for name, values in columns.items() if name not in counters}
    counters += needless_counters(inputs.without(counters), doubtful, target, units, options.data)
    return inputs.without(counters), [f"Left out, {AS_ROW_NUMBERS}: {listed(counters)}."] if counters else []


def _test_part(test: Labelled, inputs: ArrayInputs, target: Target, training_groups: Any) -> HeldOutPart:
    """Read a given test part as the training ``inputs`` were read, and check that its samples are like those."""
    try:
        rows, form = inputs.reading.rows_of(test.x)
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
    rows, dtype = inputs.reading.select_columns(rows), inputs.rows.dtype
    test_inputs = replace(inputs, rows=rows.to(dtype) if torch.is_tensor(rows) else rows.mapped(lambda x: x.to(dtype)))
    if test.groups is None or training_groups is None:
        return HeldOutPart(test_inputs, y)
    return HeldOutPart(test_inputs, y, Units.of(test.groups), np.isin(test.groups, training_groups))


def _digest(
    samples: Samples,
    inputs: ArrayInputs,
    target: Target,
    units: Units | None,
    test: HeldOutPart | None,
    stratifies: bool,
) -> str:
    """Return a short hash of the samples, their targets and units, any test part, and whether splits are stratified."""

    def contents(rows: Rows, given: Labelled | None) -> list[np.ndarray]:
        if isinstance(rows, StreamedRows):
            x = required("samples", given).x
            return [np.array([x.checksum(), x.is_read_in_part, *rows.shape])]
        return [rows.indices().numpy(), rows.values().numpy()] if rows.is_sparse else [rows.numpy()]

    digest = hashlib.sha256(repr((inputs.form, target.classes, target.classes is None or not stratifies)).encode())
    parts = [*contents(inputs.rows, samples.train), target.y, *([] if units is None else [units.labels])]
    if test is not None:
        parts += [
            *contents(test.inputs.rows, samples.test),
            test.y,
            *([] if test.groups is None else [test.groups.labels]),
        ]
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
    low, high = map(float, entries(inputs.examples).aminmax())
    digits = next(
        (count for count in range(3, 17) if f"{low:.{count}g}" != f"{high:.{count}g}"), 3
    )  # to tell them apart
    noun = "samples" if reading.kind == "arrays" else "images"
    scaled = "" if scaling == "none" else ", to be standardised (data.scaling)"
    span = f"{'from about' if isinstance(inputs.rows, StreamedRows) else 'from'} {low:.{digits}g} to {high:.{digits}g}"
    lines = [f"{count:,} {noun} of shape {inputs.form.shape}, {span}{scaled}."]
    if reading.kind == "bytes":
        lines.append("Your own code gets them as bytes. The strength of noise is a share of their range: 0.1 is 25.5.")
    if reading.deep_range is not None:
        low, high = reading.deep_range
        lines.append(f"Pixels have more than 8 bits. In all images, {low:g} became 0 and {high:g} became 1.")
    return lines


def array_dataset(samples: Samples, options: SourceOptions) -> Dataset:
    """Check samples that are arrays, images or texts, and return their data set."""
    data, train, scaling = options.data, samples.train, required("data.scaling", options.data.scaling)
    inputs, notes = _training_inputs(samples, options), list(samples.notes)
    count = len(inputs.rows)
    units = None if train.groups is None else units_of_groups(train.groups, count)
    target = target_of_array(train.y, count, data.task, inputs.numbers, has_test=samples.test is not None)
    inputs, counter_notes = _without_counters(inputs, target, units, options)
    notes += counter_notes
    test = None if samples.test is None else _test_part(samples.test, inputs, target, train.groups)
    span = inputs.span
    caution = scale_caution("the test samples", test.inputs.examples, span) if test and span else None
    return Dataset(
        inputs=inputs,
        target=target,
        units=units,
        test=test,
        sources=pd.Series(range(count), None if train.files is None else pd.Index(train.files, name="file")),
        scaling=scaling,
        digest=_digest(samples, inputs, target, units, test, data.stratify),
        description=[*_summary(inputs, samples, scaling), *describe_target("Target", target, data.task), *notes],
        cautions=[caution] if caution else [],
        spread=float(inputs.examples[:_SPREAD_ROWS].std()) if span and scaling == "none" else 1.0,
        is_read_in_part=isinstance(train.x, OnDisk) and train.x.is_read_in_part,
    )
