"""The file of a saved model. It holds plain arrays and JSON, so that loading it runs no code."""

import dataclasses
import io
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import ValidationError

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.files import DAMAGE
from torch_noiseinj._util.schema import Model, unknown_fields
from torch_noiseinj.data.arrays import ArrayPreprocessing
from torch_noiseinj.data.dataset import Preprocessing
from torch_noiseinj.data.scaling import Scaling
from torch_noiseinj.data.tables import TablePreprocessing
from torch_noiseinj.errors import NewerFormatError
from torch_noiseinj.features import FEATURE_MAPS, FeatureMap
from torch_noiseinj.migrations.encoders import PretrainedInFormat2
from torch_noiseinj.migrations.models import MODEL_FORMAT, migrated_model

MODEL = "model.npz"
_OF_FEATURES = "features."  # starts the names of the feature map's arrays, except that of the matrix F


class Metadata(Model):
    classes: list[Any] | None
    logits: bool = False  # whether the outputs give probabilities
    training: dict[str, Any]  # how the model was fitted; for the record only


class Contents(NamedTuple):
    features: FeatureMap
    weights: Array
    intercept: Array
    preprocessing: Preprocessing
    metadata: Metadata


def pack(contents: Contents) -> bytes:
    features, weights, intercept, preprocessing, metadata = contents
    arrays: dict[str, Any] = {"weights": weights, "intercept": intercept}
    for name, tensor in features.tensors.items():
        arrays[name if name == "matrix" else _OF_FEATURES + name] = tensor.numpy()
    if isinstance(preprocessing, ArrayPreprocessing):
        arrays |= {name: tensor.numpy() for name, tensor in preprocessing.scaling._asdict().items()}
    about = {
        "format": MODEL_FORMAT,
        "features": {"name": features.name, "fields": features.plain_fields},
        "arrays" if isinstance(preprocessing, ArrayPreprocessing) else "table": preprocessing.model_dump(),
        **metadata.model_dump(),
    }
    file = io.BytesIO()
    np.savez(file, metadata=json.dumps(about), **arrays)
    return file.getvalue()


def _features(about: dict[str, Any], arrays: dict[str, Array], where: str) -> FeatureMap:
    kinds = FEATURE_MAPS | {PretrainedInFormat2.name: PretrainedInFormat2}
    if about["name"] not in kinds:
        raise NewerFormatError(where, f"features={about['name']}")
    kind = kinds[about["name"]]
    fields = about["fields"] | {name.removeprefix(_OF_FEATURES): torch.from_numpy(a) for name, a in arrays.items()}
    if unknown := fields.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise NewerFormatError(where, f"the unknown field {min(unknown)}")
    return kind.restored(fields)


def _contents(about: dict[str, Any], arrays: dict[str, Array], where: str) -> Contents:
    if about["format"] > MODEL_FORMAT:
        raise NewerFormatError(where, f"format {about['format']}")
    about = migrated_model(about)
    del about["format"]
    weights, intercept, features = arrays.pop("weights"), arrays.pop("intercept"), about.pop("features")
    try:
        if "arrays" in about:
            scaling = Scaling(*(torch.from_numpy(arrays.pop(name)) for name in Scaling._fields))
            preprocessing: Preprocessing = ArrayPreprocessing(**about.pop("arrays"), scaling=scaling)
        else:
            preprocessing = TablePreprocessing(**about.pop("table"))
        return Contents(_features(features, arrays, where), weights, intercept, preprocessing, Metadata(**about))
    except ValidationError as error:
        if names := unknown_fields(error):
            raise NewerFormatError(where, f"the unknown field {names[0]}") from None
        raise


def unpack(file: Path | io.BytesIO, where: str) -> Contents:
    """``where`` is how messages call the file."""
    try:
        with np.load(file, allow_pickle=False) as stored:
            arrays = dict(stored)
        return _contents(json.loads(arrays.pop("metadata").item()), arrays, where)
    except (NewerFormatError, FileNotFoundError, PermissionError):
        raise
    except (*DAMAGE, AttributeError) as error:
        raise ValueError(f"{where} is not a model saved by noiseinj, or is damaged") from error


def from_pickled_fields(state: dict[str, Any], where: str) -> Contents:
    """A pickle in format 1 holds the model's fields, and not its file."""
    about = state["metadata"].fields
    arrays = {name: state[name] for name in ("matrix", "weights", "intercept")}
    return _contents(about | {"columns": [column.fields for column in about["columns"]]}, arrays, where)
