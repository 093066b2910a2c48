"""The report of a run."""

from functools import partial

from torch_noiseinj.analysis.findings import Findings, analyse
from torch_noiseinj.analysis.winners import measured_winners
from torch_noiseinj.report.captions import runs_caption
from torch_noiseinj.report.contents import PendingMap, Report
from torch_noiseinj.report.figures.maps import strength_map
from torch_noiseinj.report.figures.robustness import robustness_plot
from torch_noiseinj.report.figures.winner_map import winner_map
from torch_noiseinj.report.labels import count_range
from torch_noiseinj.report.tables.carry_over import carry_over_lines
from torch_noiseinj.report.tables.charts import robustness_lines, strength_map_lines, winner_map_lines
from torch_noiseinj.report.tables.pairs import pair_line
from torch_noiseinj.report.tables.paper import entries_of
from torch_noiseinj.report.tables.results import baseline_lines, recommendation_lines, result_line, verdict_csv_lines
from torch_noiseinj.report.tensorboard.hparams import sessions
from torch_noiseinj.report.text.closing import answer_text, closing_text
from torch_noiseinj.store.records import Results


def main_files(verdict: bool) -> list[str]:
    """Return the names of the report files that every run writes, with verdict.csv if it ranks its methods."""
    return ["results.csv", "results.png", "results.pdf", "summary.txt", *(["verdict.csv"] if verdict else [])]


def _add_charts(report: Report, findings: Findings) -> None:
    """Add all charts of a run to its report. Those of the metrics that do not rank go only to TensorBoard."""
    curves, title = findings.curves, runs_caption(findings.run)
    trials = count_range(len(row.trials) for row in findings.rows)
    groups = {
        **({"gains": findings.gain_charts} if findings.run.data.own_size else {}),  # there they come first
        "results": curves.errors,
        "gains": findings.gain_charts,
        "bias_variance": curves.bias_variance,
        "sgd": curves.sgd,
        "training": curves.training,
        "equivalence": curves.densities,
        "learning_curves": curves.learning,
    }
    report.add_charts(groups, title, trials, gains_lead=findings.is_about_strengths)
    for chart in curves.other_metrics:
        report.events.add_chart("other_metrics", chart)
    if curves.robustness:
        report.add_table("robustness", robustness_lines(curves.robustness))
        report.plots["robustness"] = robustness_plot(curves.robustness, title, trials)


def _pending_maps(findings: Findings) -> dict[str, PendingMap]:
    """Return the run's maps from the theory by their names, as far as it has stored predictions for them."""
    run, maps = findings.run, {}
    if run.predictions is not None and (strengths := run.predictions.strength_maps):
        maps["strength_map"] = PendingMap(partial(strength_map, run, strengths), partial(strength_map_lines, strengths))
    if run.predictions is not None and (stored := run.predictions.winner_map):
        figure = partial(winner_map, run, stored, measured_winners(stored, findings.rows))
        maps["winner_map"] = PendingMap(figure, partial(winner_map_lines, stored))
    return maps


def render(results: Results) -> Report:
    """Analyse a run and return its report. Nothing is written, and the figures are not yet drawn."""
    findings = analyse(results)
    rows, run = findings.rows, findings.run
    report = Report(
        score=findings.score,
        text=closing_text(findings),
        measurements=[findings.table],
        entries=partial(entries_of, rows, {}),
        answer=partial(answer_text, findings),
        data_notes=run.data.description,
        maps=_pending_maps(findings),
    )
    report.add_table("results", [result_line(row) for row in rows])
    _add_charts(report, findings)
    report.add_table("verdict", verdict_csv_lines(findings))
    report.add_table("recommendation", recommendation_lines(findings))
    report.add_table("pairs", [pair_line(pair) for pair in findings.pairs])
    report.add_table("trained", carry_over_lines(findings.carry_overs))
    report.add_table("baselines", baseline_lines(findings))
    report.add_summary("\n".join([*run.data.description, report.text]))
    report.events.sessions += sessions(rows, swept_keys={})
    return report
