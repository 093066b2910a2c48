"""The two maps from the theory, drawn from the stored predictions."""

from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.experiment.records import TEST_ERROR, Point, StrengthMap, WinnerMap
from torch_noiseinj.report.plots import colour_of

TIE = 1e-4  # a method has to beat the ones before it by this much to count as the winner

Map = tuple[Figure, list[dict[str, Any]]]


def _records(columns: dict[str, Any]) -> list[dict[str, Any]]:
    cells = zip(*(column.ravel().tolist() for column in np.broadcast_arrays(*columns.values())), strict=True)
    return [dict(zip(columns, cell, strict=True)) for cell in cells]


def _title(data: str, point: Point, *fields: str) -> str:
    values = "".join(f", {field}={getattr(point, field):g}" for field in fields)
    return f"{data}, activation={point.activation}{values}"


def strength_map(maps: list[StrengthMap], data: str) -> Map:
    """The test error over strength and ridge, with the optimum marked."""
    figure, records = Figure(figsize=(4.4 * len(maps) + 1.6, 4), layout="constrained"), []
    least = min(np.min(each.errors) for each in maps)
    bands = np.linspace(least, least + max(0.3 * least, 1e-3), 16)
    panels = figure.subplots(1, len(maps), squeeze=False)[0]
    for axes, each in zip(panels, maps, strict=True):
        method, best_ridge = each.point.method, max(each.best_ridge, each.ridges[0])
        filled = axes.contourf(each.levels, each.ridges, each.errors, bands, cmap="viridis_r", extend="max")
        axes.plot(each.best_level, best_ridge, "*", ms=13, color="white", mec="black", clip_on=False)
        axes.set(yscale="log", xlabel=AUGMENTATIONS[method].level_name, ylabel="ridge")
        axes.set_title(f"{method}: best {each.best_error:.4f} (★)", fontsize=10)
        ridges = np.array(each.ridges)[:, None]
        records += _records(
            {"method": method, "level": each.levels, "ridge": ridges, f"{TEST_ERROR}_theory": each.errors}
        )
    figure.colorbar(filled, ax=panels, label="predicted test error", format="%.3f")
    figure.suptitle(_title(data, maps[0].point, "samples_per_dim", "features_per_sample", "copies"), fontsize=9)
    return figure, records


def winner_map(stored: WinnerMap, data: str) -> Map:
    """The best method over width and sample size, each cell tuned, and its lead."""
    widths, samples = stored.features_per_sample, stored.samples_per_dim
    methods, errors = list(stored.errors), np.array(list(stored.errors.values()))
    winner = (errors <= errors.min(0) + TIE).argmax(0)
    lowest, second = np.sort(errors, 0)[:2]
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    colours = ListedColormap([colour_of(method) for method in methods])
    left.pcolormesh(widths, samples, winner, cmap=colours, vmin=-0.5, vmax=len(methods) - 0.5, rasterized=True)
    left.legend(handles=[Patch(color=colour_of(method), label=method) for method in methods], fontsize=8)
    margin, scale = second - lowest, LogNorm(TIE, max(10 * TIE, (second - lowest).max()))
    mesh = right.pcolormesh(widths, samples, np.maximum(margin, TIE), norm=scale, rasterized=True)
    figure.colorbar(mesh, ax=right, label="test error", extend="min")
    for axes, title in ((left, "best method, each tuned"), (right, "its margin over the next best")):
        axes.set(xscale="log", yscale="log", xlabel="features per sample, k/n", ylabel="samples per dimension, n/p")
        axes.set_title(title, fontsize=10)
    figure.suptitle(_title(data, stored.point, "copies"), fontsize=9)
    columns = {
        "samples_per_dim": np.array(samples)[:, None],
        "features_per_sample": widths,
        "winner": np.array(methods)[winner],
        "margin": margin,
    }
    return figure, _records(columns | stored.errors)
