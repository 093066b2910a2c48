"""Opening a text file, gzipped or not, and measuring it before any of it is parsed."""

import gzip
import re
from pathlib import Path
from typing import NamedTuple, TextIO

from torch_noiseinj.data.readers.limits import check_bytes, check_line

_CHUNK = 2**20  # characters that are read at once


class TextSize(NamedTuple):
    """What one pass through a text file shows, before it is parsed."""

    lines: int  # the number of lines that are not empty
    has_quotes: bool


def open_text(path: Path, encoding: str) -> TextIO:
    """Open a text file for reading, and unpack it on the way if its name ends in .gz."""
    return gzip.open(path, "rt", encoding=encoding) if path.suffix.lower() == ".gz" else open(path, encoding=encoding)


def plain_suffix(path: Path) -> str:
    """Return a file's suffix in lower case and without .gz: ``.csv`` for both data.csv and data.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def measure_text(file: TextIO) -> TextSize:
    """Count a file's lines and look for quotes, in little memory, and then rewind it.

    An error is raised as soon as the file, or one of its lines, is past its size limit.
    """
    line_breaks = empty_lines = size = line_length = 0
    has_quotes, last_character = False, "\n"
    while chunk := file.read(_CHUNK):
        size += len(chunk)
        check_bytes(size, "unpacked, the file")
        first_break = chunk.find("\n")
        line_length += len(chunk) if first_break < 0 else first_break
        check_line(line_length, line_breaks + 1)
        if first_break >= 0:
            line_length = len(chunk) - chunk.rfind("\n") - 1
        line_breaks += chunk.count("\n")
        empty_lines += len(re.findall(r"\n(?=\n)", last_character + chunk))
        has_quotes, last_character = has_quotes or '"' in chunk, chunk[-1]
    file.seek(0)
    lines = line_breaks if last_character == "\n" else line_breaks + 1
    return TextSize(lines - empty_lines, has_quotes)
