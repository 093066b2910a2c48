"""The file of a saved model. It holds plain arrays and JSON, so that loading it runs no code."""

import dataclasses
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from torch_noiseinj._util.checks import Array
from torch_noiseinj._util.files import DAMAGE
from torch_noiseinj._util.schema import Model, unknown_fields
from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.data.arrays import ArrayPreprocessing
from torch_noiseinj.data.dataset import Preprocessing
from torch_noiseinj.data.saved_averaging import SavedAveraging
from torch_noiseinj.data.scaling import Scaling
from torch_noiseinj.data.tables import TablePreprocessing
from torch_noiseinj.errors import NewerFormatError
from torch_noiseinj.features import FEATURE_MAPS, DeepLayers, FeatureMap
from torch_noiseinj.migrations.encoders import PretrainedInFormat2
from torch_noiseinj.migrations.models import MODEL_FORMAT, migrated_model

MODEL = "model.npz"  # the file's name in the folder of a run
_FEATURES_PREFIX = "features."  # starts the names of the feature map's arrays, except that of the matrix F


class Metadata(Model):
    """What a saved model records besides its parameters and its preprocessing."""

    classes: list[Any] | None  # their labels; None for regression
    logits: bool = False  # whether the outputs give probabilities
    training: dict[str, Any]  # how the model was fitted; for the record only


@dataclasses.dataclass(frozen=True)
class ModelContents:
    """Everything that a model's file holds. A ``SavedModel`` adds what can be done with it."""

    features: FeatureMap
    weights: Array
    intercept: Array
    preprocessing: Preprocessing
    metadata: Metadata
    averaging: SavedAveraging | None = None


def pack(contents: ModelContents) -> bytes:
    """Return the bytes of a model's file: an NPZ archive of its arrays, with all else as JSON under ``metadata``."""
    features, preprocessing, averaging = contents.features, contents.preprocessing, contents.averaging
    arrays: dict[str, Any] = {"weights": contents.weights, "intercept": contents.intercept}
    for name, tensor in features.tensors.items():
        arrays[name if name == "matrix" else _FEATURES_PREFIX + name] = tensor.numpy()  # "matrix" is the matrix F
    if isinstance(preprocessing, ArrayPreprocessing):
        arrays |= {name: tensor.numpy() for name, tensor in preprocessing.scaling._asdict().items()}
    description = {
        "format": MODEL_FORMAT,
        "features": {"name": features.name, "fields": features.plain_fields},
        "arrays" if isinstance(preprocessing, ArrayPreprocessing) else "table": preprocessing.model_dump(),
        **contents.metadata.model_dump(),
    }
    if averaging is not None:
        description["averaging"] = json.loads(averaging.model_dump_json())  # which writes infinity as text
    file = io.BytesIO()
    np.savez(file, metadata=json.dumps(description), **arrays)
    return file.getvalue()


def _restore_features(description: dict[str, Any], arrays: dict[str, Array], file_label: str) -> FeatureMap:
    """Rebuild a feature map from its stored ``description`` and arrays.

    A kind of map or a field that this release does not know raises ``NewerFormatError``.
    """
    feature_maps = FEATURE_MAPS | {kind.name: kind for kind in (DeepLayers, PretrainedInFormat2)}
    if description["name"] not in feature_maps:
        raise NewerFormatError(file_label, f"features={description['name']}")
    feature_map = feature_maps[description["name"]]
    fields = description["fields"] | {
        name.removeprefix(_FEATURES_PREFIX): torch.from_numpy(array) for name, array in arrays.items()
    }
    if unknown := fields.keys() - {field.name for field in dataclasses.fields(feature_map)}:
        raise NewerFormatError(file_label, f"the unknown field {min(unknown)}")
    return feature_map.restored(fields)


def _restore_averaging(description: dict[str, Any] | None, file_label: str) -> SavedAveraging | None:
    """Rebuild how a model averages, if it does. A method that this release lacks raises ``NewerFormatError``."""
    averaging = None if description is None else SavedAveraging(**description)
    if averaging is not None and averaging.built_in is not None and averaging.built_in.method not in AUGMENTATIONS:
        raise NewerFormatError(file_label, f"the method {averaging.built_in.method}")
    return averaging


def _restore_contents(description: dict[str, Any], arrays: dict[str, Array], file_label: str) -> ModelContents:
    """Rebuild a model from the JSON ``description`` and the arrays of its file, migrating an older format.

    Each part is popped as it is used. The arrays that remain then belong to the feature map, and the rest of the
    description is the ``Metadata``. ``file_label`` is what error messages call the file.
    """
    if description["format"] > MODEL_FORMAT:
        raise NewerFormatError(file_label, f"format {description['format']}")
    description = migrated_model(description)
    del description["format"]
    weights, intercept, features = arrays.pop("weights"), arrays.pop("intercept"), description.pop("features")
    try:
        if "arrays" in description:
            scaling = Scaling(*(torch.from_numpy(arrays.pop(name)) for name in Scaling._fields))
            preprocessing: Preprocessing = ArrayPreprocessing(**description.pop("arrays"), scaling=scaling)
        else:
            preprocessing = TablePreprocessing(**description.pop("table"))
        averaging = _restore_averaging(description.pop("averaging", None), file_label)
        feature_map = _restore_features(features, arrays, file_label)
        return ModelContents(feature_map, weights, intercept, preprocessing, Metadata(**description), averaging)
    except ValidationError as error:
        if names := unknown_fields(error):
            raise NewerFormatError(file_label, f"the unknown field {names[0]}") from None
        raise


def unpack(file: Path | io.BytesIO, file_label: str) -> ModelContents:
    """Read a model's file without running any code from it. ``file_label`` is what error messages call the file."""
    try:
        with np.load(file, allow_pickle=False) as stored:
            arrays = dict(stored)
        return _restore_contents(json.loads(arrays.pop("metadata").item()), arrays, file_label)
    except (NewerFormatError, FileNotFoundError, PermissionError):
        raise
    except (*DAMAGE, AttributeError) as error:
        raise ValueError(f"{file_label} is not a model saved by noiseinj, or is damaged") from error


def from_pickled_fields(state: dict[str, Any], file_label: str) -> ModelContents:
    """Rebuild a model from the state of a pickle in format 1, which holds its fields and not its file.

    The classes of that format no longer exist. They are unpickled as stand-ins that keep their attributes in
    ``fields``.
    """
    description = state["metadata"].fields
    arrays = {name: state[name] for name in ("matrix", "weights", "intercept")}
    columns = [column.fields for column in description["columns"]]
    return _restore_contents(description | {"columns": columns}, arrays, file_label)
