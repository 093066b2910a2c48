"""The lines of pairs.csv."""

from torch_noiseinj.analysis.gains import limit_gain
from torch_noiseinj.analysis.pairs import Pair
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, TREATMENT_FIELDS, Row
from torch_noiseinj.report.tables.frames import CsvLine
from torch_noiseinj.report.tables.results import gain_columns, point_columns


def _treatment_columns(row: Row, prefix: str) -> CsvLine:
    """Return the columns that say how a row regularises, with ``prefix`` before their names."""
    columns = {"level": row.shown_level} | point_columns(row, *TREATMENT_FIELDS)
    columns |= {"ridge": row.ridge, "tuned": " ".join(row.tuned_fields)}
    return {f"{prefix}{name}": value for name, value in columns.items()}


def pair_line(pair: Pair) -> CsvLine:
    """Return a line of pairs.csv. It has every setting of both sides, so that no two lines look alike."""
    row, rival = pair.row, pair.rival
    return {
        "method": row.point.method,
        "rival": rival.point.method,
        **gain_columns(pair.gain, row),
        "gain_theory": row.rounded(limit_gain(row, rival)),
        "gain_theory_finite": row.rounded(pair.predicted_gain),
        "metric": row.run.metric.name,
        "trials": len(row.trials.keys() & rival.trials.keys()),
        **point_columns(row, "input_dim", "samples", *PROBLEM_FIELDS),
        **_treatment_columns(row, ""),
        **_treatment_columns(rival, "rival_"),
    }
