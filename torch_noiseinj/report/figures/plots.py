"""Figures of several charts: where each chart and the legends go, and saving the whole."""

import io
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from torch_noiseinj.report.figures.style import COLUMN_WIDTH, PAGE_WIDTH, Style, TrueTypeFigure, widen_y_axis

MOST_CHARTS = 12  # in one figure
MOST_IN_GRID = 24  # if they are for all combinations of two keys
MOST_IN_LEGEND = 16

# The room that a legend takes, in inches. A letter's width and a line's height are for each point of the font's size.
_SYMBOL_WIDTH = 0.5
_LETTER_WIDTH = 1 / 145
_LINE_HEIGHT = 1 / 55
_LEGEND_MARGIN, _MOST_LEGEND_SHARE = 0.06, 0.8  # as shares of the height of axes that hold their legend

ChartDrawer = Callable[[Axes, Style], list[Line2D]]  # it draws one chart, and returns the entries of its legend


class Plot(NamedTuple):
    """A figure that is yet to be drawn."""

    title: str
    drawers: Sequence[ChartDrawer]
    is_paired: bool = False  # whether every second chart belongs below the one before it
    columns: int | None = None  # None leaves their number to the number of charts
    shares_y: bool = False  # whether charts of the same quantity get the same y axis

    @property
    def _stack_height(self) -> int:
        """The number of charts that belong together, one above the other."""
        return 2 if self.is_paired else 1

    def _grid_shape(self, style: Style) -> tuple[int, int]:
        """Return how many rows and columns of charts the figure has."""
        stacks = len(self.drawers) // self._stack_height  # a stack is one chart, or a pair one above the other
        if stacks == 1:  # on a screen, a single pair lies side by side
            return (self._stack_height, 1) if style.is_paper else (1, self._stack_height)
        usual_columns = stacks if stacks <= 4 else 3
        if stacks == 4 and not self.is_paired:  # four charts form a square
            usual_columns = 2
        columns = self.columns or usual_columns
        return self._stack_height * math.ceil(stacks / columns), columns

    def _grid_position(self, index: int, rows: int, columns: int) -> int:
        """Return the cell of the grid, counted row by row from 0, in which the chart at ``index`` is drawn."""
        if rows == 1:
            return index
        stack, place_in_stack = divmod(index, self._stack_height)
        stacks_above, column = divmod(stack, columns)
        return (stacks_above * self._stack_height + place_in_stack) * columns + column

    def _draw_charts(self, figure: Figure, rows: int, columns: int, style: Style) -> dict[Axes, list[Line2D]]:
        """Draw the charts into a grid, and return the entries of each legend by the axes below which it belongs."""
        legends, y_labels = {}, {}
        stack_entries: dict[Hashable, Line2D] = {}  # the two charts of a pair share one legend, without duplicates
        for index, draw in enumerate(self.drawers):
            position = self._grid_position(index, rows, columns)
            axes = figure.add_subplot(rows, columns, position + 1)
            stack_entries |= {_appearance(entry): entry for entry in draw(axes, style)}
            y_labels[position] = axes.get_ylabel()
            if position % columns > 0 and y_labels.get(position - 1) == y_labels[position]:
                axes.set_ylabel("")  # the chart to its left has the same label
            if (index + 1) % self._stack_height == 0:  # this chart is on its own, or the lower of a pair
                legends[axes] = list(stack_entries.values())
                stack_entries.clear()
        return legends

    def figure(self, style: Style, new_figure: Callable[..., Figure] = TrueTypeFigure) -> Figure:
        """Draw all charts, their legends and the title into a figure that ``new_figure`` makes."""
        rows, columns = self._grid_shape(style)
        if style.is_paper:
            inches = (COLUMN_WIDTH if columns == 1 else PAGE_WIDTH), 2 * rows + 0.2
        else:
            inches = max(4.6 * columns, 6), 3.4 * rows + 0.7
        with style.applied():
            figure = new_figure(figsize=inches, dpi=style.dpi, layout="constrained")
            legends = self._draw_charts(figure, rows, columns, style)
            if self.shares_y:  # of pairs, the upper charts share one range, and the lower ones another
                for place_in_stack in range(self._stack_height):
                    _share_y_limits(figure.axes[place_in_stack :: self._stack_height])
            _add_legends(figure, legends, style)
            style.add_title(figure, self.title)
        return figure

    def draw_into(self, places: list[Axes | None], style: Style) -> None:
        """Draw the first charts into the caller's axes, one into each. ``None`` in ``places`` skips a chart."""
        if len(places) > len(self.drawers):
            raise ValueError(f"ax has {len(places)} axes, but this figure has only {len(self.drawers)} charts")
        for axes, draw in zip(places, self.drawers, strict=False):
            if axes is not None and (entries := draw(axes, style)):
                _add_legend_above_the_data(axes, entries)


def _share_y_limits(all_axes: list[Axes]) -> None:
    """Give the axes one range that covers them all, unless some have a logarithmic scale that others lack."""
    if {axes.get_yscale() for axes in all_axes} in ({"linear"}, {"log"}):
        limits = [axes.get_ylim() for axes in all_axes]
        for axes in all_axes:
            axes.set_ylim(np.min(limits), np.max(limits))


def _add_legend_above_the_data(axes: Axes, entries: list[Line2D]) -> None:
    """Put a legend into the axes, and raise their upper limit until the data lies below it.

    Outside the axes, a legend might cover the caller's other charts, or be cut off.
    """
    legend = axes.legend(handles=entries, loc="upper left", frameon=False, fontsize="small")
    legend_share = legend.get_window_extent().height / axes.get_window_extent().height
    share = min(_LEGEND_MARGIN + legend_share, _MOST_LEGEND_SHARE)
    widen_y_axis(axes, below=0, above=share / (1 - share))


def _appearance(entry: Line2D) -> Hashable:
    """Return what tells one entry of a legend from another."""
    return entry.get_label(), entry.get_color(), entry.get_marker()


def _can_share_a_legend(entries: list[Line2D]) -> bool:
    """Return whether the entries are few enough for one legend, and their labels and looks match one to one."""
    labels = {entry.get_label() for entry in entries}
    looks = {(entry.get_color(), entry.get_marker()) for entry in entries}
    labelled_looks = set(map(_appearance, entries))
    return len(labels) == len(looks) == len(labelled_looks) <= MOST_IN_LEGEND


def _add_legends(figure: Figure, legends: dict[Axes, list[Line2D]], style: Style) -> None:
    """Add one legend for the whole figure if that is unambiguous, or else one for each chart, and make room for them.

    They go below the charts, where they hide no peak.
    """
    all_entries = [entry for entries in legends.values() for entry in entries]
    if not all_entries:
        return
    if _can_share_a_legend(all_entries):
        by_label = {str(entry.get_label()): entry for entry in all_entries}
        # Of the entries with one label, one that shows a line says more than one that has only a marker.
        by_label |= {str(entry.get_label()): entry for entry in all_entries if entry.get_linestyle() != "None"}
        column_width = _SYMBOL_WIDTH + max(map(len, by_label)) * style.font * _LETTER_WIDTH
        columns = max(1, int(figure.get_figwidth() / column_width))
        figure.legend(handles=list(by_label.values()), loc="outside lower center", ncols=columns, columnspacing=1)
        lines = math.ceil(len(by_label) / columns)
    else:
        below_axes = (0.5, -0.35) if style.is_paper else (0.5, -0.2)
        for axes, entries in legends.items():
            axes.legend(handles=entries, loc="upper center", bbox_to_anchor=below_axes, fontsize="small")
        lines = max(map(len, legends.values()))
    figure.set_figheight(figure.get_figheight() + lines * style.font * _LINE_HEIGHT)


def rendered(figure: Figure, kind: str) -> bytes:
    """Return the contents of the figure's ``"png"`` or ``"pdf"`` file. A PDF gets no date, so it is reproducible."""
    contents = io.BytesIO()
    figure.savefig(contents, format=kind, dpi="figure", metadata={"CreationDate": None} if kind == "pdf" else None)
    return contents.getvalue()
