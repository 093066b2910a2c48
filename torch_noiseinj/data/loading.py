"""From the keys of a run, or from what a caller holds in memory, to a data set."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from torch_noiseinj._util.tensors import is_sparse
from torch_noiseinj.config.data import COLUMN_KEYS, DataOptions, SourceOptions
from torch_noiseinj.data.arrays import are_pillow_images, array_dataset
from torch_noiseinj.data.dataset import Dataset
from torch_noiseinj.data.readers.grids import cells_of
from torch_noiseinj.data.readers.images import common_shape, read_images, read_new_images
from torch_noiseinj.data.readers.on_disk import OnDisk
from torch_noiseinj.data.readers.options import ReadRequest
from torch_noiseinj.data.readers.table_files import format_of, read_table
from torch_noiseinj.data.sample_files import Samples, read_samples
from torch_noiseinj.data.streaming import held_or_streamed, loaded, raw_pieces
from torch_noiseinj.data.tables import matrix_dataset, table_dataset
from torch_noiseinj.features import FEATURE_MAPS, Frozen


class Frames(NamedTuple):
    """A table in memory, with the target among its columns."""

    train: pd.DataFrame
    test: pd.DataFrame | None = None


def _refuse_unused(data: DataOptions, used: tuple[str, ...], has_test: bool, what: str) -> None:
    """Raise an error if the user set a ``data`` key outside ``used``. ``what`` names the data in the message.

    ``data.test_fraction`` is allowed too, unless the data has a test part of its own.
    """
    data.refuse_unused((*used, "test_fraction"), what)
    if has_test:
        data.refuse_unused(used, "data with its own test part")


def load_table(options: SourceOptions, frames: Frames | None = None) -> Dataset:
    """Return the data set of the table in ``frames``, or without those, of the one in the file ``data.path``."""
    data = options.data
    used_keys: tuple[str, ...] = (*COLUMN_KEYS, "text", "target")
    test: Path | pd.DataFrame | None = None if frames is None else frames.test
    if test is None and data.test_path is not None:
        test = Path(data.test_path).expanduser()
        try:
            used_keys = (*used_keys, "test_path", *format_of(test).options)
        except ValueError as error:
            raise ValueError(f"data.test_path: {error}") from None
    if frames is not None:
        _refuse_unused(data, used_keys, test is not None, "a table that is in memory")
        return table_dataset(cells_of(frames.train), ReadRequest(data, data.target or "target", "data."), test, options)
    if data.path is None:
        raise ValueError("data=table needs data.path=FILE")
    path = Path(data.path).expanduser()
    file_format = format_of(path)
    _refuse_unused(data, (*used_keys, "path", *file_format.options), test is not None, path.name)
    if (target := data.target or file_format.default_target) is None:
        raise ValueError("data=table needs data.target=COLUMN, the column to predict")
    request = ReadRequest(data, target, "data.", dropped=len(data.drop))
    return table_dataset(read_table(path, request), request, test, options)


def load_bundled_table(options: SourceOptions) -> Dataset:
    """Return the data set of the table that scikit-learn bundles under the name ``data.name``."""
    from sklearn import datasets  # slow to import

    return load_table(options, Frames(getattr(datasets, f"load_{options.data.name}")(as_frame=True).frame))


def _is_matrix(x: Any) -> bool:
    """Return whether ``x`` is a dense batch in which each sample is a flat row."""
    if is_sparse(x) or (isinstance(x, list | tuple) and not x):
        return False
    return np.ndim(x[0]) == 1 if isinstance(x, list | tuple) else np.ndim(x) == 2


def _needs_a_table(x: Any, data: DataOptions) -> bool:
    """Return whether a matrix must be read as a table: keys name its columns, or it has missing values or text."""
    if any(map(data.is_set, COLUMN_KEYS)):
        return True
    if isinstance(x, OnDisk):
        return any(_needs_a_table(piece, data) for piece in raw_pieces(x))
    if torch.is_tensor(x):
        return bool(x.isnan().any())
    values = np.asarray(x)
    return values.dtype.kind in "OU" or (values.dtype.kind == "f" and bool(np.isnan(values).any()))


def _with_pixels(samples: Samples, data: DataOptions) -> Samples:
    """Convert samples that are Pillow's images into arrays of pixels, just as image files are read."""
    shape, notes = common_shape(samples.train.x, data.image_size)
    pixels, test = read_images(samples.train.x, shape), samples.test
    if test is not None and are_pillow_images(test.x):
        test = test._replace(x=read_new_images(test.x, shape, pixels.deep_range))
    train = samples.train._replace(x=pixels.values)
    return Samples(train, test, (*samples.notes, *notes), ("image_size",), pixels.deep_range)


def load_arrays(options: SourceOptions, samples: Samples | None = None) -> Dataset:
    """Turn arrays or images into a data set. Unless ``samples`` are given, they are read from ``data.path``."""
    data = options.data
    samples = samples or held_or_streamed(read_samples(options), data.max_rows)
    if are_pillow_images(samples.train.x):
        samples = _with_pixels(samples, data)
    parts = [part.x for part in (samples.train, samples.test) if part is not None]
    has_test = samples.test is not None
    is_matrix = data.name != "images" and all(map(_is_matrix, parts))
    is_for_network = any(issubclass(FEATURE_MAPS[name], Frozen) for name in options.features)
    options = options.with_default_scaling("each" if is_matrix and not is_for_network else "none")
    if not is_matrix:
        _refuse_unused(data, samples.used_keys, has_test, "these samples")
        return array_dataset(samples, options)
    _refuse_unused(data, (*samples.used_keys, *COLUMN_KEYS), has_test, "a matrix")
    if any(_needs_a_table(x, data) for x in parts):
        return matrix_dataset(
            samples._replace(train=loaded(samples.train), test=samples.test and loaded(samples.test)), options
        )
    return array_dataset(samples, options)
