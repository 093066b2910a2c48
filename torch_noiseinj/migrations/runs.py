"""Stored records of earlier formats, as JSON, brought up to the current one.

The steps work on the raw JSON, before anything is validated, so a later release can remove or rename any key. A step
passes on the fields that it does not know, so that the record is then refused and not taken for damage.
"""

from collections.abc import Callable
from typing import Any

from torch_noiseinj._util.trees import merged

RUN_FORMAT = 4
# The changes after which a stored run cannot grow, because today's trials would be computed differently.
CROSS_VALIDATION, LABEL_NOISE, CALIBRATION, TUNING = "cross-validation", "label noise", "calibration", "tuning"
# A key that a stored run lacks takes today's default. These are the keys for which earlier runs did something else.
_BEFORE_THE_KEY = {
    "data": {"stratify": False, "split": "random", "repeats": "independent"},
    "tuning": {"extend_ridge": False, "leave_one_out": "exact", "patience": None, "dtype": "float64"},
    "curve_trials": None,
    "baselines": False,
}

Json = dict[str, Any]


def _run_to_2(run: Json) -> Json:
    """Convert a run's record from format 1 to 2, which describes its data source and its metrics.

    The entries of ``data`` are the fields of ``DataRecord``.
    """
    teacher, table = run["config"]["teacher"], run.pop("table", None)
    if table is None:  # synthetic data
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
        classifies = table.pop("classifies")
        overlap = table["test_rows"] / run["points"][0]["samples"]  # test rows for each training row
        title = f"data={run['config']['data']['name']}"
        data = table | {"title": title, "settings": {}, "own_size": True, "overlap": overlap, "decimals": None}
    task, unit = ("classification", "share of wrong classes") if classifies else ("regression", "mean squared error")
    return run | {
        "data": data | {"task": task, "location": None},
        "metrics": [{"name": "error", "unit": unit, "higher_is_better": False}],
        "predictions": None,
    }


def _measurement_to_2(measurement: Json) -> Json:
    """Convert a measurement from format 1 to 2, which keeps the errors in a dict of scores."""
    scores = {name: measurement.pop(name, None) for name in ("train_error", "test_error")}
    estimate = measurement.pop("estimated_error", None)
    return measurement | {"scores": scores, "estimate": estimate}


def _trial_to_2(trial: Json) -> Json:
    """Convert a trial's record from format 1 to 2. Its points stay unknown: format 1 has them only in run.json."""
    digest = trial.pop("table_digest", None)
    measurements = [_measurement_to_2(old) for old in trial.get("measurements", [])]
    return trial | {"digest": digest, "points": None, "measurements": measurements}


def _config_to_3(config: Json) -> Json:
    """Convert stored keys from format 2 to 3.

    Format 3 has no keys that choose among old rules, and says ``center`` for only centring a table's columns.
    """
    config = merged(_BEFORE_THE_KEY, config)
    config["maps"] = config.get("maps") or None  # 0 was the default, and now overrules map_axes
    for group in ("data", "tuning"):
        config[group].pop("rules", None)
    if config["data"]["scaling"] == "none" and config["data"]["name"] not in ("arrays", "images"):
        config["data"]["scaling"] = "center"
    return config


def _outdated_by(config: Json, cross_validates: bool) -> str | None:
    """Return the change after which a run of format 1 or 2 cannot grow, or ``None`` if no change affects it.

    Those formats split repeated samples apart, and drew noise on the labels in another way.
    """
    if cross_validates:
        return CROSS_VALIDATION
    return LABEL_NOISE if config["teacher"]["noise_std"] else None


def _with_label_noise(point: Json, config: Json) -> Json:
    """Return a point with its run's label noise, which format 3 has in every point, since it can be a list."""
    return point | {key: config["teacher"][key] for key in ("flip_prob", "noise_std")}


def _predictions_to_3(predictions: Json, config: Json) -> Json:
    """Convert a run's predictions from format 2, in which the winner map always had the same two axes."""
    for stored_map in filter(None, [*predictions["strength_maps"], predictions["winner_map"]]):
        stored_map["point"] = _with_label_noise(stored_map["point"], config)
    if winner_map := predictions["winner_map"]:
        winner_map |= {"x_axis": "features_per_sample", "x": winner_map.pop("features_per_sample")}
        winner_map |= {"y_axis": "samples_per_dim", "y": winner_map.pop("samples_per_dim")}
    return predictions


def _run_to_3(run: Json) -> Json:
    """Convert a run's record from format 2 to 3, and mark it if today's trials would be computed differently."""
    tunes_in_trials = any(None in (point["level"], point["ridge"]) for point in run["points"])
    # ``own_size`` marks real data, on which every point is cross-validated.
    outdated_by = _outdated_by(run["config"], cross_validates=run["data"]["own_size"] or tunes_in_trials)
    # Without this mark it may lack the predictions for its own size, so all of them are made anew.
    keeps_predictions = run.pop("judged_finite", False) and run["predictions"]
    run["predictions"] = _predictions_to_3(run["predictions"], run["config"]) if keeps_predictions else None
    run["points"] = [_with_label_noise(point, run["config"]) for point in run["points"]]
    if "teacher.name" in run["data"]["settings"]:  # the reports now take the label noise from the points
        name = run["config"]["teacher"]["name"]
        run["data"] |= {"title": f"teacher={name}", "settings": {"teacher.name": name}}
    return run | {"config": _config_to_3(run["config"]), "outdated_by": outdated_by}


def _trial_to_3(trial: Json) -> Json:
    """Convert a trial's record from format 2 to 3, and mark it if it would be computed differently today."""
    cross_validates = any(measurement.get("estimate") is not None for measurement in trial["measurements"])
    outdated_by = _outdated_by(trial["config"], cross_validates)
    if trial["points"]:  # a trial from format 1 has none
        trial["points"] = [_with_label_noise(point, trial["config"]) for point in trial["points"]]
    return trial | {"config": _config_to_3(trial["config"]), "outdated_by": outdated_by}


def _run_to_4(run: Json) -> Json:
    """Convert a run's record from format 3 to 4, and mark it if it has cross-validated anything.

    Classifiers are now compared by their calibrated log-loss, the learning curves draw without replacement, and on
    synthetic data the theory tunes what the trials did.
    """
    tunes_in_trials = any(None in (point["level"], point["ridge"]) for point in run["points"])
    change = CALIBRATION if run["data"]["task"] == "classification" else TUNING
    has_changed = run["data"]["own_size"] or tunes_in_trials
    return run | {"outdated_by": run.get("outdated_by") or (change if has_changed else None)}


def _trial_to_4(trial: Json) -> Json:
    """Convert a trial's record from format 3 to 4, and mark it if it has cross-validated anything."""
    # A trial does not record its task, but every trial of a regression has the mean absolute error.
    validated = [each for each in trial["measurements"] if each.get("estimate") is not None]
    changes = (TUNING if "test_mae" in each["scores"] else CALIBRATION for each in validated)
    return trial | {"outdated_by": trial.get("outdated_by") or next(changes, None)}


RUN_STEPS: dict[int, Callable[[Json], Json]] = {1: _run_to_2, 2: _run_to_3, 3: _run_to_4}
TRIAL_STEPS: dict[int, Callable[[Json], Json]] = {1: _trial_to_2, 2: _trial_to_3, 3: _trial_to_4}


def migrated(record: Json, steps: dict[int, Callable[[Json], Json]]) -> Json:
    """Bring a record to the current format. ``steps`` has, for each earlier format, the conversion to the next."""
    while record["format"] != RUN_FORMAT:
        record = steps[record["format"]](record) | {"format": record["format"] + 1}
    return record
