"""Where a table starts among the first records of a file, and whether it starts with a header."""

import collections
import itertools
import re
import statistics
from typing import NamedTuple

from torch_noiseinj.data.readers.cells import MISSING_NUMBERS
from torch_noiseinj.data.readers.names import Names, as_position
from torch_noiseinj.data.readers.options import ReadRequest

Record = list[str]

_NUMERIC = re.compile(r"[-+−(\s$€£¥₹]*[.,]?\d[-\d.,:/'’\s]*(?:[eE][-+]?\d+)?[\s%$€£)]*")  # amounts and dates


class Start(NamedTuple):
    above: int  # the records to skip
    has_header: bool


def filled(record: Record) -> int:
    return sum(bool(cell.strip()) for cell in record)


def usual_width(records: list[Record]) -> int:
    """The number of cells that most records have."""
    return max(statistics.multimode([len(record) for record in records if filled(record)]), default=0)


def is_number(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell))


def _kinds(record: Record, below: list[Record]) -> collections.Counter[str]:
    """How the cells of a record relate to the columns below them."""
    kinds = collections.Counter[str]()
    for cell, column in zip(record, itertools.zip_longest(*below, fillvalue=""), strict=False):
        cell, column = cell.strip(), tuple(each.strip() for each in column)
        values = [each for each in column[:20] if each.lower() not in MISSING_NUMBERS]
        if cell.lower() in MISSING_NUMBERS or not values:
            continue
        if is_number(cell):
            kinds["number"] += 1
        elif cell in column:
            kinds["repeated word"] += 1
        elif sum(map(is_number, values)) > len(values) / 2:
            kinds["word above numbers"] += 1
        elif len(set(values)) <= len(values) / 2:  # in a column of names or of free text, every word is new
            kinds["new word"] += 1
    return kinds


def _is_data(record: Record, below: list[Record]) -> bool:
    """Whether a record is like those below it: it has numbers, or else words that come again."""
    kinds = _kinds(record, below)
    if kinds["number"] or kinds["word above numbers"]:
        return kinds["number"] > kinds["word above numbers"]
    return kinds["repeated word"] > kinds["new word"]


def is_second_header(record: Record, below: list[Record]) -> bool:
    kinds = _kinds(record, below)
    if kinds["word above numbers"] == kinds.total() == 1:  # a lone unit, in a row that holds nothing else
        return len(record) > 2
    return kinds["word above numbers"] > 1 and not kinds["number"]


def counts_columns(record: Record, below: list[Record]) -> bool:
    """pandas names the columns 0, 1, 2, ... where they have no names."""
    cells = [cell.strip() for cell in record if cell.strip()]
    return len(cells) > 2 and cells == [str(number) for number in range(len(cells))] and record not in below


def _names(record: Record, anchor: str) -> bool:
    return anchor in Names(record)


def is_note(record: Record) -> bool:
    """Whether a record holds one piece of text and nothing else, as a title or a footnote does."""
    return len(record) > 2 and filled(record) == 1 and bool(record[0]) and not is_number(record[0])


def _start_for_model(records: list[Record], request: ReadRequest) -> Start | None:
    """What a fitted model's own table settles, so that nothing has to be guessed."""
    if request.layout is None or request.options.header is False:
        return None
    if request.layout.has_header:
        naming = (n for n, record in enumerate(records) if all(map(Names(record).__contains__, request.needed)))
        is_lone_row = len(records) == 1 and not request.options.header  # it cannot be compared with others
        return next((Start(number, True) for number in naming), Start(0, False) if is_lone_row else None)
    width = max(usual_width(records), 1)
    rows = (number for number, record in enumerate(records) if len(record) >= width and not is_note(record))
    return Start(next(rows, 0), bool(request.options.header))


def find_start(records: list[Record], request: ReadRequest) -> Start:
    """Titles and notes may stand above the header, but data never does."""
    if start := _start_for_model(records, request):
        return start
    anchor, header = request.anchor, request.options.header
    rows = [(number, record) for number, record in enumerate(records) if filled(record)]
    width = usual_width(records)
    usual = statistics.median_high(filled(record) for _, record in rows)
    wide = [(number, record) for number, record in rows if filled(record) >= max(usual / 2, min(usual, 2))]
    wide = [(number, record) for number, record in wide if len(record) >= width - 1] or rows

    def below(number: int) -> list[Record]:
        return [record for other, record in wide if other > number]

    def is_data(number: int, record: Record) -> bool:
        return _is_data(record, below(number)) and not counts_columns(record, below(number))

    def without_header(number: int) -> Start:
        """Rows above that one count too, if they only lack some of their values."""
        while number and len(previous := records[number - 1]) >= width:
            if not (_is_data(previous, below(number - 1)) or (request.keeps_blank_rows and not filled(previous))):
                break
            number -= 1
        return Start(number, False)

    if header is False:
        return without_header(wide[0][0])
    first_data, first_record = next((row for row in wide if is_data(*row)), (len(records), []))
    naming = [(number, record) for number, record in rows if number < first_data and _names(record, anchor)]
    if naming:
        most = max(filled(record) for _, record in naming)
        return Start(next(number for number, record in naming if filled(record) >= max(most - 1, min(most, 2))), True)
    above = [number for number, _ in wide if number < first_data]
    if _names(first_record, anchor) and not as_position(anchor, width):  # the names may be numbers, such as years
        column = next(number for number, cell in enumerate(first_record) if _names([cell], anchor))
        if not any(record[column : column + 1] == [first_record[column]] for record in below(first_data)):
            return Start(first_data, True)
    if above:
        return Start(max(above, key=lambda number: min(filled(records[number]), usual - 1)), True)
    return Start(first_data, True) if header else without_header(first_data)
