"""A table as LaTeX, as Markdown and as HTML. Text stays text in all three."""

import enum
import html
import itertools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from tabulate import tabulate

# tabulate's own escaping would also hit the formulas, and it misses [ and *, which change the \\ before them.
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"[": "{[}", "*": "{*}", "`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "∞": r"$\infty$"}
)
TEXT_WIDTH = 345  # points, in LaTeX's class article. Conference styles have more
# Widths in points, in Computer Modern at 10 points. A character that is not listed has the width of a digit.
_DIGIT_WIDTH, _BOLD_FACTOR, _SCRIPT_FACTOR = 5.0, 1.15, 0.8
_WIDTHS = dict.fromkeys(".,[]ijl", 2.8) | dict.fromkeys(" frst()", 3.9) | dict.fromkeys("bdhnpuk", 5.6)
_WIDTHS |= dict.fromkeys("mw+-±∞%&ABCDEFGHKLMNOPQRSTUVWXYZ", 8.0)
_COLUMN_GAP, _SMALL_COLUMN_GAP, _SMALL_FACTOR = 12, 6, 0.86  # the last two in the smaller font


class Mark(enum.Enum):
    """How a score stands among those that compete with it."""

    BEST = "it is the best"
    CLOSE = "it is not clearly worse than the best"


_LATEX_MARKS = {None: "{}", Mark.BEST: r"\mathbf{{{}}}", Mark.CLOSE: r"\underline{{{}}}"}
_MARKDOWN_MARKS = {None: "{}", Mark.BEST: "**{}**", Mark.CLOSE: "*{}*"}
_HTML_MARKS = {None: "{}", Mark.BEST: "<b>{}</b>", Mark.CLOSE: "<u>{}</u>"}
_MARKS_NOTE = (
    "Bold: the best of the settings that compete on one problem. {}: not clearly worse than it (paired 95% interval)."
)


class NumberCell(str):
    """A cell of digits and signs, which is aligned to the right, and which LaTeX sets as a formula."""

    mark: Mark | None = None

    def marked(self, mark: Mark | None) -> Self:
        """Give the cell a mark, and return it."""
        self.mark = mark
        return self


class TypesetTable(NamedTuple):
    """A table for a paper. Its cells are plain text or ``NumberCell``, and are not yet escaped.

    LaTeX breaks a heading where it has a line break.
    """

    header: list[str]
    lines: list[list[str]]
    # Lines above the header, with a heading for each column. Neighbours that share theirs get it once. The first line
    # says what the numbers are. Only LaTeX shows it, since the other formats have the note below the table.
    groups: tuple[list[str], ...] = ()
    note: str = ""  # for the caption

    @property
    def _is_numeric(self) -> list[bool]:
        """For each column, whether it holds numbers."""
        return [any(isinstance(cell, NumberCell) for cell in column) for column in zip(*self.lines, strict=True)]

    def _width(self, factor: float, gap: float) -> float:
        """Estimate the width in LaTeX, in points, for a font of that relative size and a gap between columns."""
        widths = [max(map(_cell_width, column)) for column in zip(self.header, *self.lines, strict=True)]
        return factor * sum(widths) + gap * len(widths)

    @property
    def fits(self) -> bool:
        """Whether LaTeX can set the table within the width of a page's text, in the smaller font if need be."""
        return self._width(_SMALL_FACTOR, _SMALL_COLUMN_GAP) <= TEXT_WIDTH

    def _caption(self, close_mark: str) -> str:
        """Return the note, and the meaning of any marks. ``close_mark`` names how a format sets ``Mark.CLOSE``."""
        has_marks = any(getattr(cell, "mark", None) for line in self.lines for cell in line)
        return f"{self.note} {_MARKS_NOTE.format(close_mark) if has_marks else ''}".strip()

    def _formatted(self, table_format: str, escape: Callable[[str], str]) -> str:
        """Escape every cell and lay the table out in one of tabulate's formats, under a single line of headings."""
        # Each column's headings are joined into one. The first line of ``groups`` is only for LaTeX.
        headings_by_column = zip(*self.groups[1:], self.header, strict=True)
        header = [escape(", ".join(filter(None, headings))) for headings in headings_by_column]
        lines = [list(map(escape, line)) for line in self.lines]
        alignments = ["right" if is_numeric else "left" for is_numeric in self._is_numeric]
        return tabulate(lines, header, table_format, colalign=alignments, disable_numparse=True) + "\n"

    def latex(self) -> str:
        """Return the table as a ``tabular`` for the package booktabs, followed by a comment for its caption."""
        alignments = ["r" if is_numeric else "l" for is_numeric in self._is_numeric]
        lines = [rf"\begin{{tabular}}{{{''.join(alignments)}}}", r"\toprule"]
        lines += [_latex_spanning_line(line, above=self.groups[:index]) for index, line in enumerate(self.groups)]
        lines += [_latex_line(map(_latex_heading, self.header, alignments)), r"\midrule"]
        lines += [_latex_line(map(_latex_cell, line)) for line in self.lines]
        lines += [r"\bottomrule", r"\end{tabular}"]
        if self._width(factor=1, gap=_COLUMN_GAP) > TEXT_WIDTH:  # then use a smaller font and narrower gaps
            lines = [rf"\begingroup\footnotesize\setlength{{\tabcolsep}}{{{_SMALL_COLUMN_GAP // 2}pt}}%", *lines]
            lines[-1] += r"\endgroup"
        if caption := self._caption("Underlined"):
            lines.append(f"% For the caption: {_latex_cell(caption)}")
        return "\n".join(lines) + "\n"

    def markdown(self) -> str:
        caption = _markdown_cell(self._caption("Italic"))
        return self._formatted("pipe", _markdown_cell) + (caption and f"\n{caption}\n")

    def html(self) -> str:
        return f"{self._formatted('unsafehtml', _html_cell)}<p>{html.escape(self._caption('Underlined'))}</p>"


def _cell_width(cell: str) -> float:
    """Estimate the width of a cell or a heading in LaTeX, in points."""

    def width(text: str) -> float:
        return sum(_WIDTHS.get(character, _DIGIT_WIDTH) for character in text)

    if not isinstance(cell, NumberCell):
        return max(map(width, cell.split("\n")))
    mean, sign, standard_error = cell.partition(" ± ")
    mean_factor = _BOLD_FACTOR if cell.mark is Mark.BEST else 1
    return mean_factor * width(mean) + _SCRIPT_FACTOR * width(sign.lstrip() + standard_error)


def _latex_line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_spanning_line(headings: list[str], above: tuple[list[str], ...]) -> str:
    """Return a line of ``headings``, one for each column, as LaTeX in which equal neighbours form one wide cell.

    Neighbours are merged only if they also agree in all the lines of headings ``above``. A cell with text gets a rule
    below it. For example, the headings "", "a", "a" give an empty cell, and an underlined "a" over columns 2 and 3.
    """
    headings_by_column = list(zip(*above, headings, strict=True))
    cells, rules = [], []
    for _, neighbours in itertools.groupby(range(len(headings)), key=lambda column: headings_by_column[column]):
        columns = list(neighbours)
        heading = headings[columns[0]]
        cells.append(rf"\multicolumn{{{len(columns)}}}{{c}}{{{_latex_cell(heading)}}}")
        if heading:
            rules.append(rf"\cmidrule(lr){{{columns[0] + 1}-{columns[-1] + 1}}}")  # LaTeX counts columns from 1
    return f"{_latex_line(cells)} {''.join(rules)}"


def _latex_heading(heading: str, alignment: str) -> str:
    """Return a column's heading as LaTeX, on as many lines as it has."""
    lines = list(map(_latex_cell, heading.split("\n")))
    stacked = r" \\ ".join(lines)
    return stacked if len(lines) == 1 else rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{stacked}\end{{tabular}}"


def _latex_cell(cell: str) -> str:
    """Return a cell as LaTeX: numbers as a formula, and text with every special character escaped."""
    if not cell:
        return ""
    if isinstance(cell, NumberCell):
        # An exponent such as e-05 becomes a power of ten, and an interval in brackets gets a space before it.
        formula = re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot 10^{\1\2}", cell).replace(" [", r"\;[")
        mean, _, standard_error = re.sub("inf|∞", r"\\infty", formula).partition(" ± ")
        plus_minus = rf"\,{{\scriptstyle\pm {standard_error}}}" if standard_error else ""
        return f"${_LATEX_MARKS[cell.mark].format(mean)}{plus_minus}$"
    escaped = " ".join(cell.split()).translate(_LATEX_ESCAPES)
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def _markdown_cell(cell: str) -> str:
    """Return a cell as Markdown: numbers as they are, and text on one line with every special character escaped."""
    if isinstance(cell, NumberCell):
        return _MARKDOWN_MARKS[cell.mark].format(cell)
    return re.sub(r"([\\`*_\[\]<>|~&$!])", r"\\\1", " ".join(cell.split()))


def _html_cell(cell: str) -> str:
    return _HTML_MARKS[getattr(cell, "mark", None)].format(html.escape(" ".join(cell.split())))
