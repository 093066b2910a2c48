"""The map of the best method over two keys: predicted as regions, and measured as markers."""

import itertools
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import LogLocator, NullFormatter
from numpy.typing import NDArray
from scipy import ndimage

from torch_noiseinj._util.checks import Array
from torch_noiseinj.analysis.winners import (
    NO_WINNER,
    TIE,
    Evidence,
    MeasuredWinner,
    Winners,
    find_winners,
    pixel_winners,
    predicted_errors,
    unresolved_gaps,
)
from torch_noiseinj.config.points import SWEPT_KEYS
from torch_noiseinj.report.captions import method_caption
from torch_noiseinj.report.figures.maps import empty_figure, error_unit, map_title
from torch_noiseinj.report.figures.style import Style, add_title, colour_of, literal, marker_of
from torch_noiseinj.report.labels import axis_label
from torch_noiseinj.store.records import RunRecord, WinnerMap

_PIXELS = 300  # along each side. The errors are interpolated to so many, which makes the regions' borders smooth
_TINT = 0.35  # the share of a method's colour in its region, against which its markers must stand out
_NAMED_SHARE = 0.06  # a region that covers this share of the map has its name written into it
_HATCHING: dict[str, Any] = {"hatch": "///", "fill": False, "edgecolor": "0.55", "lw": 0}  # of unresolved gaps
_MEASURED_LABELS = {
    Evidence.CLEAR: "measured: {method}",
    Evidence.UNCLEAR: "measured: {method}, not clearly",
    Evidence.ALL_PLAIN: "measured: a tie, all at strength 0",
}


def _is_logarithmic(axis: str, values: list[float]) -> bool:
    """Return whether a map's axis is logarithmic, as the key's declaration says."""
    span = SWEPT_KEYS[axis].span
    return span is not None and span.is_logarithmic and values[0] > 0


def _pixel_places(axis: str, values: list[float]) -> Array:
    """Return the places of the pixels along an axis whose cells lie at ``values``."""
    pixels, cells = np.linspace(0, len(values) - 1, _PIXELS), np.arange(len(values))
    if _is_logarithmic(axis, values):
        return np.exp(np.interp(pixels, cells, np.log(values)))
    return np.interp(pixels, cells, values)


def _hatch_gaps(axes: Axes, stored: WinnerMap, gaps: NDArray[np.bool_]) -> None:
    """Hatch the ``gaps`` between the map's cells, in which a border may lie anywhere."""
    widths, heights = np.diff(stored.x), np.diff(stored.y)
    for line, column in np.argwhere(gaps):
        axes.add_patch(Rectangle((stored.x[column], stored.y[line]), widths[column], heights[line], **_HATCHING))


def _region_colours(methods: list[str]) -> list[Any]:
    """Return a light shade of each method's colour."""
    return [tuple(1 - _TINT + _TINT * np.array(to_rgb(colour_of(method)))) for method in methods]


def _name_regions(axes: Axes, x: Array, y: Array, winners: Winners, measured: list[MeasuredWinner]) -> None:
    """Write each large region's name where it is farthest from its borders and from the markers."""
    is_free = np.ones(winners.winner.shape, bool)
    for mark in measured:
        is_free[np.abs(y - mark.y).argmin(), np.abs(x - mark.x).argmin()] = False
    for index, name in enumerate(["no prediction", *map(method_caption, winners.methods)], NO_WINNER):
        if (region := winners.winner == index).mean() >= _NAMED_SHARE:
            # A name is wider than high, so a step upwards counts for more than one sideways.
            room = ndimage.distance_transform_edt(np.pad(region & is_free, 1), sampling=(2.5, 1))[1:-1, 1:-1]
            line, column = np.unravel_index(room.argmax(), room.shape)
            axes.text(float(x[column]), float(y[line]), literal(name), ha="center", va="center", weight="bold")


def _marker_options(method: str, evidence: Evidence, style: Style) -> dict[str, Any]:
    """Return Matplotlib's options for a measured winner: filled if it is clear, else hollow, or ``=`` for a tie."""
    if evidence is Evidence.ALL_PLAIN:
        return {"marker": "$=$", "ms": 10 * style.scale, "ls": "", "color": "black", "mew": 0.6}
    colour, is_clear = colour_of(method), evidence is Evidence.CLEAR
    fill = {"mfc": colour, "mec": "black", "mew": 0.6} if is_clear else {"mfc": "white", "mec": colour, "mew": 1.4}
    return {"marker": marker_of(method), "ms": 9 * style.scale, "ls": "", **fill}


def _legend_entries(winners: Winners, measured: list[MeasuredWinner], has_gaps: bool, style: Style) -> list[Artist]:
    """Return an entry for each region on the map, for any hatched gaps, and for each kind of marker."""
    entries: list[Artist] = [
        Patch(color=colour, label=literal(f"predicted: {method_caption(method)}"))
        for index, (method, colour) in enumerate(zip(winners.methods, _region_colours(winners.methods), strict=True))
        if (winners.winner == index).any()
    ]
    if has_gaps:
        entries.append(Patch(label="the border is somewhere in here", **_HATCHING))
    kinds = {(mark.method, mark.evidence) for mark in measured}
    for evidence, method in itertools.product(Evidence, winners.methods):
        if (method, evidence) in kinds:
            label = _MEASURED_LABELS[evidence].format(method=method_caption(method))
            entries.append(Line2D([], [], label=literal(label), **_marker_options(method, evidence, style)))
    return entries


def _set_up_axes(axes: Axes, stored: WinnerMap) -> None:
    """Give one of the two charts the scales, the ranges and the labels of the map's keys."""
    for side, axis, values in ((axes.xaxis, stored.x_axis, stored.x), (axes.yaxis, stored.y_axis, stored.y)):
        name = "x" if side is axes.xaxis else "y"
        if _is_logarithmic(axis, values):
            axes.set(**{f"{name}scale": "log"})
            side.set_major_locator(LogLocator(subs=(1,) if values[-1] > 200 * values[0] else (1, 3)))
            side.set_major_formatter("{x:g}")
            side.set_minor_formatter(NullFormatter())
        axes.set(**{f"{name}lim": (values[0], values[-1]), f"{name}label": axis_label(axis)})


def winner_map(run: RunRecord, stored: WinnerMap, measured: list[MeasuredWinner], style: Style) -> Figure:
    """Draw which tuned method is best along the map's two keys, and beside that by how much."""
    figure = empty_figure(10, 4.9, style)
    left, right = figure.subplots(1, 2)
    x, y = _pixel_places(stored.x_axis, stored.x), _pixel_places(stored.y_axis, stored.y)
    methods, errors = list(stored.errors), predicted_errors(stored)
    winners, gaps = pixel_winners(methods, errors, _PIXELS), unresolved_gaps(find_winners(methods, errors))
    palette = ListedColormap(["white", *_region_colours(winners.methods)])
    left.pcolormesh(
        x, y, winners.winner, cmap=palette, vmin=NO_WINNER - 0.5, vmax=len(winners.methods) - 0.5, rasterized=True
    )
    _name_regions(left, x, y, winners, measured)
    for mark in measured:
        left.plot(mark.x, mark.y, clip_on=False, zorder=3, **_marker_options(mark.method, mark.evidence, style))
    scale = LogNorm(TIE, np.fmax.reduce(winners.margin, axis=None, initial=10 * TIE))
    mesh = right.pcolormesh(x, y, np.maximum(winners.margin, TIE), norm=scale, rasterized=True)
    figure.colorbar(mesh, ax=right, label=f"test error\n({error_unit(run)})", extend="min")
    for axes, title in ((left, "best method, each tuned"), (right, "its predicted margin over the next best")):
        _hatch_gaps(axes, stored, gaps)
        _set_up_axes(axes, stored)
        axes.set_title(title)
    if entries := _legend_entries(winners, measured, bool(gaps.any()), style):
        figure.legend(handles=entries, loc="outside lower center", ncols=min(len(entries), 3), columnspacing=1.5)
    title = map_title(run, stored.point, {stored.x_axis, stored.y_axis}, "input_dim", stored.input_dim)
    add_title(figure, title, style)
    return figure
