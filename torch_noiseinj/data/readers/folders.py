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
    """Return the IDX files of training and test images in a folder such as MNIST's, or ``None`` if it has none.

    The training file is the first with "train" in its name, such as train-images-idx3-ubyte. The test file has the same
    name with "t10k" or "test" in place of "train". If no name has "train", the first file is taken, with no test file.
    """
    idx_files = [path for path in _visible_entries(folder) if path.is_file() and is_idx(path)]
    image_files = {path.name.lower(): path for path in idx_files if "images" in path.name.lower()}
    if not image_files:
        return None
    train_name = next((name for name in image_files if "train" in name), None)
    if train_name is None:
        return PartPaths(train=next(iter(image_files.values())))
    mnist_test_name, usual_test_name = train_name.replace("train", "t10k"), train_name.replace("train", "test")
    test = image_files.get(mnist_test_name) or image_files.get(usual_test_name)
    return PartPaths(train=image_files[train_name], test=test)


def image_parts(folder: Path, has_label_table: Callable[[Path], bool]) -> PartPaths:
    """Find the subfolders with the training and the test images. Without such, the whole folder is for training.

    A subfolder counts as a part only if its images are labelled: by a folder for each class, or by a table. A name such
    as "toy_train" counts only if a test folder lies beside it.
    """
    part_names = {path: _part_name(path) for path in subfolders(folder)}
    train = next((path for path, part_name in part_names.items() if part_name == "train"), None)
    test_folders = [path for name in TEST_NAMES for path, part_name in part_names.items() if part_name == name]
    if train is None or (not test_folders and train.name.lower() not in ("train", "training")):
        return PartPaths(train=folder)
    if not (class_folders(train) or has_label_table(train)):
        if not test_folders:
            return PartPaths(train=folder)  # "train" is a class, as among vehicles
        names = listed(f"{path.name}/" for path in (train, *test_folders))
        raise ValueError(
            f"{names} in {str(folder)!r} hold no classes. Put their images into a folder for each class, or set "
            "data.labels to a table of the images' labels"
        )
    test = next((path for path in test_folders if class_folders(path) or has_label_table(path)), None)
    return PartPaths(train, test, left_out=tuple(path for path in part_names if path not in (train, test)))
