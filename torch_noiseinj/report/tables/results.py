"""The lines of results.csv, verdict.csv and baselines.csv. New columns go at the end, so that the others stay put."""

import math
from collections.abc import Sequence

from torch_noiseinj.analysis.agreement import difference_agrees, errors_agree
from torch_noiseinj.analysis.findings import Findings
from torch_noiseinj.analysis.gains import Gain
from torch_noiseinj.analysis.measurements import DISTANCE, estimated
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.declared import is_under
from torch_noiseinj.config.points import DATA_KEYS, MODEL_KEYS, SWEPT_KEYS, key_of
from torch_noiseinj.config.quantities import (
    BIAS,
    LAST_STEP,
    TEST_ERROR,
    TRAIN_ERROR,
    VARIANCE,
    on_clean,
    without_repeats,
)
from torch_noiseinj.report.labels import approximation_note, contender_name, joined, ranking_title, row_note
from torch_noiseinj.report.tables.frames import CsvLine
from torch_noiseinj.report.text.advice import reason_text


def gain_columns(gain: Gain, row: Row) -> CsvLine:
    """Return the columns for a gain and its 95% interval, rounded as the row's scores are."""
    return {"gain": row.rounded(gain.mean), "gain_low": row.rounded(gain.low), "gain_high": row.rounded(gain.high)}


def seeds_cell(seeds: Sequence[int]) -> int | str:
    """Return a single seed as it is, and several as text with spaces between them."""
    return seeds[0] if len(seeds) == 1 else " ".join(map(str, seeds))


def point_columns(row: Row, *fields: str) -> CsvLine:
    """Return some fields of the row's point as columns of the same names. Those of other data sources are empty."""
    source_keys = row.run.config.source_kind.keys
    return {
        field: None if field in DATA_KEYS and not is_under(key_of(field), source_keys) else getattr(row.point, field)
        for field in fields
    }


def _score_columns(row: Row, quantity: str) -> CsvLine:
    """Return the columns for a quantity's mean over the trials, and for its standard error."""
    mean, se = row.measured(quantity)
    return {quantity: row.rounded(mean), f"{quantity}_se": row.rounded(se)}


def _estimate_column(row: Row, quantity: str) -> CsvLine:
    """Return the column for a quantity's cross-validated estimate, which only the run's own metric has."""
    is_estimated = quantity == row.run.metric.quantity
    return {estimated(quantity): row.rounded(row.cross_validated) if is_estimated else math.nan}


def _difference_columns(row: Row, quantity: str) -> CsvLine:
    """Return the columns for a quantity's paired difference from the baseline row, and for its standard error."""
    mean, se = row.measured_difference(quantity)
    return {f"{quantity}_diff": row.rounded(mean), f"{quantity}_diff_se": row.rounded(se)}


def _clean_columns(row: Row) -> CsvLine:
    """Return the columns for the measured and the predicted score of the row's model on clean test inputs."""
    name = on_clean(row.run.metric.quantity)
    quantity = name if row.point.condition.is_corrupted else row.run.metric.quantity
    mean, se = row.measured(quantity)
    return {
        name: row.rounded(mean),
        f"{name}_se": row.rounded(se),
        f"{name}_theory": row.limit(quantity),
        f"{name}_theory_finite": row.predicted(quantity),
    }


def _error_part_columns(row: Row, quantity: str) -> CsvLine:
    """Return the columns for the bias or the variance: measured, predicted, and as a difference from the baseline."""
    predictions = {f"{quantity}_theory": row.limit(quantity), f"{quantity}_theory_finite": row.predicted(quantity)}
    return _score_columns(row, quantity) | predictions | _difference_columns(row, quantity)


def _level_range_columns(row: Row) -> CsvLine:
    """Return the columns for the lowest and the highest strength that any of the row's trials used."""
    lowest, highest = row.level_range
    return {"level_min": lowest, "level_max": highest}


def _common_columns(row: Row) -> CsvLine:
    """Return the columns of results.csv that every run has, in the order that earlier releases fixed."""
    point, run = row.point, row.run
    return {
        "method": point.method,
        "level": row.shown_level,
        **point_columns(row, "formulation", "activation", "input_dim", "samples_per_dim", "features_per_sample"),
        "copies": point.copies,
        "ridge": row.ridge,
        "trials": len(row.trials),
        **_score_columns(row, TRAIN_ERROR),
        f"{TRAIN_ERROR}_theory": row.limit(TRAIN_ERROR),
        **_score_columns(row, TEST_ERROR),
        f"{TEST_ERROR}_theory": row.limit(TEST_ERROR),
        "agrees": errors_agree(row),
        "baseline": None if row.baseline is None else row.baseline.point.method,
        **_difference_columns(row, TEST_ERROR),
        **_estimate_column(row, TEST_ERROR),
        DISTANCE: row.rounded(row.distance),
        **point_columns(row, "samples", "num_features", "feature_matrix"),
        "data": run.config.source.data.name,
        "teacher": run.data.settings.get("teacher.name"),
        "solver": run.config.training.solver,
        "panel": point.panel,
        "tuned": " ".join(row.tuned_fields),
        "note": joined([row_note(row), approximation_note(row)], "; "),
        f"{TEST_ERROR}_diff_theory": row.rounded(row.limit_difference(TEST_ERROR)),
        "diff_agrees": difference_agrees(row),
        **point_columns(row, "features", "loss"),
        "metric": run.metric.name,
        "seed": seeds_cell(run.pooled_seeds or [run.config.schedule.seed]),
        **point_columns(row, "bias_std", "test_std", "corruption"),
        f"{TRAIN_ERROR}_theory_finite": row.predicted(TRAIN_ERROR),
        f"{TEST_ERROR}_theory_finite": row.predicted(TEST_ERROR),
        f"{TEST_ERROR}_diff_theory_finite": row.rounded(row.predicted_difference(TEST_ERROR)),
        "theory_doubtful": row.prediction.doubtful if row.prediction.finite else None,
    }


def result_line(row: Row) -> CsvLine:
    """Return a row as a line of results.csv: the columns of every run, then those that apply to this one."""
    run, line = row.run, _common_columns(row)
    for quantity in (metric.quantity for metric in run.metrics if metric.quantity != TEST_ERROR):
        line |= _score_columns(row, quantity) | _difference_columns(row, quantity) | _estimate_column(row, quantity)
    if run.config.grid.test_std != [0] or run.config.user_code.corruptions:
        line |= _clean_columns(row)
    if run.data.own_size or row.point.level is None:
        line |= _level_range_columns(row)
    if run.data.repeated_test_rows:
        for metric in run.metrics:
            line |= _score_columns(row, without_repeats(metric.quantity))
    line |= point_columns(row, *(key for key in SWEPT_KEYS if key not in line))
    if not run.data.own_size:
        line["best_possible"] = row.prediction.best_possible
    if run.config.diagnostics.bias_variance:
        line |= _error_part_columns(row, BIAS) | _error_part_columns(row, VARIANCE)
    if True in run.config.grid.all_values("train_features"):
        line[LAST_STEP] = row.rounded(row.measured(LAST_STEP).mean)
    # A sweep heads a key's column with its dotted name. So does a list, so that one script can read both.
    listed = [field for field in DATA_KEYS if len(run.config.grid.all_values(key_of(field))) > 1]
    line |= {key_of(field): getattr(row.point, field) for field in listed}
    return line if run.name is None else line | {"name": run.name}


def _ranked_columns(row: Row, gain_over_plain: Gain) -> CsvLine:
    """Return a row's setting, scores and gain for verdict.csv. The gain is by the run's metric."""
    line: CsvLine = {"level": row.shown_level, "ridge": row.ridge}
    for quantity in dict.fromkeys([TEST_ERROR, row.run.metric.quantity]):
        line[f"{quantity}_theory"] = row.limit(quantity)
        line |= _estimate_column(row, quantity)
        line[quantity] = row.rounded(row.measured(quantity).mean)
    line |= gain_columns(gain_over_plain, row)
    line |= {"copies_needed": row.prediction.copies_needed, f"{TEST_ERROR}_theory_finite": row.predicted(TEST_ERROR)}
    return line | _level_range_columns(row)


def verdict_csv_lines(findings: Findings) -> list[CsvLine]:
    """Return the lines of verdict.csv: the contenders of each ranking, from the best to the worst."""
    recommended = {recommendation.row for recommendation in findings.recommendations if recommendation.is_advice}
    lines = []
    for ranking in findings.rankings:
        problem = ranking_title(ranking)
        for rank, (contender, gain) in enumerate(zip(ranking.contenders, ranking.gains_over_plain, strict=True), 1):
            line = {"problem": problem, "rank": rank, "method": contender_name(contender)}
            line |= _ranked_columns(contender.row, gain)
            lines.append(line | {"recommended": contender.row in recommended if recommended else None})
    return lines


def recommendation_lines(findings: Findings) -> list[CsvLine]:
    """Return the lines of recommendation.csv: for each test condition, the setting to use and the score to expect."""
    lines = []
    for recommendation in findings.recommendations:
        if recommendation.is_advice:
            row, point, (score, se) = recommendation.row, recommendation.point, recommendation.expected_score
            line: CsvLine = {"name": row.run.name, "method": point.method, "level": row.shown_level, "ridge": row.ridge}
            line |= {field: getattr(point, field) for field in ("copies", "test_copies", "num_features", *MODEL_KEYS)}
            line |= point.condition._asdict()
            line |= {"metric": row.run.metric.name, "score": row.rounded(score), "score_se": row.rounded(se)}
            lines.append(line | {"reason": reason_text(recommendation)})
    return lines


def baseline_lines(findings: Findings) -> list[CsvLine]:
    """Return the lines of baselines.csv: each baseline's scores, and the gain of the run's best point over it."""
    lines = []
    for condition, (best, baselines) in findings.baselines.items():
        for baseline in baselines:
            line: CsvLine = {"baseline": baseline.name, "trials": baseline.trials}
            for quantity, (mean, se) in baseline.scores.items():
                line |= {quantity: best.rounded(mean), f"{quantity}_se": best.rounded(se)}
            lines.append(line | gain_columns(baseline.gain, best) | condition._asdict())
    return lines
