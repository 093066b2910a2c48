"""Opening a text file, gzipped or not, and measuring it before any of it is parsed."""

import gzip
import re
from pathlib import Path
from typing import NamedTuple, TextIO

from torch_noiseinj.data.readers.limits import check_bytes, check_line

_CHUNK = 2**20  # characters that are read at once


class TextSize(NamedTuple):
    lines: int  # that are not empty
    has_quotes: bool


def open_text(path: Path, encoding: str) -> TextIO:
    return gzip.open(path, "rt", encoding=encoding) if path.suffix.lower() == ".gz" else open(path, encoding=encoding)


def plain_suffix(path: Path) -> str:
    """The suffix that tells the kind of a file, in lower case: ``.csv`` for both data.csv and data.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def measure(file: TextIO) -> TextSize:
    """Read through a file in little memory, refuse it as soon as it passes a limit, and go back to its start."""
    line_breaks = empty_lines = size = line_length = 0
    has_quotes, last = False, "\n"
    while chunk := file.read(_CHUNK):
        size += len(chunk)
        check_bytes(size, "unpacked, the file")
        first_break = chunk.find("\n")
        line_length += len(chunk) if first_break < 0 else first_break
        check_line(line_length, line_breaks + 1)
        if first_break >= 0:
            line_length = len(chunk) - chunk.rfind("\n") - 1
        line_breaks += chunk.count("\n")
        empty_lines += len(re.findall(r"\n(?=\n)", last + chunk))
        has_quotes, last = has_quotes or '"' in chunk, chunk[-1]
    file.seek(0)
    return TextSize(line_breaks - empty_lines + (last != "\n"), has_quotes)
