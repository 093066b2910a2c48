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
from torch_noiseinj.data.dataset import MIN_SAMPLES, Dataset, HeldOutPart, Inputs, NewSamples, Preprocessing
from torch_noiseinj.data.readers.folders import images_in
from torch_noiseinj.data.readers.images import Range, is_image_file, range_of, read_like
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

_FILES_AT_ONCE = 1024


def are_pillow_images(x: Any) -> bool:
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], Image.Image)


def _exceeds_a_byte(x: Any) -> bool:
    values = real_tensor("x", x)
    return bool(values.numel()) and float(values.max()) > 255


class Reading(Model):
    """How samples, as the user gives them, become flat rows before any scaling."""

    # "images" get their channels first and pixels in [0, 1]. "bytes" are images that go to a user's network as the
    # bytes that they were; their rows are in [0, 1] too.
    kind: Literal["arrays", "images", "bytes"]
    shape: tuple[int, ...] | None = None  # of one sample; None for text
    kept_columns: list[int] | None = None  # of a matrix, if some were left out
    deep_range: Range | None = None  # the values that become 0 and 1, if the images had more than 8 bits
    first_index: int = 1  # from which a LIBSVM file counts its columns

    def flattened(self, x: Any) -> tuple[Tensor, Form]:
        """The rows with all their columns, on the CPU, and the form of a sample."""
        x = x.cpu() if torch.is_tensor(x) else x
        if is_sparse(x):
            return as_sparse("x", x), Form((x.shape[1],), torch.float64)
        if self.kind == "images":
            if self.deep_range is not None and _exceeds_a_byte(x):
                low, high = self.deep_range
                x = (real_tensor("x", x).double() - low) / (high - low)
            return as_rows("x", as_images("x", x))
        rows, form = as_rows("x", x, keeps_integers=True)
        return (rows.float() / 255, form._replace(dtype=torch.uint8)) if self.kind == "bytes" else (rows, form)

    def narrowed(self, rows: Tensor) -> Tensor:
        return rows if self.kept_columns is None else rows.to_dense()[:, self.kept_columns]


class ArrayPreprocessing(Preprocessing):
    reading: Reading
    span: tuple[float, float] | None = None  # the lowest and the highest value in the training samples' rows
    scaling: Any = Field(exclude=True)  # a ``Scaling``, which a model's file holds as arrays

    def encode(self, inputs: "ArrayInputs") -> Tensor:
        return self.scaling.applied(inputs.rows)

    def _new_rows(self, x: Any, may_be_sparse: bool) -> Tensor:
        shape = self.reading.shape
        if shape and np.shape(x) in (shape, shape[1:] if shape[0] == 1 else None):
            x = x[None] if hasattr(x, "shape") else [x]  # a single sample
        rows, form = self.reading.flattened(x)
        if (found := None if form.is_text else form.shape) != shape:
            raise ValueError(f"the model takes a batch of samples like {shape or 'text'}, got {found or 'text'}")
        rows = self.reading.narrowed(rows)
        if self.span and not rows.is_sparse and (caution := scale_caution("the new samples", rows, self.span)):
            warnings.warn(caution, stacklevel=4)
        return self.scaling.applied(rows if may_be_sparse else rows.to_dense())

    def _from_images(self, images: Sequence[Any]) -> list[Sequence[Any]]:
        if self.reading.kind != "images" or self.reading.shape is None:
            raise ValueError("this model was not fitted on images; give it an NPY, NPZ or .pt file")
        return [images[start : start + _FILES_AT_ONCE] for start in range(0, len(images), _FILES_AT_ONCE)]

    def read(self, x: Any, keep: Sequence[str], options: Mapping[str, Any], may_be_sparse: bool) -> NewSamples:
        if keep or options:
            raise ValueError("--keep and the options for reading are for models of tables")
        reading, names = self.reading, None
        if isinstance(x, str | os.PathLike):
            path = Path(x).expanduser()
            if path.is_dir() or is_image_file(path):
                x = images_in(path) if path.is_dir() else [path]
                if not x:
                    raise ValueError(f"{str(path)!r} holds no images")
                names = [each.relative_to(path).as_posix() if path.is_dir() else each.name for each in x]
            else:
                x = inputs_in(path, reading.first_index, reading.shape)
        if names is None and not (are_pillow_images(x) and reading.kind == "images"):
            return NewSamples([self._new_rows(np.stack(x) if are_pillow_images(x) else x, may_be_sparse)])
        pixels = (read_like(part, reading.shape or (), reading.deep_range) for part in self._from_images(x))
        batches = (self._new_rows(each, may_be_sparse) for each in pixels)
        return NewSamples(batches, None if names is None else pd.DataFrame({"file": names}))


@dataclass(frozen=True)
class ArrayInputs(Inputs):
    rows: Tensor  # one flat row for each sample
    sample_form: Form
    reading: Reading
    time_column: int | None = None  # among those of ``rows``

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
        """The lowest and the highest value, where those tell the unit."""
        if self.is_sparse or not self.form.is_continuous:
            return None
        return float(self.rows.min()), float(self.rows.max())

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, rows=take(self.rows, rows))

    def learn(self, scaling: str) -> ArrayPreprocessing:
        learnt = Scaling.learn(self.rows, scaling, has_columns=len(self.form.shape) == 1)
        return ArrayPreprocessing(reading=self.reading, span=self.span, scaling=learnt)

    def comparable(self, following: Self | None = None) -> Comparable:
        rows = self.rows if following is None else torch.cat([self.rows, following.rows])
        if self.form.is_text:
            return Comparable.of(self.form.batch(rows))
        if self.time_column is not None and self.width > 1:  # a sample that comes again at another time is a repeat
            return Comparable.of(np.delete(rows.numpy(), self.time_column, 1))
        return Comparable.of(rows)

    def numbers(self) -> np.ndarray:
        """The rows as a matrix, or no columns at all if they are sparse or texts."""
        return np.empty((len(self.rows), 0)) if self.is_sparse or self.form.is_text else self.rows.numpy()


def _reading(samples: Samples, options: SourceOptions) -> Reading:
    x, deep_range = samples.train.x, samples.deep_range
    if options.data.name == "images":
        holds_integers = "int" in str(getattr(x, "dtype", ""))
        if deep_range is None and holds_integers and _exceeds_a_byte(x):
            deep_range = range_of(*(float(each) for each in real_tensor("x", x).double().aminmax()))
        return Reading(kind="images", deep_range=deep_range)
    is_for_network = Frozen.name in options.features and options.data.scaling == "none"
    return Reading(kind="bytes" if is_for_network and are_byte_images(x) else "arrays", first_index=samples.first_index)


def _training_inputs(samples: Samples, options: SourceOptions) -> ArrayInputs:
    reading, scaling = _reading(samples, options), options.data.scaling
    rows, form = reading.flattened(samples.train.x)
    if rows.is_sparse and (options.features != [Identity.name] or scaling != "none"):
        raise ValueError("sparse inputs need features=identity and no scaling; or make them dense, with toarray()")
    if len(rows) < MIN_SAMPLES:
        raise ValueError(f"there are {len(rows)} samples, but a run needs at least {MIN_SAMPLES}")
    if scaling != "none" and form.is_text:
        raise ValueError(f"data.scaling={scaling} is not for text")
    if scaling != "none" and not form.is_continuous:
        form = form._replace(dtype=rows.dtype)
    if form.is_text and samples.test is not None:  # the rows must have room for the texts of both parts
        test_texts = [each for each in samples.test.x if isinstance(each, str)]
        form = Form((text_length([*samples.train.x, *test_texts]),), None)
        rows = text_rows(samples.train.x, form.shape[0])
    return ArrayInputs(rows, form, reading.model_copy(update={"shape": None if form.is_text else form.shape}))


def _without_counters(inputs: ArrayInputs) -> tuple[ArrayInputs, list[str]]:
    """A matrix without the columns that count its rows, and a note that names them."""
    if not (counters := counter_columns(inputs.rows.numpy())):
        return inputs, []
    kept = [column for column in range(inputs.width) if column not in counters]
    reading = inputs.reading.model_copy(update={"kept_columns": kept})
    positions = ", ".join(str(column + 1) for column in counters)
    note = f"Left out, as row numbers (data.numeric keeps a column): column {positions}, counted from 1."
    return ArrayInputs(reading.narrowed(inputs.rows), inputs.form._replace(shape=(len(kept),)), reading), [note]


def _test_part(test: Labelled, inputs: ArrayInputs, target: Target, groups: Any) -> HeldOutPart:
    """``groups`` are those of the training samples."""
    try:
        rows, form = inputs.reading.flattened(test.x)
        if form.is_text and inputs.form.is_text:
            rows = text_rows(test.x, inputs.width)
        elif form.is_text or form.shape != inputs.reading.shape:
            shapes = [each or "text" for each in (None if form.is_text else form.shape, inputs.reading.shape)]
            raise ValueError(f"its samples have the shape {shapes[0]}, and those for training {shapes[1]}")
        if rows.is_sparse != inputs.is_sparse:
            raise ValueError("its inputs and those for training must both be sparse, or both dense")
        y = held_out_targets(test.y, len(rows), target)
    except ValueError as error:
        raise ValueError(f"the test part: {error}") from None
    test_inputs = replace(inputs, rows=inputs.reading.narrowed(rows).to(inputs.rows))
    if test.groups is None or groups is None:
        return HeldOutPart(test_inputs, y)
    return HeldOutPart(test_inputs, y, Units.of(test.groups), np.isin(test.groups, groups))


def _digest(
    inputs: ArrayInputs, target: Target, units: Units | None, test: HeldOutPart | None, stratifies: bool
) -> str:
    def contents(rows: Tensor) -> list[np.ndarray]:
        return [rows.indices().numpy(), rows.values().numpy()] if rows.is_sparse else [rows.numpy()]

    digest = hashlib.sha256(repr((inputs.form, target.classes, target.classes is None or not stratifies)).encode())
    parts = [*contents(inputs.rows), target.y, *([] if units is None else [units.labels])]
    if test is not None:
        parts += [*contents(test.inputs.rows), test.y, *([] if test.groups is None else [test.groups.labels])]
    for part in parts:
        digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()[:16]


def _summary(inputs: ArrayInputs, samples: Samples, scaling: str) -> list[str]:
    count, reading = len(inputs.rows), inputs.reading
    if inputs.form.is_text:
        cut = sum(len(text) > LONGEST_TEXT for text in samples.train.x)
        return [f"{count:,} texts." + (f" Of {cut:,}, only the first {LONGEST_TEXT:,} characters count." * bool(cut))]
    low, high = map(float, entries(inputs.rows).aminmax())
    what = "samples" if reading.kind == "arrays" else "images"
    scaled = "" if scaling == "none" else ", to be standardised (data.scaling)"
    lines = [f"{count:,} {what} of shape {inputs.form.shape}, from {low:.3g} to {high:.3g}{scaled}."]
    if reading.kind == "bytes":
        lines.append("Your own code gets them as bytes. A noise level is a share of their range: 0.1 is 25.5.")
    if reading.deep_range is not None:
        low, high = reading.deep_range
        lines.append(f"Pixels have more than 8 bits. In all images, {low:g} became 0 and {high:g} became 1.")
    return lines


def array_dataset(samples: Samples, options: SourceOptions) -> Dataset:
    data, train = options.data, samples.train
    inputs, notes = _training_inputs(samples, options), list(samples.notes)
    count = len(inputs.rows)
    units = None if train.groups is None else units_of_groups(train.groups, count)
    if len(inputs.form.shape) == 1 and not (inputs.form.is_text or inputs.is_sparse):
        if not any(issubclass(FEATURE_MAPS[name], Frozen) for name in options.features):  # a network may well take IDs
            inputs, counter_notes = _without_counters(inputs)
            notes += counter_notes
        if units is None and data.split == "auto" and (column := time_column(inputs.rows.numpy())) is not None:
            inputs, units = replace(inputs, time_column=column), Units.of(inputs.rows[:, column], timed=True)
            notes.append(time_note(f"column {(inputs.reading.kept_columns or range(inputs.width))[column] + 1}"))
    target = target_of_array(train.y, count, data.task, inputs.numbers)
    test = None if samples.test is None else _test_part(samples.test, inputs, target, train.groups)
    span = inputs.span
    caution = test and span and scale_caution("the test samples", test.inputs.rows, span)
    return Dataset(
        inputs=inputs,
        target=target,
        units=units,
        test=test,
        sources=pd.Series(range(count), None if train.files is None else pd.Index(train.files, name="file")),
        digest=_digest(inputs, target, units, test, data.stratify),
        description=[*_summary(inputs, samples, data.scaling), *describe_target("Target", target, data.task), *notes],
        cautions=[caution] if caution else [],
        spread=float(inputs.rows[:1000].std()) if span and data.scaling == "none" else 1.0,
    )
