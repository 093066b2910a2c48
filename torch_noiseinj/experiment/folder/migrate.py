"""Stored records of earlier formats, as JSON, brought up to the current one.

A step passes on the fields that it does not know, so that the record is then refused and not taken for damage.
"""

from collections.abc import Callable
from typing import Any

from torch_noiseinj.experiment.config import parse_config
from torch_noiseinj.experiment.records import FORMAT

Json = dict[str, Any]


def _run_to_2(run: Json) -> Json:
    config, table = parse_config(run["config"]), run.pop("table", None)
    if table is None:
        classifies = config.source.teacher.name == "sign"
        data = {
            "description": [],
            "settings": {f"teacher.{key}": value for key, value in config.source.teacher},
            "own_size": False,
            "overlap": 0.0,
            "decimals": 14,
            "digest": None,
        }
    else:
        classifies, overlap = table.pop("classifies"), table.pop("test_rows") / run["points"][0]["samples"]
        data = table | {"settings": {}, "own_size": True, "overlap": overlap, "decimals": None}
    task, unit = ("classification", "share of wrong classes") if classifies else ("regression", "mean squared error")
    return run | {
        "data": data | {"title": config.source_kind.title(config.source), "task": task, "location": None},
        "metrics": [{"name": "error", "unit": unit, "higher_is_better": False}],
        "predictions": None,
    }


def _measurement_to_2(measurement: Json) -> Json:
    scores = {name: measurement.pop(name, None) for name in ("train_error", "test_error")}
    estimate = measurement.pop("estimated_error", None)
    return measurement | {"scores": scores, "estimate": estimate}


def _trial_to_2(trial: Json) -> Json:
    digest = trial.pop("table_digest", None)
    measurements = [_measurement_to_2(each) for each in trial.get("measurements", [])]
    return trial | {"digest": digest, "points": None, "measurements": measurements}


RUN_STEPS: dict[int, Callable[[Json], Json]] = {1: _run_to_2}
TRIAL_STEPS: dict[int, Callable[[Json], Json]] = {1: _trial_to_2}


def migrated(record: Json, steps: dict[int, Callable[[Json], Json]]) -> Json:
    while record["format"] != FORMAT:
        record = steps[record["format"]](record) | {"format": record["format"] + 1}
    return record
