"""Every report of a run, from its stored records."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from torch_noiseinj.experiment.records import Results
from torch_noiseinj.experiment.report import charts, maps, plots, terminal
from torch_noiseinj.experiment.report.charts import Chart
from torch_noiseinj.experiment.report.events import Events
from torch_noiseinj.experiment.report.layout import Facet, describe, make_facets
from torch_noiseinj.experiment.report.rows import csv_record, make_rows
from torch_noiseinj.experiment.report.verdict import verdicts
from torch_noiseinj.files import csv_text, write_atomically


def write_reports(folder: Path, results: Results, figures: bool = True) -> tuple[str, float]:
    """Return the closing text and the lowest test error. Without ``figures``, skip what is slow to draw."""
    run, rows, events = results.run, make_rows(results), Events()
    facets = make_facets(run, rows)

    def write_table(name: str, records: list[dict[str, Any]]) -> None:
        write_atomically(folder / f"{name}.csv", csv_text(records))

    def write_figure(name: str, figure: Figure) -> None:
        png = plots.rendered(figure, "png")
        write_atomically(folder / f"{name}.png", png)
        write_atomically(folder / f"{name}.pdf", plots.rendered(figure, "pdf"))
        events.add_image(name, png)

    write_table("results", [csv_record(row, run) for row in rows])
    groups = {
        "results": charts.result_charts(run, facets),
        "sgd": charts.sgd_charts(facets),
        "equivalence": charts.density_charts(facets),
        "learning_curves": charts.learning_charts(facets),
    }
    for name, group in groups.items():
        for chart in group:
            events.add_chart(name, chart)
        if group and name != "results":
            write_table(name, charts.csv_records(group))
        if group and figures:
            write_figure(name, plots.figure(group, f"{describe(run)}\n{_key(name, results)}"))
    if figures and run.config.maps and run.table is None and any(point.method != "none" for point in run.points):
        for name, make in (("strength_map", maps.strength_map), ("winner_map", maps.winner_map)):
            figure, records = make(run)
            write_figure(name, figure)
            write_table(name, records)

    parts = _findings(results, facets, groups)
    if run.config.verdict and (results.trials or run.table is None):
        verdict, records = verdicts(run, facets)
        write_table("verdict", records)
        parts.append(verdict)
    else:
        (folder / "verdict.csv").unlink(missing_ok=True)  # an earlier command's may be of other trials
        parts.insert(1, terminal.closing_table(facets))
    text = "\n\n".join(part.strip() for part in parts if part)
    whole = "\n".join([*(run.table.description if run.table else []), text])
    write_atomically(folder / "summary.txt", whole + "\n")
    events.add_text("summary", whole)
    events.add_hparams(run, rows)
    events.write(folder / "tensorboard")
    return text, min(row.score for row in rows)


def _key(name: str, results: Results) -> str:
    lines = "Lines: predicted. " * (results.run.table is None or name == "learning_curves")
    markers = f"Markers: mean of {len(results.trials)} trials ± standard error. " * bool(results.trials)
    return lines + markers + "Dotted: the closed form." * (name == "sgd")


def _findings(results: Results, facets: list[Facet], groups: dict[str, list[Chart]]) -> list[str]:
    run, done = results.run, len(results.trials)
    count = f"{done} trials" if done == run.config.trials else f"{done} of {run.config.trials} trials so far"
    count = f"{count}, ± one standard error" if run.config.trials else "theory alone"
    parts = [f"{describe(run)}\nTest error ({terminal.error_name(run)}), {count}"]
    if run.table is None:
        parts.append(terminal.agreement(facets) if done != 1 else "Agreement with the theory needs two trials or more.")
        if done and run.config.solver == "sgd" and run.config.sgd.steps:
            parts[-1] += f"\nThose predictions are for the minimum, which {run.config.sgd.steps} steps may not reach."
    elif done:
        schemes = " or ".join(sorted({each.scheme or "" for trial in results.trials for each in trial.measurements}))
        parts[0] += f"\nEstimated by {schemes} on the training rows. A tuned strength or ridge is the median choice."
    if groups["equivalence"]:
        parts.append(terminal.density_agreement(groups["equivalence"]))
    parts.append(terminal.largest_gap(groups["sgd"], "SGD curves", "step", 10))
    parts.append(terminal.largest_gap(groups["learning_curves"], "learning curves", "samples", 100))
    return parts
