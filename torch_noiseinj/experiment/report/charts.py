"""Curves of measurement beside prediction. The plots, the events and the CSV files all draw on these."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_noiseinj.checks import Array
from torch_noiseinj.equivalence import sampling_distance
from torch_noiseinj.experiment.plan import group_by
from torch_noiseinj.experiment.predictions import predicted_at, tuned_at
from torch_noiseinj.experiment.records import RunRecord
from torch_noiseinj.experiment.report.layout import Facet, Series, row_name, term
from torch_noiseinj.experiment.report.rows import QUANTITIES, Estimate, Row, estimate, rounded
from torch_noiseinj.experiment.trial import EQUIVALENCE_SAMPLES


@dataclass
class Curve:
    """``x`` is ``None`` for a single value that holds along the whole axis."""

    label: str
    method: str
    x: list[float] | None
    measured: list[Estimate]
    predicted: list[float]
    smooth: tuple[Array, Array] | None = None  # the prediction on a finer grid
    closed_form: float | None = None
    remark: str = ""
    formulation: str = "augmented"
    family: str = ""  # shared by the formulations of one setting; by default the label

    def __post_init__(self) -> None:
        self.family = self.family or self.label


@dataclass
class Chart:
    title: str
    axis: str
    quantity: str
    curves: list[Curve] = field(default_factory=list)

    @property
    def x(self) -> list[float]:
        return sorted({x for curve in self.curves for x in curve.x or ()})

    @property
    def logarithmic(self) -> bool:
        positive = [x for x in self.x if x > 0]
        if self.axis == "nu" or len(positive) < 3:
            return self.axis == "ridge" and len(positive) == 2
        middle = positive[len(positive) // 2]
        return positive[-1] > 10 * positive[0] and middle < 0.35 * positive[-1]


def _smooth(run: RunRecord, chart: Chart, series: Series) -> tuple[Array, Any]:
    point, x, axis = series.rows[0].point, np.array(series.x), chart.axis
    tuned = point.level_tuned or point.ridge_tuned
    count = 30 if tuned or axis == "level" else 300
    grid = np.linspace(x[0], x[-1], count)
    if chart.logarithmic and x[-1] > 0:
        grid = np.geomspace(x[x > 0][0], x[-1], count)
    peaks = [peak for peak in (1, point.copies) if axis == "features_per_sample" and x[0] < peak < x[-1]]
    grid = np.unique(np.concatenate([grid.round() if axis == "copies" else grid, x, peaks]))
    changes = {axis: grid}
    if axis == "samples_per_dim" and point.fixed_width:
        changes["features_per_sample"] = point.num_features / (grid * point.input_dim)
    return grid, (tuned_at if tuned else predicted_at)(point, run.config.teacher.build(), changes)


def _families(facet: Facet) -> list[str]:
    """The label of the one augmented series that each series stands in for, or else its own."""
    real = [series.label for series in facet.series if series.rows[0].point.formulation == "augmented"]
    families = []
    for series in facet.series:
        words = set(series.label.split()) - {series.rows[0].point.formulation}
        twins = [label for label in real if words <= set(label.split())]
        families.append(twins[0] if len(twins) == 1 else series.label)
    return families


def result_charts(run: RunRecord, facets: list[Facet]) -> list[Chart]:
    charts = []
    for facet in facets:
        pair = [Chart(facet.title, facet.axis, quantity) for quantity in QUANTITIES]
        for chart in pair:
            for (label, rows, x), family in zip(facet.series, _families(facet), strict=True):
                measured = [row.measured(chart.quantity) for row in rows]
                predicted = [row.predicted[chart.quantity] for row in rows]
                method, formulation = rows[0].point.method, rows[0].point.formulation
                chart.curves.append(
                    Curve(label, method, x, measured, predicted, formulation=formulation, family=family)
                )
        for index, series in enumerate(facet.series):
            if run.table is None and series.x is not None and 1 < len(series.x) < 300:
                grid, prediction = _smooth(run, pair[0], series)
                for chart in pair:
                    chart.curves[index].smooth = grid, getattr(prediction, chart.quantity)
        charts += pair
    return charts


def _trace_curve(label: str, row: Row, name: str) -> Curve:
    """Average a trace over the trials. An SGD run that stopped earlier than others keeps its last value."""
    traces = [each.traces[name] for each in row.measurements]
    x = max((trace.x for trace in traces), key=len)

    def table(part: str) -> Array:
        return np.array([np.pad(getattr(each, part), (0, len(x) - len(each.x)), "edge") for each in traces])

    levels = [trace.closed_form for trace in traces if trace.closed_form is not None]
    measured = [estimate(column, row.overlap) for column in table("measured").T]
    curve = Curve(label, row.point.method, x, measured, table("predicted").mean(0).tolist())
    curve.closed_form = estimate(levels).mean if levels else None
    return curve


def _traced(facets: list[Facet], name: str) -> list[tuple[Facet, Series, Row]]:
    return [
        (facet, series, row)
        for facet in facets
        for series in facet.series
        for row in series.rows
        if row.measurements and name in row.measurements[0].traces
    ]


def sgd_charts(facets: list[Facet]) -> list[Chart]:
    def title(item: tuple[Facet, Series, Row]) -> str:
        facet, series, row = item
        return ", ".join(filter(None, [facet.title, series.x is not None and term(row.point, facet.axis)]))  # type: ignore[list-item]

    return [
        Chart(name, "step", quantity, [_trace_curve(series.label, row, f"sgd_{quantity}") for _, series, row in group])
        for name, group in group_by(_traced(facets, "sgd_test_error"), title).items()
        for quantity in QUANTITIES
    ]


def density_charts(facets: list[Facet]) -> list[Chart]:
    charts = []
    for facet, series, row in _traced(facets, "density"):
        curve = _trace_curve(series.label, row, "density")
        floor = sampling_distance(EQUIVALENCE_SAMPLES)
        curve.remark = f"distance {row.measured('distance').mean:.3f} (sampling alone: up to {floor:.3f})"
        charts.append(Chart(row_name(facet, series, row), "nu", "density", [curve]))
    return charts


def learning_charts(facets: list[Facet]) -> list[Chart]:
    charts = []
    for axis in ("samples", "copies"):
        curves = [_trace_curve(series.label, row, axis) for _, series, row in _traced(facets, axis)]
        charts += [Chart("", axis, "squared_error", curves)] if curves else []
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
