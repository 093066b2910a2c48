"""From a file to named columns of cells. What the cells mean is the business of ``columns.py``."""

import csv
import difflib
import io
import itertools
import unicodedata
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet

MAX_BYTES = 10**9
MAX_CELLS = 5 * 10**7
_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
_HEADER_WITHIN = 50  # lines
_SPREADSHEETS = {".xlsx", ".xls", ".ods", ".numbers"}


def fold(name: object) -> str:
    """A column's name without what people do not see or mind: case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("_", " ").casefold().split()).lstrip("\ufeff")


def _no_such_column(name: str, names: list[str], option: str) -> str:
    close = difflib.get_close_matches(name, names, 1)
    listed = ", ".join(repr(each[:30]) for each in names[:12]) + ", ..." * (len(names) > 12)
    return (
        f"{option}: there is no column {name!r}. "
        + (f"Did you mean {close[0]!r}? " if close else "")
        + f"The columns are {listed}"
    )


def find_column(names: Iterable[str], name: str, option: str) -> str:
    names = list(names)
    matches = [name] if name in names else [each for each in names if fold(each) == fold(name)]
    if len(matches) > 1:
        raise ValueError(f"{option}: {name!r} could be any of {matches}; give its exact name")
    if not matches:
        raise ValueError(_no_such_column(name, names, option))
    return matches[0]


def check_cells(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise ValueError(f"{rows:,} rows of {columns:,} columns are past the limit of {MAX_CELLS:,} cells")


def read_table(path: Path, anchor: str, delimiter: str | None, encoding: str, prefix: str) -> pd.DataFrame:
    """Read CSV, TSV, Parquet or NPZ. The index holds the line or row numbers, for messages.

    The header of a text file is the first line that names the column ``anchor``; that also settles the
    delimiter. ``prefix`` is how the caller's options start: ``data.`` or ``--``.
    """
    if not path.is_file():
        raise ValueError(f"there is no file {str(path)!r}")
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS:
        raise ValueError(f"{path.name} is a spreadsheet; save it as CSV first")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path.name} is past the limit of {MAX_BYTES / 1e9:g} GB")
    if suffix not in (".parquet", ".pq", ".npz"):
        return named(_read_text(path, anchor, delimiter, encoding, prefix))
    try:
        frame = _read_arrays(path) if suffix == ".npz" else _read_parquet(path)
    except (ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {path.name}: {error}") from error
    return named(numbered(frame))


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))


def named(frame: pd.DataFrame) -> pd.DataFrame:
    """Give every column a distinct name; one without any becomes ``unnamed N``."""
    names = [str(name).strip() or f"unnamed {number}" for number, name in enumerate(frame.columns, 1)]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"the header repeats {', '.join(map(repr, repeated))}; give each column its own name")
    return frame.set_axis(names, axis=1)


def _read_parquet(path: Path) -> pd.DataFrame:
    metadata = pyarrow.parquet.read_metadata(path)
    check_cells(metadata.num_rows, metadata.num_columns)
    return pd.read_parquet(path)


def _read_arrays(path: Path) -> pd.DataFrame:
    """A vector is a column under its own name, and a matrix X gives the columns X0, X1, ..."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise ValueError(f"unpacked, it is past the limit of {MAX_BYTES / 1e9:g} GB")
    with np.load(path, allow_pickle=False) as stored:
        arrays = dict(stored)
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or any(len(s) not in (1, 2) for s in shapes.values()):
        raise ValueError(f"it must hold vectors and matrices with one row for each sample, but has {shapes}")
    frames = [pd.DataFrame(array.astype(str) if array.dtype.kind == "S" else array) for array in arrays.values()]
    for name, frame in zip(arrays, frames, strict=True):
        frame.columns = [name] if frame.shape[1] == 1 else [f"{name}{number}" for number in frame.columns]
    return pd.concat(frames, axis=1)


def _filled(record: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in record)


def _find_header(head: str, anchor: str, delimiters: list[str], prefix: str) -> tuple[int, str]:
    """The number of records above the header, and the delimiter."""
    found, widest = [], [""]
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        records = [(number, record) for number, record in enumerate(reader) if _filled(record)]
        for (number, record), (_, below) in itertools.pairwise([*records, (0, [])]):
            if _filled(record) >= _filled(below) - 1:  # a title is narrower than what follows it
                widest = record if _filled(record) > _filled(widest) + (len(widest) > 1) else widest
                if fold(anchor) in map(fold, record):
                    found.append((-_filled(record), number, delimiter))
    if not found:
        raise ValueError(
            _no_such_column(anchor, widest, f"{prefix}target" if prefix == "data." else "the model's input")
            + f". If they look wrong, the file needs a header line, or {prefix}delimiter or {prefix}encoding"
        )
    return min(found)[1:]


def _read_text(path: Path, anchor: str, delimiter: str | None, encoding: str, prefix: str) -> pd.DataFrame:
    delimiter = _DELIMITERS.get(delimiter or "", delimiter)
    if delimiter is not None and len(delimiter) != 1:
        raise ValueError(f"{prefix}delimiter must be one character, or one of {', '.join(_DELIMITERS)}")
    try:
        with open(path, encoding=encoding) as file:
            head = "".join(itertools.islice(file, _HEADER_WITHIN))
            if not head.strip():
                raise ValueError(f"{path.name} is empty")
            above, delimiter = _find_header(head, anchor, [delimiter] if delimiter else list(",;\t|"), prefix)
            file.seek(0)
            frame = pd.read_csv(
                file,
                sep=delimiter,
                header=None,
                skiprows=above,
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path.name} is not text in the encoding {encoding}. Set {prefix}encoding: files from Windows are "
            "often cp1252, and Excel's Unicode text is utf-16"
        ) from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(
            f"{path.name} does not split evenly at {delimiter!r} ({str(error).split('C error: ')[-1].strip()}). "
            f"Look for an unquoted decimal comma or a stray quote there, or set {prefix}delimiter"
        ) from error
    frame = frame.apply(lambda column: column.str.strip())
    frame.index = pd.RangeIndex(above + 1, above + 1 + len(frame), name="line")
    filled = frame != ""
    frame = frame.loc[filled.any(axis=1), filled.any(axis=0)]
    rows = frame.iloc[1:].set_axis(frame.iloc[0].tolist(), axis=1)
    rows.attrs["blank lines"] = int(frame.index[-1] - frame.index[0] - len(rows))  # between the header and the end
    return rows
