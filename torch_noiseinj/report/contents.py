"""What a report holds, before it is written or shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from matplotlib.figure import Figure

from torch_noiseinj._util.files import csv_text
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.curves import Chart
from torch_noiseinj.analysis.measurements import MeasurementTable
from torch_noiseinj.report.figures import plots
from torch_noiseinj.report.figures.charts import plot_of
from torch_noiseinj.report.figures.panels import split_by_swept_keys
from torch_noiseinj.report.figures.plots import Plot
from torch_noiseinj.report.figures.style import STYLES, Style
from torch_noiseinj.report.tables.charts import curve_lines, gain_lines
from torch_noiseinj.report.tables.frames import CsvLine
from torch_noiseinj.report.tables.paper import Entry, paper_table
from torch_noiseinj.report.tensorboard.events import Events


class PendingMap(NamedTuple):
    """A map from the theory, as the two functions that make its figure and the lines of its CSV file."""

    figure: Callable[[Style], Figure]
    lines: Callable[[], list[CsvLine]]


@dataclass
class Report:
    """The text, tables, figures and TensorBoard events of a run or a sweep.

    ``files`` has the CSV files and summary.txt at once. What is slow to make gets there only when ``draw`` is called.
    """

    score: float  # what a sweeper gets
    text: str  # for the terminal
    measurements: list[MeasurementTable]  # one for a run, and one for each variant of a sweep
    entries: Callable[[], list[Entry]]  # of the table for a paper
    answer: Callable[[], str] = str  # gives the part of the text that says what was found, which a notebook shows first
    data_notes: list[str] = field(default_factory=list)  # what was decided about the user's data
    tables: dict[str, list[CsvLine]] = field(default_factory=dict)  # the lines of each CSV file, by its stem
    files: dict[str, bytes] = field(default_factory=dict)
    events: Events = field(default_factory=Events)
    plots: dict[str, Plot] = field(default_factory=dict)
    maps: dict[str, PendingMap] = field(default_factory=dict)

    def add_table(self, name: str, lines: list[CsvLine]) -> None:
        """Add the CSV file ``name``.csv, unless it has no lines."""
        if lines:
            self.tables[name] = lines
            self.files[f"{name}.csv"] = csv_text(lines).encode()

    def add_summary(self, text: str) -> None:
        """Add text as summary.txt, and to TensorBoard."""
        self.files["summary.txt"] = f"{text}\n".encode()
        self.events.add_text("summary", text)

    def add_charts(
        self, groups: dict[str, list[Chart]], title: str, trials: str, gains_lead: bool, panel_keys: Sequence[str] = ()
    ) -> None:
        """Add each named group of charts to TensorBoard, as a CSV file, and as a figure. Empty groups are skipped.

        ``title`` and the number of ``trials`` go above each figure. With ``gains_lead``, the group ``gains`` also makes
        the main figure, in place of the group ``results``. In the figures, each value of the ``panel_keys``
        gets a chart of its own.
        """
        figures = {name: charts for name, charts in groups.items() if charts}
        for name, charts in figures.items():
            for chart in charts:
                self.events.add_chart(name, chart)
            if name != "results":  # results.csv has a line for each point instead
                self.add_table(name, gain_lines(charts) if name == "gains" else curve_lines(charts))
        panels = {name: split_by_swept_keys(charts, panel_keys) for name, charts in groups.items()}
        self.plots |= {name: plot_of(panels[name], title, trials, panels["results"]) for name in figures}
        if gains_lead and "gains" in figures:
            self.plots["results"] = self.plots["gains"]

    def _add_figure(self, names: list[str], figure: Figure) -> None:
        """Add a figure under each of its names as a PNG file, as a PDF file, and to TensorBoard."""
        for kind in ("png", "pdf"):
            self.files |= dict.fromkeys((f"{name}.{kind}" for name in names), plots.rendered(figure, kind))
            figure.set_layout_engine("none")  # the layout is the slow part, and once is enough
        for name in names:
            self.events.add_image(name, self.files[f"{name}.png"])

    def draw(self, style_name: str) -> None:
        """Add the files that are slow to make: the tables for LaTeX and Markdown, the figures, and the maps."""
        style, table = STYLES[style_name], paper_table(self.entries())
        self.files |= {"results.tex": table.latex().encode(), "results.md": table.markdown().encode()}
        with style.applied():
            for names in group_by(self.plots, lambda name: id(self.plots[name])).values():
                self._add_figure(names, self.plots[names[0]].figure(style))
            for name, pending in self.maps.items():
                self._add_figure([name], pending.figure(style))
                self.add_table(name, pending.lines())
