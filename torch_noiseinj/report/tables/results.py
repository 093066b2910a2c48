"""The lines of the CSV reports, other than those of charts. New columns go at the end, so the others stay put."""

import math
from collections.abc import Sequence

from torch_noiseinj._util.trees import Tree
from torch_noiseinj.analysis.agreement import difference_agrees, errors_agree
from torch_noiseinj.analysis.carry_over import SHARED_PROBLEM_FIELDS, Conclusion, Counterparts
from torch_noiseinj.analysis.contrasts import Contrast, Gain, all_pairs, gain_over
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.findings import Findings
from torch_noiseinj.analysis.forecast import Outlook
from torch_noiseinj.analysis.jobs import Difference
from torch_noiseinj.analysis.layout import COPY_FIELDS
from torch_noiseinj.analysis.measurements import DISTANCE, estimated
from torch_noiseinj.analysis.recommendation import Recommendation
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, TREATMENT_FIELDS, Row
from torch_noiseinj.analysis.variants import Variant
from torch_noiseinj.config.declared import is_under
from torch_noiseinj.config.points import DATA_KEYS, MODEL_KEYS, SETTING_FIELDS, SWEPT_KEYS, key_of
from torch_noiseinj.config.quantities import (
    BIAS,
    LAST_STEP,
    TEST_ERROR,
    TRAIN_ERROR,
    VARIANCE,
    on_clean,
    without_repeats,
)
from torch_noiseinj.report import labels
from torch_noiseinj.report.labels import joined
from torch_noiseinj.report.tables.frames import CsvLine, Unset
from torch_noiseinj.report.text.advice import reason_text

_CARRIED_OVER = {
    Conclusion.NO_LEADS: "yes",
    Conclusion.CARRIED_OVER: "yes",
    Conclusion.OVERTURNED: "no",
    Conclusion.UNDECIDED: "undecided",
    Conclusion.NO_INTERVALS: "undecided",
}


def _gain_columns(gain: Gain, row: Row) -> CsvLine:
    """Return the columns for a gain and its 95% interval, rounded as the row's scores are."""
    return {"gain": row.rounded(gain.mean), "gain_low": row.rounded(gain.low), "gain_high": row.rounded(gain.high)}


def _seeds_cell(seeds: Sequence[int]) -> int | str:
    """Return a single seed as it is, and several as text with spaces between them."""
    return seeds[0] if len(seeds) == 1 else " ".join(map(str, seeds))


def _point_columns(row: Row, *fields: str) -> CsvLine:
    """Return some fields of the row's point as columns of the same names.

    A key of the data that the run's source does not have, such as a teacher's label noise on real data, is left empty.
    """
    source_keys = row.run.config.source_kind.keys
    return {
        field: None if field in DATA_KEYS and not is_under(key_of(field), source_keys) else getattr(row.point, field)
        for field in fields
    }


def _mean_columns(name: str, estimate: Estimate, row: Row) -> CsvLine:
    """Return the columns for a mean and for its standard error, rounded as the row's scores are."""
    return {name: row.rounded(estimate.mean), f"{name}_se": row.rounded(estimate.se)}


def _score_columns(row: Row, quantity: str) -> CsvLine:
    return _mean_columns(quantity, row.measured(quantity), row)


def _difference_columns(row: Row, quantity: str) -> CsvLine:
    """Return the columns for a quantity's paired difference from the baseline row."""
    return _mean_columns(f"{quantity}_diff", row.measured_difference(quantity), row)


def _with_theory_columns(name: str, row: Row, quantity: str) -> CsvLine:
    """Return the columns that start with ``name``: a quantity as it was measured, and its two predictions."""
    predictions = {f"{name}_theory": row.limit(quantity), f"{name}_theory_finite": row.predicted(quantity)}
    return _mean_columns(name, row.measured(quantity), row) | predictions


def _prefixed(prefix: str, columns: CsvLine) -> CsvLine:
    return {f"{prefix}_{name}": value for name, value in columns.items()}


def _estimate_column(row: Row, quantity: str) -> CsvLine:
    """Return the column for a quantity's cross-validated estimate, which only the run's own metric has."""
    is_estimated = quantity == row.metric.quantity
    return {estimated(quantity): row.rounded(row.cross_validated) if is_estimated else math.nan}


def _level_range_columns(row: Row) -> CsvLine:
    """Return the columns for the lowest and the highest strength that any of the row's trials used."""
    lowest, highest = row.level_range
    return {"level_min": lowest, "level_max": highest}


def _common_columns(row: Row) -> CsvLine:
    """Return the columns of results.csv that every run has, in the order on which users' scripts may rely."""
    point, run = row.point, row.run
    return {
        "method": point.method,
        "level": row.shown_level,
        **_point_columns(row, "formulation", "activation", "input_dim", "samples_per_dim", "features_per_sample"),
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
        **_point_columns(row, "samples", "num_features", "feature_matrix"),
        "data": run.config.source.data.name,
        "teacher": run.data.settings.get("teacher.name"),
        "solver": run.config.training.solver,
        "panel": point.panel,
        "tuned": " ".join(row.tuned_fields),
        "note": joined([labels.row_note(row), labels.approximation_note(row)], "; "),
        f"{TEST_ERROR}_diff_theory": row.rounded(row.limit_difference(TEST_ERROR)),
        "diff_agrees": difference_agrees(row),
        **_point_columns(row, "features", "loss"),
        "metric": run.metric.name,
        "seed": _seeds_cell(run.pooled_seeds or [run.config.schedule.seed]),
        **_point_columns(row, "bias_std", "test_std", "corruption"),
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
        # Some test inputs are corrupted, so each row also shows its score on clean ones. That may be its usual score.
        clean = on_clean(row.metric.quantity)
        line |= _with_theory_columns(clean, row, clean if row.point.condition.is_corrupted else row.metric.quantity)
    if run.data.is_real or row.point.level is None:  # each trial may have chosen its own strength
        line |= _level_range_columns(row)
    if run.data.repeated_test_rows:
        for metric in run.metrics:
            line |= _score_columns(row, without_repeats(metric.quantity))
    line |= _point_columns(row, *(key for key in SWEPT_KEYS if key not in line))
    if row.point.method == "noise" and any(point.distribution for point in run.points):
        line["distribution"] = row.point.distribution or "gaussian"
    if not run.data.is_real:
        line |= {"best_possible": row.prediction.best_possible, "theory": row.prediction.kind}
    if run.config.diagnostics.bias_variance:
        for quantity in (BIAS, VARIANCE):
            line |= _with_theory_columns(quantity, row, quantity) | _difference_columns(row, quantity)
    if any(run.config.grid.all_values("train_features")):
        line[LAST_STEP] = row.rounded(row.measured(LAST_STEP).mean)
    # A key of the data with several values gets a further column under its full name, such as teacher.flip_prob. A
    # sweep over that key has the same column, so that one script can read both.
    listed = [field for field in DATA_KEYS if len(run.config.grid.all_values(key_of(field))) > 1]
    line |= {key_of(field): getattr(row.point, field) for field in listed}
    return line if run.name is None else line | {"name": run.name}


def _ranked_columns(row: Row, plain: Row | None) -> CsvLine:
    """Return a row's setting, scores and gain over the ``plain`` row, by the run's metric, for verdict.csv."""
    line: CsvLine = {"level": row.shown_level, "ridge": row.ridge}
    for quantity in dict.fromkeys([TEST_ERROR, row.metric.quantity]):
        line[f"{quantity}_theory"] = row.limit(quantity)
        line |= _estimate_column(row, quantity)
        line[quantity] = row.rounded(row.measured(quantity).mean)
    line |= _gain_columns(gain_over(row, plain), row)
    line |= {"copies_needed": row.prediction.copies_needed, f"{TEST_ERROR}_theory_finite": row.predicted(TEST_ERROR)}
    return line | _level_range_columns(row)


def _verdict_lines(variant: Variant) -> list[CsvLine]:
    """Return the lines of verdict.csv: the rows of each ranking, from the best to the worst."""
    recommended = {recommendation.row for recommendation in variant.recommendations if recommendation.is_advice}
    lines = []
    for ranking in variant.rankings:
        problem, plain = labels.ranking_title(ranking), ranking.plain
        for rank, row in enumerate(ranking.rows, 1):
            line = {"problem": problem, "rank": rank, "method": labels.contender_name(row, ranking)}
            line |= _ranked_columns(row, plain)
            lines.append(line | {"recommended": row in recommended if recommended else None})
    return lines


def _recommendation_line(recommendation: Recommendation) -> CsvLine:
    """Return a line of recommendation.csv: for one test condition, the setting to use and the score to expect."""
    row, point = recommendation.validated, recommendation.point
    line: CsvLine = {"name": row.run.name, "method": point.method, "level": row.shown_level, "ridge": row.ridge}
    line |= {field: getattr(point, field) for field in (*COPY_FIELDS, "num_features", *MODEL_KEYS)}
    line |= _point_columns(row, "test_std", "corruption", "label_noise", "train_samples") | {"metric": row.metric.name}
    line |= _mean_columns("score", recommendation.expected_score, row)
    return line | {
        "reason": reason_text(recommendation),
        "evidence": recommendation.lead.evidence,
        "shots": point.shots,
        "layer": point.layer,
        "distribution": point.distribution,
    }


def _forecast_lines(outlook: Outlook) -> list[CsvLine]:
    """Return the lines of forecast.csv for one test condition: each model's error with more samples."""
    return [
        {"method": row.point.method, "samples": samples}
        | {"score": row.rounded(score), "score_low": row.rounded(low), "score_high": row.rounded(high)}
        | _point_columns(row, "test_std", "corruption")
        for row, forecasts in outlook.forecasts.items()
        for samples, score, low, high in forecasts
    ]


def _baseline_lines(variant: Variant) -> list[CsvLine]:
    """Return the lines of baselines.csv: each baseline's scores, and the gain of the run's best point over it."""
    lines = []
    for condition, (best, baselines) in variant.baselines.items():
        for baseline in baselines:
            line: CsvLine = {"baseline": baseline.name, "trials": baseline.trials}
            for quantity, score in baseline.scores.items():
                line |= _mean_columns(quantity, score, best)
            lines.append(line | _gain_columns(baseline.gain, best) | condition._asdict())
    return lines


def _treatment_columns(row: Row) -> CsvLine:
    """Return the columns that say how a row regularises."""
    columns = {"level": row.shown_level} | _point_columns(row, *TREATMENT_FIELDS)
    return columns | {"ridge": row.ridge, "tuned": " ".join(row.tuned_fields)}


def _pair_line(contrast: Contrast) -> CsvLine:
    """Return a line of pairs.csv. It has every setting of both sides, so that no two lines look alike."""
    row, rival = contrast
    return {
        "method": row.point.method,
        "rival": rival.point.method,
        **_gain_columns(contrast.gain(), row),
        "gain_theory": row.rounded(contrast.limit_gain()),
        "gain_theory_finite": row.rounded(contrast.predicted_gain()),
        "metric": row.metric.name,
        "trials": len(contrast.shared_trials),
        **_point_columns(row, "input_dim", "samples", *PROBLEM_FIELDS),
        **_treatment_columns(row),
        **_prefixed("rival", _treatment_columns(rival)),
    }


def _side_columns(row: Row) -> CsvLine:
    """Return a row's score, the strength and the ridge that it used, and its gain over its baseline row."""
    columns = _mean_columns("score", row.measured(row.metric.quantity), row)
    return columns | {"level": row.shown_level, "ridge": row.ridge} | _gain_columns(gain_over(row, row.baseline), row)


def _trained_line(method: Counterparts, conclusion: Conclusion) -> CsvLine:
    """Return the line of trained.csv for one method on one problem. Its settings are those of the frozen row."""
    frozen, trained = method.frozen, method.trained
    treatments = [field for field in TREATMENT_FIELDS if field != "ridge"]
    return {
        "method": frozen.point.method,
        **_prefixed("frozen", _side_columns(frozen)),
        **_prefixed("trained", _side_columns(trained)),
        **_prefixed("over_frozen", _gain_columns(method.gain_of_training, trained)),
        "carried_over": _CARRIED_OVER[conclusion],
        "metric": frozen.metric.name,
        "trials": len(Contrast(trained, frozen).shared_trials),
        **_point_columns(frozen, "input_dim", "samples", *treatments, *SHARED_PROBLEM_FIELDS),
    }


def _key_columns(keys: Tree) -> CsvLine:
    """Return the values of swept keys as columns. The seeds of pooled jobs share one cell."""
    columns = {key: Unset.NULL if value == "null" else value for key, value in keys.items()}
    if isinstance(keys.get("seed"), tuple):
        columns["seed"] = _seeds_cell(keys["seed"])
    return columns


def _keyed_result_line(keys: Tree, row: Row) -> CsvLine:
    """Return a row's line of results.csv, after the swept keys of the jobs that measured it.

    If a key is also a column of results.csv, that column's value is kept, since it says more: a tuned ridge's value,
    for example. Only the seeds are the jobs' own.
    """
    key_columns = _key_columns(keys)
    line = key_columns | result_line(row)
    if "seed" in key_columns:
        line["seed"] = key_columns["seed"]
    return line


def _difference_line(difference: Difference) -> CsvLine:
    """Return a line of differences.csv. It has every field of the point, so that no two lines look alike."""
    contrast, row = difference.contrast, difference.contrast.row
    score, reference_score = contrast.mean_scores()
    return {
        "setting": labels.terms_label(difference.setting),
        "reference": labels.terms_label(difference.reference),
        **_key_columns(difference.keys),
        **_point_columns(row, *SETTING_FIELDS),
        "level": row.shown_level,
        "ridge": row.ridge,
        "metric": row.metric.name,
        "trials": len(contrast.shared_trials),
        "score": row.rounded(score),
        "reference_score": row.rounded(reference_score),
        **_gain_columns(contrast.gain(), row),
        "gain_theory": row.rounded(contrast.predicted_gain()),
    }


def _variant_tables(variant: Variant) -> dict[str, list[CsvLine]]:
    """Return the lines of those CSV reports that compare the points of one variant, by the reports' names."""
    return {
        "verdict": _verdict_lines(variant),
        "recommendation": [_recommendation_line(each) for each in variant.recommendations if each.is_advice],
        "forecast": [line for outlook in variant.outlooks for line in _forecast_lines(outlook)],
        "pairs": list(map(_pair_line, all_pairs(variant.rows))),
        "trained": [_trained_line(method, each.conclusion) for each in variant.carry_overs for method in each.methods],
        "baselines": _baseline_lines(variant),
    }


def csv_tables(findings: Findings) -> dict[str, list[CsvLine]]:
    """Return the lines of each CSV report by its name. They begin with the keys in which a sweep's jobs differ."""
    sweep = findings.sweep
    tables = {"results": [], "jobs": [], "differences": list(map(_difference_line, findings.differences))}
    for variant in findings.variants:
        tables["results"] += [_keyed_result_line(keys, row) for keys, row in variant.rows_with_keys()]
        variant_keys = _key_columns({key: variant.jobs[0].keys[key] for key in sweep.variant_keys})
        for name, lines in _variant_tables(variant).items():
            tables.setdefault(name, []).extend(variant_keys | line for line in lines)
    if sweep.is_merged:
        for job, rows in zip(sweep.jobs, findings.job_rows, strict=True):
            tables["jobs"] += [{"job": job.folder} | _keyed_result_line(job.keys, row) for row in rows]
    return tables
