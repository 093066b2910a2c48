"""What each method does to the bias and the variance, in words."""

import math

from torch_noiseinj._util.checks import required
from torch_noiseinj.analysis.findings import Findings
from torch_noiseinj.analysis.pairs import best_setting
from torch_noiseinj.analysis.rows import PROBLEM_FIELDS, PlacedRow, Row
from torch_noiseinj.config.quantities import BIAS, VARIANCE
from torch_noiseinj.report.labels import joined, method_label, plain_name, point_name
from torch_noiseinj.report.text.formatting import MOST_NAMED, number, with_se

_MOST_PLACES = 3  # on an axis of the data or the size. Of a longer curve, only the two ends are reported


def _has_change(row: Row) -> bool:
    """Return whether the row's variance can be compared with that of its baseline row, measured or predicted."""
    return not (math.isnan(row.measured_difference(VARIANCE).mean) and math.isnan(row.predicted_difference(VARIANCE)))


def _change_text(row: Row, quantity: str) -> str:
    """Say from which value of its baseline row to which value the row takes a quantity, and by how much."""
    baseline = required("baseline", row.baseline)
    before, after = baseline.measured(quantity).mean, row.measured(quantity).mean
    if math.isnan(after):
        return f"{quantity} {number(baseline.predicted(quantity))} → {number(row.predicted(quantity))} (predicted)"
    predicted = number(row.predicted_difference(quantity), "+", before)
    change = joined(
        [with_se(row.measured_difference(quantity), "+", before), predicted and f"predicted {predicted}"], ", "
    )
    return f"{quantity} {number(before)} → {number(after)} ({change})"


def _method_line(placed: PlacedRow) -> str:
    """Say what one point does to the variance and to the bias."""
    if placed.row.is_plain:
        return f"{point_name(placed)}: no change, since strength 0 is {plain_name(placed.row.point)}"
    return f"{point_name(placed)}: {_change_text(placed.row, VARIANCE)}; {_change_text(placed.row, BIAS)}"


def _reported_places(curve: list[PlacedRow], has_room: bool) -> tuple[list[PlacedRow], str]:
    """Choose the points of a curve that the text reports, and say in words which they are, unless they are all.

    Only a way to regularise has a best value. Along a key of the data or the size, each place is another problem.
    """
    if len(curve) > 1 and curve[0].facet.axis not in PROBLEM_FIELDS:
        best = best_setting([placed.row for placed in curve])
        return [curve[0]._replace(row=best)], "at each curve's best point"
    if len(curve) <= (_MOST_PLACES if has_room else 2):
        return curve, ""
    return [curve[0], curve[-1]], "at the two ends of each curve"


def bias_variance_text(findings: Findings) -> str:
    """Say what each method buys against its baseline row. The text is empty without ``bias_variance``."""
    if not findings.run.config.diagnostics.bias_variance:
        return ""
    curves = []
    for facet in findings.facets:
        for series in facet.series:
            if rows := [row for position in series.points if _has_change(row := findings.rows[position])]:
                curves.append([PlacedRow(facet, series, row) for row in rows])
    if not curves:
        return ""
    has_room = sum(map(len, curves)) <= MOST_NAMED
    choices = [_reported_places(curve, has_room) for curve in curves]
    shown = [placed for places, _ in choices for placed in places]
    baselines = dict.fromkeys(method_label(required("baseline", placed.row.baseline).point.method) for placed in shown)
    where = joined(dict.fromkeys(words for _, words in choices), " or ")
    against = joined([" or ".join(baselines), where], ", ")
    heading = f"What each method changes in the squared test error, against {against}:"
    more = [f"and {len(shown) - MOST_NAMED} more in results.csv"] if len(shown) > MOST_NAMED else []
    return "\n  ".join([heading, *map(_method_line, shown[:MOST_NAMED]), *more])
