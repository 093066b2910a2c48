"""Deciding which samples stay on disk, and learning about those in passes that hold only a few at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj.data.readers.names import positional_name
from torch_noiseinj.data.readers.on_disk import OnDisk
from torch_noiseinj.data.sample_files import Labelled, Samples
from torch_noiseinj.samples import streamed
from torch_noiseinj.samples.batches import Form
from torch_noiseinj.samples.repeats.inputs import MOST_TABLE_COLUMNS
from torch_noiseinj.samples.streamed import Rows, StreamedRows, a_few, pieces

_MOST_DRAWN_SHARE = 0.5  # if data.max_rows draws more of the samples than this, all of them are read
_PIECE_ENTRIES = 2**22
_COPIES_WHILE_LOADED = 3  # of samples that are read whole: as they are stored, as floats, and in a trial's split


def loaded(part: Labelled) -> Labelled:
    """Return a part with all its samples in memory, or raise ``MemoryError`` if they cannot fit."""
    if not isinstance(part.x, OnDisk):
        return part
    advice = f"{part.x.files[0].name} has missing values or keys for its columns, and so is read whole; save a part"
    check_memory(_COPIES_WHILE_LOADED * part.x.bytes_as_floats, CPU, advice)
    return part._replace(x=part.x.whole())


def held_or_streamed(samples: Samples, max_rows: int | None) -> Samples:
    """Read the samples that are on disk into memory, unless they are large or a trial uses only few of them.

    A small NPY file is always read, since that costs next to nothing.
    """

    def is_large(x: Any) -> bool:
        return isinstance(x, OnDisk) and x.bytes_as_floats > streamed.MOST_HELD_BYTES

    x, test = samples.train.x, samples.test
    is_costly = isinstance(x, OnDisk) and (is_large(x) or len(x.files) > 1)
    if is_costly and max_rows is not None and max_rows <= _MOST_DRAWN_SHARE * len(x):
        if test is not None and isinstance(test.x, OnDisk):
            test = test._replace(x=replace(test.x, is_read_in_part=True))
        return samples._replace(train=samples.train._replace(x=replace(x, is_read_in_part=True)), test=test)
    train, test = (part if part is None or is_large(part.x) else loaded(part) for part in (samples.train, test))
    return samples._replace(train=train, test=test)  # type: ignore[arg-type]


def raw_pieces(x: OnDisk) -> Iterator[np.ndarray]:
    """Yield all samples in order and as they are stored, a few megabytes at a time."""
    count = min(len(x), 1 + int(np.prod(x.shape)) // _PIECE_ENTRIES)
    return map(x.read, np.array_split(np.arange(len(x)), count))


def extremes(x: OnDisk) -> tuple[float, float, bool]:
    """Return the lowest and the highest value of all samples, and whether all values are whole numbers."""
    lows, highs, are_whole = zip(*((p.min(), p.max(), not (p % 1).any()) for p in raw_pieces(x)), strict=True)
    return float(np.min(lows)), float(np.max(highs)), all(are_whole)


def streamed_rows(x: OnDisk, flattened: Callable[[np.ndarray], tuple[Tensor, Form]]) -> tuple[StreamedRows, Form]:
    """Return the samples as flat rows that ``flattened`` makes whenever they are read, and the form of a sample."""

    def read(positions: np.ndarray) -> tuple[Tensor, Form]:
        values = x[positions]
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values).reshape(len(values), -1).all(1)).all():
            raise ValueError(f"x contains NaN or infinity, in sample {positions[~is_finite][0]}")
        return flattened(values)

    example, form = read(a_few(np.arange(len(x))))
    return StreamedRows(lambda positions: read(positions)[0], len(x), example.shape[1], example.dtype), form


def possible_counters(rows: Rows) -> dict[str, np.ndarray]:
    """Return by their names those columns of a matrix that could count its rows.

    In a wide matrix, those are two at each end. Of a streamed one, only columns of whole numbers are read.
    """
    width = rows.shape[1]
    columns = list(range(width)) if width <= MOST_TABLE_COLUMNS else [0, 1, width - 2, width - 1]
    if isinstance(rows, Tensor):
        return {positional_name(column + 1): rows.numpy()[:, column] for column in columns}
    has_fractions = a_few(rows).frac().any(0)
    columns = [column for column in columns if not has_fractions[column]]
    values = torch.cat([piece[:, columns] for piece in pieces(rows)]) if columns else torch.empty(len(rows), 0)
    return {positional_name(column + 1): each for column, each in zip(columns, values.numpy().T, strict=True)}
