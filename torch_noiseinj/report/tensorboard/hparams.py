"""The lines of TensorBoard's HParams tab. Each is a session, which needs a TensorBoard run of its own."""

import math
import zlib
from typing import Any, NamedTuple

import pandas as pd
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.utils.tensorboard import summary

from torch_noiseinj.analysis.rows import Row, best_of_each_method
from torch_noiseinj.config.points import SETTING_FIELDS, key_of
from torch_noiseinj.config.quantities import BIAS, TEST_ERROR, TRAIN_ERROR, VARIANCE
from torch_noiseinj.report.tables.results import result_line
from torch_noiseinj.report.tensorboard.event_files import Summaries

MOST_SESSIONS = 300  # each has a file, which TensorBoard holds open
# Time Series sorts its groups of tags by name, and opens the first two. This one comes after those with curves.
_GROUP = "top_setting"
_COLUMNS = (*SETTING_FIELDS, "solver", "data", "input_dim")  # of results.csv, which a session has as its settings


class Session(NamedTuple):
    """One line of the HParams tab: a method in one condition and on one setting of the data, at its best point."""

    best: Row
    settings: dict[str, Any]
    metrics: dict[str, float]


def _as_typed(value: Any) -> Any:
    """Return a switch as ``true`` or ``false``, which the tab would show as a number. Other values stay as they are."""
    return str(value).lower() if isinstance(value, bool) else value


def _session(best: Row, swept_keys: dict[str, Any]) -> Session:
    """Return the line of the HParams tab for a method's ``best`` row, with the settings and scores that it has.

    The settings are the keys of the data, then the swept keys, and then the columns of results.csv. A later one
    replaces an earlier one of the same name.
    """
    line, run = result_line(best), best.run
    settings = run.data.settings | swept_keys | {key_of(column): _as_typed(line[column]) for column in _COLUMNS}
    settings["copies"] = f"{best.point.copies:g}"  # as text, since it can be infinite
    settings = {key: value for key, value in settings.items() if not pd.isna(value) and value != ""}
    if run.name is not None:
        settings["name"] = run.name
    if run.config.user_code.corruptions:  # sessions with the same settings would be shown as one
        settings["corruption"] = best.point.corruption or "(clean)"
    scores = [run.metric.quantity, f"{TEST_ERROR}_theory", *(metric.quantity for metric in run.metrics), TRAIN_ERROR]
    scores += [quantity for quantity in (BIAS, VARIANCE) if quantity in line]
    return Session(best, settings, {f"{_GROUP}/{score}": line[score] for score in scores if math.isfinite(line[score])})


def sessions(rows: list[Row], swept_keys: dict[str, Any]) -> list[Session]:
    """Return a session for each method and test condition that has a score. Its settings start with ``swept_keys``."""
    candidates = [_session(best, swept_keys) for best in best_of_each_method(rows)]
    return [session for session in candidates if session.metrics]


def _plugin_summary(tag: str, **plugin_data: Any) -> Summary:
    """Return a summary that carries nothing but data for the HParams plugin."""
    summary_metadata = metadata.create_summary_metadata(HParamsPluginData(**plugin_data))
    return Summary(value=[Summary.Value(tag=tag, metadata=summary_metadata)])


def _session_run(session: Session, text_keys: set[str]) -> tuple[str, Summaries]:
    """Return the name and the summaries of a session's TensorBoard run: its settings, and then its scores.

    The settings under ``text_keys`` are written as text, and all others as numbers.
    """
    settings = {key: str(value) if key in text_keys else value for key, value in session.settings.items()}
    hparams = {key: {"string_value" if key in text_keys else "number_value": settings[key]} for key in settings}
    start = _plugin_summary(metadata.SESSION_START_INFO_TAG, session_start_info={"hparams": hparams})
    scores = [summary.scalar(tag, value) for tag, value in session.metrics.items()]
    # TensorBoard keeps a run's first settings for ever, so the name has a checksum that changes with them.
    checksum = zlib.crc32(repr(settings).encode())
    return f"hparams/{session.best.point.method} {checksum:08x}", [(0, part) for part in (start, *scores)]  # at step 0


def session_runs(all_sessions: list[Session]) -> dict[str, Summaries]:
    """Return a TensorBoard run for each of the best-scoring sessions, by the run's name.

    A column of the tab has one type. So a setting that is text or infinite in any session is written as text in all.

    The columns are not declared. TensorBoard would use only the first declaration that it finds under its
    ``--logdir``, whereas without one it gathers the columns from all sessions.
    """
    shown = sorted(all_sessions, key=lambda session: session.best.cost)[:MOST_SESSIONS]
    all_settings = [setting for session in shown for setting in session.settings.items()]
    text_keys = {key for key, value in all_settings if isinstance(value, str) or math.isinf(value)}
    return dict(_session_run(session, text_keys) for session in shown)
