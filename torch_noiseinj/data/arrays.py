"""The splits of samples of any shape, and of images."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torch_noiseinj.arrays.columns import counter_columns, time_column
from torch_noiseinj.arrays.read import Labelled, Samples, read_samples
from torch_noiseinj.arrays.saved import ArrayModel, Metadata, Scaling, rows_of
from torch_noiseinj.arrays.targets import classes_of, encoded
from torch_noiseinj.batches import Form, scale_caution, text_length, text_rows
from torch_noiseinj.checks import Array
from torch_noiseinj.data.given import Given, OwnTest
from torch_noiseinj.data.options import SourceOptions
from torch_noiseinj.data.source import AllRows, Size, Split, register
from torch_noiseinj.features import FEATURE_MAPS, Frozen, Identity
from torch_noiseinj.model_file import Fitted
from torch_noiseinj.partitions import Units, units_of_groups
from torch_noiseinj.repeats import Inputs
from torch_noiseinj.sparse import entries, take
from torch_noiseinj.tables.table import MIN_ROWS, class_counts, task_line
from torch_noiseinj.tables.units import time_note


def _arrays(x: Tensor) -> list[np.ndarray]:
    return [x.indices().numpy(), x.values().numpy()] if x.is_sparse else [x.numpy()]


@register
class Arrays(Given):
    name = "arrays"
    keys = (*Given.keys, "data.path", "data.test_path")
    form: Form

    def __init__(self, options: SourceOptions, samples: Samples | None = None) -> None:
        """``samples`` take the place of files."""
        super().__init__(options)
        train, test, notes, groups = samples or read_samples(options.data)
        self._x, self.form = rows_of("x", train.x, self.name)
        self.is_sparse = self.is_wide = self._x.is_sparse
        if self.is_sparse and (options.features != [Identity.name] or options.data.scaling != "none"):
            raise ValueError("sparse inputs need features=identity and no scaling; or make them dense, with toarray()")
        if (count := len(self._x)) < MIN_ROWS:
            raise ValueError(f"there are {count} samples, but a run needs at least {MIN_ROWS}")
        self._labels = classes_of(train.y, count, options.data.task)
        self._y = encoded(train.y, count, self._labels)
        self.task = "regression" if self._labels is None else "classification"
        self._x_test, self._y_test = (self._x, self._y) if test is None else self._test_part(train, test)
        if options.data.scaling != "none" and not self.form.is_continuous:
            if self.form.is_text:
                raise ValueError(f"data.scaling={options.data.scaling} is not for text")
            self.form = self.form._replace(dtype=self._x.dtype)

        low, high = map(float, entries(self._x).aminmax())
        self._span = (low, high) if self.form.is_continuous and not self.is_sparse else None
        if self._span and options.data.scaling == "none":
            self.spread = float(self._x[:1000].std())

        units = None if groups is None else units_of_groups(groups, count)
        self._counters: list[int] = []
        self._time: int | None = None
        if len(self.form.shape) == 1 and not (self.form.is_text or self.is_sparse):
            units, notes = self._read_columns(units, notes)
        self.class_names = None if self._labels is None else list(map(str, self._labels))
        own_test = None
        if test is not None:
            own_test = OwnTest(self._y_test, self._compared(torch.cat([self._x, self._x_test])))
        how = self.plan(self._compared(self._x), self._y, units, own_test)
        self.inputs, self.digest = self._x.shape[1], self._digest(units) + self.repeats_digest
        self.sources = pd.Series(range(count), None if train.files is None else pd.Index(train.files, name="file"))
        self.description = [*self._summary(low, high), *notes, *how]

    def _read_columns(self, units: Units | None, notes: list[str]) -> tuple[Units | None, list[str]]:
        """Find the row counters and the times in a matrix. Return the units of the split, and all the notes."""
        data, matrix = self.options.data, self._x.numpy()
        # A network of the user's may well take IDs.
        if not any(issubclass(FEATURE_MAPS[name], Frozen) for name in self.options.features):
            self._counters = counter_columns(matrix, data.numeric)
        if self._counters:
            positions = ", ".join(str(column + 1) for column in self._counters)
            notes = [*notes, f"Left out, as row numbers (data.numeric keeps a column): column {positions}, from 1."]
        if units is None and data.split == "auto" and (column := time_column(matrix)) is not None:
            self._time, units = column, Units.of(matrix[:, column], timed=True)
            notes = [*notes, time_note(f"column {column + 1}")]
        return units, notes

    def _compared(self, rows: Tensor) -> Inputs:
        """The inputs by which repeats are found. A sample that comes again at another time is a repeat too."""
        if self.form.is_text:
            return Inputs.of(self.form.batch(rows))
        ignored = [*self._counters, *([] if self._time is None else [self._time])]
        return Inputs.of(np.delete(rows.numpy(), ignored, 1) if 0 < len(ignored) < rows.shape[1] else rows)

    def _scaling(self, rows: Tensor) -> Scaling:
        return Scaling.learn(rows, self.options.data.scaling, self._counters)

    def _test_part(self, train: Labelled, test: Labelled) -> tuple[Tensor, Array]:
        try:
            x, form = rows_of("x", test.x, self.name)
            if form.is_text and self.form.is_text:
                length = text_length([*train.x, *test.x])
                self._x, x, self.form = text_rows(train.x, length), text_rows(test.x, length), Form((length,), None)
            elif form.is_text or form.shape != self.form.shape:
                raise ValueError(f"its samples have the shape {form.shape}, and those for training {self.form.shape}")
            if x.is_sparse != self.is_sparse:
                raise ValueError("its inputs and those for training must both be sparse, or both dense")
            y = encoded(test.y, len(x), self._labels)
            if len(x) < 2 or y.shape[1] != self._y.shape[1]:
                raise ValueError(f"it needs 2 samples or more, with {self._y.shape[1]} targets each")
        except ValueError as error:
            raise ValueError(f"the test part: {error}") from None
        return x.to(self._x), y

    def _digest(self, units: Units | None) -> str:
        digest = hashlib.sha256(repr((self.form, self._labels, self.strata is None, *self._counters)).encode())
        parts = [*_arrays(self._x), self._y, *([] if units is None else [units.labels])]
        for part in parts if self._x_test is self._x else [*parts, *_arrays(self._x_test), self._y_test]:
            digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()[:16]

    def _summary(self, low: float, high: float) -> list[str]:
        what = "texts"
        if not self.form.is_text:
            what = f"{self.name.replace('arrays', 'samples')} of shape {self.form.shape}, from {low:.3g} to {high:.3g}"
        scaled = "" if self.options.data.scaling == "none" else ", to be standardised (data.scaling)"
        names = self.class_names
        lines = [f"{len(self._x):,} {what}{scaled}.", task_line("Target", names, self.options.data.task)]
        return lines if names is None else [*lines, *class_counts(self._y, names)]

    def split(self, seed: int, size: Size) -> Split:
        train, test = self.rows(seed)
        x = take(self._x, train)
        scaling = self._scaling(x)
        y, y_test = torch.from_numpy(self._y[train]), torch.from_numpy(self._y_test[test])
        x_test = scaling.applied(take(self._x_test, test))
        return Split(scaling.applied(x), y, x_test, y_test, **self.relations(train, test))

    def cautions(self) -> list[str]:
        caution = None if self._span is None else scale_caution("the test samples", self._x_test, self._span)
        return [] if caution is None else [caution]

    def all_rows(self, seed: int) -> AllRows:
        rows = self.final_rows(seed)
        scaling = self._scaling(x := take(self._x, rows))

        def pack(fitted: Fitted, training: dict[str, Any], logits: bool) -> ArrayModel:
            shape = None if self.form.is_text else self.form.shape
            metadata = Metadata(
                inputs=self.name, shape=shape, span=self._span, classes=self._labels, logits=logits, training=training
            )
            return ArrayModel(*fitted, metadata, scaling)

        return AllRows(scaling.applied(x), torch.from_numpy(self._y[rows]), self.class_names, pack, self.units_of(rows))


@register
class Images(Arrays):
    """As (channels, height, width), with pixels in [0, 1]."""

    name = "images"
    keys = (*Arrays.keys, "data.image_size")
