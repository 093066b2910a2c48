"""The report of a sweep."""

import math
from functools import partial

from torch_noiseinj.analysis.sweep import SweepFindings, analyse_sweep
from torch_noiseinj.report.contents import Report
from torch_noiseinj.report.labels import count_range, describe
from torch_noiseinj.report.tables.sweep import sweep_tables
from torch_noiseinj.report.tables.typeset import results_table
from torch_noiseinj.report.tensorboard.hparams import sessions
from torch_noiseinj.report.text.sweep import sweep_text
from torch_noiseinj.store.sweep import Sweep


def _add_charts(report: Report, findings: SweepFindings) -> None:
    """Add a sweep's charts to its report, with those of the main figure first."""
    gains, errors, gains_lead = findings.gain_charts, findings.error_charts, findings.is_about_strengths
    groups = {"gains": gains, "results": errors} if gains_lead else {"results": errors, "gains": gains}
    groups["bias_variance"] = findings.bias_variance_charts
    title = describe(*(variant.findings.run for variant in findings.variants))
    trials = count_range(len(row.trials) for variant in findings.variants for row in variant.findings.rows)
    report.add_charts(groups, title, trials, gains_lead)


def render_sweep(sweep: Sweep) -> Report:
    """Analyse a sweep and return its report. Nothing is written, and the figures are not yet drawn."""
    findings = analyse_sweep(sweep)
    variants, text = findings.variants, sweep_text(findings)
    rows = [row for variant in variants for row in variant.findings.rows]
    variant_keys = [dict(variant.terms) for variant in variants for _ in variant.findings.rows]
    report = Report(
        score=math.nan,  # a sweeper gets the score of each job
        text=text.printed,
        measurements=[variant.findings.table for variant in variants],
        typeset_table=partial(results_table, rows, variant_keys),
    )
    for name, lines in sweep_tables(findings).items():
        report.add_table(name, lines)
    _add_charts(report, findings)
    report.add_summary(text.summary)
    for job, job_rows in findings.job_rows:
        report.events.sessions += sessions(job_rows, job.keys)
    return report
