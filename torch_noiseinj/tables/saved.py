"""A fitted model with its preprocessing, stored as plain arrays and JSON so that loading runs no code."""

import io
import json
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel

from torch_noiseinj.checks import Array
from torch_noiseinj.files import write_atomically
from torch_noiseinj.fit.scoring import class_index
from torch_noiseinj.model import CPU, RandomFeatures
from torch_noiseinj.tables.columns import as_numbers, as_text, decimal_mark, place
from torch_noiseinj.tables.encoding import Column, encode
from torch_noiseinj.tables.read import check_cells, find_column, named, numbered, read_table

FORMAT = 1


class Metadata(BaseModel):
    format: int = FORMAT
    activation: str
    columns: list[Column]
    target: str
    classes: list[str] | None
    training: dict[str, Any]  # for the record only


@dataclass(frozen=True)
class TableModel:
    metadata: Metadata
    matrix: Array
    weights: Array
    intercept: Array

    def save(self, path: Path) -> None:
        contents, metadata = io.BytesIO(), self.metadata.model_dump_json()
        np.savez(contents, metadata=metadata, matrix=self.matrix, weights=self.weights, intercept=self.intercept)
        write_atomically(path, contents.getvalue())

    def predict(
        self,
        table: pd.DataFrame | str | Path,
        *,
        delimiter: str | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8-sig",
    ) -> np.ndarray:
        """Values or class labels for the rows of a data frame or a file. Columns are found by name."""
        columns = self.metadata.columns
        if isinstance(table, pd.DataFrame):
            table = named(numbered(table))
        else:
            table = read_table(Path(table).expanduser(), columns[0].name, delimiter, encoding, "--")
            if blank := table.attrs.get("blank lines"):
                message = f"{blank} blank rows get no prediction, so the predictions do not line up with the file"
                warnings.warn(message, stacklevel=2)
        if table.empty:
            raise ValueError("the table has no rows")
        check_cells(len(table), len(self.matrix))
        cells = {each.name: table[find_column(table, each.name, "the model's input")] for each in columns}
        mark = decimal_mark((cells[each.name] for each in columns if each.categories is None), decimal, "--")
        inputs = pd.DataFrame({each.name: _parse(each, cells[each.name], mark) for each in columns})
        model = RandomFeatures(matrix=self.matrix, activation=self.metadata.activation, device=CPU)
        model.set_readout(torch.from_numpy(self.weights))
        with torch.no_grad():
            outputs = torch.cat([model(rows) for rows in torch.from_numpy(encode(columns, inputs)).split(4096)])
        outputs += torch.from_numpy(self.intercept)
        if self.metadata.classes is None:
            return outputs[:, 0].numpy()
        return np.array(self.metadata.classes)[class_index(outputs).numpy()]


def _parse(column: Column, cells: pd.Series, decimal: str) -> pd.Series:
    values = as_numbers(cells, decimal, "--") if column.categories is None else None
    if values is None:
        values = as_text(cells).replace("", None)
    if (missing := values.isna()).any():
        raise ValueError(f"a value is missing: {place(cells, missing)}. Fill it in, or remove the row")
    if column.categories is not None and (unseen := ~values.isin(column.categories)).any():
        warnings.warn(f"{place(cells, unseen)}, which the model never saw; it counts as the average", stacklevel=4)
    return values


def load_model(path: str | Path) -> TableModel:
    """Open the ``model.npz`` of a run on a table."""
    try:
        with np.load(Path(path).expanduser(), allow_pickle=False) as stored:
            metadata = json.loads(stored["metadata"].item())
            if metadata["format"] <= FORMAT:
                return TableModel(Metadata(**metadata), stored["matrix"], stored["weights"], stored["intercept"])
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a model saved by noiseinj, or is damaged") from error
    raise ValueError(f"{path} has format {metadata['format']}, from a newer torch_noiseinj; upgrade to open it")
