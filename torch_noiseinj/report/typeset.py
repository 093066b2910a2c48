"""The results as a table for LaTeX and for Markdown. Text stays text in both."""

import math
import re
from typing import Any, NamedTuple

from torch_noiseinj.analysis.gains import NO_GAIN, gain
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.points import FACET_FIELDS, label_of
from torch_noiseinj.report.labels import method_label

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {"[": "{[}", "*": "{*}", "`": r"\textasciigrave{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r"\texttt{\char34}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_SETTINGS = (*FACET_FIELDS, "samples", "num_features", "formulation")  # each gets a column if it varies


class Numbers(str):
    """A cell of digits and signs, which LaTeX sets as a formula."""


class Table(NamedTuple):
    header: list[str]
    lines: list[list[str]]

    def _are_numbers(self) -> list[bool]:
        return [any(isinstance(cell, Numbers) for cell in column) for column in zip(*self.lines, strict=True)]

    def latex(self) -> str:
        """A ``tabular`` for booktabs."""
        header, *lines = (" & ".join(map(_latex, line)) + r" \\" for line in (self.header, *self.lines))
        start = rf"\begin{{tabular}}{{{''.join('lr'[each] for each in self._are_numbers())}}}"
        return "\n".join([start, r"\toprule", header, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}", ""])

    def markdown(self) -> str:
        header, *lines = ([*map(_markdown, line)] for line in (self.header, *self.lines))
        rule = ["--:" if each else ":--" for each in self._are_numbers()]
        return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *lines))


def _latex(cell: str) -> str:
    if isinstance(cell, Numbers):
        formula = re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot 10^{\1\2}", cell).replace("±", r"\pm").replace("inf", r"\infty")
        return f"${formula.replace(' [', chr(92) + ';[')}$" if cell else ""
    return re.sub("-(?=-)", "-{}", " ".join(cell.split()).translate(str.maketrans(_LATEX)))


def _markdown(cell: str) -> str:
    return cell if isinstance(cell, Numbers) else re.sub(r"([\\`*_\[\]<>|~&$!])", r"\\\1", " ".join(cell.split()))


def _setting(value: Any) -> str:
    if isinstance(value, Numbers):
        return value
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    return Numbers("" if math.isnan(value) else value if isinstance(value, int) else f"{value:.4g}")


def _format(rows: list[Row]) -> str:
    """Two digits of a typical standard error, and at least three of the score."""
    quantity = rows[0].run.metric.quantity
    sizes = sorted(abs(row.score) for row in rows if 0 < abs(row.score) < math.inf) or [1.0]
    errors = sorted(se for row in rows if (se := row.measured(quantity).se) > 1e-6 * abs(row.score))
    size = sizes[len(sizes) // 2]
    unit = min(size / 100, errors[len(errors) // 2] / 10 if errors else size / 1000)
    return f".{max(0, -math.floor(math.log10(unit)))}f" if 1e-4 <= size < 1e7 else ".3e"


def _scores(row: Row, form: str) -> dict[str, str]:
    def text(value: float, sign: str = "") -> str:
        return "" if math.isnan(value) else format(value, f"{sign}z{form}")

    metric = row.run.metric
    cells = {f"test {metric.label}": " ± ".join(filter(None, map(text, row.measured(metric.quantity))))}
    cells["predicted"] = text(row.predicted(metric.quantity))
    if row.baseline is not None:
        over_baseline = gain(row, row.baseline)
        mean, low, high = (text(value, "+") for value in over_baseline)
        interval = f" [{low}, {high}]" if low and over_baseline is not NO_GAIN else ""
        cells[f"gain over {method_label(row.baseline.point.method)} [95%]"] = mean + interval
    return {name: Numbers(cell) for name, cell in cells.items()}


def results_table(rows: list[Row], keys: list[dict[str, Any]] | None = None) -> Table:
    """A line for each row, after its ``keys``. Settings that all rows share are left out, and so are empty columns."""
    fields = [field for field in _SETTINGS if len({getattr(row.point, field) for row in rows} - {None}) > 1]
    copies = {row.point.copies for row in rows if row.point.method != "none"}
    shows_ridge = len({row.point.ridge for row in rows}) > 1 or any(row.point.ridge_tuned for row in rows)
    shows_trials = len({len(row.trials) for row in rows}) > 1
    records, form = [], _format(rows)
    for row, own in zip(rows, keys or [{}] * len(rows), strict=True):
        settings = own | {label_of(field): getattr(row.point, field) for field in fields}
        settings |= {
            "method": method_label(row.point.method),
            "strength": row.shown_level if row.point.level_name else None,
            "strength range": Numbers("[{:.4g}, {:.4g}]".format(*row.level_range))
            if len(row.chosen_levels) > 1
            else None,
        }
        settings |= {"copies": row.point.copies if len(copies) > 1 else None}
        settings |= {"ridge": row.setting("ridge") if shows_ridge else None}
        settings |= {"trials": len(row.trials) if shows_trials else None}
        records.append({name: _setting(value) for name, value in settings.items()} | _scores(row, form))
    names = dict.fromkeys(name for record in records for name in record)
    header = [name for name in names if any(record.get(name) for record in records)]
    return Table(header, [[record.get(name, "") for name in header] for record in records])
