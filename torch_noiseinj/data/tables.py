"""Samples that are the rows of a table: their data set, and their preprocessing."""

import functools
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
from torch_noiseinj.config.data import DataOptions, FileOptions, SourceOptions
from torch_noiseinj.data.columns.encoding import (
    MIN_TEXTS_PER_WORD,
    Column,
    bag_of_words_overrides,
    encode,
    learn_columns,
    learn_words,
)
from torch_noiseinj.data.columns.new_rows import (
    TableReading,
    kept_columns,
    parse_inputs,
    read_new_rows,
    read_test_part,
    warn_of_gaps,
)
from torch_noiseinj.data.columns.understand import UnderstoodTable, describe_columns, no_inputs_error, understand
from torch_noiseinj.data.counters import needless_counters
from torch_noiseinj.data.dataset import (
    Dataset,
    HeldOutPart,
    Inputs,
    NewSamples,
    Preprocessing,
    digest_of,
    is_for_linear_model,
    is_for_network,
    is_network,
)
from torch_noiseinj.data.readers.array_files import as_dense, is_array_file
from torch_noiseinj.data.readers.cells import has_number_dtype
from torch_noiseinj.data.readers.grids import Cells, ReadRequest, cells_of, with_positional_names
from torch_noiseinj.data.readers.libsvm import is_libsvm
from torch_noiseinj.data.readers.limits import MAX_CELLS, check_cells
from torch_noiseinj.data.readers.names import errors_about, normalize_name
from torch_noiseinj.data.sample_files import Labelled, Samples, inputs_in
from torch_noiseinj.data.target import Target, describe_target, held_out_targets, target_of_array
from torch_noiseinj.fit.rows.design import Design, SparseDesign
from torch_noiseinj.samples.batches import LONGEST_TEXT, Form, are_texts, text_length, text_rows
from torch_noiseinj.samples.partitions import Units, units_of_groups
from torch_noiseinj.samples.repeats import Comparable


def matrix_frame(x: Any) -> pd.DataFrame:
    """Return an array, a tensor or a sparse matrix as a data frame with the columns "column 1", "column 2", ..."""
    x = as_dense(x.detach().cpu().double() if torch.is_tensor(x) else x)
    return with_positional_names(pd.DataFrame(np.atleast_2d(x)).infer_objects())


class TablePreprocessing(Preprocessing):
    """How a table's rows become a matrix: ``reading`` parses the cells, and ``columns`` scales and encodes them."""

    reading: TableReading
    columns: list[Column]

    def encode(self, inputs: "TableInputs") -> Tensor:
        if inputs.is_text_for_network:
            return text_rows(inputs.frame.iloc[:, 0], inputs.width)
        return encode(self.columns, inputs.frame, may_be_sparse=inputs.is_for_linear_model)

    def _as_table(self, x: Any) -> Any:
        """Convert new samples that have no column names into a data frame, if this model can take them.

        A model that was fitted on a matrix, and so has no target column, takes a file of arrays. A model of one column
        of text takes a list of texts. A model of a table without a header takes a matrix. Anything else is returned as
        it is.
        """
        reading, is_path = self.reading, isinstance(x, str | os.PathLike)
        if reading.target is None and is_path and (is_array_file(path := Path(x).expanduser()) or is_libsvm(path)):
            return matrix_frame(inputs_in(path, first_index=1, shape=(len(reading.layout.names),)))
        if are_texts(x) and len(reading.fields) == len(reading.names_of("words", "text")) == 1:
            return pd.DataFrame({reading.fields[0].name: np.array(x, object)})
        if reading.layout.has_header:
            return x
        x = as_dense(x)
        return matrix_frame(x) if isinstance(x, np.ndarray | Tensor | list) else x

    def read(self, x: Any, keep: Sequence[str], options: Mapping[str, Any], may_be_sparse: bool) -> NewSamples:
        """Read new rows by the rules of the training table, and encode them. ``keep`` names columns to show."""
        for name in options:
            check_choice("option", name, FileOptions.model_fields)
        reading = self.reading
        request = reading.request(FileOptions(**options), prefix="--")._replace(keeps_blank_rows=True)
        cells = read_new_rows(self._as_table(x), request, reading)
        check_cells(len(cells.frame), sum(len(column.mean) for column in self.columns))  # a mean per encoded column
        shown = kept_columns(cells, keep)
        inputs = parse_inputs(cells, request, reading.fields, reading.missing_values)
        warn_of_gaps(inputs, reading.fields)
        return NewSamples([encode(self.columns, inputs, may_be_sparse)], shown)


@dataclass(frozen=True)
class TableInputs(Inputs):
    """The parsed input columns of a table, before they are scaled and encoded."""

    frame: pd.DataFrame  # columns of floats or of text, with NaN where a value is missing
    reading: TableReading
    is_for_linear_model: bool = False  # then bags of words stay sparse
    form: Form | None = None  # if a network reads a column of text: how many characters a row has room for
    time_name: str | None = None  # the column of times by which the rows are split, if there is one

    @property
    def is_text_for_network(self) -> bool:
        """Whether the only input is a column of text that a network reads. Only then is there a ``form``."""
        return self.form is not None

    @functools.cached_property
    def word_counts(self) -> dict[str, int]:
        """For each column that becomes a bag of words, the size of its vocabulary."""
        return {name: len(learn_words(self.frame[name])) for name in self.reading.names_of("words")}

    @property
    def width(self) -> int:
        """The number of encoded columns for all these rows. A training part may lack some categories and words."""
        if self.form is not None:  # text for a network has a column for each character
            return self.form.shape[0]
        others = self.frame.drop(columns=list(self.word_counts))
        widths = [1 if has_number_dtype(cells) else cells.nunique() for _, cells in others.items()]
        return sum(widths) + sum(self.word_counts.values())

    @property
    def is_wide(self) -> bool:
        return bool(self.reading.names_of("words"))

    def design_kind(self, samples: int) -> type[Design]:
        return SparseDesign if self.is_wide and self.is_for_linear_model else Design

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, frame=self.frame.iloc[rows])

    def without(self, names: Sequence[str]) -> Self:
        fields = [field for field in self.reading.fields if field.name not in names]
        reading = self.reading.model_copy(update={"fields": fields})
        return replace(self, frame=self.frame.drop(columns=list(names)), reading=reading)

    def learn(self, scaling: str) -> TablePreprocessing:
        """Learn from these rows how to encode each column: its scaling, its categories or its words."""
        if self.is_text_for_network:
            columns = [Column(name=self.reading.fields[0].name, mean=[], characters=0)]  # 0: as many as needed
        else:
            texts = self.reading.names_of("words")
            bags = [Column(name=name, mean=[], words=learn_words(self.frame[name])) for name in texts]
            columns = [*learn_columns(self.frame.drop(columns=texts), scaling), *bags]
        return TablePreprocessing(reading=self.reading, columns=columns)

    def comparable(self, following: Any = None) -> Comparable:
        """Return these rows, and then any ``following`` ones, in the form that the search for repeats takes.

        A sample that comes again at another time is a repeat too. So the column of times is dropped, with the inputs
        that are made of it, such as "sold (weekday)", unless nothing else would remain.
        """
        frame = self.frame if following is None else pd.concat([self.frame, following.frame])
        times = [name for name in frame if name == self.time_name or name.startswith(f"{self.time_name} (")]
        frame = frame.drop(columns=times) if len(times) < frame.shape[1] else frame
        return Comparable.of_table(frame, self.reading.names_of("text", "words"))


def _part_digest(frame: pd.DataFrame, y: Array, classes: list[Any] | None, units: Units | None) -> str:
    """Return a short hash of the inputs, targets and units of a training or a test part."""
    pieces: list[Any] = [y, repr([[*map(normalize_name, frame)], classes])]
    for _, cells in frame.items():  # missing numbers are replaced, because NaN has more than one bit pattern
        pieces.append(cells.fillna(np.inf).to_numpy() if has_number_dtype(cells) else "\0".join(cells.fillna("")))
    if units is not None:
        pieces += [units.labels.astype("<i8"), units.noun]
    return digest_of(pieces)


def _dataset_digest(
    inputs: TableInputs, target: Target, units: Units | None, test: HeldOutPart | None, stratifies: bool
) -> str:
    """Return the text that identifies a table's data set: hashes of its parts, and the choices that change results."""
    parts = [_part_digest(inputs.frame, target.y, target.classes, units)]
    if texts := inputs.reading.names_of("words"):
        parts.append("words" + "".join("1" if name in texts else "0" for name in inputs.frame))
    if stratifies and target.classes is not None:
        parts.append("stratified")
    if test is not None:
        parts.append(_part_digest(test.inputs.frame, test.y, target.classes, test.groups))
    return "-".join(parts)


def _text_notes(inputs: TableInputs, classes: list[Any] | None) -> list[str]:
    """Return notes on how free text is read. Raise an error if bags of words would be empty or too large."""
    if inputs.is_text_for_network:
        too_long = int((inputs.frame.iloc[:, 0].str.len() > LONGEST_TEXT).sum())
        return [f"Of {too_long:,} texts, only the first {LONGEST_TEXT:,} characters count."] if too_long else []
    if not (counts := inputs.word_counts):
        return []
    if not inputs.width:
        raise ValueError(
            f"data.text: no word occurs in {MIN_TEXTS_PER_WORD} rows or more, so the bags of words are empty. "
            "Add rows, or drop that column"
        )
    if not inputs.is_for_linear_model and len(inputs.frame) * inputs.width > MAX_CELLS:
        raise ValueError(
            f"{len(inputs.frame):,} rows by {sum(counts.values()):,} words are more than the limit of {MAX_CELLS:,} "
            f"cells, unless they stay sparse: set {bag_of_words_overrides(classes)}"
        )
    sizes = ", ".join(f"{count:,} in {name!r}" for name, count in counts.items())
    return [
        f"Words that occur in {MIN_TEXTS_PER_WORD} rows or more: {sizes}. A trial takes those of its training part."
    ]


def _table_inputs(table: UnderstoodTable, options: SourceOptions) -> TableInputs:
    """Return the table's inputs together with the rules by which they were read."""
    target = None if table.target is None else str(table.target.values.name)
    missing_values = options.data.missing_values
    reading = TableReading(fields=table.fields, layout=table.layout, target=target, missing_values=missing_values)
    time_name = str(table.groups_or_times.name) if table.groups_or_times is not None and table.has_times else None
    return TableInputs(table.inputs, reading, is_for_linear_model(options), time_name=time_name)


def _read_test(
    test: Path | pd.DataFrame | Labelled, table: UnderstoodTable, inputs: TableInputs, target: Target, data: DataOptions
) -> HeldOutPart:
    """Read a test part by the rules of the training ``table``. It is a table too, or a matrix with its targets."""
    if not isinstance(test, Labelled):
        return read_test_part(test, table, inputs.reading, target.classes, data)
    frame = matrix_frame(test.x)
    part = read_test_part(frame, table, inputs.reading, target.classes, data)
    with errors_about("the test part"):
        kept_rows = part.inputs.index - 1  # the index counts from 1
        return part._replace(y=held_out_targets(test.y, len(frame), target)[kept_rows])


def _dataset(table: UnderstoodTable, target: Target, units: Units | None, test: Any, options: SourceOptions) -> Dataset:
    """Leave out a table's row counters, read any ``test`` part by its rules, and join all into a ``Dataset``."""
    if not table.fields:
        raise no_inputs_error(table, target.classes)
    data, inputs = options.data, _table_inputs(table, options)
    counters = needless_counters(inputs, table.possible_counters(), target, units, data)
    table, inputs = table.without_counters(counters), inputs.without(counters)
    held_out = None if test is None else _read_test(test, table, inputs, target, data)
    if inputs.reading.names_of("text"):  # a network reads text, and a row needs room for the longest in either part
        frames = [inputs.frame] if held_out is None else [inputs.frame, held_out.inputs]
        inputs = replace(inputs, form=Form(shape=(text_length(pd.concat(frames).iloc[:, 0]),), dtype=None))
    elif not inputs.is_wide:  # bags of words have their own check, in ``_text_notes``
        check_cells(len(inputs.frame), inputs.width)
    name = "Target" if inputs.reading.target is None else f"Target {inputs.reading.target!r}"
    description = [describe_columns(table), *describe_target(name, target, data.task), *table.notes]
    if held_out is not None:
        held_out = held_out._replace(inputs=replace(inputs, frame=held_out.inputs))  # its frame becomes TableInputs
        description += held_out.notes
    return Dataset(
        inputs=inputs,
        target=target,
        units=units,
        test=held_out,
        sources=table.sources,
        scaling=data.scaling or "each",
        digest=_dataset_digest(inputs, target, units, held_out, data.stratify),
        description=[*description, *_text_notes(inputs, target.classes)],
        possible_groups=table.possible_groups,
        unordered_dates=table.unordered_dates,
    )


def table_dataset(
    cells: Cells, request: ReadRequest, test: Path | pd.DataFrame | None, options: SourceOptions
) -> Dataset:
    """Return the data set of a table, with the file or data frame ``test`` as its test part if there is one.

    The target is the column ``request.known_column``.
    """
    data, for_network, has_test = options.data, is_for_network(options), test is not None
    if data.text and for_network and not all(map(is_network, options.features)):
        raise ValueError("data.text cannot serve a network and bags of words in one run; set features to only one kind")
    table = understand(cells, request, data, has_target=True, has_test=has_test, for_network=for_network)
    assert table.target is not None
    return _dataset(table, table.target.encoded(data.task, table.numbers, has_test), table.units, test, options)


def matrix_dataset(samples: Samples, options: SourceOptions) -> Dataset:
    """Return the data set of a matrix whose columns need more than scaling, read as a table without a header."""
    data, train = options.data, samples.train
    check_cells(*np.shape(train.x))
    if train.groups is not None:
        if data.group or data.time:
            raise ValueError("groups cannot be given together with data.group or data.time; choose one")
        data = data.model_copy(update={"split": "random"})  # do not look for other groups or times
    cells = cells_of(matrix_frame(train.x))._replace(has_header=False, notes=list(samples.notes))
    request, has_test = ReadRequest(data, known_column="1", prefix="data."), samples.test is not None
    table = understand(cells, request, data, has_target=False, has_test=has_test, for_network=False)

    # The targets and the groups are given separately, and still include the rows that the table has left out. So the
    # inputs, which may help to tell classes from values, are padded with NaN to the same rows.
    row_count, kept_rows = len(cells.frame), table.sources.to_numpy()
    numbers_of_all_rows = pd.DataFrame(table.numbers(), index=kept_rows).reindex(range(row_count))
    target = target_of_array(train.y, row_count, data.task, numbers_of_all_rows.to_numpy, has_test=has_test)
    units = table.units if train.groups is None else units_of_groups(train.groups, row_count).select(kept_rows)
    return _dataset(table, target.of_rows(kept_rows), units, samples.test, options)
