"""How the points of a run divide into facets, series and an x axis. The reports put words to it."""

import math
from typing import Any, NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.config.points import FACET_FIELDS, Point
from torch_noiseinj.config.types import TUNED
from torch_noiseinj.store.records import RunRecord

AXES = ("features_per_sample", "samples_per_dim", "copies", "level", "ridge")
NO_AXIS = "method"


class Term(NamedTuple):
    """A key with the value that the configuration asked for."""

    key: str
    value: float | str


class Series(NamedTuple):
    method: str
    formulation: str
    terms: tuple[Term, ...]  # what sets it apart from the facet's other series
    points: list[int]  # positions among the run's points, in ascending order of x
    x: list[float] | None  # None: one point, which has no place on the axis


class Facet(NamedTuple):
    names: list[str]  # what sets it apart from the other facets
    axis: str
    series: list[Series]


def coordinate(point: Point, axis: str) -> Any:
    """What the configuration asked for along ``axis``; ``None`` where the axis does not apply."""
    if (axis == "copies" and point.method == "none") or (axis == "level" and not point.level_name):
        return None
    if getattr(point, f"{axis}_tuned", False):
        return TUNED
    return point.num_features if axis == "features_per_sample" and point.fixed_width else getattr(point, axis)


def term(point: Point, axis: str) -> Term:
    key = axis
    if axis == "level":
        key = point.level_name
    elif axis == "features_per_sample" and point.fixed_width:
        key = "num_features"
    return Term(key, coordinate(point, axis))


def is_logarithmic(axis: str, x: list[float]) -> bool:
    """Whether the ascending ``x`` are better spread on a logarithmic axis."""
    positive = [value for value in x if value > 0]
    if axis == "nu" or len(positive) < 3:
        return axis == "ridge" and len(positive) == 2
    middle = positive[len(positive) // 2]
    return positive[-1] > 10 * positive[0] and middle < 0.35 * positive[-1]


def _on_axis(point: Point, axis: str) -> bool:
    return axis != NO_AXIS and coordinate(point, axis) not in (None, TUNED, math.inf)


def _choose_axis(points: list[Point], asked: str | None) -> str:
    """The axis that was asked for if it applies, or else the key that takes the most values within a method."""
    if asked is not None and any(_on_axis(point, asked) for point in points):
        return asked
    methods = group_by(points, lambda point: point.method).values()

    def count(axis: str) -> int:
        return max(len({coordinate(p, axis) for p in group if _on_axis(p, axis)}) for group in methods)

    axis = max(AXES, key=count)
    return axis if count(axis) > 1 else NO_AXIS


def _series(points: dict[int, Point], axis: str) -> list[Series]:
    others = [each for each in AXES if each != "level"]
    varying = ["level", *(each for each in others if len({coordinate(p, each) for p in points.values()} - {None}) > 1)]

    def identity(index: int) -> tuple[str, str, tuple[Term, ...]]:
        point = points[index]
        named = [each for each in varying if coordinate(point, each) is not None]
        if _on_axis(point, axis):
            named = [each for each in named if each != axis]
        if point.formulation == "limiting":
            named = [each for each in named if each != "copies"]
        return point.method, point.formulation, tuple(term(point, each) for each in named)

    series = []
    for shared, members in group_by(points, identity).items():
        x = None
        if _on_axis(points[members[0]], axis):
            members.sort(key=lambda index: getattr(points[index], axis))
            x = [getattr(points[index], axis) for index in members]
        series.append(Series(*shared, members, x))
    return series


def make_facets(run: RunRecord) -> list[Facet]:
    varying = [name for name in FACET_FIELDS if len({getattr(point, name) for point in run.points} - {None}) > 1]
    groups = group_by(enumerate(run.points), lambda item: tuple(getattr(item[1], name) for name in FACET_FIELDS))
    facets = []
    for members in groups.values():
        points, first = dict(members), members[0][1]
        asked = run.config.grid.x_axis or (run.config.grid.panels[first.panel].x_axis if first.panel else None)
        axis = _choose_axis(list(points.values()), asked)
        values = {name: getattr(first, name) for name in varying if getattr(first, name) is not None}
        values.pop("test_std" if first.corruption else "corruption", None)
        names = [value if isinstance(value, str) else f"{name}={value:.10g}" for name, value in values.items()]
        facets.append(Facet(names, axis, _series(points, axis)))
    return facets
