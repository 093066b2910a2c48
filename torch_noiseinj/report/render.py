"""Every report of a run, as the contents of its files."""

import functools

import numpy as np

from torch_noiseinj._util.checks import required
from torch_noiseinj.analysis.layout import make_facets
from torch_noiseinj.analysis.rows import Row, make_rows
from torch_noiseinj.config.quantities import TEST_ERROR, TRAIN_ERROR
from torch_noiseinj.report import charts, maps, terminal
from torch_noiseinj.report.charts import GAIN, Chart
from torch_noiseinj.report.closing import closing, trial_count
from torch_noiseinj.report.contents import Report
from torch_noiseinj.report.gain_charts import gain_charts, gain_records, is_about_strengths
from torch_noiseinj.report.hparams import sessions
from torch_noiseinj.report.labels import describe
from torch_noiseinj.report.plots import plot_of
from torch_noiseinj.report.results import csv_record
from torch_noiseinj.report.robustness import trade_charts, trade_plot, trade_records
from torch_noiseinj.report.typeset import results_table
from torch_noiseinj.store.records import Results


def main_files(verdict: bool) -> list[str]:
    """The reports that every run has, and the verdict."""
    return ["results.csv", "results.png", "results.pdf", "summary.txt", *(["verdict.csv"] if verdict else [])]


def best_score(rows: list[Row]) -> float:
    """What a sweeper gets."""
    metric, best = rows[0].run.metric, min(rows, key=lambda row: row.cost)
    if not best.trials:
        return float(np.fmin.reduce([row.limit(metric.quantity) for row in rows]))
    if best.run.config.reporting.objective == "estimated":
        return metric.cost(float(np.fmin.reduce([metric.cost(row.cross_validated) for row in rows])))
    return best.score


def figure_key(group: list[Chart], trials: str) -> str:
    """What the lines and the markers are."""
    curves, parts = [curve for chart in group for curve in chart.curves], []
    if group[0].quantity == GAIN:
        parts.append(f"Markers: on the test part, mean of {trials} trials with its paired 95% interval.")
        if any(curve.validated for curve in curves):
            parts.append("A tuned one stands at its mean strength. Lines and bands: by cross-validation.")
        return " ".join(parts)
    if any(not np.isnan(curve.predicted).all() for curve in curves):
        parts.append("Lines: predicted.")
    if any(curve.limit is not None for curve in curves):
        parts.append("Thin dotted lines: the limit of an infinite size.")
    if trials != "0":
        parts.append(
            f"Markers: mean of {max(curve.trials or 0 for curve in curves) or trials} trials ± standard error."
        )
    if trials != "0" and any(curve.x is None and chart.x for chart in group for curve in chart.curves):
        parts.append("Bands: the same, for what has no place on the axis.")
    if any(curve.closed_form is not None for curve in curves):
        parts.append("Dotted: the closed form.")
    return " ".join(parts)


def add_charts(report: Report, groups: dict[str, list[Chart]], title: str, trials: str, gains_lead: bool) -> None:
    """With ``gains_lead`` the gains make the main figure, in place of the errors."""
    figures = {name: group for name, group in groups.items() if group}
    for name, group in figures.items():
        for chart in group:
            report.events.add_chart(name, chart)
        if name != "results":
            report.add_table(name, gain_records(group) if name == "gains" else charts.csv_records(group))
    if gains_lead and "gains" in figures:
        figures["results"] = figures.pop("gains")
    report.plots |= {name: plot_of(group, f"{title}\n{figure_key(group, trials)}") for name, group in figures.items()}


def render(results: Results) -> Report:
    run, rows = results.run, make_rows(results)
    facets, predictions = make_facets(run), required("predictions", run.predictions)
    report = Report(best_score(rows), functools.partial(results_table, rows))
    report.add_table("results", [csv_record(row) for row in rows])

    groups = {
        "gains": gain_charts(facets, rows),
        "results": charts.result_charts(facets, rows, [run.metric.quantity, TRAIN_ERROR]),
        "sgd": charts.sgd_charts(facets, rows),
        "equivalence": charts.density_charts(facets, rows, predictions.sampling_distance),
        "learning_curves": charts.learning_charts(facets, rows),
    }
    add_charts(report, groups, describe(run), trial_count(results), all(map(is_about_strengths, facets)))
    others = [metric.quantity for metric in run.metrics if metric != run.metric]
    for chart in charts.result_charts(facets, rows, others):
        report.events.add_chart("other_metrics", chart)
    if trades := trade_charts(facets, rows):
        report.add_table("robustness", trade_records(trades))
        key = figure_key([chart for _, chart in trades], trial_count(results))
        report.plots["robustness"] = trade_plot(trades, f"{describe(run)}\n{key}")
    if predictions.winner_map is not None:
        about = run.data.title, next(metric.unit for metric in run.metrics if metric.quantity == TEST_ERROR)
        report.maps["strength_map"] = functools.partial(maps.strength_map, predictions.strength_maps, *about)
        report.maps["winner_map"] = functools.partial(maps.winner_map, predictions.winner_map, *about)

    remarks = [
        terminal.density_agreement(groups["equivalence"]) if groups["equivalence"] else "",
        terminal.largest_gap(groups["sgd"], "SGD curves", "step", 10),
        terminal.learning_agreement(groups["learning_curves"]),
    ]
    report.text, verdict, baselines = closing(results, facets, rows, remarks, is_sweep=False)
    report.add_table("verdict", verdict)
    report.add_table("baselines", baselines)
    report.add_summary("\n".join([*run.data.description, report.text]))
    report.events.sessions += sessions(rows, {})
    return report
