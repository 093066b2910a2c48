"""The report of a run or a sweep: all that it holds, before that is written or shown."""

from matplotlib.figure import Figure

from torch_noiseinj._util.files import csv_text
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.curves import Chart
from torch_noiseinj.analysis.findings import Findings, analyse
from torch_noiseinj.analysis.jobs import objective_score
from torch_noiseinj.report.figures import plots
from torch_noiseinj.report.figures.charts import plot_of, robustness_plot, search_plot
from torch_noiseinj.report.figures.maps import map_figures
from torch_noiseinj.report.figures.panels import split_by_swept_keys
from torch_noiseinj.report.figures.plots import Plot
from torch_noiseinj.report.figures.style import STYLES
from torch_noiseinj.report.labels import count_range, shared_settings, terms_caption
from torch_noiseinj.report.tables.charts import curve_lines, gain_lines, map_tables, robustness_lines
from torch_noiseinj.report.tables.frames import CsvLine
from torch_noiseinj.report.tables.paper import entries_of, paper_table
from torch_noiseinj.report.tables.results import csv_tables
from torch_noiseinj.report.tensorboard.events import Events
from torch_noiseinj.report.tensorboard.hparams import sessions
from torch_noiseinj.report.text.closing import closing_texts
from torch_noiseinj.store.records import Results
from torch_noiseinj.store.sweep import Sweep

_FURTHER_FIGURES = ("bias_variance", "sgd", "training", "equivalence", "learning_curves")


def main_files(verdict: bool) -> list[str]:
    """Return the names of the report files that every run writes, with verdict.csv if it ranks its methods."""
    return ["results.csv", "results.png", "results.pdf", "summary.txt", *(["verdict.csv"] if verdict else [])]


def _charts_by_figure(findings: Findings) -> dict[str, list[Chart]]:
    """Return the charts of each figure that has any, by the figure's name, in the order that TensorBoard shows.

    The figure ``results`` has the test scores. That of a single run also has the training error after each test score.
    The figure ``gains`` goes before it on real data, where gains say more than scores.
    """
    charts = dict(findings.charts)  # by their kind, which for all but ``results`` is also the name of their figure
    if findings.sweep.is_merged:
        charts["results"] = charts["metric"]
        gains_come_first = findings.is_about_strengths
    else:
        test_and_training = zip(charts["metric"], charts["training_error"], strict=True)
        charts["results"] = [chart for pair in test_and_training for chart in pair]
        gains_come_first = findings.variants[0].run.data.is_real
    main_figures = ("gains", "results") if gains_come_first else ("results", "gains")
    return {name: charts[name] for name in main_figures + _FURTHER_FIGURES if charts.get(name)}


class Report:
    """The text, tables, figures and TensorBoard events of a run or a sweep.

    ``files`` has the CSV files and summary.txt at once. What is slow to make gets there only when ``draw`` is called.
    """

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.text, self.summary = closing_texts(findings)
        self.files = {"summary.txt": f"{self.summary}\n".encode()}
        self.tables: dict[str, list[CsvLine]] = {}  # the lines of each CSV file, by its stem
        self.plots: dict[str, Plot] = {}
        self.events = Events()
        for name, lines in csv_tables(findings).items():
            self._add_table(name, lines)
        self._add_charts()
        self.events.add_text("summary", self.summary)
        for job, rows in zip(findings.sweep.jobs, findings.job_rows, strict=True):
            self.events.sessions += sessions(rows, job.keys)

    @property
    def score(self) -> float:
        """What a sweeper gets for a run."""
        return objective_score(self.findings.rows)

    def _add_table(self, name: str, lines: list[CsvLine]) -> None:
        """Add the CSV file ``name``.csv, unless it has no lines."""
        if lines:
            self.tables[name] = lines
            self.files[f"{name}.csv"] = csv_text(lines).encode()

    def _add_charts(self) -> None:
        """Add the charts of each figure to TensorBoard, as a CSV file, and as a plot."""
        findings = self.findings
        figures = _charts_by_figure(findings)
        title = terms_caption(shared_settings(*(variant.run for variant in findings.variants)))
        trials = count_range(len(row.trials) for row in findings.rows)
        # A plot of a sweep over two keys has a chart for each combination of their values.
        split = {name: split_by_swept_keys(charts, findings.panel_keys) for name, charts in figures.items()}
        for name, charts in figures.items():
            self.events.add_charts(name, charts)
            self.plots[name] = plot_of(split[name], title, trials, error_charts=split["results"])
            if name != "results":  # results.csv has a line for each point instead
                self._add_table(name, gain_lines(charts) if name == "gains" else curve_lines(charts))
        # The main figure, results.png, shows a search or the gains if those say more than the scores.
        if findings.search is not None:
            self.plots["results"] = self.plots["search"] = search_plot(findings.search, title)
        elif findings.is_about_strengths and "gains" in figures:
            self.plots["results"] = self.plots["gains"]
        clean, corrupted = findings.charts["clean"], findings.charts["corrupted"]
        if findings.sweep.is_merged:  # its figure of the results has no training errors
            self.events.add_charts("results", findings.charts["training_error"])
        elif corrupted:
            self._add_table("robustness", robustness_lines(clean, corrupted))
            self.plots["robustness"] = robustness_plot(clean, corrupted, title, trials)
        self.events.add_charts("other_metrics", findings.charts["other_metrics"])

    def _add_figure(self, names: list[str], figure: Figure) -> None:
        """Add a figure under each of its names as a PNG file, as a PDF file, and to TensorBoard."""
        for kind in ("png", "pdf"):
            contents = plots.rendered(figure, kind)
            self.files |= {f"{name}.{kind}": contents for name in names}
            figure.set_layout_engine("none")  # the layout is the slow part, and once is enough
        for name in names:
            self.events.add_image(name, self.files[f"{name}.png"])

    def draw(self, style_name: str) -> None:
        """Add the files that are slow to make: the tables for LaTeX and Markdown, the figures, and the maps."""
        first_variant = self.findings.variants[0]  # only a run on its own has maps
        table = paper_table(entries_of(self.findings.variants))
        self.files |= {"results.tex": table.latex().encode(), "results.md": table.markdown().encode()}
        style = STYLES[style_name]
        with style.applied():
            # The main figure may be the same as another, and is then drawn only once.
            for names in group_by(self.plots, lambda name: id(self.plots[name])).values():
                self._add_figure(names, self.plots[names[0]].figure(style))
            for name, figure in map_figures(first_variant, style).items():
                self._add_figure([name], figure)
        for name, lines in map_tables(first_variant.predictions).items():
            self._add_table(name, lines)


def render(results: Results | Sweep) -> Report:
    """Analyse a run or a sweep, and return its report. Nothing is written, and the figures are not yet drawn."""
    return Report(analyse(results))
