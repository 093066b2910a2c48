"""What each method does to the bias and the variance, in words."""

import math

from torch_noiseinj._util.checks import required
from torch_noiseinj.analysis.findings import Findings
from torch_noiseinj.analysis.pairs import best_setting
from torch_noiseinj.analysis.rows import PlacedRow, Row
from torch_noiseinj.config.quantities import BIAS, VARIANCE
from torch_noiseinj.report.labels import joined, method_label, point_name
from torch_noiseinj.report.text.formatting import MOST_NAMED, number, with_se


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
        return f"{point_name(placed)}: no change, since strength 0 is plain ridge"
    return f"{point_name(placed)}: {_change_text(placed.row, VARIANCE)}; {_change_text(placed.row, BIAS)}"


def bias_variance_text(findings: Findings) -> str:
    """Say what each curve's best point buys against its baseline row. The text is empty without ``bias_variance``."""
    if not findings.run.config.diagnostics.bias_variance:
        return ""
    shown = []
    for facet in findings.facets:
        for series in facet.series:
            if rows := [row for position in series.points if _has_change(row := findings.rows[position])]:
                shown.append(PlacedRow(facet, series, best_setting(rows)))
    if not shown:
        return ""
    baselines = dict.fromkeys(method_label(required("baseline", placed.row.baseline).point.method) for placed in shown)
    where = ", at each curve's best point" if any(len(placed.series.points) > 1 for placed in shown) else ""
    heading = f"What each method changes in the squared test error, against {' or '.join(baselines)}{where}:"
    more = [f"and {len(shown) - MOST_NAMED} more in results.csv"] if len(shown) > MOST_NAMED else []
    return "\n  ".join([heading, *map(_method_line, shown[:MOST_NAMED]), *more])
