"""From a file of any supported kind to named columns of cells."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import arff
import numpy as np
import pandas as pd
import pyarrow.parquet

from torch_noiseinj._util.files import DAMAGE
from torch_noiseinj.data.readers import array_files
from torch_noiseinj.data.readers.delimited import read_delimited
from torch_noiseinj.data.readers.grids import Cells, ReadRequest, cells_of
from torch_noiseinj.data.readers.libsvm import is_libsvm, read_libsvm
from torch_noiseinj.data.readers.limits import (
    check_archive,
    check_bytes,
    check_cells,
    count_lines,
    open_text,
    plain_suffix,
)
from torch_noiseinj.data.readers.sheets import read_spreadsheet

_ADVICE_FOR_UNSUPPORTED = dict.fromkeys((".xls", ".ods", ".numbers"), "save it as CSV or xlsx first")
_ADVICE_FOR_UNSUPPORTED[".json"] = "save it as CSV, or as JSON Lines with the suffix .jsonl"
_ADVICE_FOR_UNSUPPORTED |= dict.fromkeys((".zip", ".bz2", ".xz", ".7z", ".tar", ".tgz"), "unpack it first")
# Matches the declaration of an ARFF attribute of given types, so that its type can be replaced by a plainer one:
# liac-arff would cut 1.7 to 1 in an integer attribute, and knows neither ranges nor dates.
_ARFF_TYPE = r"""(?im)^(\s*@attribute\s+(?:'.*?'|".*?"|\S+)\s+)(?:{})\b.*$"""


class TableFormat(NamedTuple):
    """A kind of file that holds a table, with the function that reads it."""

    read: Callable[[Path, ReadRequest], Cells]
    options: tuple[str, ...] = ()  # the options for reading that apply to this kind of file, such as "sheet"
    default_target: str | None = None  # the column to predict if the user names none
    damage: tuple[type[BaseException], ...] = ()  # the errors by which its reader shows that a file is damaged


def _read_parquet(path: Path, request: ReadRequest) -> Cells:
    """Read a Parquet file, checking its size first, and keeping the categorical types that pandas stored."""
    metadata = pyarrow.parquet.read_metadata(path)
    schema = metadata.schema.to_arrow_schema()
    check_cells(metadata.num_rows, len(schema))
    frame = pd.read_parquet(path)
    # Parquet itself keeps only categories of text; pandas notes the others beside it.
    for column in (schema.pandas_metadata or {}).get("columns", []):
        if column["pandas_type"] == "categorical" and column["name"] in frame:
            frame[column["name"]] = frame[column["name"]].astype("category")
    return cells_of(frame)


def _read_arrays(path: Path, request: ReadRequest) -> Cells:
    """Read a file of arrays as a table. A vector is a column under its own name, and a matrix X gives X0, X1, ..."""
    if path.suffix.lower() == ".npz":
        with contextlib.suppress(zipfile.BadZipFile, NotImplementedError):  # reading it then says what is wrong
            check_archive(path)
    arrays = array_files.read_arrays(path)
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or any(len(shape) not in (1, 2) for shape in shapes.values()):
        raise ValueError(
            f"{path.name} must hold vectors and matrices with one row for each sample, but has {shapes}; for other "
            "shapes, set data=images or data=arrays"
        )
    check_cells(rows=1, columns=sum(int(np.prod(shape)) for shape in shapes.values()))
    frames = [pd.DataFrame(array_files.as_dense(array)) for array in arrays.values()]
    for name, frame in zip(arrays, frames, strict=True):
        frame.columns = [name] if frame.shape[1] == 1 else [f"{name}{number}" for number in frame.columns]
    return cells_of(pd.concat(frames, axis=1))


def _read_libsvm(path: Path, request: ReadRequest) -> Cells:
    """Read a LIBSVM file as a dense table with the columns ``label``, ``x1``, ``x2``, ... Absent entries are 0."""
    samples = read_libsvm(path)
    first_index = samples.first_index
    rows, end_index = samples.x.shape
    try:
        check_cells(rows, end_index)
    except ValueError as error:
        raise ValueError(f"{error}. To keep the file sparse, set data=arrays features=identity") from None
    names = [f"x{index}" for index in range(first_index, end_index)]
    frame = pd.DataFrame(samples.columns(first_index).toarray(), columns=names)
    # A fitted model may need columns that this file never mentions, since they are 0 in all its rows.
    absent = [name for name in request.needed if name not in frame and re.fullmatch(r"x\d+", name)]
    frame = frame.reindex(columns=[*frame, *absent], fill_value=0.0)
    return cells_of(pd.concat([pd.Series(samples.y, name="label"), frame], axis=1))


def _read_arff(path: Path, request: ReadRequest) -> Cells:
    """Read a file in Weka's ARFF format. Its nominal attributes become categorical columns."""
    with open_text(path, request.options.encoding) as file:
        count_lines(file)  # which refuses a file that is too large
        text = file.read()
    head, _, body = text.lower().partition("@data")
    check_cells(body.count("\n"), head.count("@attribute") - request.dropped)
    # Declare plainer types, because the parser would cut 1.7 to 1 in an integer attribute, and knows no dates.
    for types, plain in (("integer|real|numeric", "numeric"), ("date", "string")):
        text = re.sub(_ARFF_TYPE.format(types), rf"\g<1>{plain}", text)
    try:
        stored = arff.load(io.StringIO(text))
    except arff.ArffException as error:
        raise ValueError(f"cannot read {path.name} as ARFF: {error}") from error
    frame = pd.DataFrame(stored["data"], columns=[name for name, _ in stored["attributes"]])
    nominal = {name: "category" for name, kind in stored["attributes"] if isinstance(kind, list)}
    return cells_of(frame.astype(nominal))


def _read_json_lines(path: Path, request: ReadRequest) -> Cells:
    """Read a file with one JSON object on each line. The objects' keys become the columns."""
    records = {}
    with open_text(path, request.options.encoding) as file:
        rows = count_lines(file)
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                records[number] = json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} of {path.name} is not JSON: {error.msg}") from None
            if not isinstance(records[number], dict):
                raise ValueError(f"line {number} of {path.name} must be an object, with a name for each value")
            check_cells(rows, len(records[number]) - request.dropped)
    names = {name for record in records.values() for name in record}
    check_cells(rows, len(names) - request.dropped)
    cells = cells_of(pd.DataFrame(list(records.values())))
    return cells._replace(frame=cells.frame.set_axis(pd.Index(list(records), name="line")))


_DELIMITED = TableFormat(read_delimited, ("encoding", "delimiter", "header", "multiline"))
_LIBSVM = TableFormat(_read_libsvm, default_target="label")
_FORMATS = {
    **dict.fromkeys((".parquet", ".pq"), TableFormat(_read_parquet, damage=DAMAGE)),
    **dict.fromkeys((".xlsx", ".xlsm"), TableFormat(read_spreadsheet, ("sheet", "header"), damage=DAMAGE)),
    **dict.fromkeys((".jsonl", ".ndjson"), TableFormat(_read_json_lines, ("encoding",))),
    **dict.fromkeys(array_files.SUFFIXES, TableFormat(_read_arrays, default_target="y")),
    ".arff": TableFormat(_read_arff, ("encoding",)),
}
TABLE_SUFFIXES = {".csv", ".tsv", *_FORMATS} - {*array_files.SUFFIXES}


def format_of(path: Path) -> TableFormat:
    """Return the format of a file, by its suffix. Any other file is LIBSVM if it looks so, or else delimited text."""
    if path.is_dir():
        raise ValueError(f"{str(path)!r} is a folder; name one file, or set data=images")
    if not path.is_file():
        raise ValueError(f"there is no file {str(path)!r}")
    if advice := _ADVICE_FOR_UNSUPPORTED.get(plain_suffix(path)):
        raise ValueError(f"{path.name} is a kind of file that is not read; {advice}")
    return _FORMATS.get(plain_suffix(path)) or (_LIBSVM if is_libsvm(path) else _DELIMITED)


def read_table(path: Path, request: ReadRequest) -> Cells:
    """Read a file of any supported format into named columns of cells, or raise a ``ValueError`` that says why not."""
    file_format = format_of(path)
    check_bytes(path.stat().st_size, path.name)
    try:
        codecs.lookup(request.options.encoding)
    except LookupError as error:
        raise ValueError(f"{request.option('encoding')}: {error}") from None
    try:
        return file_format.read(path, request)
    except file_format.damage as error:
        raise ValueError(f"cannot read {path.name}: {error}") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"cannot unpack {path.name}: {error}. It may be damaged or incomplete") from error
    except UnicodeError as error:
        raise ValueError(
            f"{path.name} is not text in the encoding {request.options.encoding}. Set {request.option('encoding')}: "
            "files from Windows are often cp1252, and Excel's Unicode text is utf-16"
        ) from error
