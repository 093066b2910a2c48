"""Stored records of earlier formats, as JSON, brought up to the current one.

The steps work on the raw JSON, before anything is validated, so a later release can remove or rename any key. A step
passes on the fields that it does not know, so that the record is then refused and not taken for damage.
"""

from collections.abc import Callable
from typing import Any

from torch_noiseinj.experiment.records import FORMAT

Json = dict[str, Any]


def _run_to_2(run: Json) -> Json:
    teacher, table = run["config"]["teacher"], run.pop("table", None)
    if table is None:
        classifies = teacher["name"] == "sign"
        noise = [f"{key}={value:g}" for key, value in teacher.items() if key != "name" and value]
        data = {
            "title": ", ".join([f"teacher={teacher['name']}", *noise]),
            "description": [],
            "settings": {f"teacher.{key}": value for key, value in teacher.items()},
            "own_size": False,
            "overlap": 0.0,
            "decimals": 14,
            "digest": None,
            "test_rows": run["config"]["test_samples"],
        }
    else:
        classifies, overlap = table.pop("classifies"), table["test_rows"] / run["points"][0]["samples"]
        title = f"data={run['config']['data']['name']}"
        data = table | {"title": title, "settings": {}, "own_size": True, "overlap": overlap, "decimals": None}
    task, unit = ("classification", "share of wrong classes") if classifies else ("regression", "mean squared error")
    return run | {
        "data": data | {"task": task, "location": None},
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


def _config_to_3(config: Json) -> Json:
    """Format 3 has one set of rules for reading and for tuning, and so no keys that choose among them."""
    return config | {
        group: {key: value for key, value in config[group].items() if key != "rules"} for group in ("data", "tuning")
    }


def _run_to_3(run: Json) -> Json:
    """Up to format 2, repeats were split apart, and the cross-validated estimate did not allow for the tuning."""
    cross_validates = run["data"]["own_size"] or any(None in (each["level"], each["ridge"]) for each in run["points"])
    return run | {"config": _config_to_3(run["config"]), "is_outdated": cross_validates}


def _trial_to_3(trial: Json) -> Json:
    cross_validated = any(each.get("estimate") is not None for each in trial["measurements"])
    return trial | {"config": _config_to_3(trial["config"]), "is_outdated": cross_validated}


RUN_STEPS: dict[int, Callable[[Json], Json]] = {1: _run_to_2, 2: _run_to_3}
TRIAL_STEPS: dict[int, Callable[[Json], Json]] = {1: _trial_to_2, 2: _trial_to_3}


def migrated(record: Json, steps: dict[int, Callable[[Json], Json]]) -> Json:
    while record["format"] != FORMAT:
        record = steps[record["format"]](record) | {"format": record["format"] + 1}
    return record
