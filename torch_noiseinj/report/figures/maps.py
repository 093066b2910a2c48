"""The two maps from the theory, drawn from the stored predictions."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from torch_noiseinj.analysis.winners import TIE, Winners
from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.quantities import TEST_ERROR
from torch_noiseinj.report.figures.charts import AXIS_LABELS
from torch_noiseinj.report.figures.style import PAGE_WIDTH, Style, TrueTypeFigure, add_title, colour_of
from torch_noiseinj.store.records import RunRecord, StrengthMap, WinnerMap

# The colours of a strength map reach from the lowest error to this share above it, but at least this far.
_COLOUR_SHARE, _COLOUR_DISTANCE = 0.3, 1e-3
_CONTOURS = 16


def _title(run: RunRecord, point: Point, fields: tuple[str, ...], size_key: str, size: float) -> str:
    """Return a map's title: the data, the activation, the point's ``fields``, and the size that the map is for."""
    settings = [f"{field}={getattr(point, field):g}" for field in fields]
    size_text = "in the limit of an infinite size" if np.isinf(size) else f"{size_key}={size:g}"
    return ", ".join([run.data.title, f"activation={point.activation}", *settings, size_text])


def _error_unit(run: RunRecord) -> str:
    return next(metric.unit for metric in run.metrics if metric.quantity == TEST_ERROR)


def _empty_figure(screen_width: float, screen_height: float, style: Style) -> Figure:
    """Return an empty figure of the given size in inches, or a smaller one that fits a page in the paper style."""
    size = (min(PAGE_WIDTH, 0.55 * screen_width + 1), 2.4) if style.is_paper else (screen_width, screen_height)
    return TrueTypeFigure(figsize=size, dpi=style.dpi, layout="constrained")


def strength_map(run: RunRecord, maps: list[StrengthMap], style: Style) -> Figure:
    """Draw each method's predicted test error over its strength and the ridge, with a star at the optimum."""
    figure = _empty_figure(4.4 * len(maps) + 1.6, 4, style)
    lowest = min(np.min(stored.errors) for stored in maps)
    contours = np.linspace(lowest, lowest + max(_COLOUR_SHARE * lowest, _COLOUR_DISTANCE), _CONTOURS)
    all_axes = figure.subplots(1, len(maps), squeeze=False)[0]
    for axes, stored in zip(all_axes, maps, strict=True):
        method = stored.point.method
        filled = axes.contourf(stored.levels, stored.ridges, stored.errors, contours, cmap="viridis_r", extend="max")
        star_ridge = max(stored.best_ridge, stored.ridges[0])  # an optimum below the map is marked at its edge
        axes.plot(stored.best_level, star_ridge, "*", ms=13, color="white", mec="black", clip_on=False)
        axes.set(yscale="log", xlabel=f"{method} {AUGMENTATIONS[method].level_name}", ylabel="ridge")
        axes.set_title(f"{method}: best {stored.best_error:.4f}, at the star")
    figure.colorbar(filled, ax=all_axes, label=f"predicted test error\n({_error_unit(run)})", format="%.3f")
    fields = "samples_per_dim", "features_per_sample", "copies"
    add_title(figure, _title(run, maps[0].point, fields, "samples", maps[0].samples), style)
    return figure


def _draw_winners(axes: Axes, stored: WinnerMap, winners: Winners, style: Style) -> None:
    """Fill each cell of a map with the colour of its best method, or in print with a shade of grey."""
    methods = winners.methods
    greys = [str(shade) for shade in np.linspace(0.9, 0.2, len(methods))]
    colours = greys if style.is_paper else [colour_of(method) for method in methods]
    x, y, palette = stored.features_per_sample, stored.samples_per_dim, ListedColormap(colours)
    axes.pcolormesh(x, y, winners.winner, cmap=palette, vmin=-0.5, vmax=len(methods) - 0.5, rasterized=True)
    entries = [Patch(color=colour, label=method) for colour, method in zip(colours, methods, strict=True)]
    axes.legend(handles=entries, frameon=True)


def winner_map(run: RunRecord, stored: WinnerMap, winners: Winners, style: Style) -> Figure:
    """Draw which tuned method is best at each width and sample size, and beside that by how much."""
    figure = _empty_figure(10, 4.2, style)
    left, right = figure.subplots(1, 2)
    _draw_winners(left, stored, winners, style)
    margins, scale = np.maximum(winners.margin, TIE), LogNorm(TIE, max(10 * TIE, winners.margin.max()))
    mesh = right.pcolormesh(stored.features_per_sample, stored.samples_per_dim, margins, norm=scale, rasterized=True)
    figure.colorbar(mesh, ax=right, label=f"test error\n({_error_unit(run)})", extend="min")
    for axes, title in ((left, "best method, each tuned"), (right, "its margin over the next best")):
        axes.set(xscale="log", yscale="log", title=title)
        axes.set(xlabel=AXIS_LABELS["features_per_sample"], ylabel=AXIS_LABELS["samples_per_dim"])
    add_title(figure, _title(run, stored.point, ("copies",), "input_dim", stored.input_dim), style)
    return figure
