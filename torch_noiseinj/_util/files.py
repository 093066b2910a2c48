"""Writing a file so that a kill or a full disk leaves the old contents or the new, never a part."""

import csv
import io
import itertools
import math
import os
import re
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

# The exceptions that zipfile, NumPy, pyarrow and openpyxl raise when they read a damaged file.
DAMAGE = (
    *(ValueError, KeyError, TypeError, EOFError, OSError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError, ParseError),
)
# How a formula begins. A number with a sign, such as -1e-5 or -12%, is none.
_FORMULA = re.compile(r"[=@\t\r]|[+-](?!(?:[\d.,]+(?:[eE][-+]?\d+)?%?|inf)\Z).", re.DOTALL)


def write_atomically(path: Path, contents: bytes | str) -> None:
    """Write a file so that a kill or a full disk leaves either the old contents or the new, never a part.

    The contents go to a temporary file, which then replaces ``path``. Missing folders are created.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(contents.encode() if isinstance(contents, str) else contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        # Name the file that the user knows, and not the temporary one.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def cell_text(value: Any) -> str:
    """Return a value as the text of a table's cell. Floats get 15 digits, and NaN and ``None`` give empty text."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.15g}"
    return "" if value is None else str(value)


def _csv_cell(value: Any) -> str:
    """Return a value as a CSV cell. Text that a spreadsheet would run as a formula gets a quote in front."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else cell_text(value)


def column_names(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return every key that any of the rows has, in the order of first appearance."""
    return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return rows as CSV, under a header with their keys. NaN, ``None`` and missing keys become empty cells."""
    if not rows:
        return ""
    text, names = io.StringIO(), column_names(rows)
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_cell, names))
    writer.writerows(map(_csv_cell, map(row.get, names)) for row in rows)
    return text.getvalue()
