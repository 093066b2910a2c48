"""Curves of measurement beside prediction. The plots, the events and the CSV files all draw on these."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj._util.checks import Array, required
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.layout import Facet, Series, is_logarithmic
from torch_noiseinj.analysis.rows import Estimate, Row, estimate, rounded
from torch_noiseinj.config.quantities import PREDICTED, TEST_ERROR
from torch_noiseinj.report.labels import (
    condition_label,
    facet_title,
    joined,
    label_parts,
    level_label,
    place,
    point_name,
    quantity_label,
    series_label,
)

SAME = 0.01  # predictions within this share of each other are drawn as one
GAIN = "gain"  # a quantity whose error bars are 95% intervals, not standard errors


@dataclass
class Curve:
    """``x`` is ``None`` for a single value that holds along the whole axis."""

    series: Series
    x: list[float] | None
    measured: list[Estimate]
    predicted: list[float]
    smooth: tuple[list[float], list[float]] | None = None  # the prediction on a finer grid
    limit: "Curve | None" = None  # the paper's prediction, where that at the finite size differs from it
    validated: "Curve | None" = None  # of a gain: that of each candidate strength, by cross-validation
    closed_form: float | None = None
    remark: str = ""
    tails: float = 0.0  # of a learning curve
    trials: int | None = None  # of a trace, which not every trial may have
    stands_in_for: Series | None = None  # the series of real copies with the same setting

    @property
    def label(self) -> str:
        return series_label(self.series)

    @property
    def stacked_label(self) -> str:
        return "\n".join(label_parts(self.series.method, self.series.formulation, self.series.terms))

    @property
    def family(self) -> Hashable:
        """The formulations of one setting share it."""
        series = self.stands_in_for or self.series
        return series.method, series.formulation, series.terms


@dataclass
class Chart:
    title: str
    axis: str
    quantity: str
    y_label: str
    curves: list[Curve]
    x_label: str = ""  # if the axis alone does not say it

    @property
    def x(self) -> list[float]:
        return sorted({x for curve in self.curves for x in curve.x or ()})

    @property
    def logarithmic(self) -> bool:
        return is_logarithmic(self.axis, self.x)


def _real_twin(series: Series, facet: Facet) -> Series | None:
    real = [each for each in facet.series if each.formulation == "augmented" and each.method == series.method]
    twins = [each for each in real if set(series.terms) <= set(each.terms)]
    return twins[0] if len(twins) == 1 else None


def simplified(curve: Curve) -> Curve:
    """The limit alone, if the prediction at the finite size hardly differs from it."""
    if (limit := curve.limit) and np.allclose(curve.predicted, limit.predicted, rtol=SAME, atol=1e-4, equal_nan=True):
        return replace(curve, predicted=limit.predicted, smooth=limit.smooth, limit=None)
    return curve


def result_charts(facets: list[Facet], rows: list[Row], quantities: Sequence[str]) -> list[Chart]:
    return [replace(each, curves=list(map(simplified, each.curves))) for each in full_charts(facets, rows, quantities)]


def full_charts(facets: list[Facet], rows: list[Row], quantities: Sequence[str]) -> list[Chart]:
    """Each curve has its limit."""
    predictions = required("predictions", rows[0].run.predictions)
    fine = {(curve.axis, *curve.points): curve for curve in predictions.curves}

    def curve(facet: Facet, series: Series, quantity: str) -> Curve:
        measured = [rows[index].measured(quantity) for index in series.points]
        stored, own = fine.get((facet.axis, *series.points)), [rows[index] for index in series.points]

        def predicted(values: list[float], smooth: dict[str, list[float]]) -> Curve:
            line = (stored.x, smooth[quantity]) if stored and quantity in smooth else None
            return Curve(series, series.x, measured, values, line, stands_in_for=_real_twin(series, facet))

        limit = predicted([row.limit(quantity) for row in own], stored.scores if stored else {})
        finite = predicted([row.predicted(quantity) for row in own], stored.finite if stored else {})
        return replace(finite, limit=limit)

    def chart(facet: Facet, quantity: str) -> Chart:
        points = [rows[series.points[0]].point for series in facet.series]
        curves = [curve(facet, series, quantity) for series in facet.series]
        x_label = level_label(points) if facet.axis == "level" else ""
        return Chart(
            facet_title(facet), facet.axis, quantity, quantity_label(rows[0].run, quantity, points), curves, x_label
        )

    return [chart(facet, quantity) for facet in facets for quantity in quantities]


class _Traced(NamedTuple):
    facet: Facet
    series: Series
    position: int
    row: Row

    def curve(self, name: str) -> Curve:
        """A trace, averaged over the trials. An SGD run that stopped earlier than others keeps its last value."""
        traces = [each.traces[name] for each in self.row.trials.values() if name in each.traces]
        x = max((trace.x for trace in traces), key=len)

        def table(part: str) -> Array:
            return np.array([np.pad(getattr(each, part), (0, len(x) - len(each.x)), "edge") for each in traces])

        levels = [trace.closed_form for trace in traces if trace.closed_form is not None]
        measured = [self.row.averaged(column) for column in table("measured").T]
        closed_form = estimate(levels).mean if levels else None
        predicted, tails = table("predicted").mean(0).tolist(), float(np.mean([each.tails or 0 for each in traces]))
        return Curve(self.series, x, measured, predicted, closed_form=closed_form, tails=tails, trials=len(traces))


def _traced(facets: list[Facet], rows: list[Row], name: str) -> list[_Traced]:
    return [
        _Traced(facet, series, index, rows[index])
        for facet in facets
        for series in facet.series
        for index in series.points
        if any(name in each.traces for each in rows[index].trials.values())
    ]


def sgd_charts(facets: list[Facet], rows: list[Row]) -> list[Chart]:
    def title(each: _Traced) -> str:
        return joined([facet_title(each.facet), place(each.facet, each.series, each.row.point)], ", ")

    charts = []
    for name, group in group_by(_traced(facets, rows, f"sgd_{PREDICTED[0]}"), title).items():
        for quantity in PREDICTED:
            y_label = quantity_label(rows[0].run, quantity, [each.row.point for each in group])
            charts.append(Chart(name, "step", quantity, y_label, [each.curve(f"sgd_{quantity}") for each in group]))
    return charts


def density_charts(facets: list[Facet], rows: list[Row], sampling_distance: float) -> list[Chart]:
    charts = []
    for each in _traced(facets, rows, "density"):
        curve = each.curve("density")
        curve.remark = f"distance {each.row.distance:.3f} (sampling alone: up to {sampling_distance:.3f})"
        name = point_name(each.facet, each.series, each.row.point)
        charts.append(Chart(name, "nu", "density", "probability density", [curve]))
    return charts


def learning_charts(facets: list[Facet], rows: list[Row]) -> list[Chart]:
    """Of each method's last point. A run that has grown also has the curves of points that were last before."""
    charts, conditions = [], dict.fromkeys(row.point.condition for row in rows)
    for condition, axis, quantity in itertools.product(
        conditions, ("samples", "copies"), (TEST_ERROR, "squared_error")
    ):
        name = f"{axis}_{quantity}" if quantity == TEST_ERROR else axis
        traced = [each for each in _traced(facets, rows, name) if each.row.point.condition == condition]
        methods = group_by(traced, lambda each: each.series.method)
        if curves := [max(group, key=lambda each: each.position).curve(name) for group in methods.values()]:
            y_label = quantity_label(rows[0].run, TEST_ERROR)
            if quantity != TEST_ERROR and rows[0].run.data.task == "classification":
                y_label = "test error\n(mean squared, on targets of ±1)"
            title = condition_label(condition) if len(conditions) > 1 else ""
            charts.append(Chart(title, axis, quantity, y_label, curves))
    return charts


def csv_records(charts: list[Chart]) -> list[dict[str, Any]]:
    return [
        {
            "chart": chart.title,
            "curve": curve.label,
            "quantity": chart.quantity,
            "axis": chart.axis,
            "x": x,
            "measured": rounded(measured.mean),
            "measured_se": rounded(measured.se),
            "predicted": rounded(predicted),
            "closed_form": rounded(math.nan if curve.closed_form is None else curve.closed_form),
        }
        for chart in charts
        for curve in chart.curves
        for x, measured, predicted in zip(curve.x or (), curve.measured, curve.predicted, strict=True)
    ]
