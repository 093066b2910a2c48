"""Limits on the size of a table, and opening a text file to measure it before any of it is parsed."""

import gzip
import zipfile
from pathlib import Path
from typing import TextIO

_CHUNK = 2**20  # characters that are read at once
MAX_BYTES = 10**9
MAX_CELLS = 5 * 10**7
MAX_LINE = 2 * 10**7  # characters


def check_cells(rows: int, columns: int) -> None:
    """Raise an error if a table of this shape has too many cells."""
    if rows * columns > MAX_CELLS:
        raise ValueError(
            f"{rows:,} rows of {columns:,} columns are past the limit of {MAX_CELLS:,} cells. Use fewer rows or columns"
        )


def check_bytes(size: int, what: str) -> None:
    """Raise an error if ``size`` bytes are too many. ``what`` names the file in the message."""
    if size > MAX_BYTES:
        raise ValueError(f"{what} is past the limit of {MAX_BYTES / 1e9:g} GB. Save a part of the table, and use that")


def check_archive(path: Path) -> None:
    """Raise an error if the contents of a zip archive, such as an xlsx file, are too large once unpacked."""
    with zipfile.ZipFile(path) as archive:
        check_bytes(sum(member.file_size for member in archive.infolist()), "unpacked, the file")


def open_text(path: Path, encoding: str) -> TextIO:
    """Open a text file for reading, and unpack it on the way if its name ends in .gz."""
    return gzip.open(path, "rt", encoding=encoding) if path.suffix.lower() == ".gz" else open(path, encoding=encoding)


def plain_suffix(path: Path) -> str:
    """Return a file's suffix in lower case and without .gz: ``.csv`` for both data.csv and data.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def count_lines(file: TextIO) -> int:
    """Count the lines of a file that are not empty, in little memory, and then rewind it.

    An error is raised as soon as the file, or one of its lines, is past its size limit.
    """
    line_breaks = empty_lines = size = 0
    last_line = ""  # as far as it has been read
    while chunk := file.read(_CHUNK):
        size += len(chunk)
        check_bytes(size, "unpacked, the file")
        lines = (last_line + chunk).split("\n")
        if len(longest := max(lines, key=len)) > MAX_LINE:
            number = line_breaks + lines.index(longest) + 1
            raise ValueError(f"line {number:,} of the file is past the limit of {MAX_LINE:,} characters")
        last_line = lines.pop()
        line_breaks, empty_lines = line_breaks + len(lines), empty_lines + lines.count("")
    file.seek(0)
    return line_breaks - empty_lines + (1 if last_line else 0)  # the file may end without a line break
