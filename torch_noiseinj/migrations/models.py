"""The JSON in a saved model of an earlier format, brought up to the current one.

A step passes on the fields that it does not know, so that such a file is then refused and not taken for damaged.
"""

from typing import Any

MODEL_FORMAT = 3

Json = dict[str, Any]


def _to_2(about: Json) -> Json:
    """Format 1 knew only random features, and made one input of each column of a table."""
    features = {"name": "random", "fields": {"activation": about.pop("activation")}}
    fields = [
        {"name": each["name"], "kind": "category" if each["categories"] else "number"}
        | {"categories": each["categories"] or []}
        for each in about["columns"]
    ]
    return about | {"features": features, "fields": fields}


def _to_3(about: Json) -> Json:
    """Format 2 had one kind of file for tables and another for arrays."""
    if about["features"]["name"] == "pretrained":  # its readout was fitted on the features that format 2 made
        about["features"]["name"] = "pretrained in format 2"
    if "inputs" in about:
        reading = {"kind": about.pop("inputs"), "shape": about.pop("shape")}
        arrays = {"reading": reading, "span": about.pop("span", None)}
        return about | {"arrays": arrays}
    positions = about.pop("positions", None)
    reading = {
        "fields": about.pop("fields"),
        "layout": {"names": positions or [], "has_header": positions is None},
        "target": about.pop("target"),
        "missing_values": about.pop("missing_values", []),
    }
    table = {"reading": reading, "columns": about.pop("columns")}
    return about | {"table": table}


def migrated_model(about: Json) -> Json:
    steps = {1: _to_2, 2: _to_3}
    while about["format"] != MODEL_FORMAT:
        about = steps[about["format"]](about) | {"format": about["format"] + 1}
    return about
