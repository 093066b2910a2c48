"""The splits of a real table. The scaling of its columns is learnt from the training rows alone."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
from torch import Tensor

from torch_noiseinj.batches import Form, text_length
from torch_noiseinj.checks import as_tensor
from torch_noiseinj.data.given import Given, OwnTest
from torch_noiseinj.data.options import SourceOptions
from torch_noiseinj.data.source import AllRows, Size, Split, register
from torch_noiseinj.devices import CPU
from torch_noiseinj.features import FEATURE_MAPS, Frozen, Identity
from torch_noiseinj.model_file import Fitted
from torch_noiseinj.repeats import Inputs
from torch_noiseinj.tables.encoding import Column, encode, learn_columns
from torch_noiseinj.tables.held_out import load_test_rows
from torch_noiseinj.tables.limits import MAX_CELLS
from torch_noiseinj.tables.saved import Metadata, TableModel
from torch_noiseinj.tables.table import load_table
from torch_noiseinj.tables.words import LEAST_TEXTS, learn_words, word_keys


class _Table(Given):
    keys: ClassVar[tuple[str, ...]] = (*Given.keys, "data.group", "data.time")

    def __init__(
        self, options: SourceOptions, frame: pd.DataFrame | None = None, test: pd.DataFrame | None = None
    ) -> None:
        """The data frames take the place of files."""
        super().__init__(options)
        reads_text = {issubclass(FEATURE_MAPS[name], Frozen) for name in options.features}
        if options.data.text and len(reads_text) > 1:
            raise ValueError("data.text cannot serve a network and bags of words in one run; choose one of features")
        self.table = table = load_table(options.data, frame, any(reads_text))
        self._texts = [field.name for field in table.fields if field.kind == "words"]
        self.task = "regression" if table.classes is None else "classification"
        apart = self.test_path if test is None else test
        self._test = None if apart is None else load_test_rows(apart, table, options.data)
        self.class_names, own_test = table.classes, None
        if self._test is not None:
            joint = self._compared(pd.concat([table.inputs, self._test.inputs]))
            own_test = OwnTest(self._test.y, joint, self._test.groups, self._test.in_training_group)
        how = self.plan(self._compared(table.inputs), table.y, table.units, own_test)
        self.inputs, self.sources = table.width, table.sources
        if self._texts:
            how.append(self._plan_words())
        elif options.data.text:
            parts = [table.inputs, *([] if self._test is None else [self._test.inputs])]
            self.inputs = text_length(pd.concat(parts).iloc[:, 0])
            self.form = Form((self.inputs,), None)
        self.digest = self._digest()
        self.description = [*table.description, *how, *(() if self._test is None else self._test.description)]

    def _compared(self, inputs: pd.DataFrame) -> Inputs:
        """The inputs by which repeats are found. A sample that comes again at another time is a repeat too."""
        table = self.table
        if table.together is not None and table.units is not None and table.units.timed:
            name = table.together.name
            times = [each for each in inputs if each == name or each.startswith(f"{name} (")]  # with a date's parts
            inputs = inputs.drop(columns=times) if len(times) < inputs.shape[1] else inputs
        return Inputs.of_table(inputs, [field.name for field in table.fields if field.kind in ("text", "words")])

    def _plan_words(self) -> str:
        """A training part has at most the words of the whole table."""
        table = self.table
        counts = {name: len(learn_words(table.inputs[name])) for name in self._texts}
        words = sum(counts.values())
        self.inputs += words - len(counts)
        if not self.inputs:
            raise ValueError(f"data.text: no word of two letters or more occurs in {LEAST_TEXTS} rows")
        self.is_wide, self.is_sparse = True, self.options.features == [Identity.name]
        if not self.is_sparse and len(table.y) * self.inputs > MAX_CELLS:
            raise ValueError(
                f"{len(table.y):,} rows by {words:,} words are more than the limit of {MAX_CELLS:,} cells, unless they "
                f"stay sparse: set {word_keys(table.classes)}"
            )
        each = ", ".join(f"{count:,} in {name!r}" for name, count in counts.items())
        return f"Words that occur in {LEAST_TEXTS} rows or more: {each}. A trial takes those of its training part."

    def _encoded(self, columns: list[Column], inputs: pd.DataFrame, y: np.ndarray) -> tuple[Tensor, Tensor]:
        return encode(columns, inputs, self.is_sparse), as_tensor("y", y, CPU)

    def _digest(self) -> str:
        parts = [self.table.digest]
        if self._texts:
            parts.append("words" + "".join(str(int(name in self._texts)) for name in self.table.inputs))
        if self.strata is not None:
            parts.append("stratified")
        if self._test is not None:
            parts.append(self._test.digest)
        return "-".join(parts) + self.repeats_digest

    def _learn(self, rows: np.ndarray) -> list[Column]:
        if self.form is not None:
            return [Column(name=self.table.fields[0].name, mean=[], characters=self.inputs)]
        inputs, data = self.table.inputs.iloc[rows], self.options.data
        words = [Column(name=name, mean=[], words=learn_words(inputs[name])) for name in self._texts]
        return [*learn_columns(inputs.drop(columns=self._texts), data.scaling), *words]

    def split(self, seed: int, size: Size) -> Split:
        table, (train, test) = self.table, self.rows(seed)
        columns, held_out = self._learn(train), self._test or table
        return Split(
            *self._encoded(columns, table.inputs.iloc[train], table.y[train]),
            *self._encoded(columns, held_out.inputs.iloc[test], held_out.y[test]),
            **self.relations(train, test),
        )

    def all_rows(self, seed: int) -> AllRows:
        table, rows = self.table, self.final_rows(seed)
        columns = self._learn(rows)

        def pack(fitted: Fitted, training: dict[str, Any], logits: bool) -> TableModel:
            metadata = Metadata(
                fields=table.fields,
                columns=[each.model_copy(update={"characters": 0}) if each.characters else each for each in columns],
                positions=table.positions,
                missing_values=self.options.data.missing_values,
                target=table.target.name,
                classes=table.classes,
                logits=logits,
                training=training,
            )
            return TableModel(*fitted, metadata)

        x, y = self._encoded(columns, table.inputs.iloc[rows], table.y[rows])
        return AllRows(x, y, table.classes, pack, self.units_of(rows))


@register
class File(_Table):
    name = "table"
    keys = (*_Table.keys, "data.path", "data.test_path", "data.text")


@register
class Digits(_Table):
    name = "digits"


@register
class BreastCancer(_Table):
    name = "breast_cancer"


@register
class Diabetes(_Table):
    name = "diabetes"
