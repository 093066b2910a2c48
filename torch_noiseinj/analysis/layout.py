"""How the points of a run divide into facets, series and an x axis. The reports put words to it.

A facet is the points of one chart, a series those of one curve, and a term is a key with its value.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.config.points import AXIS_FIELDS, DATA_KEYS, FACET_FIELDS, METHOD_KEYS, Point, key_of
from torch_noiseinj.config.types import TUNED
from torch_noiseinj.store.records import RunRecord

# What a chart can have on its x axis. Of two that have equally many values, the earlier is chosen.
_PREFERRED_AXES = ("features_per_sample", "samples_per_dim", "copies", "level", "ridge")
AXES = tuple(dict.fromkeys((*_PREFERRED_AXES, *AXIS_FIELDS)))
# The fields that only an augmentation has a use for, with the values that the method ``none`` has in them.
COPY_FIELDS = {"copies": 1, "test_copies": 0}
STRENGTH_FIELDS = ("level", *METHOD_KEYS)  # they say how strongly a point's method perturbs
ALL_ROWS = "all"  # the value of ``train_samples`` for a point that keeps every training row
NO_AXIS = "method"  # nothing varies within a method, so the methods stand side by side

# An axis is logarithmic if its values span more than this factor, and their median is below this share of the largest.
_LOGARITHMIC_SPAN = 10
_LOGARITHMIC_MEDIAN = 0.35


class Term(NamedTuple):
    """A key with the value that the configuration asked for."""

    key: str
    value: float | str


class Series(NamedTuple):
    """The points of one method that differ only along the x axis, and so form one curve."""

    method: str
    formulation: str
    terms: tuple[Term, ...]  # what sets it apart from the facet's other series
    points: list[int]  # positions among the run's points, in ascending order of x
    x: list[float] | None  # None: one point, which has no place on the axis

    @property
    def identity(self) -> tuple[str, str, tuple[Term, ...]]:
        """What tells this series from the others in its chart."""
        return self.method, self.formulation, self.terms


class Facet(NamedTuple):
    """The points that share a model and a test condition, and so are compared in one chart."""

    terms: tuple[Term, ...]  # what sets it apart from the other facets
    axis: str
    series: list[Series]
    varying: tuple[str, ...]  # the keys in which its points differ, of those that can be an axis

    @property
    def is_about_strengths(self) -> bool:
        """Whether it compares only methods and their strengths, with no other key along its x axis."""
        return self.axis in (NO_AXIS, "level")


def coordinate(point: Point, axis: str) -> Any:
    """Return the point's value of the key ``axis`` as the user asked for it: a number, or a word such as ``tuned``.

    Return ``None`` if the key does not apply to the point, as copies and strengths do not apply to the method ``none``.
    If the user fixed the number of features, that number stands in for ``features_per_sample``.
    """
    if (axis in COPY_FIELDS and point.method == "none") or (axis == "level" and not point.level_name):
        return None
    if axis == "train_samples":
        return point.train_samples or ALL_ROWS
    if getattr(point, f"{axis}_tuned", False):
        return TUNED
    return point.num_features if axis == "features_per_sample" and point.fixed_width else getattr(point, axis)


def term(point: Point, axis: str) -> Term:
    """Return the point's coordinate along ``axis``, under the key by which the user set it, such as ``std``."""
    key = axis
    if axis == "level":
        key = point.level_name
    elif axis == "features_per_sample" and point.fixed_width:
        key = "num_features"
    elif axis in METHOD_KEYS:
        key = key_of(axis).rpartition(".")[2]
    return Term(key, coordinate(point, axis))


def distinguishing_terms(point: Point, among: list[Point], axes: Iterable[str]) -> tuple[Term, ...]:
    """Return the point's terms for those of the ``axes`` on which the points ``among`` are not all alike."""
    return tuple(term(point, axis) for axis in axes if len({coordinate(other, axis) for other in among}) > 1)


def is_logarithmic(axis: str, x: list[float]) -> bool:
    """Return whether the ascending values ``x`` of the key ``axis`` are better spread on a logarithmic axis.

    That is so if they span a wide range and crowd at its lower end. For the ridge, any two positive values are enough.
    """
    positive = [value for value in x if value > 0]
    if len(positive) < 3:
        return axis == "ridge" and len(positive) == 2
    if axis == "nu" or x[0] < 0:  # ν is the x axis of a density, which is always linear
        return False
    smallest, median, largest = positive[0], positive[len(positive) // 2], positive[-1]
    return largest > _LOGARITHMIC_SPAN * smallest and median < _LOGARITHMIC_MEDIAN * largest


def _is_on_axis(point: Point, axis: str) -> bool:
    """Return whether the point has a fixed, finite coordinate along ``axis``."""
    return axis != NO_AXIS and coordinate(point, axis) not in (None, TUNED, ALL_ROWS, math.inf)


def _choose_axis(points: list[Point], axes: list[str], asked: str | None) -> str:
    """Return the axis that was asked for if it applies, or else the one with the most values within a method."""
    if asked is not None and any(_is_on_axis(point, asked) for point in points):
        return asked
    methods = group_by(points, lambda point: point.method).values()

    def most_values(axis: str) -> int:
        """Return the largest number of different coordinates on ``axis`` that any one method has."""
        return max(len({coordinate(each, axis) for each in group if _is_on_axis(each, axis)}) for group in methods)

    axis = max(axes, key=most_values)
    return axis if most_values(axis) > 1 else NO_AXIS


def _varying_axes(points: list[Point], axes: list[str]) -> tuple[str, ...]:
    """Return those of the ``axes`` on which the points have more than one coordinate."""
    return tuple(axis for axis in axes if len({coordinate(point, axis) for point in points} - {None}) > 1)


def _divide_into_series(points: dict[int, Point], x_axis: str, varying: tuple[str, ...]) -> list[Series]:
    """Group a facet's points, given by their positions in the run, into series that vary only along ``x_axis``."""
    # A series is always named by its strengths, and by the other keys only if they are ``varying``.
    naming_axes = list(dict.fromkeys((*STRENGTH_FIELDS, *varying)))

    def series_identity(position: int) -> tuple[str, str, tuple[Term, ...]]:
        """Return what the points of one series share: the method, the formulation, and all terms but that for x."""
        point = points[position]
        axes = [axis for axis in naming_axes if coordinate(point, axis) is not None]
        if _is_on_axis(point, x_axis):
            axes = [axis for axis in axes if axis != x_axis]
        if point.formulation == "limiting":  # the formula for infinitely many copies ignores their number
            axes = [axis for axis in axes if axis != "copies"]
        return point.method, point.formulation, tuple(term(point, axis) for axis in axes)

    series = []
    for identity, positions in group_by(points, series_identity).items():
        x = None
        if _is_on_axis(points[positions[0]], x_axis):
            positions.sort(key=lambda position: getattr(points[position], x_axis))
            x = [getattr(points[position], x_axis) for position in positions]
        series.append(Series(*identity, positions, x))
    return series


def varying_fields(points: list[Point], fields: Iterable[str]) -> list[str]:
    """Return those ``fields`` that have more than one value among the points, not counting ``None``."""
    return [name for name in fields if len({getattr(point, name) for point in points} - {None}) > 1]


def facet_terms(point: Point, fields: list[str]) -> tuple[Term, ...]:
    """Return the point's values of ``fields``, without those that do not apply to it."""
    # A point's test inputs get either a user's corruption or Gaussian noise, and never both.
    unused_condition = "test_std" if point.corruption else "corruption"
    terms = (Term(name, getattr(point, name)) for name in fields if name != unused_condition)
    return tuple(term for term in terms if term.value is not None)


def axes_of(run: RunRecord) -> list[str]:
    """Return what a run's charts can have on their x axes. On given samples, ``samples_per_dim`` is no key."""
    unused = {"train_samples" if run.points[0].shots else "shots", *(["samples_per_dim"] if run.data.is_real else [])}
    return [axis for axis in AXES if axis not in unused]


def make_facets(run: RunRecord) -> list[Facet]:
    """Divide the run's points into facets, choose an x axis for each, and divide each into series.

    The points are first grouped by their model and test condition, and each such group chooses one x axis. The group
    is then split by the keys that change the samples, such as the label noise, unless such a key is the x axis.
    """
    grid, axes = run.config.grid, axes_of(run)
    naming_fields = varying_fields(run.points, FACET_FIELDS)
    model_fields = tuple(field for field in FACET_FIELDS if field not in DATA_KEYS)
    has_several_sizes = len({point.train_samples for point in run.points}) > 1
    by_model = group_by(range(len(run.points)), lambda position: run.points[position].values(model_fields))
    facets = []
    for model_positions in by_model.values():
        panel = run.points[model_positions[0]].panel
        panel_axis = grid.panels[panel].x_axis if panel else None
        axis = _choose_axis([run.points[position] for position in model_positions], axes, grid.x_axis or panel_axis)
        size_key = run.points[model_positions[0]].training_size_key
        data_fields = tuple(field for field in (*DATA_KEYS, size_key) if field != axis)
        data_settings = {position: run.points[position].values(data_fields) for position in model_positions}
        for positions in group_by(model_positions, data_settings.get).values():
            points = {position: run.points[position] for position in positions}
            terms = facet_terms(points[positions[0]], [field for field in naming_fields if field != axis])
            if has_several_sizes and axis != size_key:
                terms = (*terms, term(points[positions[0]], size_key))
            varying = _varying_axes(list(points.values()), axes)
            facets.append(Facet(terms, axis, _divide_into_series(points, axis, varying), varying))
    return facets
