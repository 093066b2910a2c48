"""Limits on the size of a table. Each check raises a ``ValueError`` if its limit is passed."""

import zipfile
from pathlib import Path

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


def check_line(length: int, number: int) -> None:
    """Raise an error if line ``number``, of ``length`` characters, is too long."""
    if length > MAX_LINE:
        raise ValueError(f"line {number:,} of the file is past the limit of {MAX_LINE:,} characters")


def check_archive(path: Path) -> None:
    """Raise an error if the contents of a zip archive, such as an xlsx file, are too large once unpacked."""
    with zipfile.ZipFile(path) as archive:
        check_bytes(sum(member.file_size for member in archive.infolist()), "unpacked, the file")
