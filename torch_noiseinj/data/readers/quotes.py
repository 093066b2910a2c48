"""Telling a stray quote from a quoted cell that holds line breaks.

A cell that begins with a quote runs on until the next quote. If the first one is only an inch mark or a typing error,
a parser takes all the rows in between for one cell. So the lines that such a cell spans are compared with the other
rows of the file: if they look like rows, they are rows.
"""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch_noiseinj.data.readers.cells import MISSING_NUMBERS
from torch_noiseinj.data.readers.grids import ReadRequest
from torch_noiseinj.data.readers.header import TextRow, is_number, usual_width

_SAMPLED_ROWS = 1000  # how many rows are looked at to tell what the columns hold
_QUOTED = r'"(?:[^"]++|"")*+"'  # a quoted cell, in which a doubled quote stands for one


class _Span(NamedTuple):
    """The first and last line of one row, counted from 0."""

    first: int
    last: int
    is_unclosed: bool = False  # whether the row is one line with a quote that is never closed


class _DelimitedLines:
    """The lines of a delimited file, and the ways to cut them into cells."""

    def __init__(self, text: str, delimiter: str) -> None:
        """Split the text into lines, and compile three regular expressions for that delimiter.

        ``_closed_line`` matches a line in which every quoted cell is closed. ``_row`` matches a valid row of CSV, which
        may span several lines. ``_cell`` finds the cells of a row, with their quotes.
        """
        self.text, self.lines, self.delimiter = text, text.split("\n"), delimiter
        self._starts = [0, *itertools.accumulate(len(line) + 1 for line in self.lines)]  # of each line in the text
        separators = r" \t" if delimiter == " " else re.escape(delimiter)
        unquoted = rf"[^{separators}\n]*+"
        # A lenient cell may go on after its closing quote. A strict one may have only spaces there.
        lenient = rf' *+(?:{_QUOTED}{unquoted}|(?!"){unquoted})'
        strict = rf' *+(?:{_QUOTED} *|(?!"){unquoted})'
        self._closed_line = re.compile(rf"{lenient}(?:[{separators}]{lenient})*+")
        self._row = re.compile(rf"{strict}(?:[{separators}]{strict})*(?=\n|\Z)")
        self._cell = re.compile(rf"(?:^|[{separators}]) *+({_QUOTED}(?= *(?:[{separators}]|\Z))|{unquoted})")

    def span_at(self, number: int) -> _Span:
        """Return the lines of the row that starts on line ``number``, if quotes mean what they mean in CSV."""
        line = self.lines[number]
        if '"' not in line or self._closed_line.fullmatch(line):
            return _Span(number, number)
        row = self._row.match(self.text, self._starts[number])
        return _Span(number, number, is_unclosed=True) if row is None else _Span(number, number + row[0].count("\n"))

    def spans(self, is_stray: Callable[[_Span], bool]) -> Iterator[_Span]:
        """Yield the lines of each row in turn.

        If ``is_stray`` blames a row of several lines on a stray quote, only its first line is taken, as unclosed.
        """
        number = 0
        while number < len(self.lines):
            span = self.span_at(number)
            if span.last > number and is_stray(span):
                span = _Span(number, number, is_unclosed=True)
            yield span
            number = span.last + 1

    def raw_cells(self, span: _Span) -> TextRow:
        """Return the cells of those lines, with their quotes. An unclosed quote is plain text."""
        return self._cell.findall("\n".join(self.lines[span.first : span.last + 1]).strip(" "))

    def cells(self, span: _Span) -> TextRow:
        """Return the cells of those lines, without the quotes around them."""
        cells = self.raw_cells(span)
        return [cell[1:-1].replace('""', '"') if re.fullmatch(_QUOTED, cell) else cell.strip() for cell in cells]


class _RowPattern:
    """What the rows of a file look like: how many cells they have, and what their columns hold."""

    def __init__(self, rows: list[TextRow]) -> None:
        """Learn the usual width of ``rows``, and a test for each column that is mostly numbers or has few values."""
        self.width = usual_width(rows)
        # For each column of numbers or of a few values, a test of whether a cell belongs in it.
        self._tests: dict[int, Callable[[str], bool]] = {}
        full_rows = [row for row in rows if len(row) == self.width][1:]  # the first may be a header
        for index, column in enumerate(zip(*full_rows, strict=True)):
            values = [cell for cell in column if cell.lower() not in MISSING_NUMBERS]
            if sum(map(is_number, values)) > len(values) / 2:
                self._tests[index] = is_number
            elif values and len(set(values)) <= len(values) / 2:
                self._tests[index] = set(values).__contains__

    @property
    def is_distinctive(self) -> bool:
        """Whether a row can be told from a line of free text, by a column of numbers or of a few values."""
        return bool(self._tests)

    def matches(self, row: TextRow) -> bool:
        """Return whether a row has the usual width, and fitting cells in at least half of the tested columns."""
        if len(row) != self.width:
            return False
        passed = [fits(row[column]) or row[column].lower() in MISSING_NUMBERS for column, fits in self._tests.items()]
        return sum(passed) >= len(passed) / 2


def _looks_like_rows(lines: _DelimitedLines, span: _Span, pattern: _RowPattern) -> bool:
    """Return whether the lines that a quoted cell spans look like separate rows of the table.

    Most lines after the first must match the pattern of the rows. If there is only one such line, the first must too.
    """
    filled_lines = [_Span(number, number) for number in range(span.first, span.last + 1) if lines.lines[number].strip()]
    matches = [pattern.matches(lines.cells(line)) for line in filled_lines[:_SAMPLED_ROWS]]
    first_matches, others_match = matches[0], matches[1:]
    return (first_matches or len(others_match) > 1) and sum(others_match) > len(others_match) / 2


def _stray_test(
    lines: _DelimitedLines, csv_spans: list[_Span], pattern: _RowPattern, request: ReadRequest
) -> Callable[[_Span], bool]:
    """Return a test of whether a row of several lines comes from a stray quote.

    ``csv_spans`` are the rows if no quote is stray. The option ``multiline`` decides if it is set. Otherwise the lines
    are compared with the ``pattern`` of the other rows, and if that cannot tell, an error asks for the option.
    """
    if (multiline := request.options.multiline) is not None:
        return lambda span: not multiline
    multiline_spans = [span for span in csv_spans if span.last > span.first]
    suspects = [span for span in multiline_spans if _looks_like_rows(lines, span, pattern)]
    if len(suspects) < len(multiline_spans) / 2 or not suspects:  # a few texts look like rows by chance
        return lambda span: False
    # If these are new rows for a model whose table had line breaks in its cells, only three lines or more are doubted.
    if request.layout is not None and request.layout.has_line_breaks:
        long_runs = {span for span in suspects if pattern.is_distinctive and span.last - span.first > 1}
        return lambda span: span in long_runs
    if pattern.is_distinctive:
        return lambda span: _looks_like_rows(lines, span, pattern)
    # All columns are free text. If some cell has doubled quotes or a quoted delimiter, the program that wrote the file
    # knew how to quote, so its quotes are trusted.
    needs_quotes = re.compile(rf'(?s)".*(?:""|{re.escape(lines.delimiter)}).*"')
    whole_lines = (span for span in csv_spans if span.last == span.first and not span.is_unclosed)
    if any(needs_quotes.fullmatch(cell) for span in whole_lines for cell in lines.raw_cells(span)):
        return lambda span: False
    raise ValueError(
        f"a quote opens in line {suspects[0].first + 1} and closes in line {suspects[0].last + 1}. If those lines are "
        f"one cell, set {request.switch('multiline', True)}; if each is a row, set {request.switch('multiline', False)}"
    )


def without_stray_quotes(text: str, delimiter: str, request: ReadRequest) -> tuple[str, list[str]]:
    """Return the text with its stray quotes escaped, so that each stays within its line, and a note on any."""
    lines = _DelimitedLines(text, delimiter)
    csv_spans = list(lines.spans(is_stray=lambda span: False))
    pattern = _RowPattern([lines.cells(span) for span in csv_spans[:_SAMPLED_ROWS]])
    is_stray = _stray_test(lines, csv_spans, pattern, request)
    stray_lines = [span.first for span in lines.spans(is_stray) if span.is_unclosed]
    for number in stray_lines:
        cells = lines.cells(_Span(number, number))
        if len(cells) > pattern.width:
            raise ValueError(f"line {number + 1} has a quote that is not closed; close it or remove it")
        escaped = io.StringIO()
        csv.writer(escaped, delimiter=delimiter, lineterminator="").writerow(cells)
        lines.lines[number] = escaped.getvalue()
    if not stray_lines:
        return text, []
    others = f", and in {len(stray_lines) - 1:,} more lines" if len(stray_lines) > 1 else ""
    note = (
        f"Took a quote in line {stray_lines[0] + 1}{others} for plain text, so that each line stays a row "
        f"({request.option('multiline')})."
    )
    return "\n".join(lines.lines), [note]
