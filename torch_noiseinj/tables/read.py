"""From a file to named columns of cells. What the cells mean is decided elsewhere."""

import codecs
import collections
import gzip
import io
import re
import zlib
from collections.abc import Callable
from pathlib import Path

import arff
import numpy as np
import pandas as pd
import pyarrow.parquet

from torch_noiseinj.files import DAMAGE
from torch_noiseinj.tables.grids import Cells, Request
from torch_noiseinj.tables.limits import check_archive, check_bytes, check_cells
from torch_noiseinj.tables.sheets import read_spreadsheet
from torch_noiseinj.tables.text import check_lines, open_text, read_text

_NOT_READ = dict.fromkeys((".xls", ".ods", ".numbers", ".json", ".jsonl"), "save it as CSV or xlsx first")
_NOT_READ |= dict.fromkeys((".zip", ".bz2", ".xz", ".7z", ".tar", ".tgz"), "unpack it first")
# liac-arff would cut 1.7 to 1 in an integer attribute, and knows neither ranges nor dates.
_ARFF_TYPE = r"""(?im)^(\s*@attribute\s+(?:'.*?'|".*?"|\S+)\s+)(?:{})\b.*$"""


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))


def with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """An index with a name is a column like any other."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def cells_of(frame: pd.DataFrame) -> Cells:
    """An index of dates without a name is no column, but it may show that the rows are a series."""
    rows = numbered(with_named_index(frame))
    index = frame.index.to_timestamp() if isinstance(frame.index, pd.PeriodIndex) else frame.index
    return Cells(rows, [], index_dates=pd.Series(index, rows.index) if isinstance(index, pd.DatetimeIndex) else None)


def named(frame: pd.DataFrame) -> pd.DataFrame:
    """Give every column a distinct name; one without any becomes ``unnamed N``."""
    names = [str(name).strip() or f"unnamed {number}" for number, name in enumerate(frame.columns, 1)]
    if repeated := sorted(name for name, count in collections.Counter(names).items() if count > 1):
        raise ValueError(f"the header repeats {', '.join(map(repr, repeated))}; give each column its own name")
    return frame.set_axis(names, axis=1)


def _read_parquet(path: Path, request: Request) -> Cells:
    metadata = pyarrow.parquet.read_metadata(path)
    check_cells(metadata.num_rows, metadata.num_columns)
    frame = pd.read_parquet(path)
    # Parquet itself keeps only categories of text; pandas notes the others beside it.
    for column in (metadata.schema.to_arrow_schema().pandas_metadata or {}).get("columns", []):
        if column["pandas_type"] == "categorical" and column["name"] in frame:
            frame[column["name"]] = frame[column["name"]].astype("category")
    return cells_of(frame)


def _read_arrays(path: Path, request: Request) -> Cells:
    """A vector is a column under its own name, and a matrix X gives the columns X0, X1, ..."""
    check_archive(path)
    with np.load(path, allow_pickle=False) as stored:
        arrays = dict(stored)
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or any(len(s) not in (1, 2) for s in shapes.values()):
        raise ValueError(
            f"it must hold vectors and matrices with one row for each sample, but has {shapes}; for other shapes, set "
            "data=images or data=arrays"
        )
    frames = [pd.DataFrame(array.astype(str) if array.dtype.kind == "S" else array) for array in arrays.values()]
    for name, frame in zip(arrays, frames, strict=True):
        frame.columns = [name] if frame.shape[1] == 1 else [f"{name}{number}" for number in frame.columns]
    return Cells(numbered(pd.concat(frames, axis=1)), [])


def _read_arff(path: Path, request: Request) -> Cells:
    with open_text(path, request.options.encoding) as file:
        check_lines(file, 1)
        text = file.read()
    head, _, body = text.lower().partition("@data")
    check_cells(body.count("\n"), head.count("@attribute") - request.dropped)
    for types, plain in (("integer|real|numeric", "numeric"), ("date", "string")):
        text = re.sub(_ARFF_TYPE.format(types), rf"\g<1>{plain}", text)
    try:
        stored = arff.load(io.StringIO(text))
    except arff.ArffException as error:
        raise ValueError(f"cannot read {path.name} as ARFF: {error}") from error
    frame = pd.DataFrame(stored["data"], columns=[name for name, _ in stored["attributes"]])
    nominal = {name: "category" for name, kind in stored["attributes"] if isinstance(kind, list)}
    return Cells(numbered(frame.astype(nominal)), [])


_BINARY: dict[str, Callable[[Path, Request], Cells]] = {
    ".parquet": _read_parquet,
    ".pq": _read_parquet,
    ".npz": _read_arrays,
    ".xlsx": read_spreadsheet,
    ".xlsm": read_spreadsheet,
}


def _read_binary(path: Path, request: Request) -> Cells:
    try:
        return _BINARY[path.suffix.lower()](path, request)
    except DAMAGE as error:
        raise ValueError(f"cannot read {path.name}: {error}") from error


def _read_characters(path: Path, request: Request) -> Cells:
    reader = _read_arff if path.name.lower().removesuffix(".gz").endswith(".arff") else read_text
    try:
        codecs.lookup(request.options.encoding)
    except LookupError as error:
        raise ValueError(f"{request.option('encoding')}: {error}") from None
    try:
        return reader(path, request)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"cannot unpack {path.name}: {error}") from error
    except UnicodeError as error:
        raise ValueError(
            f"{path.name} is not text in the encoding {request.options.encoding}. Set {request.option('encoding')}: "
            "files from Windows are often cp1252, and Excel's Unicode text is utf-16"
        ) from error


def read_table(path: Path, request: Request) -> Cells:
    """Read delimited text or ARFF, gzipped or not, or xlsx, Parquet or NPZ."""
    if path.is_dir():
        raise ValueError(f"{str(path)!r} is a folder; name one file, or set data=images")
    if not path.is_file():
        raise ValueError(f"there is no file {str(path)!r}")
    if advice := _NOT_READ.get(path.suffix.lower()):
        raise ValueError(f"{path.name} is a kind of file that is not read; {advice}")
    check_bytes(path.stat().st_size, path.name)
    cells = (_read_binary if path.suffix.lower() in _BINARY else _read_characters)(path, request)
    return cells._replace(frame=named(cells.frame))
