"""A fitted model with its preprocessing, stored as plain arrays and JSON so that loading runs no code."""

import dataclasses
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
from pydantic import BaseModel, ConfigDict, ValidationError

from torch_noiseinj.checks import Array
from torch_noiseinj.errors import NewerFormatError
from torch_noiseinj.features import FEATURE_MAPS, FeatureMap, RandomLayer, as_layer
from torch_noiseinj.files import write_atomically
from torch_noiseinj.metrics import class_index
from torch_noiseinj.schema import unknown_fields
from torch_noiseinj.tables.columns import as_numbers, as_text, decimal_mark, place
from torch_noiseinj.tables.encoding import Column, encode
from torch_noiseinj.tables.read import check_cells, find_column, named, numbered, read_table

FORMAT = 2


class Metadata(BaseModel):
    model_config = ConfigDict(extra="forbid")

    columns: list[Column]
    target: str
    classes: list[str] | None
    training: dict[str, Any]  # for the record only


def _array_name(field: str) -> str:
    return field if field == "matrix" else f"features.{field}"


@dataclass(frozen=True)
class TableModel:
    metadata: Metadata
    features: FeatureMap
    weights: Array
    intercept: Array

    @property
    def matrix(self) -> Array:
        return as_layer(self.features, "matrix").matrix.numpy()

    def packed(self) -> bytes:
        """The contents of its file."""
        features = {"name": self.features.name, "fields": self.features.plain_fields}
        metadata = json.dumps({"format": FORMAT, "features": features, **self.metadata.model_dump()})
        arrays: dict[str, Any] = {_array_name(name): each.numpy() for name, each in self.features.tensors.items()}
        contents = io.BytesIO()
        np.savez(contents, metadata=metadata, weights=self.weights, intercept=self.intercept, **arrays)
        return contents.getvalue()

    def save(self, path: Path) -> None:
        write_atomically(path, self.packed())

    def __getstate__(self) -> dict[str, Any]:
        return {"packed": self.packed()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "packed" in state:
            model = _unpacked(io.BytesIO(state["packed"]), "the pickled model")
        else:  # format 1 pickled its fields
            arrays = {name: state[name] for name in ("matrix", "weights", "intercept")}
            model = _assembled(dict(vars(state["metadata"])), arrays, "the pickled model")
        vars(self).update(vars(model))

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
        check_cells(len(table), sum(len(column.mean) for column in columns))
        cells = {each.name: table[find_column(table, each.name, "the model's input")] for each in columns}
        mark = decimal_mark((cells[each.name] for each in columns if each.categories is None), decimal, "--")
        inputs = pd.DataFrame({each.name: _parse(each, cells[each.name], mark) for each in columns})
        x, weights = torch.from_numpy(encode(columns, inputs)), torch.from_numpy(self.weights)
        outputs = torch.cat([self.features(rows) @ weights for rows in x.split(4096)])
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


def _assembled(metadata: dict[str, Any], arrays: dict[str, Array], where: str) -> TableModel:
    version = metadata.pop("format")
    if version > FORMAT:
        raise NewerFormatError(where, f"format {version}")
    if version == 1:
        metadata["features"] = {"name": RandomLayer.name, "fields": {"activation": metadata.pop("activation")}}
    features, weights, intercept = metadata.pop("features"), arrays.pop("weights"), arrays.pop("intercept")
    if features["name"] not in FEATURE_MAPS:
        raise NewerFormatError(where, f"features={features['name']}")
    kind = FEATURE_MAPS[features["name"]]
    fields = features["fields"] | {name.removeprefix("features."): torch.from_numpy(a) for name, a in arrays.items()}
    if unknown := fields.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise NewerFormatError(where, f"the unknown field {min(unknown)}")
    try:
        return TableModel(Metadata(**metadata), kind.restored(fields), weights, intercept)
    except ValidationError as error:
        if names := unknown_fields(error):
            raise NewerFormatError(where, f"the unknown field {names[0]}") from None
        raise


def _unpacked(file: Path | io.BytesIO, where: str) -> TableModel:
    try:
        with np.load(file, allow_pickle=False) as stored:
            arrays = dict(stored)
        return _assembled(json.loads(arrays.pop("metadata").item()), arrays, where)
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{where} is not a model saved by noiseinj, or is damaged") from error


def load_model(path: str | Path) -> TableModel:
    """Open the ``model.npz`` of a run on a table."""
    return _unpacked(Path(path).expanduser(), str(path))
