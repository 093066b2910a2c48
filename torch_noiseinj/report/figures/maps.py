"""The maps from the theory: each method's error over its strength and the ridge, and the best method over two keys."""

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
from torch_noiseinj.analysis.layout import Term, coordinate, term
from torch_noiseinj.analysis.variants import Variant
from torch_noiseinj.analysis.winners import (
    NO_WINNER,
    TIE,
    Evidence,
    MeasuredWinner,
    Winners,
    find_winners,
    measured_winners,
    pixel_winners,
    predicted_errors,
    unresolved_gaps,
)
from torch_noiseinj.config.points import CONDITION_KEYS, DATA_KEYS, METHOD_KEYS, SWEPT_KEYS, Point
from torch_noiseinj.config.quantities import TEST_ERROR
from torch_noiseinj.report import labels
from torch_noiseinj.report.figures.style import PAGE_WIDTH, Style, TrueTypeFigure, colour_of, literal, marker_of
from torch_noiseinj.store.records import RunRecord, StrengthMap, WinnerMap

# The colours of a strength map reach from the lowest error to this share above it, but at least this far.
_COLOUR_SHARE, _COLOUR_DISTANCE = 0.3, 1e-3
_CONTOURS = 16

_PIXELS = 300  # along each side. The errors are interpolated to so many, which makes the regions' borders smooth
_TINT = 0.35  # the share of a method's colour in its region, against which its markers must stand out
_NAMED_SHARE = 0.06  # a region that covers this share of the map has its name written into it
_HATCHING: dict[str, Any] = {"hatch": "///", "fill": False, "edgecolor": "0.55", "lw": 0}  # of unresolved gaps
_MEASURED_LABELS = {
    Evidence.CLEAR: "measured: {method}",
    Evidence.UNCLEAR: "measured: {method}, not clearly",
    Evidence.ALL_PLAIN: "measured: a tie, all at strength 0",
}


def _map_title(run: RunRecord, point: Point, axes: set[str], size_key: str, size: float) -> str:
    """Return a map's title: the data, the settings of ``point``, and the problem size for which the map is predicted.

    The keys along the map's ``axes`` vary, so they are left out. The size is given as a key with its value.
    """
    if "num_features" in axes or point.activation is None:  # the width varies, or a linear model has none
        axes = axes | {"features_per_sample"}
    unless_default = [field for field in (*DATA_KEYS, *CONDITION_KEYS, "test_copies") if field not in axes]
    always = [key for key in ("samples_per_dim", "features_per_sample", "copies", *METHOD_KEYS) if key not in axes]
    settings = [
        *labels.data_title(run),
        *labels.data_settings([point], unless_default),
        Term("features", point.features) if point.activation is None else Term("activation", point.activation),
        *(term(point, field) for field in always if coordinate(point, field) is not None),
    ]
    for_size = "in the limit of an infinite size" if np.isinf(size) else labels.term_caption(Term(size_key, size))
    return f"{labels.terms_caption(dict.fromkeys(settings))}, {for_size}"  # with each setting once


def _error_unit(run: RunRecord) -> str:
    """Return the unit of the test error, which is what the maps show."""
    return next(metric.unit for metric in run.metrics if metric.quantity == TEST_ERROR)


def _empty_figure(screen_width: float, screen_height: float, style: Style) -> Figure:
    """Return an empty figure of the given size in inches, or a smaller one that fits a page in the paper style."""
    paper_size = min(PAGE_WIDTH, 0.55 * screen_width + 1), 0.6 * screen_height
    size = paper_size if style.is_paper else (screen_width, screen_height)
    return TrueTypeFigure(figsize=size, dpi=style.dpi, layout="constrained")


def _strength_map(run: RunRecord, maps: list[StrengthMap], style: Style) -> Figure:
    """Draw each method's predicted test error over its strength and the ridge, with a star at the optimum."""
    figure = _empty_figure(4.4 * len(maps) + 1.6, 4, style)
    lowest = min(np.min(stored.errors) for stored in maps)
    contours = np.linspace(lowest, lowest + max(_COLOUR_SHARE * lowest, _COLOUR_DISTANCE), _CONTOURS)
    all_axes = figure.subplots(1, len(maps), squeeze=False)[0]
    for axes, stored in zip(all_axes, maps, strict=True):
        filled = axes.contourf(stored.levels, stored.ridges, stored.errors, contours, cmap="viridis_r", extend="max")
        star_ridge = max(stored.best_ridge, stored.ridges[0])  # an optimum below the map is marked at its edge
        axes.plot(stored.best_level, star_ridge, "*", ms=13, color="white", mec="black", clip_on=False)
        axes.set(yscale="log", xlabel=labels.strength_caption([stored.point]), ylabel="ridge")
        axes.set_title(f"{labels.method_caption(stored.point.method)}: best {stored.best_error:.4f}, at the star")
    figure.colorbar(filled, ax=all_axes, label=f"predicted test error\n({_error_unit(run)})", format="%.3f")
    style.add_title(figure, _map_title(run, maps[0].point, set(), "samples", maps[0].samples))
    return figure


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
    """Write the winner's name into each large region of a map, as far as can be from its borders and the markers.

    ``x`` and ``y`` are the coordinates of the map's pixels.
    """
    is_free = np.ones(winners.winner.shape, bool)  # False at the pixel nearest to each marker
    for mark in measured:
        is_free[np.abs(y - mark.y).argmin(), np.abs(x - mark.x).argmin()] = False
    names = {NO_WINNER: "no prediction"} | dict(enumerate(map(labels.method_caption, winners.methods)))
    for winner, name in names.items():
        if (region := winners.winner == winner).mean() >= _NAMED_SHARE:
            # Each pixel's distance from the nearest obstacle. The padding makes the map's edge an obstacle too. A name
            # is wider than high, so a step upwards counts for more than one sideways.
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
        Patch(color=colour, label=literal(f"predicted: {labels.method_caption(method)}"))
        for index, (method, colour) in enumerate(zip(winners.methods, _region_colours(winners.methods), strict=True))
        if (winners.winner == index).any()
    ]
    if has_gaps:
        entries.append(Patch(label="the border is somewhere in here", **_HATCHING))
    kinds = {(mark.method, mark.evidence) for mark in measured}
    for evidence, method in itertools.product(Evidence, winners.methods):
        if (method, evidence) in kinds:
            label = _MEASURED_LABELS[evidence].format(method=labels.method_caption(method))
            entries.append(Line2D([], [], label=literal(label), **_marker_options(method, evidence, style)))
    return entries


def _set_up_axes(axes: Axes, stored: WinnerMap) -> None:
    """Give one of the two charts the scales, the ranges and the labels of the map's keys."""
    x_side = axes.xaxis, axes.set_xscale, stored.x_axis, stored.x
    y_side = axes.yaxis, axes.set_yscale, stored.y_axis, stored.y
    for side, set_scale, key, values in (x_side, y_side):
        if _is_logarithmic(key, values):
            set_scale("log")
            side.set_major_locator(LogLocator(subs=(1,) if values[-1] > 200 * values[0] else (1, 3)))
            side.set_major_formatter("{x:g}")
            side.set_minor_formatter(NullFormatter())
        side.set_label_text(labels.axis_label(key))
    axes.set(xlim=(stored.x[0], stored.x[-1]), ylim=(stored.y[0], stored.y[-1]))


def _winner_map(run: RunRecord, stored: WinnerMap, measured: list[MeasuredWinner], style: Style) -> Figure:
    """Draw two maps over the same two keys: which tuned method the theory finds best, and by what margin.

    Markers on the left map show the ``measured`` winners. Hatching shows where a border could not be located.
    """
    figure = _empty_figure(10, 4.9, style)
    left, right = figure.subplots(1, 2)
    x, y = _pixel_places(stored.x_axis, stored.x), _pixel_places(stored.y_axis, stored.y)
    methods, errors = list(stored.errors), predicted_errors(stored)
    winners = pixel_winners(methods, errors, _PIXELS)
    gaps = unresolved_gaps(find_winners(methods, errors))
    palette = ListedColormap(["white", *_region_colours(methods)])  # for NO_WINNER, which is -1, and then 0, 1, ...
    left.pcolormesh(x, y, winners.winner, cmap=palette, vmin=NO_WINNER - 0.5, vmax=len(methods) - 0.5, rasterized=True)
    _name_regions(left, x, y, winners, measured)
    for mark in measured:
        left.plot(mark.x, mark.y, clip_on=False, zorder=3, **_marker_options(mark.method, mark.evidence, style))
    # The colours reach from a tie to the largest margin that is not NaN, and span at least one power of ten.
    scale = LogNorm(vmin=TIE, vmax=np.fmax.reduce(winners.margin, axis=None, initial=10 * TIE))
    mesh = right.pcolormesh(x, y, np.maximum(winners.margin, TIE), norm=scale, rasterized=True)
    figure.colorbar(mesh, ax=right, label=f"test error\n({_error_unit(run)})", extend="min")
    for axes, title in ((left, "best method, each tuned"), (right, "its predicted margin over the next best")):
        _hatch_gaps(axes, stored, gaps)
        _set_up_axes(axes, stored)
        axes.set_title(title)
    if entries := _legend_entries(winners, measured, bool(gaps.any()), style):
        figure.legend(handles=entries, loc="outside lower center", ncols=min(len(entries), 3), columnspacing=1.5)
    title = _map_title(run, stored.point, {stored.x_axis, stored.y_axis}, "input_dim", stored.input_dim)
    style.add_title(figure, title)
    return figure


def map_figures(variant: Variant, style: Style) -> dict[str, Figure]:
    """Draw the maps for which a run has stored predictions, and return them by their names."""
    figures = {}
    if strengths := variant.predictions.strength_maps:
        figures["strength_map"] = _strength_map(variant.run, strengths, style)
    if stored := variant.predictions.winner_map:
        figures["winner_map"] = _winner_map(variant.run, stored, measured_winners(stored, variant.rows), style)
    return figures
