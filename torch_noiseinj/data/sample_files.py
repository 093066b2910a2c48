"""From a file of arrays, or a folder of images, to samples with their targets, and to a test part if it has one."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch_noiseinj._util.tensors import is_sparse
from torch_noiseinj.config.data import SourceOptions
from torch_noiseinj.data.image_labels import LabelledFiles, find_label_table, label_by_folders, label_by_table
from torch_noiseinj.data.readers.array_files import read_arrays
from torch_noiseinj.data.readers.folders import TEST_NAMES, Parts, idx_parts, image_parts, images_in
from torch_noiseinj.data.readers.images import Range, common_shape, read_images, read_like
from torch_noiseinj.data.readers.libsvm import is_libsvm, read_libsvm
from torch_noiseinj.data.readers.limits import MAX_CELLS
from torch_noiseinj.data.readers.names import listed
from torch_noiseinj.data.readers.table_files import format_of
from torch_noiseinj.features import Identity

_INPUT_NAMES = ("x", "images", "inputs", "data", "features", "embeddings", "fea", "arr_0")
_TARGET_NAMES = ("y", "labels", "label", "targets", "target", "gnd", "arr_1")
_FILE_KEYS = ("path", "test_path", "target")


class Labelled(NamedTuple):
    x: Any
    y: Any
    groups: Any = None
    files: list[str] | None = None  # the names of the images


class Samples(NamedTuple):
    """Samples that have been read, or given in memory, and not yet checked."""

    train: Labelled
    test: Labelled | None = None
    notes: tuple[str, ...] = ()
    used_keys: tuple[str, ...] = ()  # of the group ``data``, those that reading them has honoured
    deep_range: Range | None = None  # by which images of more than 8 bits have been scaled
    first_index: int = 1  # from which a LIBSVM file counts its columns


def _find(arrays: Mapping[str, Any], names: tuple[str, ...], part: str = "") -> Any:
    """The first array with one of the ``names``, such as x; or for a part, with a name such as x_train or trainX."""
    folded = {str(name).lower().replace("_", ""): array for name, array in arrays.items()}
    spellings = (spelling.lower().replace("_", "") for name in names for spelling in (name + part, part + name))
    return next((folded[spelling] for spelling in spellings if spelling in folded), None)


def inputs_in(path: Path, first_index: int, shape: tuple[int, ...] | None) -> Any:
    """The inputs in a file of new samples, for a model whose samples have that ``shape``."""
    if is_libsvm(path):
        return read_libsvm(path).columns(first_index, (shape and shape[0]) or None)
    arrays = read_arrays(path)
    found = next(iter(arrays.values())) if len(arrays) == 1 else _find(arrays, _INPUT_NAMES)
    if found is None:
        raise ValueError(f"{path.name} holds {listed(arrays)}; name its inputs x")
    return found


def _labels_beside(path: Path) -> Path:
    """train-images-idx3-ubyte has train-labels-idx1-ubyte, and x_test.npy has y_test.npy."""
    name = re.sub(r"(?i)images", "labels", path.name).replace("idx3", "idx1")
    other = path.with_name(re.sub(r"(?<![A-Za-z])[xX](?![A-Za-z])", "y", name))
    if other == path or not other.is_file():
        beside = "" if other == path else f", or put a {other.name} beside it"
        raise ValueError(f"{path.name} has no targets; set data.target to their file{beside}")
    return other


def _from_file(path: Path, target: str | None, training: Samples | None = None) -> Samples:
    """With the ``training`` samples, the file is their test part."""
    if is_libsvm(path):
        if target not in (None, "1", "label"):
            raise ValueError(f"the target of {path.name} is the first field of each line; leave out data.target")
        stored = read_libsvm(path)
        first = stored.first_index if training is None else training.first_index
        x = stored.columns(first, None if training is None else training.train.x.shape[1])
        return Samples(Labelled(x, stored.y), first_index=first)
    arrays = read_arrays(path)
    if len(arrays) == 1:
        labels = Path(target).expanduser() if target else _labels_beside(path)
        (x,), (y, *_) = arrays.values(), read_arrays(labels).values()
        return Samples(Labelled(x, y))
    names = (target,) if target else _TARGET_NAMES
    found = {
        part: Labelled(_find(arrays, _INPUT_NAMES, part), _find(arrays, names, part))
        for part in ("", "train", *TEST_NAMES)
    }
    parts = {part: each for part, each in found.items() if each.x is not None and each.y is not None}
    train, test = parts.get("train") or parts.get(""), next((part for part in TEST_NAMES if part in parts), None)
    if train is None:
        raise ValueError(
            f"{path.name} holds {listed(arrays)}. Name its inputs x, and its targets y or as data.target says"
        )
    return Samples(train, parts[test], (f"The test part is the file's own {test!r}.",)) if test else Samples(train)


def _dense_if_needed(part: Labelled, options: SourceOptions) -> Labelled:
    """Only a linear model without scaling takes sparse inputs. A file that is too large for others stays sparse."""
    may_stay = options.features == [Identity.name] and options.data.scaling == "none"
    if is_sparse(part.x) and not may_stay and part.x.shape[0] * part.x.shape[1] <= MAX_CELLS:
        return part._replace(x=part.x.toarray())
    return part


def _labelled_images(parts: Parts, root: Path, options: SourceOptions) -> tuple[list[LabelledFiles], tuple[str, ...]]:
    """The labelled files of those parts that are folders, and the keys that labelling them has used."""
    data, folders = options.data, [part for part in parts[:2] if part is not None and part.is_dir()]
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


def _from_folders(parts: Parts, root: Path, options: SourceOptions) -> Samples:
    (train, *tests), used_keys = _labelled_images(parts, root, options)
    used_keys = (*used_keys, "path", "test_path")
    options.data.refuse_unused((*used_keys, "test_fraction"), "a folder of images")  # before the long wait
    shape, notes = common_shape(train.paths, options.data.image_size)
    pixels, test = read_images(train.paths, shape), None
    notes += train.notes
    for files in tests:
        notes += files.notes
        if files.paths:
            test = Labelled(read_like(files.paths, shape, pixels.deep_range), files.labels, files.groups)
    names = [path.relative_to(parts.train).as_posix() for path in train.paths]
    labelled = Labelled(pixels.values, train.labels, train.groups, names)
    return Samples(labelled, test, tuple(notes), used_keys, pixels.deep_range)


def _parts_of(path: Path, options: SourceOptions) -> tuple[Parts, list[str]]:
    """Where the training and the test samples are, and the notes that say so."""
    data, parts = options.data, Parts(path)
    if path.is_dir():
        parts = idx_parts(path) or image_parts(path, lambda folder: bool(find_label_table(folder, path, data)))
    if data.test_path is not None:
        unused = () if parts.test is None else (parts.test,)
        parts = Parts(parts.train, Path(data.test_path).expanduser(), (*unused, *parts.left_out))
    notes = []
    if parts.test is not None and data.test_path is None:
        notes.append(f"Trains on {parts.train.name!r}, and tests on {parts.test.name!r}.")
    if left_out := [f"{each.name}/" for each in parts.left_out if each.is_dir() and images_in(each)]:
        why = "" if parts.test else " A test part needs a folder for each class, or a table of labels."
        notes.append(f"Left out {listed(left_out)}, beside {parts.train.name!r}.{why}")
    return parts, notes


def _test_from(path: Path, training: Samples, options: SourceOptions) -> Labelled:
    target = options.data.target
    try:
        if path.is_dir():
            files = label_by_folders(path)
            return Labelled(read_like(files.paths, common_shape(files.paths, None)[0], None), files.labels)
        samples = _from_file(path, None if target and Path(target).expanduser().is_file() else target, training)
    except ValueError as error:
        raise ValueError(f"the test part: {error}") from None
    return samples.test or samples.train


def read_samples(options: SourceOptions) -> Samples:
    """The samples that ``data.path`` and ``data.test_path`` name."""
    data = options.data
    if data.path is None:
        raise ValueError(f"data={data.name} needs data.path, a file or a folder")
    path = Path(data.path).expanduser()
    parts, notes = _parts_of(path, options)
    if parts.train.is_dir():
        samples = _from_folders(parts, path, options)
    elif data.image_size is not None:
        raise ValueError("data.image_size is for folders of images; a pretrained model has pretrained.image_size")
    else:
        samples = _from_file(parts.train, data.target)._replace(used_keys=_FILE_KEYS)
    if parts.test is not None and not (parts.train.is_dir() and parts.test.is_dir()):
        own_notes = samples.notes if samples.test is None else ()  # which would name the file's own test part
        samples = samples._replace(test=_test_from(parts.test, samples, options), notes=own_notes)
    return samples._replace(
        train=_dense_if_needed(samples.train, options),
        test=samples.test and _dense_if_needed(samples.test, options),
        notes=(*notes, *samples.notes),
    )
