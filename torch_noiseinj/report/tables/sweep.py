"""The CSV reports of a sweep. Their lines begin with the keys in which the jobs differ."""

from torch_noiseinj._util.trees import Tree
from torch_noiseinj.analysis.differences import Difference
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.analysis.sweep import SweepFindings
from torch_noiseinj.config.points import SETTING_FIELDS
from torch_noiseinj.report.labels import terms_label
from torch_noiseinj.report.tables.carry_over import carry_over_lines
from torch_noiseinj.report.tables.frames import CsvLine, Unset
from torch_noiseinj.report.tables.pairs import pair_line
from torch_noiseinj.report.tables.results import (
    baseline_lines,
    gain_columns,
    point_columns,
    recommendation_lines,
    result_line,
    seeds_cell,
    verdict_csv_lines,
)


def _key_columns(keys: Tree) -> CsvLine:
    """Return the values of swept keys as columns. The seeds of pooled jobs share one cell."""
    columns = {key: Unset.NULL if value == "null" else value for key, value in keys.items()}
    if isinstance(keys.get("seed"), tuple):
        columns["seed"] = seeds_cell(keys["seed"])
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
    row = difference.row
    score, reference_score = difference.scores
    return {
        "setting": terms_label(difference.setting),
        "reference": terms_label(difference.reference),
        **_key_columns(difference.keys),
        **point_columns(row, *SETTING_FIELDS),
        "level": row.shown_level,
        "ridge": row.ridge,
        "metric": row.run.metric.name,
        "trials": difference.shared_trials,
        "score": row.rounded(score),
        "reference_score": row.rounded(reference_score),
        **gain_columns(difference.gain, row),
        "gain_theory": row.rounded(difference.predicted_gain),
    }


def sweep_tables(findings: SweepFindings) -> dict[str, list[CsvLine]]:
    """Return the lines of a sweep's CSV reports, other than those of its charts, by the reports' names."""
    tables: dict[str, list[CsvLine]] = {
        name: []
        for name in ("results", "jobs", "differences", "verdict", "recommendation", "pairs", "trained", "baselines")
    }
    for variant in findings.variants:
        variant_keys = _key_columns({key: variant.jobs[0].keys[key] for key in findings.sweep.variant_keys})
        tables["results"] += [_keyed_result_line(keys, row) for keys, row in variant.rows_with_keys()]
        tables["verdict"] += [variant_keys | line for line in verdict_csv_lines(variant.findings)]
        tables["recommendation"] += [variant_keys | line for line in recommendation_lines(variant.findings)]
        tables["pairs"] += [variant_keys | pair_line(pair) for pair in variant.findings.pairs]
        tables["trained"] += [variant_keys | line for line in carry_over_lines(variant.findings.carry_overs)]
        tables["baselines"] += [variant_keys | line for line in baseline_lines(variant.findings)]
    for job, rows in findings.job_rows:
        tables["jobs"] += [{"job": job.folder} | _keyed_result_line(job.keys, row) for row in rows]
    tables["differences"] += map(_difference_line, findings.differences)
    return tables
