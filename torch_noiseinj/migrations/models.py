"""The JSON in a saved model of an earlier format, brought up to the current one.

A step passes on the fields that it does not know, so that such a file is then refused and not taken for damaged.
"""

from typing import Any

MODEL_FORMAT = 4

Json = dict[str, Any]


def _to_2(metadata: Json) -> Json:
    """Convert a model's metadata from format 1, which knew only random features and one input for each column."""
    features = {"name": "random", "fields": {"activation": metadata.pop("activation")}}
    fields = [
        {"name": column["name"], "kind": "category" if column["categories"] else "number"}
        | {"categories": column["categories"] or []}
        for column in metadata["columns"]
    ]
    return metadata | {"features": features, "fields": fields}


def _to_3(metadata: Json) -> Json:
    """Convert a model's metadata from format 2, which had one kind of file for tables and another for arrays."""
    if metadata["features"]["name"] == "pretrained":  # its readout was fitted on the features that format 2 made
        metadata["features"]["name"] = "pretrained in format 2"
    if "inputs" in metadata:  # a model of arrays; any other is of a table
        reading = {"kind": metadata.pop("inputs"), "shape": metadata.pop("shape")}
        arrays = {"reading": reading, "span": metadata.pop("span", None)}
        return metadata | {"arrays": arrays}
    positions = metadata.pop("positions", None)  # the columns' names in order, if the table had no header
    reading = {
        "fields": metadata.pop("fields"),
        "layout": {"names": positions or [], "has_header": positions is None},
        "target": metadata.pop("target"),
        "missing_values": metadata.pop("missing_values", []),
    }
    table = {"reading": reading, "columns": metadata.pop("columns")}
    return metadata | {"table": table}


def _to_4(metadata: Json) -> Json:
    """Convert a model's metadata from format 3, which ran a pretrained encoder in the dtype of its checkpoint."""
    if metadata["features"]["name"] == "pretrained":
        metadata["features"]["fields"]["recipe"]["dtype"] = "auto"
    return metadata


def migrated_model(metadata: Json) -> Json:
    """Bring a saved model's metadata from whichever format it has to the current one."""
    steps = {1: _to_2, 2: _to_3, 3: _to_4}
    while metadata["format"] != MODEL_FORMAT:
        metadata = steps[metadata["format"]](metadata) | {"format": metadata["format"] + 1}
    return metadata
