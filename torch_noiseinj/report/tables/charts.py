"""The numbers of charts and maps, as the lines of the CSV files beside their figures."""

import math
from typing import Any

import numpy as np

from torch_noiseinj.analysis.agreement import curve_values
from torch_noiseinj.analysis.curves import GAIN, Chart, Curve
from torch_noiseinj.analysis.estimates import rounded
from torch_noiseinj.analysis.winners import NO_WINNER, find_winners, predicted_errors
from torch_noiseinj.config.quantities import TEST_ERROR
from torch_noiseinj.report.labels import chart_title, series_label
from torch_noiseinj.report.tables.frames import CsvLine
from torch_noiseinj.store.records import Predictions, StrengthMap, WinnerMap


def _name_columns(chart: Chart, curve: Curve) -> CsvLine:
    """Return the columns that say of which chart and which curve a line is."""
    return {"chart": chart_title(chart), "curve": series_label(curve.series)}


def curve_lines(charts: list[Chart]) -> list[CsvLine]:
    """Return a line for each place on each curve, with the measurement and the prediction there."""
    return [
        {
            **_name_columns(chart, curve),
            "quantity": chart.quantity,
            "axis": chart.axis,
            "x": x,
            "measured": rounded(measured.mean),
            "measured_se": rounded(measured.se),
            "predicted": rounded(predicted),
            "closed_form": math.nan if curve.closed_form is None else rounded(curve.closed_form),
        }
        for chart, curve, x, measured, predicted in curve_values(charts)
    ]


def _gain_line(chart: Chart, curve: Curve, scored_on: str, index: int) -> CsvLine:
    """Return one place on a curve of gains, with the gain there, the ends of its interval, and the prediction."""
    gain, half_width = curve.measured[index]
    return {
        **_name_columns(chart, curve),
        "scored_on": scored_on,
        "axis": chart.axis,
        "x": math.nan if curve.x is None else curve.x[index],
        "gain": rounded(gain),
        "gain_low": rounded(gain - half_width),
        "gain_high": rounded(gain + half_width),
        "predicted": rounded(curve.predicted[index]),
    } | ({"layer": curve.x and chart.names_on_axis[int(curve.x[index])]} if chart.names_on_axis else {})


def gain_lines(charts: list[Chart]) -> list[CsvLine]:
    """Return the lines of gains.csv: each curve's gains on the test part, then those by cross-validation.

    The gains of noise over dropout are left out, since pairs.csv has them.
    """
    lines = []
    for chart in (chart for chart in charts if chart.quantity == GAIN):
        for curve in chart.curves:
            for scored_on, gains in (("test", curve), ("cross-validation", curve.validated)):
                if gains is not None:
                    lines += [_gain_line(chart, gains, scored_on, index) for index in range(len(gains.measured))]
    return lines


def _curve_columns(name: str, curve: Curve, index: int) -> CsvLine:
    """Return the mean, the standard error and the prediction for an infinite size at one place on a curve."""
    mean, se = curve.measured[index]
    limit = (curve.limit or curve).predicted[index]
    return {name: rounded(mean), f"{name}_se": rounded(se), f"{name}_theory": rounded(limit)}


def robustness_lines(clean_charts: list[Chart], corrupted_charts: list[Chart]) -> list[CsvLine]:
    """Return the lines of robustness.csv: each model's score on clean test inputs and on corrupted ones."""
    return [
        {
            **_name_columns(corrupted_chart, corrupted),
            "axis": corrupted_chart.axis,
            "x": None if corrupted.x is None else corrupted.x[index],
            **_curve_columns("clean", clean, index),
            **_curve_columns("corrupted", corrupted, index),
        }
        for clean_chart, corrupted_chart in zip(clean_charts, corrupted_charts, strict=True)
        for clean, corrupted in zip(clean_chart.curves, corrupted_chart.curves, strict=True)
        for index in range(len(corrupted.measured))
    ]


def _cell_lines(columns: dict[str, Any]) -> list[CsvLine]:
    """Return one CSV line for each cell of a heat map, from named arrays that broadcast to its shape."""
    flat_columns = [column.ravel().tolist() for column in np.broadcast_arrays(*columns.values())]
    return [dict(zip(columns, cell, strict=True)) for cell in zip(*flat_columns, strict=True)]


def _strength_map_lines(maps: list[StrengthMap]) -> list[CsvLine]:
    """Return the lines of strength_map.csv: each method's predicted test error at each strength and ridge."""
    lines = []
    for stored in maps:
        places = {"method": stored.point.method, "level": stored.levels, "ridge": np.array(stored.ridges)[:, None]}
        lines += _cell_lines(places | {f"{TEST_ERROR}_theory": stored.errors})
    return lines


def winner_map_lines(stored: WinnerMap) -> list[CsvLine]:
    """Return the lines of winner_map.csv: in each cell, the best method, its margin, and every method's error."""
    errors = predicted_errors(stored)
    winners = find_winners(list(stored.errors), errors)
    columns = {
        stored.y_axis: np.array(stored.y)[:, None],
        stored.x_axis: stored.x,
        "winner": np.where(winners.winner == NO_WINNER, "", np.array(winners.methods)[winners.winner]),
        "margin": winners.margin,
    }
    return _cell_lines(columns | dict(zip(winners.methods, errors, strict=True)))


def map_tables(predictions: Predictions) -> dict[str, list[CsvLine]]:
    """Return the lines of the maps' CSV files by their names. A map that was not predicted has none."""
    winners = winner_map_lines(predictions.winner_map) if predictions.winner_map else []
    return {"strength_map": _strength_map_lines(predictions.strength_maps), "winner_map": winners}
