"""Charts as Matplotlib figures: the prediction is a line, and a measurement a marker with its error bar."""

import functools
import io
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from torch_noiseinj.analysis.layout import NO_AXIS
from torch_noiseinj.config.quantities import TRAIN_ERROR
from torch_noiseinj.report.charts import GAIN, Chart, Curve
from torch_noiseinj.report.style import COLUMN, PAGE, Look, Sheet, Style, add_title, literal, looks, tidy, wrapped

MOST_CHARTS = 12
MOST_IN_LEGEND = 16
_STAND_INS = {"gaussian": "x", "limiting": "+"}
_AXIS_LABELS = {
    "features_per_sample": "features per sample, k/n",
    "samples_per_dim": "samples per dimension, n/p",
    "copies": "copies of each sample",
    "step": "SGD step",
    "nu": "standardised ν",
    "samples": "training samples",
    NO_AXIS: "",
}

Panel = Callable[[Axes, Style], list[Line2D]]  # it draws, and returns its legend's entries


class Plot(NamedTuple):
    """A figure that is yet to be drawn."""

    title: str
    panels: list[Panel]
    is_paired: bool = False  # every second panel belongs below the one before it
    columns: int | None = None

    def _shape(self, style: Style) -> tuple[int, int]:
        depth = 1 + self.is_paired
        count = len(self.panels) // depth
        if count == 1:
            return (depth, 1) if style.is_paper else (1, depth)
        columns = self.columns or (count if count <= 3 or (self.is_paired and count == 4) else 2 if count == 4 else 3)
        return depth * -(-count // columns), columns

    def figure(self, style: Style, new: Callable[..., Figure] = Sheet) -> Figure:
        rows, columns = self._shape(style)
        size = max(4.6 * columns, 6), 3.4 * rows + 0.7
        if style.is_paper:
            size = COLUMN if columns == 1 else PAGE, 2 * rows + 0.2
        with style.applied():
            sheet, legends, y_labels = new(figsize=size, dpi=style.dpi, layout="constrained"), {}, {}
            for index, panel in enumerate(self.panels):
                cell, lower = divmod(index, 1 + self.is_paired)
                band, column = divmod(cell, columns)
                position = index if rows == 1 else (band * (1 + self.is_paired) + lower) * columns + column
                axes = sheet.add_subplot(rows, columns, position + 1)
                handles, y_labels[position] = panel(axes, style), axes.get_ylabel()
                if position % columns and y_labels.get(position - 1) == y_labels[position]:
                    axes.set_ylabel("")
                if lower == self.is_paired:
                    legends[axes] = handles
            _add_legends(sheet, legends, style)
            add_title(sheet, self.title, style)
        return sheet

    def draw_into(self, places: list[Axes | None], style: Style) -> None:
        """The first panels, in the fonts of the caller's figure. ``None`` skips one."""
        if len(places) > len(self.panels):
            raise ValueError(f"ax has {len(places)} axes, but this figure has only {len(self.panels)} charts")
        for axes, panel in zip(places, self.panels, strict=False):
            if axes is not None and (handles := panel(axes, style)):
                axes.legend(handles=handles, frameon=False, fontsize="small")


def _add_legends(sheet: Figure, legends: dict[Axes, list[Line2D]], style: Style) -> None:
    """Below the charts, where they hide no peak; a single one if each label has one look, and each look one label."""
    every = [each for handles in legends.values() for each in handles]
    kinds = {(each.get_label(), each.get_color(), each.get_marker()) for each in every}
    entries, lines = {str(each.get_label()): each for each in every}, max(map(len, legends.values()))
    if not every:
        return
    if len(entries) == len(kinds) == len({kind[1:] for kind in kinds}) <= MOST_IN_LEGEND:
        letters = max(map(len, entries))
        columns = max(1, int(sheet.get_figwidth() / (0.5 + letters * style.font / 145)))
        sheet.legend(handles=list(entries.values()), loc="outside lower center", ncols=columns, columnspacing=1)
        lines = -(-len(entries) // columns)
    else:
        for axes, handles in legends.items():
            axes.legend(
                handles=handles,
                loc="upper center",
                bbox_to_anchor=(0.5, -0.35 if style.is_paper else -0.2),
                fontsize="small",
            )
    sheet.set_figheight(sheet.get_figheight() + lines * style.font / 55)


def _named(label: str, style: Style) -> str:
    """A paper's readers do not know the key's value ``none``."""
    return re.sub(r"^none\b", "plain ridge", label) if style.is_paper else label


def _draw_curve(axes: Axes, curve: Curve, x: list[float], is_flat: bool, look: Look, style: Style) -> Line2D:
    """A flat curve holds along the whole axis, and so has a band for its marker. Return its entry in the legend."""
    mean, reach = np.transpose(curve.measured)
    is_predicted, is_limit = not np.isnan(curve.predicted).all(), curve.series.formulation == "limiting"
    thin: dict[str, Any] = {"color": look.colour, "lw": style.scale}
    line: dict[str, Any] = thin | {"lw": 1.4 * style.scale, "ls": look.dashes}
    if (is_limit or is_flat) and not style.is_paper:
        line["ls"] = "--"
    if is_flat:
        axes.axhline(curve.predicted[0] if is_predicted else mean[0], **line)
        if np.isfinite(mean[0] + reach[0]):
            axes.axhspan(mean[0] - reach[0], mean[0] + reach[0], color=look.colour, alpha=0.15, lw=0)
    elif len(x) == 1:
        axes.plot(x, curve.predicted, "_", color=look.colour, ms=30 * style.scale, mew=1.5 * style.scale)
    else:
        axes.plot(*(curve.smooth or (x, curve.predicted)), **line)
    if (limit := curve.limit) is not None:
        if is_flat:
            axes.axhline(limit.predicted[0], ls=":", **thin)
        else:
            axes.plot(*(limit.smooth or (x, limit.predicted)), ":" if len(x) > 1 else "1", **thin)
    if curve.closed_form is not None:
        axes.axhline(curve.closed_form, ls=":", **thin)
    if (validated := curve.validated) is not None and validated.x is not None:
        centre, half = np.transpose(validated.measured)
        axes.plot(validated.x, centre, marker=".", **line)
        axes.fill_between(validated.x, centre - half, centre + half, color=look.colour, alpha=0.18, lw=0)
    label = _named(curve.remark or curve.label, style)
    if is_flat:
        return Line2D([], [], label=literal(label), **line)
    marker = "" if np.isnan(mean).all() else _STAND_INS.get(curve.series.formulation, look.marker)
    marks: dict[str, Any] = {"marker": marker, "ms": 4.5 * style.scale, "mfc": "white", "mew": style.scale}
    axes.errorbar(x, mean, reach, ls="", capsize=2 * style.scale, zorder=3, **thin, **marks)
    entry: dict[str, Any] = line | marks | ({} if is_predicted or validated else {"ls": ""})
    return Line2D([], [], label=literal(label), **entry)


def _draw(chart: Chart, axes: Axes, style: Style) -> list[Line2D]:
    handles, span = [], chart.x
    for index, (curve, look) in enumerate(zip(chart.curves, looks(chart.curves, style), strict=True)):
        x = curve.x or [index]
        handles.append(_draw_curve(axes, curve, x, curve.x is None and bool(span), look, style))
    if not span:
        labels = [
            wrapped(_named(curve.stacked_label, style), 60 // min(len(chart.curves), 4)) for curve in chart.curves
        ]
        axes.set_xticks(range(len(labels)), labels, fontsize="small", rotation=90 * (len(labels) > 5))
        axes.set_xlim(-0.6, len(labels) - 0.4)
    _scale(axes, chart)
    x_label = chart.x_label or _AXIS_LABELS.get(chart.axis, chart.axis)
    axes.set(xlabel=literal(x_label), ylabel=literal(chart.y_label))
    tidy(axes, chart.title, style)
    return handles[:MOST_IN_LEGEND] if span else []


def _scale(axes: Axes, chart: Chart) -> None:
    x = chart.x
    if chart.logarithmic and x[0] == 0:
        axes.set_xscale("symlog", linthresh=x[1])
    elif chart.logarithmic:
        axes.set_xscale("log")
        if x[-1] < 100 * x[0]:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
    elif len(x) > 1 and x[-1] - x[0] >= 1 and not any(value % 1 for value in x):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    values = np.array([v for c in chart.curves for v in (*c.predicted, *(each.mean for each in c.measured))])
    values = values[np.isfinite(values)]
    if chart.quantity == "density":
        axes.set_ylim(0, 1.2 * values.max())
    elif chart.quantity == GAIN:
        axes.axhline(0, color="black", lw=0.6)
    elif chart.quantity != TRAIN_ERROR and values.size and values.min() > 0:
        # The interpolation peak must not flatten the rest, whether or not a measurement lies on it.
        if values.max() > 8 * np.median(values):
            axes.set_yscale("log")
        if axes.get_ylim()[1] > 3 * values.max():
            axes.set_ylim(0.8 * values.min(), 3 * values.max())


def plot_of(charts: list[Chart], title: str) -> Plot:
    """Of two quantities, the second goes below the first."""
    charts = charts[:MOST_CHARTS]
    is_paired, columns = len({chart.quantity for chart in charts}) == 2, None
    if is_paired and charts[0].axis == "samples":  # learning curves, of which each test condition has two pairs
        columns = 4 if len(charts) % 8 == 0 else 2
    panels: list[Panel] = [functools.partial(_draw, chart) for chart in charts]
    return Plot(title, panels, is_paired, columns)


def rendered(sheet: Figure, kind: str) -> bytes:
    contents = io.BytesIO()
    sheet.savefig(contents, format=kind, dpi="figure", metadata={"CreationDate": None} if kind == "pdf" else None)
    return contents.getvalue()
