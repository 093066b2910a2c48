"""The printed tables of a run's scores."""

from torch_noiseinj.analysis.findings import Findings
from torch_noiseinj.analysis.rows import Row, placed_rows
from torch_noiseinj.config.quantities import without_repeats
from torch_noiseinj.report.labels import joined, point_name, series_label, title_of
from torch_noiseinj.report.text.formatting import (
    MOST_LINES,
    aligned_table,
    evenly_spread,
    more_lines_note,
    number,
    with_se,
)

_MOST_POINTS = 2 * MOST_LINES  # in all tables together


def _score_cells(row: Row) -> list[str]:
    """Return a row's measured and predicted score, and then its measured and predicted difference from the baseline."""
    quantity = row.run.metric.quantity
    return [
        with_se(row.measured(quantity)),
        number(row.predicted(quantity)),
        with_se(row.measured_difference(quantity), "+", row.score),
        number(row.predicted_difference(quantity), "+", row.score),
    ]


def score_tables(findings: Findings) -> str:
    """Return a table of scores for each facet. Of a long series, it shows only some evenly spread points."""
    per_series = max(2, MOST_LINES // sum(len(facet.series) for facet in findings.facets))
    tables, shown = [], 0
    for facet in findings.facets:
        lines, baseline_methods = [], set()
        for series in facet.series:
            for index in evenly_spread(len(series.points), per_series)[: _MOST_POINTS - shown]:
                row = findings.rows[series.points[index]]
                if row.baseline is not None:
                    baseline_methods.add(row.baseline.point.method)
                label = series_label(series) if index == 0 else ""
                x = "" if series.x is None else f"{series.x[index]:.4g}"
                lines.append([label, x, *_score_cells(row)])
                shown += 1
        if lines:
            paired = f"paired, minus {'/'.join(sorted(baseline_methods))}"
            header = [title_of(facet.terms) or "method", facet.axis, "measured", "predicted", paired, "predicted gap"]
            tables.append(aligned_table(header, lines))
    text, hidden = "\n\n".join(tables), len(findings.rows) - shown
    return f"{text}\n({hidden} more points are in results.csv)" if hidden else text


def scores_without_repeats(findings: Findings) -> str:
    """Return each point's score with and without the test rows that repeat training samples; empty if none does."""
    data, metric = findings.run.data, findings.run.metric
    if not data.repeated_test_rows:
        return ""
    heading = (
        f"Of the {data.test_rows:,} test rows, {data.repeated_test_rows:,} repeat a training sample or are in the same "
        "group as one, so the scores on all test rows are too good for new samples."
    )
    quantities = metric.quantity, without_repeats(metric.quantity)
    lines = [
        [point_name(placed), *(with_se(placed.row.measured(quantity)) for quantity in quantities)]
        for placed in placed_rows(findings.facets, findings.rows)
    ]
    if not any(line[-1] for line in lines):
        return f"{heading} The other rows are too few to give a test {metric.label} without them."
    table = aligned_table([f"test {metric.label}", "on all test rows", "without those rows"], lines[:MOST_LINES])
    return joined([heading, table, more_lines_note(len(lines), "results.csv")], "\n")
