"""Random splits of a real table. The scaling of its columns is learnt from the training rows alone."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from torch_noiseinj.checks import as_tensor
from torch_noiseinj.data.options import SourceOptions
from torch_noiseinj.data.source import AllRows, Size, Source, Split, register
from torch_noiseinj.devices import CPU
from torch_noiseinj.features import FeatureMap
from torch_noiseinj.streams import Stream, numpy_stream
from torch_noiseinj.tables.cells import is_typed
from torch_noiseinj.tables.encoding import Column, encode, learn_columns, may_be_constant
from torch_noiseinj.tables.saved import Metadata, TableModel
from torch_noiseinj.tables.table import load_table

LEAST_TRAINING_ROWS = 5


class _Table(Source):
    # The keys that say how to read the table act through its digest.
    keys: ClassVar[tuple[str, ...]] = (*Source.keys, "data.scaling", "data.test_fraction")
    saves_model = True

    def __init__(self, options: SourceOptions) -> None:
        super().__init__(options)
        self.table = table = load_table(options.data)
        self.test_rows = round(options.data.test_fraction * len(table.y))
        self.inputs, self.samples = table.width, len(table.y) - self.test_rows
        if self.test_rows < 1 or self.samples < LEAST_TRAINING_ROWS:
            raise ValueError(f"data.test_fraction leaves {self.test_rows} of the {len(table.y)} rows for testing")
        self.task = "regression" if table.classes is None else "classification"
        self.overlap = self.test_rows / self.samples
        self.digest, self.description, self.outputs = self._digest(), table.description, table.y.shape[1]
        self.path = None if options.data.path is None else Path(options.data.path).expanduser()

    def _digest(self) -> str:
        """The two sets of rules encode the same table differently only where a training part can be constant."""
        numbers = (cells for _, cells in self.table.inputs.items() if is_typed(cells))
        differs = not self.options.data.literal and any(may_be_constant(cells, self.samples) for cells in numbers)
        return f"{self.table.digest}-2" if differs else self.table.digest

    def _learn(self, rows: np.ndarray | slice) -> list[Column]:
        return learn_columns(self.table.inputs.iloc[rows], self.options.data.scaling, self.options.data.literal)

    def rows(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the training rows and of the test rows."""
        order = numpy_stream(seed, Stream.SPLIT).permutation(len(self.table.y))
        return order[self.test_rows :], order[: self.test_rows]

    def _encoded(self, columns: list[Column], rows: np.ndarray | slice) -> tuple[Tensor, Tensor]:
        x = encode(columns, self.table.inputs.iloc[rows])
        return as_tensor("x", x, CPU), as_tensor("y", self.table.y[rows], CPU)

    def split(self, seed: int, size: Size) -> Split:
        train, test = self.rows(seed)
        columns = self._learn(train)
        return Split(*self._encoded(columns, train), *self._encoded(columns, test))

    def all_rows(self) -> AllRows:
        table = self.table
        columns = self._learn(slice(None))

        def pack(features: FeatureMap, weights: Tensor, intercept: Tensor, training: dict[str, Any]) -> bytes:
            metadata = Metadata(
                fields=table.fields,
                columns=columns,
                positions=table.positions,
                missing_values=self.options.data.missing_values,
                target=table.target,
                classes=table.classes,
                training=training,
            )
            return TableModel(metadata, features.to(CPU), weights.cpu().numpy(), intercept.cpu().numpy()).packed()

        return AllRows(*self._encoded(columns, slice(None)), table.classes, pack)


@register
class File(_Table):
    name = "table"
    keys = (*_Table.keys, "data.path")


@register
class Digits(_Table):
    name = "digits"


@register
class BreastCancer(_Table):
    name = "breast_cancer"


@register
class Diabetes(_Table):
    name = "diabetes"
