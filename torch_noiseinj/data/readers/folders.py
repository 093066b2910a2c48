"""How a folder of images is organised: in parts such as train and test, and in a folder for each class."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch_noiseinj.data.readers.array_files import is_idx
from torch_noiseinj.data.readers.images import is_image_file
from torch_noiseinj.data.readers.names import listed

TEST_NAMES = ("test", "testing", "val", "valid", "validation", "dev", "eval")  # in the order of preference
_PART_NAME = re.compile(
    rf"(?:[a-z\d]+[_ -])?(train|training|{'|'.join(TEST_NAMES)})(?:[_ -]?(?:set|data|dataset|images|imgs|split|\d+))?"
)


class PartPaths(NamedTuple):
    """The file or folder with the training samples, and that with the test samples if those are apart."""

    train: Path
    test: Path | None = None
    left_out: tuple[Path, ...] = ()  # the other folders beside them, which are not used


def _is_visible(path: Path) -> bool:
    return not path.name.startswith((".", "__"))


def _visible_entries(folder: Path) -> list[Path]:
    """Return a folder's files and subfolders in the order of their names, without hidden ones."""
    return sorted(filter(_is_visible, folder.iterdir()), key=lambda path: path.name)


def subfolders(folder: Path) -> list[Path]:
    return [path for path in _visible_entries(folder) if path.is_dir()]


def files_in(folder: Path) -> list[Path]:
    """Return the files in a folder at any depth, without hidden ones."""
    return [file for path in _visible_entries(folder) for file in (files_in(path) if path.is_dir() else [path])]


def images_in(folder: Path) -> list[Path]:
    """Return the image files in a folder at any depth, without hidden ones."""
    return list(filter(is_image_file, files_in(folder)))


def class_folders(folder: Path) -> list[Path]:
    """Return the subfolders that stand for classes.

    If the only subfolder holds several further ones, as unpacking an archive often leaves it, those are the classes.
    """
    folders = subfolders(folder)
    return class_folders(folders[0]) if len(folders) == 1 and len(subfolders(folders[0])) > 1 else folders


def _part_name(folder: Path) -> str | None:
    """Return the part of the data that a folder's name denotes, or ``None`` if it denotes none.

    That is "train" for a name such as training_set, and one of ``TEST_NAMES`` for a name such as seg_test.
    """
    match = _PART_NAME.fullmatch(folder.name.lower())
    return match and match[1].replace("training", "train")


def idx_parts(folder: Path) -> PartPaths | None:
    """Return the IDX files of training and test images in a folder such as MNIST's, or ``None`` if it has none."""
    files = {path.name.lower(): path for path in _visible_entries(folder) if path.is_file() and is_idx(path)}
    if not (names := [name for name in files if "images" in name]):
        return None
    train = next((name for name in names if "train" in name), names[0])
    tests = [train.replace("train", word) for word in ("t10k", "test")]
    return PartPaths(files[train], next((files[name] for name in tests if name in files and name != train), None))


def image_parts(folder: Path, has_label_table: Callable[[Path], bool]) -> PartPaths:
    """Find the subfolders with the training and the test images. Without such, the whole folder is for training.

    A subfolder counts as a part only if its images are labelled: by a folder for each class, or by a table.
    """
    part_names = {path: _part_name(path) for path in subfolders(folder)}
    train_folders = [path for path, part_name in part_names.items() if part_name == "train"]
    test_folders = [path for name in TEST_NAMES for path, part_name in part_names.items() if part_name == name]
    if not train_folders or not (test_folders or train_folders[0].name.lower() in ("train", "training")):
        return PartPaths(folder)
    if not (class_folders(train_folders[0]) or has_label_table(train_folders[0])):
        if not test_folders:
            return PartPaths(folder)  # "train" is a class, as among vehicles
        names = listed(f"{path.name}/" for path in (train_folders[0], *test_folders))
        raise ValueError(
            f"{names} in {str(folder)!r} hold no classes. Put their images into a folder for each class, or set "
            "data.labels to a table of the images' labels"
        )
    test = next((path for path in test_folders if class_folders(path) or has_label_table(path)), None)
    return PartPaths(train_folders[0], test, tuple(path for path in part_names if path not in (train_folders[0], test)))
