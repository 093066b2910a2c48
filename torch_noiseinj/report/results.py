"""The columns of results.csv. Later ones go at the end, so that the earlier keep their places."""

import math
from typing import Any

from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.points import SWEPT_KEYS
from torch_noiseinj.config.quantities import TEST_ERROR, TRAIN_ERROR, on_clean, without_repeats

Record = dict[str, Any]


def _measured(row: Row, quantity: str) -> Record:
    mean, se = map(row.rounded, row.measured(quantity))
    return {quantity: mean, f"{quantity}_se": se}


def _compared(row: Row, quantity: str) -> Record:
    mean, se = map(row.rounded, row.measured_difference(quantity))
    estimated = row.cross_validated if quantity == row.run.metric.quantity else math.nan
    return {f"{quantity}_diff": mean, f"{quantity}_diff_se": se, f"{quantity}_estimated": row.rounded(estimated)}


def csv_record(row: Row) -> Record:
    point, run = row.point, row.run
    record = {"method": point.method, "level": row.shown_level}
    fields = ("formulation", "activation", "input_dim", "samples_per_dim", "features_per_sample", "copies")
    record |= {field: getattr(point, field) for field in fields}
    record |= {"ridge": row.setting("ridge"), "trials": len(row.trials)}
    for quantity in (TRAIN_ERROR, TEST_ERROR):
        record |= _measured(row, quantity) | {f"{quantity}_theory": row.limit(quantity)}
    record |= {
        "agrees": row.agrees_throughout,
        "baseline": None if row.baseline is None else row.baseline.point.method,
        **_compared(row, TEST_ERROR),
        "equivalence_distance": row.rounded(row.distance),
        "samples": point.samples,
        "num_features": point.num_features,
        "feature_matrix": point.feature_matrix,
        "data": run.config.source.data.name,
        "teacher": run.data.settings.get("teacher.name"),
        "solver": run.config.training.solver,
        "panel": point.panel,
        "tuned": " ".join(field for field in ("level", "ridge") if getattr(point, f"{field}_tuned")),
        "note": "; ".join(filter(None, [row.note, row.approximation])),
        f"{TEST_ERROR}_diff_theory": row.rounded(row.predicted_difference(TEST_ERROR, Row.limit)),
        "diff_agrees": row.difference_agrees,
        "features": point.features,
        "loss": point.loss,
        "metric": run.metric.name,
        "seed": " ".join(map(str, run.pooled_seeds)) if run.pooled_seeds else run.config.schedule.seed,
        "bias_std": point.bias_std,
        "test_std": point.test_std,
        "corruption": point.corruption,
        **{f"{quantity}_theory_finite": row.predicted(quantity) for quantity in (TRAIN_ERROR, TEST_ERROR)},
        f"{TEST_ERROR}_diff_theory_finite": row.rounded(row.predicted_difference(TEST_ERROR, Row.predicted)),
        "theory_doubtful": row.prediction.doubtful if row.prediction.finite else None,
    }
    for metric in run.metrics:
        if metric.quantity != TEST_ERROR:
            record |= _measured(row, metric.quantity) | _compared(row, metric.quantity)
    if run.config.grid.test_std != [0] or run.config.user_code.corruptions:
        own = run.metric.quantity
        clean = on_clean(own) if point.condition.is_corrupted else own
        values = *map(row.rounded, row.measured(clean)), row.limit(clean), row.predicted(clean)
        suffixes = "", "_se", "_theory", "_theory_finite"
        record |= {on_clean(own) + suffix: value for suffix, value in zip(suffixes, values, strict=True)}
    if run.data.own_size or point.level is None:
        record["level_min"], record["level_max"] = row.level_range
    for metric in run.metrics if run.data.repeated_test_rows else ():
        record |= _measured(row, without_repeats(metric.quantity))
    return record | {key: getattr(point, key) for key in SWEPT_KEYS if key not in record}
