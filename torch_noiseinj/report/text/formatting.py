"""Numbers and tables as they are printed."""

import math
from collections.abc import Sequence

import numpy as np
from tabulate import simple_separated_format, tabulate

from torch_noiseinj.analysis.contrasts import NO_GAIN, Gain
from torch_noiseinj.analysis.estimates import Estimate
from torch_noiseinj.analysis.rows import Row
from torch_noiseinj.report.labels import joined

MOST_LINES = 24  # of a printed table; the CSV files have the rest
MOST_NAMED = 10  # items of a printed list


def number(value: float, sign: str = "", beside: float = 0.0) -> str:
    """Format a score of any size. NaN gives empty text, and ``sign="+"`` always shows a sign.

    An ordinary score, from 0.005 to 10, gets four decimals. A smaller one gets three significant digits and a larger
    one five, and an extreme one gets an exponent. A difference or a standard error gets as many decimals as the score
    that it stands ``beside``.
    """
    if math.isnan(value):
        return ""
    size = max(abs(value), abs(beside)) or 1.0
    if not 1e-4 <= size < 1e7:
        return f"{value:{sign}.4e}"
    digits = 3 if size < 1 else 5
    decimals = 4 if 0.005 <= size < 10 else max(0, digits - 1 - math.floor(math.log10(size)))
    would_look_like_zero = 0 < abs(value) < 10**-decimals
    return f"{value:{sign}.3g}" if would_look_like_zero else f"{value:{sign}.{decimals}f}"


def with_se(value: Estimate, sign: str = "", beside: float = 0.0) -> str:
    """Format an estimate as ``mean ± standard error``, without what is NaN. The options are those of ``number``."""
    return " ± ".join(filter(None, [number(value.mean, sign, beside), number(value.se, "", beside or value.mean)]))


def gain_text(gain: Gain, row: Row) -> str:
    """Format a gain with its 95% interval, if it has one, to as many decimals as the row's score."""
    mean, low, high = (number(value, beside=row.score) for value in gain)
    return f"{mean} (95% interval {low} to {high})" if low else mean


def gain_cell(gain: Gain, row: Row) -> str:
    """Format a gain for a table, with its 95% interval in brackets, to as many decimals as the row's score."""
    mean, low, high = (number(value, "+", row.score) for value in gain)
    if gain is NO_GAIN:
        return f"{mean} (the same model)"
    return f"{mean} [{low}, {high}]" if low and high else mean


def aligned_table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Lay cells out in columns, the first flush left and the others flush right. Empty columns are left out."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    if not columns:
        return ""
    alignments = ["left", *["right"] * (len(columns) - 1)]
    cells = list(zip(*columns, strict=True))  # the header is an ordinary line, which gets no rule and no padding
    return tabulate(cells, tablefmt=simple_separated_format("   "), colalign=alignments, disable_numparse=True)


def more_lines_note(count: int, file: str) -> str:
    """Return a note on how many of ``count`` lines are only in ``file``; empty if all of them are printed."""
    return f"({count - MOST_LINES} more are in {file})" if count > MOST_LINES else ""


def short_table(header: Sequence[str], lines: Sequence[Sequence[str]], file: str) -> str:
    """Return an aligned table of the first lines, and a note if ``file`` has more."""
    return joined([aligned_table(header, lines[:MOST_LINES]), more_lines_note(len(lines), file)], "\n")


def first_few(lines: Sequence[str], where: str = "") -> list[str]:
    """Return as many lines as a printed list may have, and then one that counts the rest, which are ``where``."""
    more = [f"and {len(lines) - MOST_NAMED} more {where}".strip()] if len(lines) > MOST_NAMED else []
    return [*lines[:MOST_NAMED], *more]


def evenly_spread(count: int, most: int) -> list[int]:
    """Return at most ``most`` evenly spread positions among ``count``, including the first and the last."""
    return np.unique(np.linspace(0, count - 1, most).round().astype(int)).tolist()
