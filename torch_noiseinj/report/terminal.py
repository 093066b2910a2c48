"""The closing text of a run: a short table, and how well theory and measurement agree."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.analysis.gains import Gain
from torch_noiseinj.analysis.layout import Facet
from torch_noiseinj.analysis.rows import AGREEMENT_RULE, Estimate, Row, agrees
from torch_noiseinj.config.quantities import PREDICTED, TEST_ERROR, without_repeats
from torch_noiseinj.report.charts import Chart, Curve
from torch_noiseinj.report.labels import facet_title, joined, point_name, series_label

MOST_LINES = 24
MOST_NAMED = 10
HEAVY_TAILS = 0.08  # of the variance, at 1% of the samples; Gaussian features have about 0.02
LARGE_GAP = 0.2


def number(value: float, sign: str = "", beside: float = 0.0) -> str:
    """An error in any unit. A difference or a standard error gets the decimals of the error it stands ``beside``."""
    if math.isnan(value):
        return ""
    size = max(abs(value), abs(beside)) or 1.0
    if not 1e-4 <= size < 1e7:
        return f"{value:{sign}.4e}"
    decimals = 4 if 0.01 <= size < 10 else max(0, 4 - math.floor(math.log10(size)))
    return f"{value:{sign}.3g}" if 0 < abs(value) < 10**-decimals else f"{value:{sign}.{decimals}f}"


def with_se(value: Estimate, sign: str = "", beside: float = 0.0) -> str:
    return " ± ".join(filter(None, [number(value.mean, sign, beside), number(value.se, "", beside or value.mean)]))


def gain_text(gain: Gain, row: Row) -> str:
    mean, low, high = (number(value, beside=row.score) for value in gain)
    return f"{mean} (95% interval {low} to {high})" if low else mean


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Aligned columns, without those that are empty."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    padded = [[(str.rjust if i else str.ljust)(cell, max(map(len, c))) for cell in c] for i, c in enumerate(columns)]
    return "\n".join("   ".join(line).rstrip() for line in zip(*padded, strict=True))


def _cells(row: Row) -> list[str]:
    quantity = row.run.metric.quantity
    return [
        with_se(row.measured(quantity)),
        number(row.predicted(quantity)),
        with_se(row.measured_difference(quantity), "+", row.score),
        number(row.predicted_difference(quantity), "+", row.score),
    ]


def closing_table(facets: list[Facet], rows: list[Row]) -> str:
    shown = max(2, MOST_LINES // sum(len(facet.series) for facet in facets))
    blocks, budget = [], 2 * MOST_LINES
    for facet in facets:
        lines, baselines = [], set()
        for series in facet.series:
            picks = np.unique(np.linspace(0, len(series.points) - 1, shown).round().astype(int))[:budget]
            budget -= len(picks)
            for pick in picks:
                row = rows[series.points[pick]]
                if row.baseline is not None:
                    baselines.add(row.baseline.point.method)
                label = series_label(series) if pick == 0 else ""
                lines.append([label, "" if series.x is None else f"{series.x[pick]:.4g}", *_cells(row)])
        paired = f"paired, minus {'/'.join(sorted(baselines))}"
        if lines:
            header = [facet_title(facet) or "method", facet.axis, "measured", "predicted", paired, "predicted gap"]
            blocks.append(table(header, lines))
    text, hidden = "\n\n".join(blocks), len(rows) - (2 * MOST_LINES - budget)
    return f"{text}\n({hidden} more points are in results.csv)" if hidden else text


def _tally(what: str, checks: list[tuple[bool | None, str]]) -> str:
    judged = [(good, text) for good, text in checks if good is not None]
    if not judged:
        return ""
    misses = [text for good, text in judged if not good]
    share = f"{len(judged) - len(misses)} of {len(judged)} {what} ({1 - len(misses) / len(judged):.1%})"
    lines = [f"Agreement: {share} lie within {AGREEMENT_RULE} of the prediction."]
    lines += [f"  outside: {text}" for text in misses[:MOST_NAMED]]
    if len(misses) > MOST_NAMED:
        lines.append(f"  and {len(misses) - MOST_NAMED} more")
    return "\n".join(lines)


def _named(facets: list[Facet], rows: list[Row]) -> Iterator[tuple[str, Row]]:
    for facet in facets:
        for series in facet.series:
            for index in series.points:
                yield point_name(facet, series, rows[index].point), rows[index]


def agreement(facets: list[Facet], rows: list[Row]) -> str:
    checks = []
    for name, row in _named(facets, rows):
        misses = [
            f"{quantity} {with_se(row.measured(quantity))}, predicted {number(row.predicted(quantity))}"
            for quantity in PREDICTED
            if not row.agrees(quantity)
        ]
        checks.append((row.agrees_throughout, f"{name}: {'; '.join(misses)}"))
    return _tally("points", checks)


def paired_agreement(facets: list[Facet], rows: list[Row]) -> str:
    checks = []
    for name, row in _named(facets, rows):
        if row.baseline is not None:
            measured = with_se(row.measured_difference(TEST_ERROR), "+")
            predicted = number(row.predicted_difference(TEST_ERROR), "+")
            text = f"{name}, minus {row.baseline.point.method}: {measured}, predicted {predicted}"
            checks.append((row.difference_agrees, text))
    return _tally("paired differences", checks)


def doubts(facets: list[Facet], rows: list[Row]) -> str:
    names = [name for name, row in _named(facets, rows) if row.prediction.doubtful]
    if not names:
        return ""
    heading = (
        f"Warning: at {len(names)} of the {len(rows)} points the prediction is doubtful, because the regularisation is "
        "so heavy that the error hangs on the size itself. Trust the measurement, or raise input_dim."
    )
    return "\n  doubtful: ".join([heading, *names[:MOST_NAMED]])


def scores_without_repeats(facets: list[Facet], rows: list[Row]) -> str:
    """If the user's own test part repeats training samples: each point's score with those rows, and without them."""
    data, metric = rows[0].run.data, rows[0].run.metric
    if not data.repeated_test_rows:
        return ""
    heading = (
        f"Of the {data.test_rows:,} test rows, {data.repeated_test_rows:,} repeat a training sample or are in the same "
        "group as one, so the scores above are too good for new samples."
    )
    lines = [
        [name, with_se(row.measured(metric.quantity)), with_se(row.measured(without_repeats(metric.quantity)))]
        for name, row in _named(facets, rows)
    ]
    if not any(line[-1] for line in lines):
        return f"{heading} The other rows are too few to give a test {metric.label} without them."
    header = [f"test {metric.label}", "on all test rows", "without those rows"]
    more = f"({len(lines) - MOST_LINES} more are in results.csv)" if len(lines) > MOST_LINES else ""
    return joined([heading, table(header, lines[:MOST_LINES]), more], "\n")


def unpredicted(rows: list[Row]) -> str:
    groups = group_by(rows, lambda row: row.prediction.note)
    return "\n".join(
        f"For {len(group)} of the {len(rows)} points there is {note}." for note, group in groups.items() if note
    )


def approximations(rows: list[Row]) -> str:
    return " ".join(dict.fromkeys(row.approximation for row in rows if row.approximation))


def density_agreement(charts: list[Chart]) -> str:
    checks = [
        (agrees(measured, predicted), f"{chart.title} at ν={x:g}: {with_se(measured)}, predicted {number(predicted)}")
        for chart in charts
        for curve in chart.curves
        for x, measured, predicted in zip(chart.x, curve.measured, curve.predicted, strict=True)
    ]
    distances = [f"  {chart.title}: {chart.curves[0].remark}" for chart in charts[:MOST_NAMED]]
    return "\n".join(["Gaussian equivalence, by the Kolmogorov distance:", *distances, _tally("density bins", checks)])


def _gaps(charts: list[Chart], axis: str, start: int) -> list[tuple[float, Chart, Curve, float]]:
    return [
        (abs(predicted / measured.mean - 1), chart, curve, x)
        for chart in charts
        for curve in chart.curves
        for x, measured, predicted in zip(curve.x or (), curve.measured, curve.predicted, strict=True)
        if chart.axis == axis and x >= start and measured.mean > 0
    ]


def largest_gap(charts: list[Chart], what: str, axis: str, start: int) -> str:
    if not (gaps := _gaps(charts, axis, start)):
        return ""
    gap, chart, curve, x = max(gaps, key=lambda each: each[0])
    where = joined([chart.title, curve.label, f"{chart.quantity} at {axis} {x:g}"], ", ")
    return f"The predicted {what} are within {gap:.1%} of the measured ones from {axis} {start} on (most at {where})."


def learning_agreement(charts: list[Chart]) -> str:
    squared = [chart for chart in charts if chart.quantity != TEST_ERROR]
    classes = [chart for chart in charts if chart.quantity == TEST_ERROR]
    lines = [largest_gap(squared, "learning curves against the samples", "samples", 100)]
    lines.append(largest_gap(classes, "shares of wrong classes against the samples", "samples", 200))
    tails = max((curve.tails for gap, _, curve, _ in _gaps(squared, "samples", 100) if gap > LARGE_GAP), default=0.0)
    if tails > HEAVY_TAILS:
        lines.append(
            f"Warning: heavy tails make these predictions unreliable: 1% of the samples carry {tails:.0%} of the "
            "outputs' variance. Rare large inputs can cause this; try data.scaling=shared, or logarithms."
        )
    return joined(lines, "\n")
