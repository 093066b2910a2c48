"""What a run found, for a script or a notebook."""

import functools
import html
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torch_noiseinj._util.checks import check_choice
from torch_noiseinj.analysis.measurements import long_frame
from torch_noiseinj.data.model_file import MODEL
from torch_noiseinj.data.saved_model import load_model
from torch_noiseinj.report.figures.style import STYLES, TrueTypeFigure
from torch_noiseinj.report.render import Report, render
from torch_noiseinj.report.tables.frames import data_frame
from torch_noiseinj.report.tables.paper import Entry, entries_of, paper_table
from torch_noiseinj.report.text.closing import answer_text
from torch_noiseinj.run.experiment import stored_results
from torch_noiseinj.run.merge import is_one_run, read_sweep
from torch_noiseinj.store.folder import Store

Keys = str | Sequence[str] | None


class Result:
    """The findings of a run or a sweep: as text, data frames, figures and tables for a paper, and as its best model.

    ``verdict`` is the closing text, followed by the ``data_notes``: the sentences that say what the run decided about
    your data, such as which columns it left out and how it split the rows. ``summary`` has the details, as
    summary.txt does. ``table`` is a data frame with the columns of results.csv. ``tables`` has a data frame for every
    CSV report by its name, such as ``"verdict"``, ``"pairs"`` or ``"learning_curves"``.
    """

    def __init__(self, report: Report, make_best: Callable[[], Any]) -> None:
        self.data_notes = report.findings.data_notes
        on_data = "\n  ".join(["\n\nHow the data was read and split:", *self.data_notes]) if self.data_notes else ""
        self.verdict = report.text + on_data
        self.summary = report.summary
        self.tables = {name: data_frame(lines) for name, lines in report.tables.items()}
        self.table = self.tables["results"]
        self._plots = report.plots
        self._findings = report.findings
        self._make_best = make_best

    @property
    def recommendation(self) -> dict[str, Any] | None:
        """The setting to use on real data, or ``None`` if nothing is recommended, as on synthetic data.

        It has the ``method``, its strength as ``level``, the ``ridge``, the ``score`` to expect of the saved model with
        its standard error ``score_se``, and the ``reason``. ``evidence`` says how sure it is that the method beats
        the plain model: ``"clear"``, ``"likely"`` or ``"none"``. With several test conditions or data sets, the setting
        is that of the first, and ``tables["recommendation"]`` has all of them.
        """
        if "recommendation" not in self.tables:
            return None
        return self.tables["recommendation"].head(1).dropna(axis=1).to_dict("records")[0]

    @functools.cached_property
    def measurements(self) -> pd.DataFrame:
        """The values behind the means in ``table``, with one line for each setting, trial and quantity.

        The columns are ``setting``, ``method``, ``trial``, ``quantity`` and ``value``. ``setting`` is the index of the
        point's line in ``table``. Values with the same ``trial`` were measured on the same draw of the data.
        """
        return long_frame([(row.point.method, row.measurements) for row in self._findings.rows])

    @functools.cached_property
    def best(self) -> Any:
        """The recommended model, fitted on all samples. It has ``predict`` and ``save``."""
        return self._make_best()

    def plot(self, name: str = "results", *, ax: Any = None, style: str = "screen") -> Any:
        """Return a Matplotlib figure: ``"results"``, ``"gains"``, ``"bias_variance"``, or another of the run's.

        With ``ax``, its first chart goes into those axes. Several axes take a chart each, and ``None`` skips one.
        ``style="paper"`` gives a column's width, no title, and lines that can be told apart without colour.
        """
        check_choice("figure", name, self._plots)
        check_choice("style", style, STYLES)
        if ax is None:
            from matplotlib import pyplot  # imported late, since it chooses a back end, which a run must not

            return self._plots[name].figure(STYLES[style], functools.partial(pyplot.figure, FigureClass=TrueTypeFigure))
        places = list(np.ravel(ax))
        self._plots[name].draw_into(places, STYLES[style])
        return next((axes.figure for axes in places if axes is not None), None)

    @functools.cached_property
    def _entries(self) -> list[Entry]:
        return entries_of(self._findings.variants)

    def to_latex(self, rows: Keys = None, columns: Keys = None, values: str | None = None) -> str:
        """Return the results as a LaTeX ``tabular`` for the package booktabs.

        The best score on each problem is bold, and those that cannot be told from it are underlined. Without
        arguments, it is the table in results.tex, which leaves out points if it must to fit a page.

        Args:
            rows: A key, or a list of keys, whose values make the table's lines. Keys are named as the columns of
                ``table`` are, such as ``"features_per_sample"``, ``"activation"``, ``"name"`` or ``"method"``. Any
                key that varies and is not named is added here, so no cell is an average over settings.
            columns: The keys whose values make the columns; by default the method.
            values: What the cells hold: ``"measured"``, ``"predicted"``, or the ``"gain"`` over the plain model.
        """
        return paper_table(self._entries, rows, columns, values).latex()

    def to_markdown(self, rows: Keys = None, columns: Keys = None, values: str | None = None) -> str:
        """Return the same table as ``to_latex``, in Markdown. Italics take the place of underlining."""
        return paper_table(self._entries, rows, columns, values).markdown()

    def _repr_html_(self) -> str:
        """Show the result in a notebook: the answer, the table, and on a click the details."""
        table, verdict = paper_table(self._entries).html(), _preformatted(self.summary)
        body = table + verdict
        if answer := answer_text(self._findings):
            body = f"{_preformatted(answer)}{table}<details><summary>Details</summary>{verdict}</details>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'  # the classes keep dollar signs as text

    def __repr__(self) -> str:
        return self.verdict


def _preformatted(text: str) -> str:
    """Return text as HTML that keeps its spaces and line breaks."""
    return f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'


def _saved_model(folder: Path, **user_code: Any) -> Any:
    """Load the model that the run in ``folder`` saved, or raise an error that says why it has none."""
    if not (folder / MODEL).exists():
        raise ValueError(f"{folder} has no {MODEL}: only a finished run on given samples saves a model")
    return load_model(folder / MODEL, **user_code)


def _refuse_model_of_sweep() -> Any:
    """Raise the error for asking a sweep for its best model, which only its single runs have."""
    raise ValueError(
        "a result that merges several runs has no model of its own. Open one of those runs with load_run; "
        'result.tables["jobs"].job lists their folders'
    )


def load_run(
    folder: str | Path | Sequence[str | Path], network: Any = None, *, activation: Any = None, augmentation: Any = None
) -> Result:
    """Return the result of a stored run. A sweep's folder, or a list of folders, gives one merged result.

    If the saved model needs a ``network``, an ``activation`` or an ``augmentation`` of your own, pass it as in
    ``load_model`` to use the result's ``best``.
    """
    paths = [folder] if isinstance(folder, str | os.PathLike | Result) else folder
    if any(isinstance(path, Result) for path in paths):
        raise ValueError("load_run takes the folders of runs, not results. Give each call of compare a folder as out")
    folders = [Path(path).expanduser() for path in paths]
    if not is_one_run(folders):
        return Result(render(read_sweep(folders)), _refuse_model_of_sweep)
    store = Store(folders[0])
    report = render(stored_results(store, store.load()))
    user_code = {"network": network, "activation": activation, "augmentation": augmentation}
    return Result(report, functools.partial(_saved_model, folders[0].resolve(), **user_code))
