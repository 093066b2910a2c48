"""The lines of trained.csv, which has frozen and trained features side by side."""

from torch_noiseinj.analysis.carry_over import CarryOver, Conclusion, Counterparts
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, TREATMENT_FIELDS, Row
from torch_noiseinj.report.tables.frames import CsvLine
from torch_noiseinj.report.tables.results import gain_columns, point_columns

_CARRIED_OVER = {
    Conclusion.NO_LEADS: "yes",
    Conclusion.CARRIED_OVER: "yes",
    Conclusion.OVERTURNED: "no",
    Conclusion.UNDECIDED: "undecided",
    Conclusion.NO_INTERVALS: "undecided",
}
_SETTINGS = [field for field in (*TREATMENT_FIELDS, *PROBLEM_FIELDS) if field not in ("ridge", "train_features")]


def _side_columns(row: Row) -> CsvLine:
    """Return a row's score, and the strength and the ridge that it used."""
    score, se = row.measured(row.run.metric.quantity)
    return {"score": row.rounded(score), "score_se": row.rounded(se), "level": row.shown_level, "ridge": row.ridge}


def _prefixed(prefix: str, columns: CsvLine) -> CsvLine:
    return {f"{prefix}_{name}": value for name, value in columns.items()}


def _line(method: Counterparts, conclusion: Conclusion) -> CsvLine:
    """Return the line of one method on one problem. Its settings are those of the frozen row."""
    frozen, trained = method.frozen, method.trained
    return {
        "method": frozen.point.method,
        **_prefixed("frozen", _side_columns(frozen) | gain_columns(method.frozen_gain, frozen)),
        **_prefixed("trained", _side_columns(trained) | gain_columns(method.trained_gain, trained)),
        **_prefixed("over_frozen", gain_columns(method.gain_of_training, trained)),
        "carried_over": _CARRIED_OVER[conclusion],
        "metric": frozen.run.metric.name,
        "trials": len(frozen.trials.keys() & trained.trials.keys()),
        **point_columns(frozen, "input_dim", "samples", *_SETTINGS),
    }


def carry_over_lines(carry_overs: list[CarryOver]) -> list[CsvLine]:
    """Return a line for each method on each problem that has both frozen and trained features."""
    return [_line(method, carry_over.conclusion) for carry_over in carry_overs for method in carry_over.methods]
