"""The results as a table for LaTeX and for Markdown. Text stays text in both."""

import math
import re
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from tabulate import tabulate

from torch_noiseinj.analysis.gains import NO_GAIN, gain
from torch_noiseinj.analysis.layout import varying_fields
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.config.points import FACET_FIELDS, METHOD_KEYS, label_of
from torch_noiseinj.report.labels import method_label

# tabulate's own escaping would also hit the formulas, and it misses [ and *, which change the \\ before them.
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"[": "{[}", "*": "{*}", "`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_SETTINGS = (*FACET_FIELDS, "samples", "num_features", "formulation")  # each gets a column if it varies
_NO_SPREAD = 1e-6  # a standard error below this share of its score does not count towards the number of decimals


class NumberCell(str):
    """A cell of digits and signs, which is aligned to the right, and which LaTeX sets as a formula."""


class TypesetTable(NamedTuple):
    """A table for a paper. Its cells are plain text or ``NumberCell``, and are not yet escaped."""

    header: list[str]
    lines: list[list[str]]

    def _formatted(self, table_format: str, escape: Callable[[str], str]) -> str:
        """Escape every cell and lay the table out in one of tabulate's formats, with numbers to the right."""
        columns = zip(*self.lines, strict=True)
        alignments = ["right" if any(isinstance(cell, NumberCell) for cell in c) else "left" for c in columns]
        header, *lines = (list(map(escape, line)) for line in (self.header, *self.lines))
        return tabulate(lines, header, table_format, colalign=alignments, disable_numparse=True) + "\n"

    def latex(self) -> str:
        """Return the table as a ``tabular`` for the package booktabs."""
        text = self._formatted("latex_raw", _latex_cell)
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):  # tabulate's format for booktabs would escape again
            text = text.replace(r"\hline", rule, 1)
        return text

    def markdown(self) -> str:
        return self._formatted("pipe", _markdown_cell)


def _latex_cell(cell: str) -> str:
    """Return a cell as LaTeX: numbers as a formula, and text with every special character escaped."""
    if not cell:
        return ""
    if isinstance(cell, NumberCell):
        formula = re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot 10^{\1\2}", cell)
        formula = formula.replace("±", r"\pm").replace("inf", r"\infty").replace(" [", r"\;[")
        return f"${formula}$"
    escaped = " ".join(cell.split()).translate(_LATEX_ESCAPES)
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def _markdown_cell(cell: str) -> str:
    """Return a cell as Markdown: numbers as they are, and text on one line with every special character escaped."""
    return cell if isinstance(cell, NumberCell) else re.sub(r"([\\`*_\[\]<>|~&$!])", r"\\\1", " ".join(cell.split()))


def _setting_cell(value: Any) -> str:
    """Return the value of a setting as a cell. ``None`` and NaN give an empty one."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    if isinstance(value, int):
        return NumberCell(value)
    return NumberCell("" if math.isnan(value) else f"{value:.4g}")


def _score_format(rows: list[Row]) -> str:
    """Return a format such as ``.3f`` that shows two digits of a typical standard error, and three of a score."""
    quantity = rows[0].run.metric.quantity
    typical_score = statistics.median_high([abs(row.score) for row in rows if 0 < abs(row.score) < math.inf] or [1.0])
    if not 1e-4 <= typical_score < 1e7:
        return ".3e"
    errors = [se for row in rows if (se := row.measured(quantity).se) > _NO_SPREAD * abs(row.score)]
    resolution = min(typical_score / 100, statistics.median_high(errors) / 10) if errors else typical_score / 1000
    return f".{max(0, -math.floor(math.log10(resolution)))}f"


def _score_cells(row: Row, score_format: str) -> dict[str, str]:
    """Return a row's measured score, its prediction and its gain over the baseline row, by their headings."""

    def text(value: float, sign: str = "") -> str:
        return "" if math.isnan(value) else format(value, f"{sign}z{score_format}")

    metric = row.run.metric
    cells = {f"test {metric.label}": " ± ".join(filter(None, map(text, row.measured(metric.quantity))))}
    cells["predicted"] = text(row.predicted(metric.quantity))
    if row.baseline is not None:
        over_baseline = gain(row, row.baseline)
        mean, low, high = (text(value, "+") for value in over_baseline)
        interval = f" [{low}, {high}]" if low and over_baseline is not NO_GAIN else ""
        has_trained_features = True in row.run.config.grid.all_values("train_features")
        baseline = method_label(row.baseline.point.method)
        cells[f"gain over {baseline.removesuffix(' ridge') if has_trained_features else baseline} [95%]"] = (
            mean + interval
        )
    return {heading: NumberCell(cell) for heading, cell in cells.items()}


def _method_settings(row: Row) -> dict[str, Any]:
    """Return a row's method, its strength and, if its trials chose different strengths, their range."""
    has_range = len(row.chosen_levels) > 1
    return {
        "method": method_label(row.point.method, row.point),
        "strength": row.shown_level if row.point.level_name else None,
        "strength range": NumberCell("[{:.4g}, {:.4g}]".format(*row.level_range)) if has_range else None,
    }


def results_table(rows: list[Row], swept_keys: list[dict[str, Any]] | None = None) -> TypesetTable:
    """Return a table with a line for each row, without empty columns and settings that all rows share.

    For a sweep, ``swept_keys`` has the first columns of each line.
    """
    fields = varying_fields([row.point for row in rows], _SETTINGS)
    augmented = [row.point for row in rows if row.point.method != "none"]
    treatments = [*METHOD_KEYS, *varying_fields(augmented, ("copies", "test_copies"))]
    shows_ridge = len({row.point.ridge for row in rows}) > 1 or any(row.point.ridge_tuned for row in rows)
    shows_trials = len({len(row.trials) for row in rows}) > 1
    score_format, lines = _score_format(rows), []
    for row, keys in zip(rows, swept_keys or [{}] * len(rows), strict=True):
        settings = {
            **keys,
            **{label_of(field): getattr(row.point, field) for field in fields},
            **_method_settings(row),
            **{label_of(field): getattr(row.point, field) for field in treatments},
            "ridge": row.ridge if shows_ridge else None,
            "trials": len(row.trials) if shows_trials else None,
        }
        setting_cells = {heading: _setting_cell(value) for heading, value in settings.items()}
        lines.append(setting_cells | _score_cells(row, score_format))
    headings = dict.fromkeys(heading for line in lines for heading in line)
    header = [heading for heading in headings if any(line.get(heading) for line in lines)]
    return TypesetTable(header, [[line.get(heading, "") for heading in header] for line in lines])
