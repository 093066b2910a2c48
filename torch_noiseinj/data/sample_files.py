"""From a file of arrays, or a folder of images, to samples with their targets, and to a test part if it has one."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.dataset import is_for_linear_model
from torch_noiseinj.data.image_labels import LabelledFiles, find_label_table, label_by_folders, label_by_table
from torch_noiseinj.data.readers.array_files import as_dense, read_arrays
from torch_noiseinj.data.readers.folders import TEST_NAMES, PartPaths, idx_parts, image_parts, images_in
from torch_noiseinj.data.readers.images import PixelRange, common_shape, deep_range_of, images_on_disk
from torch_noiseinj.data.readers.libsvm import is_libsvm, read_libsvm
from torch_noiseinj.data.readers.limits import MAX_CELLS
from torch_noiseinj.data.readers.names import errors_about, listed
from torch_noiseinj.data.readers.on_disk import OnDisk
from torch_noiseinj.data.readers.table_files import format_of
from torch_noiseinj.samples import streamed

# The names under which a file of several arrays may hold its inputs and its targets, in order of preference.
_INPUT_NAMES = ("x", "images", "inputs", "data", "features", "embeddings", "fea", "arr_0")
_TARGET_NAMES = ("y", "labels", "label", "targets", "target", "gnd", "arr_1")
_FILE_KEYS = ("path", "test_path", "target")  # the data keys that apply to a file of arrays
_MOST_DRAWN_SHARE = 0.5  # if data.max_rows draws more of the samples than this, all of them are read
_COPIES_WHILE_LOADED = 3  # of samples that are read whole: as they are stored, as floats, and in a trial's split


class Labelled(NamedTuple):
    """The inputs and the targets of a training or a test part, in whatever form they were given."""

    x: Any
    y: Any
    groups: Any = None
    files: list[str] | None = None  # the names of the images


class Samples(NamedTuple):
    """Samples that have been read, or given in memory, and not yet checked."""

    train: Labelled
    test: Labelled | None = None
    notes: tuple[str, ...] = ()
    used_keys: tuple[str, ...] = ()  # the ``data`` keys that applied in reading them; setting others is an error
    deep_range: PixelRange | None = None  # by which images of more than 8 bits have been scaled
    first_index: int = 1  # from which a LIBSVM file counts its columns

    def with_inputs(self, convert: Callable[[Any], Any]) -> "Samples":
        """Return these samples with the inputs of the training part and any test part passed through ``convert``."""
        train, test = self.train, self.test
        return self._replace(train=train._replace(x=convert(train.x)), test=test and test._replace(x=convert(test.x)))


def _find_array(arrays: Mapping[str, Any], names: tuple[str, ...], part: str = "") -> Any:
    """Return the first array with one of the ``names``, such as x, or ``None``.

    With a ``part`` such as "train", the name must be one like x_train or trainX. Case and underscores are ignored.
    """
    folded = {str(name).lower().replace("_", ""): array for name, array in arrays.items()}
    spellings = (spelling.lower().replace("_", "") for name in names for spelling in (name + part, part + name))
    return next((folded[spelling] for spelling in spellings if spelling in folded), None)


def inputs_in(path: Path, first_index: int, shape: tuple[int, ...] | None) -> Any:
    """Read the inputs from a file of new samples, in LIBSVM's format or of arrays.

    A LIBSVM file does not state its columns, so they follow the model's ``first_index`` and the ``shape`` of its
    samples.
    """
    if is_libsvm(path):
        return read_libsvm(path).columns(first_index, width=shape[0] if shape else None)
    arrays = read_arrays(path)
    inputs = next(iter(arrays.values())) if len(arrays) == 1 else _find_array(arrays, _INPUT_NAMES)
    if inputs is None:
        raise ValueError(f"{path.name} holds {listed(arrays)}; name its inputs x")
    return inputs


def _labels_beside(path: Path) -> Path:
    """Return the file of targets that belongs to a file of inputs, or raise an error if it does not exist.

    train-images-idx3-ubyte has train-labels-idx1-ubyte, and x_test.npy has y_test.npy.
    """
    name = re.sub(r"(?i)images", "labels", path.name).replace("idx3", "idx1")
    labels_path = path.with_name(re.sub(r"(?<![A-Za-z])[xX](?![A-Za-z])", "y", name))
    if labels_path == path or not labels_path.is_file():
        alternative = "" if labels_path == path else f", or put a {labels_path.name} beside it"
        raise ValueError(f"{path.name} has no targets; set data.target to their file{alternative}")
    return labels_path


def _read_libsvm_samples(path: Path, target: str | None, training: Samples | None) -> Samples:
    """Read a LIBSVM file. A test file gets the same columns as its ``training`` samples."""
    if target not in (None, "1", "label"):
        raise ValueError(f"the target of {path.name} is the first field of each line; leave out data.target")
    stored = read_libsvm(path)
    first_index = stored.first_index if training is None else training.first_index
    width = None if training is None else training.train.x.shape[1]
    return Samples(Labelled(stored.columns(first_index, width), stored.y), first_index=first_index)


def _samples_in_arrays(arrays: Mapping[str, Any], target: str | None, file_name: str) -> Samples:
    """Pick the inputs and the targets from a file's named arrays, and a test part too if it has such as x_test."""
    target_names = (target,) if target else _TARGET_NAMES
    parts = {}
    for part in ("", "train", *TEST_NAMES):  # "" finds the plain names, such as x and y
        x, y = _find_array(arrays, _INPUT_NAMES, part), _find_array(arrays, target_names, part)
        if x is not None and y is not None:
            parts[part] = Labelled(x, y)
    train = parts.get("train") or parts.get("")
    if train is None:
        raise ValueError(
            f"{file_name} holds {listed(arrays)}. Name its inputs x, and its targets y or as data.target says"
        )
    test_name = next((part for part in TEST_NAMES if part in parts), None)
    if test_name is None:
        return Samples(train)
    return Samples(train, parts[test_name], (f"The test part is the file's own {test_name!r}.",))


def _read_file(path: Path, target: str | None, training: Samples | None = None) -> Samples:
    """Read the samples in a LIBSVM file or a file of arrays. With ``training`` samples, it is their test part.

    ``target`` names the array of the targets or, if the file holds a single array, the file that has them.
    """
    if is_libsvm(path):
        return _read_libsvm_samples(path, target, training)
    arrays = read_arrays(path)
    if len(arrays) != 1:
        return _samples_in_arrays(arrays, target, path.name)
    (x,) = arrays.values()
    x = OnDisk.of_npy(path) if isinstance(x, np.memmap) and x.ndim > 1 and x.size else x
    targets_file = Path(target).expanduser() if target else _labels_beside(path)
    y, *_ = read_arrays(targets_file).values()
    return Samples(Labelled(x, y))


def _dense_if_small(x: Any) -> Any:
    return as_dense(x) if math.prod(np.shape(x)) <= MAX_CELLS else x


def in_memory(x: Any) -> Any:
    """Read samples that are on disk, or raise ``MemoryError`` if they cannot fit. Others are returned as they are."""
    if not isinstance(x, OnDisk):
        return x
    advice = f"{x.files[0].name} has missing values or keys for its columns, and so is read whole; save a part"
    check_memory(_COPIES_WHILE_LOADED * x.bytes_as_floats, CPU, advice)
    return x.read(np.arange(len(x)))


def _is_too_large_to_hold(x: Any) -> bool:
    return isinstance(x, OnDisk) and x.bytes_as_floats > streamed.MOST_HELD_BYTES


def _held_or_streamed(samples: Samples, max_rows: int | None) -> Samples:
    """Read the samples that are on disk into memory, unless they are large or a trial uses only few of them.

    If ``max_rows``, the key ``data.max_rows``, is a small share of the samples, they are marked ``is_read_in_part``.
    Then only those that a trial draws are ever read. A small NPY file is always read whole, since that costs next to
    nothing.
    """
    inputs = samples.train.x
    is_slow_to_read = isinstance(inputs, OnDisk) and (_is_too_large_to_hold(inputs) or len(inputs.files) > 1)
    if is_slow_to_read and max_rows is not None and max_rows <= _MOST_DRAWN_SHARE * len(inputs):
        return samples.with_inputs(lambda x: replace(x, is_read_in_part=True) if isinstance(x, OnDisk) else x)
    return samples.with_inputs(lambda x: x if _is_too_large_to_hold(x) else in_memory(x))


def _labelled_images(
    parts: PartPaths, root: Path, options: SourceOptions
) -> tuple[list[LabelledFiles], tuple[str, ...]]:
    """Label the images of each part that is a folder. Return them, and the ``data`` keys that applied in doing so.

    The labels come from subfolders for the classes, from one table for both parts, or from a table for each part.
    """
    data = options.data
    folders = [part for part in (parts.train, parts.test) if part is not None and part.is_dir()]
    tables = [find_label_table(folder, root, data) for folder in folders]
    if tables[0] is None:
        return [label_by_folders(folder) for folder in folders], ("image_size",)
    if len(set(tables)) == 1:
        labelled = label_by_table(tables[0], folders, data)
    else:
        labelled = [
            label_by_folders(folder) if table is None else label_by_table(table, [folder], data)[0]
            for folder, table in zip(folders, tables, strict=True)
        ]
    return labelled, ("image_size", "labels", "target", "group", "missing_values", *format_of(tables[0]).options)


def _read_folders(parts: PartPaths, root: Path, options: SourceOptions) -> Samples:
    """Find the labelled images of the training folder, and of any test folder, and leave them on disk.

    The training images decide the shape of all images, and the ``deep_range`` that scales any with more than 8 bits.
    """
    labelled, used_keys = _labelled_images(parts, root, options)
    train, used_keys = labelled[0], (*used_keys, "path", "test_path")
    options.data.refuse_unused((*used_keys, "test_fraction"), "a folder of images")  # before the slow reading
    shape, notes = common_shape(train.paths, options.data.image_size)
    notes += [note for files in labelled for note in files.notes]
    deep_range, test = deep_range_of(train.paths), None
    if len(labelled) == 2 and (test_files := labelled[1]).paths:
        test = Labelled(images_on_disk(test_files.paths, shape, deep_range), test_files.labels, test_files.groups)
    names = [path.relative_to(parts.train).as_posix() for path in train.paths]
    training = Labelled(images_on_disk(train.paths, shape, deep_range), train.labels, train.groups, names)
    return Samples(training, test, tuple(notes), used_keys, deep_range)


def _locate_parts(path: Path, options: SourceOptions) -> tuple[PartPaths, list[str]]:
    """Return where the training and the test samples lie, by ``path`` and ``data.test_path``, and notes on it."""
    data, parts = options.data, PartPaths(path)
    if path.is_dir():
        parts = idx_parts(path) or image_parts(path, lambda folder: bool(find_label_table(folder, path, data)))
    if data.test_path is not None:
        replaced_test = () if parts.test is None else (parts.test,)
        parts = PartPaths(parts.train, Path(data.test_path).expanduser(), left_out=(*replaced_test, *parts.left_out))
    notes = []
    if parts.test is not None and data.test_path is None:
        notes.append(f"Trains on {parts.train.name!r}, and tests on {parts.test.name!r}.")
    if left_out := [f"{folder.name}/" for folder in parts.left_out if folder.is_dir() and images_in(folder)]:
        advice = "" if parts.test else " A test part needs a folder for each class, or a table of labels."
        notes.append(f"Left out {listed(left_out)}, beside {parts.train.name!r}.{advice}")
    return parts, notes


def _read_test_part(path: Path, training: Samples, options: SourceOptions) -> Labelled:
    """Read a test part that lies apart from the ``training`` samples: a file, or a folder of class folders."""
    target = options.data.target
    with errors_about("the test part"):
        if path.is_dir():
            files = label_by_folders(path)
            shape, _ = common_shape(files.paths, side=None)
            return Labelled(images_on_disk(files.paths, shape, deep_range=None), files.labels)
        if target and Path(target).expanduser().is_file():
            target = None  # that file has the targets of the training samples, and the test part has its own
        samples = _read_file(path, target, training)
    return samples.test or samples.train  # a file with a single part calls it ``train``


def read_samples(options: SourceOptions) -> Samples:
    """Read the arrays or the images that ``data.path`` and ``data.test_path`` name."""
    data = options.data
    if data.path is None:
        raise ValueError(f"data={data.name} needs data.path, a file or a folder")
    path = Path(data.path).expanduser()
    parts, notes = _locate_parts(path, options)
    if parts.train.is_dir():
        samples = _read_folders(parts, path, options)
    elif data.image_size is not None:
        raise ValueError("data.image_size is for folders of images; a pretrained model has pretrained.image_size")
    else:
        samples = _read_file(parts.train, data.target)._replace(used_keys=_FILE_KEYS)
    if parts.test is not None and not (parts.train.is_dir() and parts.test.is_dir()):  # two folders were read together
        # If the file has a test part of its own, that is replaced, and so the note on it goes.
        kept_notes = samples.notes if samples.test is None else ()
        samples = samples._replace(test=_read_test_part(parts.test, samples, options), notes=kept_notes)
    if not (is_for_linear_model(options) and data.scaling in (None, "none")):  # only that can take sparse inputs
        samples = samples.with_inputs(_dense_if_small)
    return _held_or_streamed(samples, data.max_rows)._replace(notes=(*notes, *samples.notes))
