"""What a run found, for a script or a notebook."""

import functools
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torch_noiseinj._util.checks import check_choice
from torch_noiseinj.data.model_file import MODEL
from torch_noiseinj.data.saved_model import load_model
from torch_noiseinj.report.contents import Report
from torch_noiseinj.report.render import render
from torch_noiseinj.report.style import STYLES, Sheet
from torch_noiseinj.report.sweep import render_sweep
from torch_noiseinj.run.experiment import stored_results
from torch_noiseinj.run.sweeps import is_one_run, read_sweep
from torch_noiseinj.store.folder import Store


class Result:
    """``table`` has the columns of results.csv, and ``verdict`` is the closing text.

    ``tables`` has every CSV report by its name, such as ``"verdict"``, ``"baselines"`` or ``"learning_curves"``.
    """

    def __init__(self, report: Report, best: Callable[[], Any]) -> None:
        self._plots, self._rows, self._best, self.verdict = report.plots, report.table, best, report.text
        files = {Path(name).stem: contents for name, contents in report.files.items() if name.endswith(".csv")}
        self.tables = {name: pd.read_csv(io.BytesIO(contents)) for name, contents in files.items()}
        self.table = self.tables["results"]

    @functools.cached_property
    def best(self) -> Any:
        """The recommended model, fitted on all samples. It has ``predict`` and ``save``."""
        return self._best()

    def plot(self, name: str = "results", *, ax: Any = None, style: str = "screen") -> Any:
        """A Matplotlib figure: ``"results"``, ``"robustness"``, ``"learning_curves"``, or another that the run has.

        With ``ax``, its first chart goes into those axes. Several axes take a chart each, and ``None`` skips one.
        ``style="paper"`` gives a column's width, no title, and lines that differ in grey.
        """
        check_choice("figure", name, self._plots)
        check_choice("style", style, STYLES)
        if ax is None:
            from matplotlib import pyplot  # it chooses a back end, which a run must not

            return self._plots[name].figure(STYLES[style], functools.partial(pyplot.figure, FigureClass=Sheet))
        places = list(np.ravel(ax))
        self._plots[name].draw_into(places, STYLES[style])
        return next((axes.figure for axes in places if axes is not None), None)

    def to_latex(self) -> str:
        """What results.tex holds: a ``tabular`` for the package booktabs."""
        return self._rows().latex()

    def to_markdown(self) -> str:
        return self._rows().markdown()

    def __repr__(self) -> str:
        return self.verdict


def _saved_model(folder: Path, network: Any) -> Any:
    if not (folder / MODEL).exists():
        raise ValueError(f"{folder} has no {MODEL}: only a finished run on given samples saves a model")
    return load_model(folder / MODEL, network)


def _no_model() -> Any:
    raise ValueError('a merged result has no model of its own; open one of the runs in tables["jobs"].job')


def load_run(folder: str | Path | Sequence[str | Path], network: Any = None) -> Result:
    """Open a run's folder, or merge those of a sweep or of a list. ``network`` is as for ``load_model``."""
    folders = [Path(each).expanduser() for each in ([folder] if isinstance(folder, str | os.PathLike) else folder)]
    if not is_one_run(folders):
        return Result(render_sweep(read_sweep(folders)), _no_model)
    store = Store(folders[0])
    report = render(stored_results(store, store.load()))
    return Result(report, functools.partial(_saved_model, folders[0].resolve(), network))
