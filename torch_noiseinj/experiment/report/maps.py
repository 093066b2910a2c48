"""Maps from the theory alone, around the first point of each method."""

import math
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.checks import Array
from torch_noiseinj.experiment.plan import group_by
from torch_noiseinj.experiment.predictions import predicted_at, tuned_at
from torch_noiseinj.experiment.records import Point, RunRecord
from torch_noiseinj.experiment.report.plots import COLOURS
from torch_noiseinj.teacher import Teacher

TIE = 1e-4  # a method has to beat the ones before it by this much to count as the winner

Map = tuple[Figure, list[dict[str, Any]]]


def _first_points(run: RunRecord) -> dict[str, Point]:
    """For each method, tuned in both strength and ridge."""
    groups = group_by(run.points, lambda point: point.method)
    groups = {"none": groups.get("none", run.points)} | groups
    return {
        method: points[0].model_copy(update={"method": method, "level_tuned": True, "ridge_tuned": True})
        for method, points in groups.items()
    }


def _records(columns: dict[str, Any]) -> list[dict[str, Any]]:
    cells = zip(*(column.ravel().tolist() for column in np.broadcast_arrays(*columns.values())), strict=True)
    return [dict(zip(columns, cell, strict=True)) for cell in cells]


def _title(point: Point, teacher: Teacher, *fields: str) -> str:
    values = "".join(f", {field}={getattr(point, field):g}" for field in fields)
    return f"teacher={teacher.name}, activation={point.activation}{values}"


def strength_map(run: RunRecord) -> Map:
    """The test error over strength and ridge, with the optimum marked."""
    teacher, size = run.config.teacher.build(), run.config.maps
    points = [point for method, point in _first_points(run).items() if method != "none"]
    figure, records, maps = Figure(figsize=(4.4 * len(points) + 1.6, 4), layout="constrained"), [], []
    for point in points:
        best, bounded = tuned_at(point, teacher, {}), AUGMENTATIONS[point.method].level_bound < math.inf
        levels = np.linspace(0, 0.95 if bounded else max(3, 1.5 * best.level), size)
        ridges = np.geomspace(1e-4, max(100, 10 * best.ridge), size)[:, None]
        errors = predicted_at(point, teacher, {"level": levels, "ridge": ridges}).test_error
        maps.append((point, best, levels, ridges[:, 0], errors))
        records += _records({"method": point.method, "level": levels, "ridge": ridges, "test_error_theory": errors})
    least = min(errors.min() for *_, errors in maps)
    bands = np.linspace(least, least + max(0.3 * least, 1e-3), 16)
    panels = figure.subplots(1, len(points), squeeze=False)[0]
    for axes, (point, best, levels, ridges, errors) in zip(panels, maps, strict=True):
        filled = axes.contourf(levels, ridges, errors, bands, cmap="viridis_r", extend="max")
        axes.plot(best.level, max(best.ridge, ridges[0]), "*", ms=13, color="white", mec="black", clip_on=False)
        axes.set(yscale="log", xlabel=AUGMENTATIONS[point.method].level_name, ylabel="ridge")
        axes.set_title(f"{point.method}: best {best.test_error:.4f} (★)", fontsize=10)
    figure.colorbar(filled, ax=panels, label="predicted test error", format="%.3f")
    figure.suptitle(_title(points[0], teacher, "samples_per_dim", "features_per_sample", "copies"), fontsize=9)
    return figure, records


def tuned_errors(points: dict[str, Point], teacher: Teacher, size: int) -> tuple[Array, Array, Array]:
    """Features per sample, samples per dimension, and each method's tuned error as (methods, α, η)."""
    eta, alpha = np.geomspace(0.1, 10, size), np.geomspace(0.25, 16, size)[:, None]
    grid = {"features_per_sample": eta, "samples_per_dim": alpha}
    return eta, alpha, np.array([tuned_at(point, teacher, grid).test_error for point in points.values()])


def winner_map(run: RunRecord) -> Map:
    """The best method over width and sample size, each cell tuned, and its lead."""
    teacher, points = run.config.teacher.build(), _first_points(run)
    eta, alpha, errors = tuned_errors(points, teacher, run.config.maps)
    methods, winner = list(points), (errors <= errors.min(0) + TIE).argmax(0)
    lowest, second = np.sort(errors, 0)[:2]
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    colours = ListedColormap([COLOURS[method] for method in methods])
    left.pcolormesh(eta, alpha[:, 0], winner, cmap=colours, vmin=-0.5, vmax=len(methods) - 0.5, rasterized=True)
    left.legend(handles=[Patch(color=COLOURS[method], label=method) for method in methods], fontsize=8)
    margin, scale = second - lowest, LogNorm(TIE, max(10 * TIE, (second - lowest).max()))
    mesh = right.pcolormesh(eta, alpha[:, 0], np.maximum(margin, TIE), norm=scale, rasterized=True)
    figure.colorbar(mesh, ax=right, label="test error", extend="min")
    for axes, title in ((left, "best method, each tuned"), (right, "its margin over the next best")):
        axes.set(xscale="log", yscale="log", xlabel="features per sample, k/n", ylabel="samples per dimension, n/p")
        axes.set_title(title, fontsize=10)
    figure.suptitle(_title(points[methods[-1]], teacher, "copies"), fontsize=9)
    columns = {
        "samples_per_dim": alpha,
        "features_per_sample": eta,
        "winner": np.array(methods)[winner],
        "margin": margin,
    }
    return figure, _records(columns | dict(zip(methods, errors, strict=True)))
