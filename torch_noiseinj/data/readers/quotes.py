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
from torch_noiseinj.data.readers.header import Record, is_number, usual_width
from torch_noiseinj.data.readers.options import ReadRequest

_SAMPLE = 1000  # records that show what the columns hold
_QUOTED = r'"(?:[^"]++|"")*+"'


class _Span(NamedTuple):
    """The lines of one record, counted from 0. ``last`` is ``None`` if a quote is never properly closed."""

    first: int
    last: int | None


class _Lines:
    """The lines of a delimited file, and the ways to cut them into cells."""

    def __init__(self, text: str, delimiter: str) -> None:
        self.text, self.lines, self.delimiter = text, text.split("\n"), delimiter
        self._starts = [0, *itertools.accumulate(len(line) + 1 for line in self.lines)]
        marks = r" \t" if delimiter == " " else re.escape(delimiter)
        bare = rf"[^{marks}\n]*+"
        lenient, strict = (rf' *+(?:{_QUOTED}{after}|(?!"){bare})' for after in (bare, " *"))
        self._closed_line = re.compile(rf"{lenient}(?:[{marks}]{lenient})*+")
        self._record = re.compile(rf"{strict}(?:[{marks}]{strict})*(?=\n|\Z)")
        self._cell = re.compile(rf"(?:^|[{marks}]) *+({_QUOTED}(?= *(?:[{marks}]|\Z))|{bare})")

    def span_at(self, number: int) -> _Span:
        """The record that starts on that line, if quotes mean what they mean in CSV."""
        line = self.lines[number]
        if '"' not in line or self._closed_line.fullmatch(line):
            return _Span(number, number)
        record = self._record.match(self.text, self._starts[number])
        return _Span(number, None if record is None else number + record[0].count("\n"))

    def spans(self, is_stray: Callable[[_Span], bool]) -> Iterator[_Span]:
        """All records. One that ``is_stray`` ends with its first line, and has no ``last``."""
        number = 0
        while number < len(self.lines):
            span = self.span_at(number)
            if span.last not in (None, number) and is_stray(span):
                span = _Span(number, None)
            yield span
            number = (span.last or number) + 1

    def raw_cells(self, first: int, last: int | None = None) -> Record:
        """The cells of one line or of several, still with their quotes. A quote that is not closed is plain text."""
        return self._cell.findall("\n".join(self.lines[first : (last or first) + 1]).strip(" "))

    def cells(self, first: int, last: int | None = None) -> Record:
        return [
            cell[1:-1].replace('""', '"') if re.fullmatch(_QUOTED, cell) else cell.strip()
            for cell in self.raw_cells(first, last)
        ]


class _Rows:
    """What the rows of a file look like: how many cells they have, and what their columns hold."""

    def __init__(self, records: list[Record]) -> None:
        self.width = usual_width(records)
        self._tests: dict[int, Callable[[str], bool]] = {}
        rows = [record for record in records if len(record) == self.width][1:]  # the first may be a header
        for index, column in enumerate(zip(*rows, strict=True)):
            values = [cell for cell in column if cell.lower() not in MISSING_NUMBERS]
            if sum(map(is_number, values)) > len(values) / 2:
                self._tests[index] = is_number
            elif values and len(set(values)) <= len(values) / 2:
                self._tests[index] = set(values).__contains__

    @property
    def are_telling(self) -> bool:
        """Whether a row can be told from a line of free text, by a column of numbers or of a few values."""
        return bool(self._tests)

    def resemble(self, record: Record) -> bool:
        if len(record) != self.width:
            return False
        passed = [test(record[i]) or record[i].lower() in MISSING_NUMBERS for i, test in self._tests.items()]
        return sum(passed) >= len(passed) / 2


def _looks_like_rows(lines: _Lines, span: _Span, rows: _Rows) -> bool:
    """Whether most lines after the first are like rows. If there is only one of them, the first must be too."""
    numbers = [number for number in range(span.first, (span.last or span.first) + 1) if lines.lines[number].strip()]
    first, *others = (rows.resemble(lines.cells(number)) for number in numbers[:_SAMPLE])
    return (first or len(others) > 1) and sum(others) > len(others) / 2


def _stray_test(lines: _Lines, request: ReadRequest) -> tuple[Callable[[_Span], bool], _Rows]:
    """A function that tells whether a cell over several lines comes from a stray quote, and what rows look like."""
    as_csv = list(lines.spans(lambda span: False))
    rows = _Rows([lines.cells(*span) for span in as_csv[:_SAMPLE]])
    if (multiline := request.options.multiline) is not None:
        return lambda span: not multiline, rows
    long_spans = [span for span in as_csv if span.last not in (None, span.first)]
    suspects = [span for span in long_spans if _looks_like_rows(lines, span, rows)]
    if len(suspects) < len(long_spans) / 2 or not suspects:  # a few texts look like rows by chance
        return lambda span: False, rows
    if request.layout is not None and request.layout.has_line_breaks:  # then only a long run of rows is telling
        long_runs = {span for span in suspects if rows.are_telling and (span.last or 0) - span.first > 1}
        return long_runs.__contains__, rows
    if rows.are_telling:
        return lambda span: _looks_like_rows(lines, span, rows), rows
    # Nothing but free text. A program that had to double the quotes in one cell, or to quote a delimiter, quotes right.
    needs_quotes = re.compile(rf'(?s)".*(?:""|{re.escape(lines.delimiter)}).*"')
    whole_lines = (span.first for span in as_csv if span.last == span.first)
    if any(needs_quotes.fullmatch(cell) for number in whole_lines for cell in lines.raw_cells(number)):
        return lambda span: False, rows
    first, last = suspects[0]
    raise ValueError(
        f"a quote opens in line {first + 1} and closes in line {(last or 0) + 1}. If those lines are one cell, set "
        f"{request.switch('multiline', True)}; if each is a row, set {request.switch('multiline', False)}"
    )


def without_stray_quotes(text: str, delimiter: str, request: ReadRequest) -> tuple[str, list[str]]:
    """The text with its stray quotes escaped, so that they stay part of their cell; and a note if there were any."""
    lines = _Lines(text, delimiter)
    is_stray, rows = _stray_test(lines, request)
    strays = [span.first for span in lines.spans(is_stray) if span.last is None]
    for number in strays:
        cells = lines.cells(number)
        if len(cells) > rows.width:
            raise ValueError(f"line {number + 1} has a quote that is not closed; close it or remove it")
        escaped = io.StringIO()
        csv.writer(escaped, delimiter=delimiter, lineterminator="").writerow(cells)
        lines.lines[number] = escaped.getvalue()
    if not strays:
        return text, []
    others = f", and in {len(strays) - 1:,} more lines" if len(strays) > 1 else ""
    note = (
        f"Took a quote in line {strays[0] + 1}{others} for plain text, so that each line stays a row "
        f"({request.option('multiline')})."
    )
    return "\n".join(lines.lines), [note]
