"""One row for each point: the mean over the trials, its standard error, and the prediction."""

import math
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.checks import Array
from torch_noiseinj.experiment.config import Tuning
from torch_noiseinj.experiment.plan import group_by
from torch_noiseinj.experiment.predictions import NUMBERS, predicted_at
from torch_noiseinj.experiment.records import Measurement, Point, Results, RunRecord

QUANTITIES = ("test_error", "train_error")
AGREEMENT_RULE = "3 standard errors + 3% + 0.001"


class Estimate(NamedTuple):
    """NaN stands for what too few trials cannot give."""

    mean: float
    se: float


def estimate(values: Any, overlap: float = 0.0) -> Estimate:
    """Splits of one table share rows. Nadeau and Bengio's correction adds ``overlap`` = test/training rows."""
    values = np.asarray(values, dtype=np.float64)
    mean = float(values.mean()) if len(values) else math.nan
    return Estimate(mean, math.sqrt(values.var(ddof=1) * (1 / len(values) + overlap)) if len(values) > 1 else math.nan)


def agrees(measured: Estimate, predicted: float) -> bool | None:
    if math.isnan(measured.se) or math.isnan(predicted):
        return None
    return predicted < math.inf and abs(measured.mean - predicted) <= 3 * measured.se + 0.03 * predicted + 0.001


@dataclass(eq=False)
class Row:
    point: Point
    measurements: list[Measurement]
    overlap: float
    predicted: dict[str, float]
    unit_labels: bool
    baseline: "Row | None" = None

    def rounded(self, value: float) -> float:
        """With labels of size 1, what lies below 1e-14 is rounding error. A table's can be of any size."""
        return rounded(round(value, 14) if self.unit_labels else value)

    def values(self, field: str) -> Array:
        return np.array([getattr(each, field) for each in self.measurements], dtype=np.float64)

    def measured(self, field: str) -> Estimate:
        return estimate(self.values(field), self.overlap)

    def minus(self, other: "Row | None") -> Estimate:
        """The difference in test error, paired by trial."""
        return estimate([] if other is None else self.values("test_error") - other.values("test_error"), self.overlap)

    def setting(self, field: str) -> float:
        """The level or the ridge; where each trial chose its own, the median choice."""
        value = getattr(self.point, field)
        if value is None:
            return float(statistics.median_low(self.values(field))) if self.measurements else math.nan
        return value

    def note(self, tuning: Tuning) -> str:
        """What qualifies a tuned setting. On a table: a choice at an end of its candidates, other than 0."""
        notes = [self.point.note]
        for field in ("level", "ridge"):
            if getattr(self.point, field) is None:
                key = "ridge" if field == "ridge" else AUGMENTATIONS[self.point.method].level_name
                chosen, candidates = self.setting(field), getattr(tuning, key)
                if chosen and len(candidates) > 1 and chosen in (min(candidates), max(candidates)):
                    notes.append(f"{chosen:g} is at an end of tuning.{key}, so a wider list may do better")
        return "; ".join(filter(None, notes))

    @property
    def score(self) -> float:
        return self.measured("test_error").mean if self.measurements else self.predicted["test_error"]


def make_rows(results: Results) -> list[Row]:
    run = results.run
    rows = [
        Row(
            point,
            [trial.measurements[index] for trial in results.trials],
            run.table.test_rows / point.samples if run.table else 0.0,
            dict.fromkeys(QUANTITIES, math.nan),
            unit_labels=run.table is None,
        )
        for index, point in enumerate(run.points)
    ]
    if run.table is None:  # the theory assumes Gaussian inputs
        _add_predictions(run, rows)
    _add_baselines(rows)
    return rows


def _add_predictions(run: RunRecord, rows: list[Row]) -> None:
    for group in group_by(rows, lambda row: (row.point.activation, row.point.method)).values():
        columns = {field: np.array([getattr(row.point, field) for row in group]) for field in NUMBERS}
        prediction = predicted_at(group[0].point, run.config.teacher.build(), columns)
        for index, row in enumerate(group):
            row.predicted = {quantity: float(getattr(prediction, quantity)[index]) for quantity in QUANTITIES}


def problem_of(point: Point) -> tuple[Any, ...]:
    """Points with the same problem differ only in how they regularise."""
    return (point.panel, point.activation, point.feature_matrix, point.samples_per_dim, point.features_per_sample)


def _add_baselines(rows: list[Row]) -> None:
    """Compare with plain ridge; in a run without it, with the first method, if that has one strength."""
    for group in group_by(
        rows, lambda row: (problem_of(row.point), row.point.ridge_tuned or repr(row.point.ridge))
    ).values():
        by_method = group_by(group, lambda row: row.point.method)
        candidates = by_method.get("none") or by_method[group[0].point.method]
        for row in group:
            if row.point.method != candidates[0].point.method:
                own = row.point
                gaps = [(c.point.formulation != own.formulation, c.point.copies != own.copies) for c in candidates]
                if gaps.count(min(gaps)) == 1:
                    row.baseline = candidates[gaps.index(min(gaps))]


def rounded(value: float) -> float:
    """Without the last digits, which depend on the number of threads."""
    return float(f"{value:.8g}")


def csv_record(row: Row, run: RunRecord) -> dict[str, Any]:
    point = row.point
    record = {"method": point.method, "level": row.setting("level")}
    fields = ("formulation", "activation", "input_dim", "samples_per_dim", "features_per_sample", "copies")
    record |= {field: getattr(point, field) for field in fields}
    record |= {"ridge": row.setting("ridge"), "trials": len(row.measurements)}
    for quantity in reversed(QUANTITIES):
        mean, se = map(row.rounded, row.measured(quantity))
        record |= {quantity: mean, f"{quantity}_se": se, f"{quantity}_theory": row.predicted[quantity]}
    verdicts = [agrees(row.measured(quantity), row.predicted[quantity]) for quantity in QUANTITIES]
    difference = row.minus(row.baseline)
    return record | {
        "agrees": None if None in verdicts else all(verdicts),
        "baseline": row.baseline and row.baseline.point.method,
        "test_error_diff": row.rounded(difference.mean),
        "test_error_diff_se": row.rounded(difference.se),
        "test_error_estimated": row.rounded(row.measured("estimated_error").mean),
        "equivalence_distance": row.rounded(row.measured("distance").mean),
        "samples": point.samples,
        "num_features": point.num_features,
        "feature_matrix": point.feature_matrix,
        "data": run.config.data.name,
        "teacher": None if run.table else run.config.teacher.name,
        "solver": run.config.solver,
        "panel": point.panel,
        "tuned": " ".join(field for field in ("level", "ridge") if getattr(point, f"{field}_tuned")),
        "note": row.note(run.config.tuning),
    }
