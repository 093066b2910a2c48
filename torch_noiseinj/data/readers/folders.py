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


class Parts(NamedTuple):
    """The files or folders with the training samples, and with the test samples if those are apart."""

    train: Path
    test: Path | None = None
    left_out: tuple[Path, ...] = ()


def _is_visible(path: Path) -> bool:
    return not path.name.startswith((".", "__"))


def _entries(folder: Path) -> list[Path]:
    return sorted(filter(_is_visible, folder.iterdir()), key=lambda path: path.name)


def subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def files_in(folder: Path) -> list[Path]:
    """At any depth, without hidden ones."""
    return [file for path in _entries(folder) for file in (files_in(path) if path.is_dir() else [path])]


def images_in(folder: Path) -> list[Path]:
    return list(filter(is_image_file, files_in(folder)))


def class_folders(folder: Path) -> list[Path]:
    """Unpacking an archive often leaves the classes inside a lone further folder."""
    folders = subfolders(folder)
    return class_folders(folders[0]) if len(folders) == 1 and len(subfolders(folders[0])) > 1 else folders


def _role(folder: Path) -> str | None:
    """``"train"`` for a name such as training_set, one of TEST_NAMES for one such as seg_test, and else ``None``."""
    match = _PART_NAME.fullmatch(folder.name.lower())
    return match and match[1].replace("training", "train")


def idx_parts(folder: Path) -> Parts | None:
    """The IDX files of images in a folder such as MNIST's."""
    files = {path.name.lower(): path for path in _entries(folder) if path.is_file() and is_idx(path)}
    if not (names := [name for name in files if "images" in name]):
        return None
    train = next((name for name in names if "train" in name), names[0])
    tests = [train.replace("train", word) for word in ("t10k", "test")]
    return Parts(files[train], next((files[name] for name in tests if name in files and name != train), None))


def image_parts(folder: Path, has_label_table: Callable[[Path], bool]) -> Parts:
    """The folder's own training and test part, or else the whole of it. Without a table, classes are folders."""
    roles = {path: _role(path) for path in subfolders(folder)}
    trains = [path for path, role in roles.items() if role == "train"]
    tests = [path for name in TEST_NAMES for path, role in roles.items() if role == name]
    if not trains or not (tests or trains[0].name.lower() in ("train", "training")):
        return Parts(folder)
    if not (class_folders(trains[0]) or has_label_table(trains[0])):
        if not tests:
            return Parts(folder)  # "train" is a class, as among vehicles
        raise ValueError(
            f"{listed(f'{path.name}/' for path in (trains[0], *tests))} in {str(folder)!r} hold no classes. Put their "
            "images into a folder for each class, or set data.labels to a table of the images' labels"
        )
    test = next((path for path in tests if class_folders(path) or has_label_table(path)), None)
    return Parts(trains[0], test, tuple(path for path in roles if path not in (trains[0], test)))
