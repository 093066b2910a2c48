"""What a report holds, before it is written or shown."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure

from torch_noiseinj._util.files import csv_text
from torch_noiseinj.report import plots
from torch_noiseinj.report.events import Events
from torch_noiseinj.report.maps import Map
from torch_noiseinj.report.plots import Plot
from torch_noiseinj.report.style import STYLES, Style
from torch_noiseinj.report.typeset import Table


@dataclass
class Report:
    """What is slow to make waits for ``draw``."""

    score: float  # what a sweeper gets
    table: Callable[[], Table]
    text: str = ""  # for the terminal
    files: dict[str, bytes] = field(default_factory=dict)
    events: Events = field(default_factory=Events)
    plots: dict[str, Plot] = field(default_factory=dict)
    maps: dict[str, Callable[[Style], Map]] = field(default_factory=dict)

    def add_table(self, name: str, records: list[dict[str, Any]]) -> None:
        """A record may lack some of the columns."""
        if records:
            empty = dict.fromkeys(key for record in records for key in record)
            self.files[f"{name}.csv"] = csv_text(empty | record for record in records).encode()

    def add_summary(self, text: str) -> None:
        self.files["summary.txt"] = f"{text}\n".encode()
        self.events.add_text("summary", text)

    def _add_figure(self, name: str, figure: Figure) -> None:
        for kind in ("png", "pdf"):
            self.files[f"{name}.{kind}"] = plots.rendered(figure, kind)
            figure.set_layout_engine("none")  # the layout is the slow part, and once is enough
        self.events.add_image(name, self.files[f"{name}.png"])

    def draw(self, style_name: str) -> None:
        style, table = STYLES[style_name], self.table()
        self.files |= {"results.tex": table.latex().encode(), "results.md": table.markdown().encode()}
        with style.applied():
            for name, plot in self.plots.items():
                self._add_figure(name, plot.figure(style))
            for name, make in self.maps.items():
                figure, records = make(style)
                self._add_figure(name, figure)
                self.add_table(name, records)
