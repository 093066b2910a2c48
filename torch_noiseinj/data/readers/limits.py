"""The largest tables that are read."""

import zipfile
from pathlib import Path

MAX_BYTES = 10**9
MAX_CELLS = 5 * 10**7
MAX_LINE = 2 * 10**7  # characters


def check_cells(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise ValueError(f"{rows:,} rows of {columns:,} columns are past the limit of {MAX_CELLS:,} cells")


def check_bytes(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{what} is past the limit of {MAX_BYTES / 1e9:g} GB")


def check_line(length: int, number: int) -> None:
    if length > MAX_LINE:
        raise ValueError(f"line {number:,} of the file is past the limit of {MAX_LINE:,} characters")


def check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_bytes(sum(member.file_size for member in archive.infolist()), "unpacked, it")
