"""Samples that are the rows of a table: their data set, and their preprocessing."""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torch_noiseinj._util.checks import Array, check_choice
from torch_noiseinj._util.schema import Model
from torch_noiseinj._util.tensors import is_sparse
from torch_noiseinj.config.data import FileOptions, SourceOptions
from torch_noiseinj.data.columns.encoding import Column, encode, learn_columns
from torch_noiseinj.data.columns.fields import Field
from torch_noiseinj.data.columns.held_out import TrainingTable, read_test_rows
from torch_noiseinj.data.columns.new_rows import inputs_of, kept_columns, read_new_rows
from torch_noiseinj.data.columns.understand import UnderstoodTable, describe_columns, no_inputs_error, understand
from torch_noiseinj.data.columns.words import LEAST_TEXTS, learn_words, word_keys
from torch_noiseinj.data.dataset import Dataset, HeldOutPart, Inputs, NewSamples, Preprocessing
from torch_noiseinj.data.readers.array_files import is_array_file
from torch_noiseinj.data.readers.cells import is_typed
from torch_noiseinj.data.readers.grids import Cells, by_positions, cells_of
from torch_noiseinj.data.readers.libsvm import is_libsvm
from torch_noiseinj.data.readers.limits import MAX_CELLS, check_cells
from torch_noiseinj.data.readers.names import fold
from torch_noiseinj.data.readers.options import Layout, ReadRequest
from torch_noiseinj.data.sample_files import Samples, inputs_in
from torch_noiseinj.data.target import Target, decide_target, describe_target, held_out_targets, target_of_array
from torch_noiseinj.features import FEATURE_MAPS, Frozen, Identity
from torch_noiseinj.samples.batches import LONGEST_TEXT, Form, are_texts, text_length, text_rows
from torch_noiseinj.samples.partitions import Units, units_of_groups
from torch_noiseinj.samples.repeats import Comparable


def matrix_frame(x: Any) -> pd.DataFrame:
    """A matrix as a table without a header."""
    x = x.detach().cpu().to_dense().double() if torch.is_tensor(x) else x.toarray() if is_sparse(x) else x
    return by_positions(pd.DataFrame(np.atleast_2d(x)).infer_objects())


class TableReading(Model):
    """How the columns of a table become inputs, before any scaling. New rows are read by the same rules."""

    fields: list[Field]
    layout: Layout
    target: str | None  # the name of its column; None if the table was a matrix, whose targets came apart
    missing_values: list[str] = []

    def names_of(self, *kinds: str) -> list[str]:
        return [field.name for field in self.fields if field.kind in kinds]


class TablePreprocessing(Preprocessing):
    reading: TableReading
    columns: list[Column]

    def encode(self, inputs: "TableInputs") -> Tensor:
        if inputs.form is not None:
            return text_rows(inputs.frame.iloc[:, 0], inputs.width)
        return encode(self.columns, inputs.frame, inputs.is_sparse)

    def _as_table(self, x: Any) -> Any:
        """A model of a matrix takes a matrix, and one of a single column of text takes a list of texts."""
        reading, is_path = self.reading, isinstance(x, str | os.PathLike)
        if reading.target is None and is_path and (is_array_file(path := Path(x).expanduser()) or is_libsvm(path)):
            return matrix_frame(inputs_in(path, 1, (len(reading.layout.names),)))
        if are_texts(x) and len(reading.fields) == len(reading.names_of("words", "text")) == 1:
            return pd.DataFrame({reading.fields[0].name: np.array(x, object)})
        is_matrix = isinstance(x, np.ndarray | Tensor | list) or is_sparse(x)
        return matrix_frame(x) if is_matrix and not reading.layout.has_header else x

    def read(self, x: Any, keep: Sequence[str], options: Mapping[str, Any], may_be_sparse: bool) -> NewSamples:
        for name in options:
            check_choice("option", name, FileOptions.model_fields)
        reading = self.reading
        needed = tuple(field.name for field in reading.fields)
        request = ReadRequest(FileOptions(**options), needed[0], "--", 0, reading.layout, needed, keeps_blank_rows=True)
        cells = read_new_rows(self._as_table(x), request, reading.fields, reading.target, reading.missing_values)
        check_cells(len(cells.frame), sum(len(column.mean) for column in self.columns))
        shown, inputs = kept_columns(cells, keep), inputs_of(cells, request, reading.fields, reading.missing_values)
        return NewSamples([encode(self.columns, inputs, may_be_sparse)], shown)


@dataclass(frozen=True)
class TableInputs(Inputs):
    frame: pd.DataFrame  # columns of floats or of text, with NaN where a value is missing
    reading: TableReading
    is_for_linear_model: bool = False  # then bags of words stay sparse
    text_width: int | None = None  # of the rows that hold a text for a network
    time_name: str | None = None  # of the column by which the rows are split

    @functools.cached_property
    def word_counts(self) -> dict[str, int]:
        """For each column that becomes a bag of words, the size of its vocabulary."""
        return {name: len(learn_words(self.frame[name])) for name in self.reading.names_of("words")}

    @property
    def width(self) -> int:
        """A training part may lack some of these categories and words."""
        counts = self.word_counts
        return self.text_width or sum(
            counts[name] if name in counts else 1 if is_typed(cells) else cells.nunique()
            for name, cells in self.frame.items()
        )

    @property
    def form(self) -> Form | None:
        return None if self.text_width is None else Form((self.text_width,), None)

    @property
    def is_wide(self) -> bool:
        return bool(self.reading.names_of("words"))

    @property
    def is_sparse(self) -> bool:
        return self.is_wide and self.is_for_linear_model

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, frame=self.frame.iloc[rows])

    def learn(self, scaling: str) -> TablePreprocessing:
        if self.text_width is not None:
            columns = [Column(name=self.reading.fields[0].name, mean=[], characters=0)]
        else:
            texts = self.reading.names_of("words")
            bags = [Column(name=name, mean=[], words=learn_words(self.frame[name])) for name in texts]
            columns = [*learn_columns(self.frame.drop(columns=texts), scaling), *bags]
        return TablePreprocessing(reading=self.reading, columns=columns)

    def comparable(self, following: Self | None = None) -> Comparable:
        frame = self.frame if following is None else pd.concat([self.frame, following.frame])
        # A sample that comes again at another time is a repeat too. The parts of a date are named after it.
        times = [name for name in frame if name == self.time_name or name.startswith(f"{self.time_name} (")]
        frame = frame.drop(columns=times) if len(times) < frame.shape[1] else frame
        return Comparable.of_table(frame, self.reading.names_of("text", "words"))


def _units_of(together: pd.Series | None) -> Units | None:
    return None if together is None else Units.of(together, timed=is_typed(together))


def _digest(frame: pd.DataFrame, y: Array, classes: list[Any] | None, units: Units | None) -> str:
    digest = hashlib.sha256(y.tobytes() + repr([[*map(fold, frame)], classes]).encode())
    for _, cells in frame.items():
        if is_typed(cells):
            digest.update(cells.fillna(float("inf")).to_numpy().tobytes())  # NaN has more than one bit pattern
        else:
            digest.update("\0".join(cells.fillna("")).encode())
    if units is not None:
        digest.update(units.labels.astype("<i8").tobytes() + units.noun.encode())
    return digest.hexdigest()[:16]


def _whole_digest(
    inputs: TableInputs, target: Target, units: Units | None, test: HeldOutPart | None, stratifies: bool
) -> str:
    parts = [_digest(inputs.frame, target.y, target.classes, units)]
    if texts := inputs.reading.names_of("words"):
        parts.append("words" + "".join(str(int(name in texts)) for name in inputs.frame))
    if stratifies and target.classes is not None:
        parts.append("stratified")
    if test is not None:
        parts.append(_digest(test.inputs.frame, test.y, target.classes, test.groups))
    return "-".join(parts)


def _text_notes(inputs: TableInputs, classes: list[Any] | None) -> list[str]:
    """Say how free text is read, and refuse bags of words that are empty or too large."""
    if inputs.text_width is not None:
        cut = int((inputs.frame.iloc[:, 0].str.len() > LONGEST_TEXT).sum())
        return [f"Of {cut:,} texts, only the first {LONGEST_TEXT:,} characters count."] if cut else []
    if not (counts := inputs.word_counts):
        return []
    if not inputs.width:
        raise ValueError(f"data.text: no word occurs in {LEAST_TEXTS} rows or more")
    if not inputs.is_sparse and len(inputs.frame) * inputs.width > MAX_CELLS:
        raise ValueError(
            f"{len(inputs.frame):,} rows by {sum(counts.values()):,} words are more than the limit of {MAX_CELLS:,} "
            f"cells, unless they stay sparse: set {word_keys(classes)}"
        )
    each = ", ".join(f"{count:,} in {name!r}" for name, count in counts.items())
    return [f"Words that occur in {LEAST_TEXTS} rows or more: {each}. A trial takes those of its training part."]


def _inputs(table: UnderstoodTable, options: SourceOptions) -> TableInputs:
    reading = TableReading(
        fields=table.fields,
        layout=table.layout,
        target=None if table.target is None else str(table.target.values.name),
        missing_values=options.data.missing_values,
    )
    is_timed = table.together is not None and is_typed(table.together)
    time_name = str(table.together.name) if table.together is not None and is_timed else None
    return TableInputs(table.inputs, reading, options.features == [Identity.name], time_name=time_name)


def _dataset(
    table: UnderstoodTable,
    inputs: TableInputs,
    target: Target,
    units: Units | None,
    test: HeldOutPart | None,
    options: SourceOptions,
) -> Dataset:
    if inputs.reading.names_of("text"):  # its rows must have room for the texts of both parts
        parts = [inputs.frame, *([] if test is None else [test.inputs.frame])]
        inputs = replace(inputs, text_width=text_length(pd.concat(parts).iloc[:, 0]))
        test = test and test._replace(inputs=replace(inputs, frame=test.inputs.frame))
    if not inputs.is_wide and inputs.text_width is None:
        check_cells(len(inputs.frame), inputs.width)
    name = "Target" if inputs.reading.target is None else f"Target {inputs.reading.target!r}"
    description = [describe_columns(table), *describe_target(name, target, options.data.task), *table.notes]
    return Dataset(
        inputs=inputs,
        target=target,
        units=units,
        test=test,
        sources=table.sources,
        digest=_whole_digest(inputs, target, units, test, options.data.stratify),
        description=[*description, *_text_notes(inputs, target.classes)],
    )


def _numbers(table: UnderstoodTable) -> np.ndarray:
    return table.inputs.select_dtypes("number").to_numpy()


def table_dataset(
    cells: Cells, request: ReadRequest, test: Path | pd.DataFrame | None, options: SourceOptions
) -> Dataset:
    """The data set of a table whose target is the column that ``request`` has as its anchor."""
    data, for_network = options.data, {issubclass(FEATURE_MAPS[name], Frozen) for name in options.features}
    if data.text and len(for_network) > 1:
        raise ValueError("data.text cannot serve a network and bags of words in one run; choose one of features")
    table = understand(cells, request, data, has_target=True, for_network=any(for_network))
    column = table.target
    assert column is not None
    values, labels = (None if each is None else each.to_numpy() for each in (column.numbers, column.labels))
    name = f"data.target: column {column.values.name!r}"
    target = decide_target(values, labels, data.task, lambda: _numbers(table), name)
    if not table.fields:
        raise no_inputs_error(table, target.classes)
    inputs, held_out = _inputs(table, options), None
    if test is not None:
        rows = read_test_rows(test, TrainingTable(table, column.field(target.classes)), data)
        assert rows.y is not None
        held_out = HeldOutPart(replace(inputs, frame=rows.inputs), rows.y, rows.groups, rows.in_training_group)
        table = table._replace(notes=[*table.notes, *rows.notes])
    return _dataset(table, inputs, target, _units_of(table.together), held_out, options)


def matrix_dataset(samples: Samples, options: SourceOptions) -> Dataset:
    """The data set of a matrix whose columns need more than scaling: it is read as a table without a header."""
    data, train = options.data, samples.train
    check_cells(*np.shape(train.x))
    if train.groups is not None and (data.group or data.time):
        raise ValueError("groups cannot be given together with data.group or data.time")
    cells = cells_of(matrix_frame(train.x))._replace(has_header=False)
    count, data = len(cells.frame), data if train.groups is None else data.model_copy(update={"split": "random"})
    table = understand(cells, ReadRequest(data, "1", "data."), data, has_target=False, for_network=False)
    kept = table.sources.to_numpy()
    numbers = pd.DataFrame(_numbers(table), kept).reindex(range(count)).to_numpy
    target = target_of_array(train.y, count, data.task, numbers)
    target = target._replace(y=target.y[kept])
    if not table.fields:
        raise no_inputs_error(table, target.classes)
    inputs, held_out, notes = _inputs(table, options), None, [*samples.notes, *table.notes]
    if samples.test is not None:
        frame = matrix_frame(samples.test.x)
        rows = read_test_rows(frame, TrainingTable(table, None), data)
        try:
            y = held_out_targets(samples.test.y, len(frame), target)[rows.inputs.index - 1]
        except ValueError as error:
            raise ValueError(f"the test part: {error}") from None
        held_out = HeldOutPart(replace(inputs, frame=rows.inputs), y, rows.groups, rows.in_training_group)
        notes += rows.notes
    units = _units_of(table.together) if train.groups is None else units_of_groups(train.groups, count).select(kept)
    return _dataset(table._replace(notes=notes), inputs, target, units, held_out, options)
