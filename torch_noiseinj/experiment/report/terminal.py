"""The closing text of a run: a short table, and how well theory and measurement agree."""

import math
from collections.abc import Sequence

import numpy as np

from torch_noiseinj.experiment.records import RunRecord
from torch_noiseinj.experiment.report.charts import Chart
from torch_noiseinj.experiment.report.layout import Facet, row_name
from torch_noiseinj.experiment.report.rows import AGREEMENT_RULE, QUANTITIES, Estimate, agrees

MOST_LINES = 24
MOST_NAMED = 10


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


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Aligned columns, without those that are empty."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    padded = [[(str.rjust if i else str.ljust)(cell, max(map(len, c))) for cell in c] for i, c in enumerate(columns)]
    return "\n".join("   ".join(line).rstrip() for line in zip(*padded, strict=True))


def error_name(run: RunRecord) -> str:
    classifies = run.table.classifies if run.table else run.config.teacher.build().classifies
    return "share of wrong classes" if classifies else "mean squared error"


def closing_table(facets: list[Facet]) -> str:
    shown = max(2, MOST_LINES // sum(len(facet.series) for facet in facets))
    blocks, hidden, budget = [], 0, 2 * MOST_LINES
    for facet in facets:
        lines, baselines = [], set()
        for series in facet.series:
            picks = np.unique(np.linspace(0, len(series.rows) - 1, shown).round().astype(int))[:budget]
            hidden, budget = hidden + len(series.rows) - len(picks), budget - len(picks)
            for index in picks:
                row = series.rows[index]
                baselines |= {row.baseline.point.method} if row.baseline else set()
                label, x = (series.label * int(index == 0), "" if series.x is None else f"{series.x[index]:.4g}")
                errors = with_se(row.measured("test_error")), number(row.predicted["test_error"])
                lines.append([label, x, *errors, with_se(row.minus(row.baseline), "+", row.score)])
        header = [facet.title or "method", facet.axis, "measured", "predicted", f"paired, minus {'/'.join(baselines)}"]
        blocks += [table(header, lines)] if lines else []
    return "\n\n".join(blocks) + f"\n({hidden} more points are in results.csv)" * bool(hidden)


def _tally(what: str, checks: list[tuple[bool | None, str]]) -> str:
    judged = [(good, text) for good, text in checks if good is not None]
    if not judged:
        return ""
    misses = [text for good, text in judged if not good]
    share = f"{len(judged) - len(misses)} of {len(judged)} {what} ({1 - len(misses) / len(judged):.1%})"
    lines = [f"Agreement: {share} lie within {AGREEMENT_RULE} of the prediction."]
    lines += [f"  outside: {text}" for text in misses[:MOST_NAMED]]
    return "\n".join(lines + [f"  and {len(misses) - MOST_NAMED} more"] * (len(misses) > MOST_NAMED))


def agreement(facets: list[Facet]) -> str:
    checks = []
    for facet in facets:
        for series in facet.series:
            for row in series.rows:
                pairs = {name: (row.measured(name), row.predicted[name]) for name in QUANTITIES}
                verdicts = {name: agrees(*pair) for name, pair in pairs.items()}
                misses = [f"{n} {with_se(m)}, predicted {number(p)}" for n, (m, p) in pairs.items() if not verdicts[n]]
                good = None if None in verdicts.values() else not misses
                checks.append((good, f"{row_name(facet, series, row)}: {'; '.join(misses)}"))
    return _tally("points", checks)


def density_agreement(charts: list[Chart]) -> str:
    checks = [
        (agrees(measured, predicted), f"{chart.title} at ν={x:g}: {with_se(measured)}, predicted {number(predicted)}")
        for chart in charts
        for curve in chart.curves
        for x, measured, predicted in zip(chart.x, curve.measured, curve.predicted, strict=True)
    ]
    distances = [f"  {chart.title}: {chart.curves[0].remark}" for chart in charts[:MOST_NAMED]]
    return "\n".join(["Gaussian equivalence, by the Kolmogorov distance:", *distances, _tally("density bins", checks)])


def largest_gap(charts: list[Chart], what: str, axis: str, start: int) -> str:
    gaps = [
        (abs(predicted / measured.mean - 1), f"{curve.label}, {chart.quantity} at {axis} {x:g}")
        for chart in charts
        for curve in chart.curves
        for x, measured, predicted in zip(curve.x or (), curve.measured, curve.predicted, strict=True)
        if chart.axis == axis and x >= start and measured.mean > 0
    ]
    if not gaps:
        return ""
    gap, where = max(gaps)
    return f"The predicted {what} are within {gap:.1%} of the measured ones from {axis} {start} on (most at {where})."
