"""The map of each method's predicted error over its strength and the ridge, and what all maps have in common."""

import numpy as np
from matplotlib.figure import Figure

from torch_noiseinj.analysis.layout import Term, coordinate, term
from torch_noiseinj.config.points import CONDITION_KEYS, DATA_KEYS, METHOD_KEYS, Point
from torch_noiseinj.config.quantities import TEST_ERROR
from torch_noiseinj.report.captions import method_caption, strength_caption, term_caption, terms_caption
from torch_noiseinj.report.figures.style import PAGE_WIDTH, Style, TrueTypeFigure, add_title
from torch_noiseinj.report.labels import data_settings, data_title
from torch_noiseinj.store.records import RunRecord, StrengthMap

# The colours of a strength map reach from the lowest error to this share above it, but at least this far.
_COLOUR_SHARE, _COLOUR_DISTANCE = 0.3, 1e-3
_CONTOURS = 16


def map_title(run: RunRecord, point: Point, axes: set[str], size_key: str, size: float) -> str:
    """Return a map's title: the data, the point's settings other than the map's ``axes``, and the size it is for."""
    if "num_features" in axes or point.activation is None:
        axes = axes | {"features_per_sample"}
    if_set = [field for field in (*DATA_KEYS, *CONDITION_KEYS, "test_copies") if field not in axes]
    always = [
        field for field in ("samples_per_dim", "features_per_sample", "copies", *METHOD_KEYS) if field not in axes
    ]
    settings = [
        *data_title(run),
        *data_settings([point], if_set),
        Term("features", point.features) if point.activation is None else Term("activation", point.activation),
        *(term(point, field) for field in always if coordinate(point, field) is not None),
    ]
    for_size = "in the limit of an infinite size" if np.isinf(size) else term_caption(Term(size_key, size))
    return f"{terms_caption(dict.fromkeys(settings))}, {for_size}"


def error_unit(run: RunRecord) -> str:
    """Return the unit of the test error, which is what the maps show."""
    return next(metric.unit for metric in run.metrics if metric.quantity == TEST_ERROR)


def empty_figure(screen_width: float, screen_height: float, style: Style) -> Figure:
    """Return an empty figure of the given size in inches, or a smaller one that fits a page in the paper style."""
    paper_size = min(PAGE_WIDTH, 0.55 * screen_width + 1), 0.6 * screen_height
    size = paper_size if style.is_paper else (screen_width, screen_height)
    return TrueTypeFigure(figsize=size, dpi=style.dpi, layout="constrained")


def strength_map(run: RunRecord, maps: list[StrengthMap], style: Style) -> Figure:
    """Draw each method's predicted test error over its strength and the ridge, with a star at the optimum."""
    figure = empty_figure(4.4 * len(maps) + 1.6, 4, style)
    lowest = min(np.min(stored.errors) for stored in maps)
    contours = np.linspace(lowest, lowest + max(_COLOUR_SHARE * lowest, _COLOUR_DISTANCE), _CONTOURS)
    all_axes = figure.subplots(1, len(maps), squeeze=False)[0]
    for axes, stored in zip(all_axes, maps, strict=True):
        filled = axes.contourf(stored.levels, stored.ridges, stored.errors, contours, cmap="viridis_r", extend="max")
        star_ridge = max(stored.best_ridge, stored.ridges[0])  # an optimum below the map is marked at its edge
        axes.plot(stored.best_level, star_ridge, "*", ms=13, color="white", mec="black", clip_on=False)
        axes.set(yscale="log", xlabel=strength_caption([stored.point]), ylabel="ridge")
        axes.set_title(f"{method_caption(stored.point.method)}: best {stored.best_error:.4f}, at the star")
    figure.colorbar(filled, ax=all_axes, label=f"predicted test error\n({error_unit(run)})", format="%.3f")
    add_title(figure, map_title(run, maps[0].point, set(), "samples", maps[0].samples), style)
    return figure
