"""Writing a file so that a kill or a full disk leaves the old contents or the new, never a part."""

import csv
import io
import os
import re
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Mapping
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


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if value != value else f"{value:.15g}"
    if isinstance(value, str) and _FORMULA.match(value):
        return "'" + value  # a spreadsheet would run it as a formula
    return value


def csv_text(rows: Iterable[Mapping[str, Any]]) -> str:
    """Rows with the same keys as CSV. NaN and ``None`` become empty cells."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for number, row in enumerate(rows):
        if number == 0:
            writer.writerow(map(_cell, row))
        writer.writerow(map(_cell, row.values()))
    return text.getvalue()
