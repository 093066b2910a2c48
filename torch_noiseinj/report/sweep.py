"""The report of a sweep."""

import math
from functools import partial

from torch_noiseinj.analysis.sweep import SweepFindings, analyse_sweep
from torch_noiseinj.analysis.variants import Variant
from torch_noiseinj.report.captions import runs_caption
from torch_noiseinj.report.contents import Report
from torch_noiseinj.report.figures.search import search_plot
from torch_noiseinj.report.labels import count_range
from torch_noiseinj.report.tables.paper import Entry, entries_of
from torch_noiseinj.report.tables.sweep import sweep_tables
from torch_noiseinj.report.tensorboard.hparams import sessions
from torch_noiseinj.report.text.sweep import sweep_text
from torch_noiseinj.store.sweep import Sweep


def _add_charts(report: Report, findings: SweepFindings) -> None:
    """Add a sweep's charts to its report, with those of the main figure first."""
    gains, errors, gains_lead = findings.gain_charts, findings.error_charts, findings.is_about_strengths
    groups = {"gains": gains, "results": errors} if gains_lead else {"results": errors, "gains": gains}
    groups["bias_variance"] = findings.bias_variance_charts
    title = runs_caption(*(variant.findings.run for variant in findings.variants))
    trials = count_range(len(row.trials) for variant in findings.variants for row in variant.findings.rows)
    report.add_charts(groups, title, trials, gains_lead, findings.panel_keys)
    for category, charts in (("results", findings.training_error_charts), ("other_metrics", findings.other_charts)):
        for chart in charts:
            report.events.add_chart(category, chart)
    if findings.search is not None:
        report.plots["results"] = report.plots["search"] = search_plot(findings.search, title)


def _entries(variants: list[Variant]) -> list[Entry]:
    """Return the entries of a sweep's table for a paper."""
    return [entry for variant in variants for entry in entries_of(variant.findings.rows, dict(variant.terms))]


def render_sweep(sweep: Sweep) -> Report:
    """Analyse a sweep and return its report. Nothing is written, and the figures are not yet drawn."""
    findings = analyse_sweep(sweep)
    variants, text = findings.variants, sweep_text(findings)
    report = Report(
        score=math.nan,  # a sweeper gets the score of each job
        text=text.printed,
        measurements=[variant.findings.table for variant in variants],
        entries=partial(_entries, variants),
        data_notes=list(dict.fromkeys(note for variant in variants for note in variant.findings.run.data.description)),
    )
    for name, lines in sweep_tables(findings).items():
        report.add_table(name, lines)
    _add_charts(report, findings)
    report.add_summary(text.summary)
    for job, job_rows in findings.job_rows:
        report.events.sessions += sessions(job_rows, job.keys)
    return report
