"""The two maps from the theory, drawn from the stored predictions."""

from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.config.points import Point
from torch_noiseinj.config.quantities import TEST_ERROR
from torch_noiseinj.report.style import PAGE, Sheet, Style, add_title, colour_of
from torch_noiseinj.store.records import StrengthMap, WinnerMap

TIE = 1e-4  # a method has to beat the ones before it by this much to count as the winner

Map = tuple[Figure, list[dict[str, Any]]]


def _records(columns: dict[str, Any]) -> list[dict[str, Any]]:
    cells = zip(*(column.ravel().tolist() for column in np.broadcast_arrays(*columns.values())), strict=True)
    return [dict(zip(columns, cell, strict=True)) for cell in cells]


def _title(data: str, point: Point, *fields: str) -> str:
    values = "".join(f", {field}={getattr(point, field):g}" for field in fields)
    return f"{data}, activation={point.activation}{values}"


def _size(key: str, value: float) -> str:
    return ", in the limit of an infinite size" if np.isinf(value) else f", {key}={value:g}"


def _sheet(width: float, height: float, style: Style) -> Figure:
    size = (min(PAGE, 0.55 * width + 1), 2.4) if style.is_paper else (width, height)
    return Sheet(figsize=size, dpi=style.dpi, layout="constrained")


def strength_map(maps: list[StrengthMap], data: str, unit: str, style: Style) -> Map:
    """The test error over strength and ridge, with the optimum marked."""
    figure, records = _sheet(4.4 * len(maps) + 1.6, 4, style), []
    least = min(np.min(each.errors) for each in maps)
    bands = np.linspace(least, least + max(0.3 * least, 1e-3), 16)
    panels = figure.subplots(1, len(maps), squeeze=False)[0]
    for axes, each in zip(panels, maps, strict=True):
        method, best_ridge = each.point.method, max(each.best_ridge, each.ridges[0])
        filled = axes.contourf(each.levels, each.ridges, each.errors, bands, cmap="viridis_r", extend="max")
        axes.plot(each.best_level, best_ridge, "*", ms=13, color="white", mec="black", clip_on=False)
        axes.set(yscale="log", xlabel=f"{method} {AUGMENTATIONS[method].level_name}", ylabel="ridge")
        axes.set_title(f"{method}: best {each.best_error:.4f}, at the star")
        ridges = np.array(each.ridges)[:, None]
        records += _records(
            {"method": method, "level": each.levels, "ridge": ridges, f"{TEST_ERROR}_theory": each.errors}
        )
    figure.colorbar(filled, ax=panels, label=f"predicted test error\n({unit})", format="%.3f")
    size = _size("samples", maps[0].samples)
    add_title(figure, _title(data, maps[0].point, "samples_per_dim", "features_per_sample", "copies") + size, style)
    return figure, records


def winner_map(stored: WinnerMap, data: str, unit: str, style: Style) -> Map:
    """The best method over width and sample size, each cell tuned, and its lead."""
    widths, samples = stored.features_per_sample, stored.samples_per_dim
    methods, errors = list(stored.errors), np.array(list(stored.errors.values()))
    winner = (errors <= errors.min(0) + TIE).argmax(0)
    lowest, second = np.sort(errors, 0)[:2]
    figure = _sheet(10, 4.2, style)
    left, right = figure.subplots(1, 2)
    shades = [str(shade) for shade in np.linspace(0.9, 0.2, len(methods))]
    own = shades if style.is_paper else [colour_of(method) for method in methods]
    colours = ListedColormap(own)
    left.pcolormesh(widths, samples, winner, cmap=colours, vmin=-0.5, vmax=len(methods) - 0.5, rasterized=True)
    left.legend(handles=[Patch(color=a, label=b) for a, b in zip(own, methods, strict=True)], frameon=True)
    margin, scale = second - lowest, LogNorm(TIE, max(10 * TIE, (second - lowest).max()))
    mesh = right.pcolormesh(widths, samples, np.maximum(margin, TIE), norm=scale, rasterized=True)
    figure.colorbar(mesh, ax=right, label=f"test error\n({unit})", extend="min")
    for axes, title in ((left, "best method, each tuned"), (right, "its margin over the next best")):
        axes.set(xscale="log", yscale="log", xlabel="features per sample, k/n", ylabel="samples per dimension, n/p")
        axes.set_title(title)
    add_title(figure, _title(data, stored.point, "copies") + _size("input_dim", stored.input_dim), style)
    columns = {
        "samples_per_dim": np.array(samples)[:, None],
        "features_per_sample": widths,
        "winner": np.array(methods)[winner],
        "margin": margin,
    }
    return figure, _records(columns | stored.errors)
