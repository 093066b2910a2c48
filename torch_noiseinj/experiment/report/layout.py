"""How the rows of a run divide into facets, series and an x axis, and what each is called."""

import math
from typing import Any, NamedTuple

from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.experiment.plan import group_by
from torch_noiseinj.experiment.records import Point, RunRecord
from torch_noiseinj.experiment.report.rows import Row

_AXES = ("features_per_sample", "samples_per_dim", "copies", "level", "ridge")
NO_AXIS = "method"


class Series(NamedTuple):
    label: str
    rows: list[Row]  # in ascending order of x
    x: list[float] | None  # None: one row, which has no place on the axis


class Facet(NamedTuple):
    title: str
    axis: str
    series: list[Series]


def coordinate(point: Point, axis: str) -> Any:
    """What the configuration asked for along ``axis``; ``None`` where the axis does not apply."""
    if axis in ("level", "copies") and point.method == "none":
        return None
    if getattr(point, f"{axis}_tuned", False):
        return "tuned"
    return point.num_features if axis == "features_per_sample" and point.fixed_width else getattr(point, axis)


def _on_axis(point: Point, axis: str) -> bool:
    return axis != NO_AXIS and coordinate(point, axis) not in (None, "tuned", math.inf)


def _choose_axis(points: list[Point]) -> str:
    """The key that takes the most values within a method."""
    methods = group_by(points, lambda point: point.method).values()

    def count(axis: str) -> int:
        return max(len({coordinate(p, axis) for p in group if _on_axis(p, axis)}) for group in methods)

    axis = max(_AXES, key=count)
    return axis if count(axis) > 1 else NO_AXIS


def term(point: Point, axis: str) -> str:
    value, name = coordinate(point, axis), axis
    if axis == "level":
        name = AUGMENTATIONS[point.method].level_name
    elif axis == "features_per_sample" and point.fixed_width:
        name = "num_features"
    return f"{name}={value if isinstance(value, str) else format(value, '.10g')}"


def _series(rows: list[Row], axis: str) -> list[Series]:
    points = [row.point for row in rows]
    varying = [each for each in _AXES if each == "level" or len({coordinate(p, each) for p in points} - {None}) > 1]

    def label(row: Row) -> str:
        point = row.point
        named = [each for each in varying if not (each == axis and _on_axis(point, axis))]
        named = [each for each in named if coordinate(point, each) is not None]
        named.sort(key=lambda each: each != "level")
        if point.formulation == "limiting":
            named = [each for each in named if each != "copies"]
        formulation = [point.formulation] * (point.formulation != "augmented")
        return " ".join([point.method, *formulation, *(term(point, each) for each in named)])

    series = []
    for name, group in group_by(rows, label).items():
        if _on_axis(group[0].point, axis):
            group.sort(key=lambda row: getattr(row.point, axis))
            series.append(Series(name, group, [getattr(row.point, axis) for row in group]))
        else:
            series.append(Series(name, group, None))
    return series


def make_facets(run: RunRecord, rows: list[Row]) -> list[Facet]:
    fields = ("panel", "activation", "feature_matrix")
    varying = [field for field in fields if len({getattr(point, field) for point in run.points}) > 1]
    sweeps, facets = run.config.sweeps(), []
    for group in group_by(rows, lambda row: tuple(getattr(row.point, field) for field in fields)).values():
        points = [row.point for row in group]
        axis = sweeps[points[0].panel]["x_axis"]
        if axis is None or not any(_on_axis(point, axis) for point in points):
            axis = _choose_axis(points)
        facets.append(Facet(", ".join(getattr(points[0], field) for field in varying), axis, _series(group, axis)))
    return facets


def row_name(facet: Facet, series: Series, row: Row) -> str:
    place = f" {term(row.point, facet.axis)}" if series.x is not None else ""
    return f"{facet.title}: " * bool(facet.title) + series.label + place


def describe(run: RunRecord) -> str:
    """What all points have in common, in one line."""
    teacher, parts = run.config.teacher, [f"data={run.config.data.name}"]
    if run.table is None:
        noise = {"flip_prob": teacher.flip_prob, "noise_std": teacher.noise_std}
        parts = [f"teacher={teacher.name}", *(f"{key}={value:g}" for key, value in noise.items() if value)]
    for field in ("activation", "input_dim"):
        values = {getattr(point, field) for point in run.points}
        parts += [f"{field}={values.pop()}"] if len(values) == 1 else []
    for axis in _AXES:
        if axis != "level" and not (run.table and axis == "samples_per_dim"):
            terms = {term(point, axis) for point in run.points if coordinate(point, axis) is not None}
            parts += list(terms) if len(terms) == 1 else []
    return ", ".join(parts + ["solver=sgd"] * (run.config.solver == "sgd"))
