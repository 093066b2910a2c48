"""The lines of TensorBoard's HParams tab. Each is a session, which needs a run of its own."""

import math
import zlib
from typing import Any, NamedTuple

import pandas as pd
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.utils.tensorboard import summary

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.rows import Row, best_row
from torch_noiseinj.config.points import SETTING_FIELDS
from torch_noiseinj.config.quantities import TEST_ERROR, TRAIN_ERROR
from torch_noiseinj.report.event_files import Summaries
from torch_noiseinj.report.results import csv_record

MOST_SESSIONS = 300
_COLUMNS = (*SETTING_FIELDS, "solver", "data", "input_dim")


class Session(NamedTuple):
    best: Row
    settings: dict[str, Any]
    metrics: dict[str, float]


def sessions(rows: list[Row], keys: dict[str, Any]) -> list[Session]:
    """One for each method and test condition, at its best point. A job's swept ``keys`` come first."""
    found = []
    for group in group_by(rows, lambda row: (row.point.method, row.point.condition)).values():
        best = best_row(group)
        record, run = csv_record(best), best.run
        settings = keys | {key: record[key] for key in _COLUMNS} | {"copies": f"{best.point.copies:g}"}
        settings = {
            key: value for key, value in (settings | run.data.settings).items() if not pd.isna(value) and value != ""
        }
        if run.config.user_code.corruptions:  # sessions with the same settings would be shown as one
            settings["corruption"] = best.point.corruption or "(clean)"
        columns = [run.metric.quantity, f"{TEST_ERROR}_theory", *(each.quantity for each in run.metrics), TRAIN_ERROR]
        if metrics := {f"best/{key}": record[key] for key in columns if math.isfinite(record[key])}:
            found.append(Session(best, settings, metrics))
    return found


def _summary(tag: str, **contents: Any) -> Summary:
    about = metadata.create_summary_metadata(HParamsPluginData(**contents))
    return Summary(value=[Summary.Value(tag=tag, metadata=about)])


def session_runs(every: list[Session]) -> dict[str, Summaries]:
    """Of the best sessions, by name. The tab opens with five settings, and prefers those that are said to differ."""
    kept = sorted(every, key=lambda each: each.best.cost)[:MOST_SESSIONS]
    keys = dict.fromkeys(key for each in every for key in each.settings)
    values = {key: [each.settings[key] for each in kept if key in each.settings] for key in keys}
    texts = {key for key in keys if any(isinstance(each, str) or math.isinf(each) for each in values[key])}
    shown = [key for key in keys if len(set(values[key])) > 1][:5]
    metrics = dict.fromkeys(name for each in kept for name in each.metrics)
    types = {key: "DATA_TYPE_STRING" if key in texts else "DATA_TYPE_FLOAT64" for key in keys}
    declared = {
        "hparam_infos": [{"name": key, "type": types[key], "differs": key in shown} for key in keys],
        "metric_infos": [{"name": {"tag": name}} for name in metrics],
    }
    experiment = _summary(metadata.EXPERIMENT_TAG, experiment=declared)
    runs = {}
    for each in kept:
        settings = {key: str(value) if key in texts else value for key, value in each.settings.items()}
        typed = {key: {"string_value" if key in texts else "number_value": value} for key, value in settings.items()}
        start = _summary(metadata.SESSION_START_INFO_TAG, session_start_info={"hparams": typed})
        scalars = [summary.scalar(tag, value) for tag, value in each.metrics.items()]
        # TensorBoard keeps a run's first settings for ever, so new ones need a new run.
        name = f"report/best/{each.best.point.method}/{zlib.crc32(repr((settings, declared)).encode()):08x}"
        runs[name] = [(0, part) for part in (experiment, start, *scalars)]
    return runs
