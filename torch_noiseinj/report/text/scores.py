"""The printed tables of a run's scores, and what each method does to the bias and the variance."""

import math

from torch_noiseinj._util.checks import required
from torch_noiseinj.analysis.contrasts import baseline_contrasts
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, Row, best_setting, by_facet, by_series, in_chart_order
from torch_noiseinj.config.quantities import BIAS, VARIANCE, without_repeats
from torch_noiseinj.report.labels import joined, method_label, plain_name, point_name, series_label, title_of
from torch_noiseinj.report.text.formatting import (
    MOST_LINES,
    MOST_NAMED,
    aligned_table,
    evenly_spread,
    first_few,
    number,
    short_table,
    with_se,
)

_MOST_PLACES = 3  # on an axis of the data or the size. Of a longer curve, only the two ends are reported


def _score_cells(row: Row) -> list[str]:
    """Return a row's measured and predicted score, and then its measured and predicted gain over its baseline row."""
    quantity, cost = row.metric.quantity, row.metric.cost
    difference = row.measured_difference(quantity)
    return [
        with_se(row.measured(quantity)),
        number(row.predicted(quantity)),
        with_se(difference._replace(mean=0.0 - cost(difference.mean)), "+", row.score),
        number(0.0 - cost(row.predicted_difference(quantity)), "+", row.score),
    ]


def _score_table(rows: list[Row]) -> str:
    """Return the table of some rows of one facet. Only the first row of a series has its label."""
    lines = []
    for series in by_series(rows):
        for row in series:
            label = series_label(row.series) if row is series[0] else ""
            x = "" if row.place is None else f"{getattr(row.point, row.facet.axis):.4g}"
            lines.append([label, x, *_score_cells(row)])
    facet, baselines = rows[0].facet, {rival.point.method for _, rival in baseline_contrasts(rows)}
    paired = f"gain over {'/'.join(sorted(baselines))}"
    header = [title_of(facet.terms) or "method", facet.axis, "measured", "predicted", paired, "predicted gain"]
    return aligned_table(header, lines)


def score_tables(rows: list[Row], lines: int = MOST_LINES) -> str:
    """Return a table of scores for each facet. They aim at so many ``lines`` together, and have at most twice as many.

    Of a long series, only some evenly spread points are shown.
    """
    all_series = by_series(rows)
    per_series = max(2, lines // len(all_series))
    shown = [series[index] for series in all_series for index in evenly_spread(len(series), per_series)][: 2 * lines]
    text, hidden = "\n\n".join(map(_score_table, by_facet(shown))), len(rows) - len(shown)
    return f"{text}\n({hidden} more points are in results.csv)" if hidden else text


def scores_without_repeats(rows: list[Row]) -> str:
    """Return each point's score with and without the test rows that repeat training samples; empty if none does."""
    data, metric = rows[0].run.data, rows[0].metric
    if not data.repeated_test_rows:
        return ""
    heading = (
        f"Of the {data.test_rows:,} test rows, {data.repeated_test_rows:,} repeat a training sample or are in the same "
        "group as one, so the scores on all test rows are too good for new samples."
    )
    quantities = metric.quantity, without_repeats(metric.quantity)
    lines = [[point_name(row), *(with_se(row.measured(name)) for name in quantities)] for row in in_chart_order(rows)]
    if not any(line[-1] for line in lines):
        return f"{heading} The other rows are too few to give a test {metric.label} without them."
    header = [f"test {metric.label}", "on all test rows", "without those rows"]
    return f"{heading}\n{short_table(header, lines, 'results.csv')}"


def _has_change(row: Row) -> bool:
    """Return whether the row's variance can be compared with that of its baseline row, measured or predicted."""
    return not (math.isnan(row.measured_difference(VARIANCE).mean) and math.isnan(row.predicted_difference(VARIANCE)))


def _change_text(row: Row, quantity: str) -> str:
    """Say how a quantity changes from the row's baseline row to the row, as in ``bias 0.10 → 0.12 (+0.02 ± 0.01)``."""
    baseline = required("baseline", row.baseline)
    before, after = baseline.measured(quantity).mean, row.measured(quantity).mean
    if math.isnan(after):
        return f"{quantity} {number(baseline.predicted(quantity))} → {number(row.predicted(quantity))} (predicted)"
    predicted = number(row.predicted_difference(quantity), "+", before)
    measured = with_se(row.measured_difference(quantity), "+", before)
    change = joined([measured, f"predicted {predicted}" if predicted else ""], ", ")
    return f"{quantity} {number(before)} → {number(after)} ({change})"


def _method_line(row: Row) -> str:
    """Say what one point does to the variance and to the bias."""
    if row.is_plain:
        return f"{point_name(row)}: no change, since strength 0 is {plain_name(row.point)}"
    return f"{point_name(row)}: {_change_text(row, VARIANCE)}; {_change_text(row, BIAS)}"


def _reported_places(curve: list[Row], has_room: bool) -> tuple[list[Row], str]:
    """Choose the points of a curve that the text reports. Return them with a phrase for the choice, if some are left.

    A curve along a way to regularise, such as the strength, is reported at its best point. Along a key of the data or
    the size, the points are different problems and none is best, so a long curve is reported at its two ends.
    """
    if len(curve) > 1 and curve[0].facet.axis not in PROBLEM_FIELDS:
        return [best_setting(curve)], "at each curve's best point"
    if len(curve) <= (_MOST_PLACES if has_room else 2):
        return curve, ""
    return [curve[0], curve[-1]], "at the two ends of each curve"


def bias_variance_text(rows: list[Row]) -> str:
    """Say how each method changes the bias and the variance of its baseline row; empty unless the run asked for it."""
    curves = by_series(filter(_has_change, rows)) if rows[0].run.config.diagnostics.bias_variance else []
    if not curves:
        return ""
    has_room = sum(map(len, curves)) <= MOST_NAMED
    choices = [_reported_places(curve, has_room) for curve in curves]  # the points to report, and a phrase for them
    shown = [row for places, _ in choices for row in places]
    baselines = dict.fromkeys(method_label(rival.point.method) for _, rival in baseline_contrasts(shown))
    where = joined(dict.fromkeys(words for _, words in choices), " or ")
    against = joined([" or ".join(baselines), where], ", ")
    heading = f"What each method changes in the squared test error, against {against}:"
    return "\n  ".join([heading, *first_few(list(map(_method_line, shown)), "in results.csv")])
