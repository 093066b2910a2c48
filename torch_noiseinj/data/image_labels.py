"""The labels of image files: the names of their folders, or a table with a row for each file."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj.config.data import DataOptions
from torch_noiseinj.data.columns.fields import Reader
from torch_noiseinj.data.columns.target import read_target
from torch_noiseinj.data.columns.units import find_subjects, read_groups, with_own_groups
from torch_noiseinj.data.readers.cells import as_text, place, without
from torch_noiseinj.data.readers.folders import class_folders, files_in, images_in
from torch_noiseinj.data.readers.names import Names, fold, listed
from torch_noiseinj.data.readers.options import ReadRequest
from torch_noiseinj.data.readers.table_files import TABLE_SUFFIXES, read_table

_USUAL_TARGETS = ("label", "labels", "class", "target", "category")


class LabelledFiles(NamedTuple):
    paths: list[Path]
    labels: np.ndarray
    groups: np.ndarray | None
    notes: list[str]


def label_by_folders(folder: Path) -> LabelledFiles:
    """Each image gets the name of its class's folder."""
    if not folder.is_dir():
        raise ValueError(f"there is no folder {str(folder)!r}")
    labels = {path: each.name for each in class_folders(folder) for path in images_in(each)}
    if not labels:
        raise ValueError(
            f"{str(folder)!r} must hold a folder of images for each class, or IDX files; or set data.labels to a table "
            "of the images' labels"
        )
    others = sorted({*files_in(folder)} - {*labels})
    notes = [f"Left out what is no image in a class's folder: {listed(each.name for each in others)}."]
    return LabelledFiles(list(labels), np.array(list(labels.values())), None, notes if others else [])


def _named_table(options: DataOptions) -> Path | None:
    """``data.target`` may name the file of the labels, as it does for a lone array."""
    if options.labels is not None:
        return Path(options.labels).expanduser()
    path = Path(options.target or "").expanduser()
    return path if path.is_file() else None


def find_label_table(folder: Path, root: Path, options: DataOptions) -> Path | None:
    """The table that labels the images in ``folder``, which is ``root`` or one of its parts.

    That is the one that the keys name, or else the only one that lies in the folder or in ``root``. A folder for each
    class goes before such a table, unless ``data.target`` asks for a column.
    """
    if named := _named_table(options):
        return named
    if not folder.is_dir() or (options.target is None and len(class_folders(folder)) > 1):
        return None
    for place_of_tables in (folder, root):
        tables = [path for path in sorted(place_of_tables.iterdir()) if path.suffix.lower() in TABLE_SUFFIXES]
        tables = [path for path in tables if folder.name.lower() in path.stem.lower()] or tables
        if len(tables) > 1:
            names = listed(path.name for path in tables)
            raise ValueError(
                f"{str(place_of_tables)!r} holds the tables {names}; set data.labels to that of the labels"
            )
        if tables:
            return tables[0]
    return None


def _spellings(table: Path, folders: list[Path]) -> list[Callable[[Path], str]]:
    """The ways in which a table may name an image: by its path from the table or a folder, or its name or stem."""

    def from_folder(path: Path) -> str:
        return next(path.relative_to(folder).as_posix() for folder in folders if path.is_relative_to(folder))

    return [
        lambda path: Path(os.path.relpath(path, table.parent)).as_posix(),
        lambda path: Path(os.path.abspath(path)).as_posix(),
        from_folder,
        lambda path: path.name,
        lambda path: path.stem,
    ]


def _find_files(frame: pd.DataFrame, table: Path, folders: list[Path], images: list[Path]) -> tuple[str, pd.Series]:
    """The column that names the most images, and the image of each row."""
    best: tuple[int, str, pd.Series, pd.Series] | None = None
    for spelling in _spellings(table, folders):
        by_name = pd.Series(images, [spelling(path) for path in images])
        for column, cells in frame.items():
            names = as_text(cells).str.replace("\\", "/").str.removeprefix("./")
            count = names[names.isin(by_name.index)].nunique()
            if count > (0 if best is None else best[0]):
                best = count, column, names, by_name
    if best is None:
        raise ValueError(f"no column of {table.name} names the images, such as {images[0].name!r}")
    _, column, names, by_name = best
    is_shared = by_name.index.duplicated(keep=False)
    if (unclear := names.isin(by_name.index[is_shared])).any():
        raise ValueError(f"{place(frame[column], unclear)}, which several images are called; give their paths instead")
    if (repeated := names.duplicated()).any():
        raise ValueError(f"{place(frame[column], repeated)} for the second time; give each image one row")
    if (absent := ~names.isin(by_name.index)).any():
        more = f", nor {absent.sum() - 1:,} more" if absent.sum() > 1 else ""
        raise ValueError(f"{place(frame[column], absent)}, but there is no such image{more}. Remove such rows")
    return column, names.map(by_name[~is_shared])


def _target_column(frame: pd.DataFrame, file_column: str, asked: str | None) -> str:
    if asked is not None:
        return Names(frame).find(asked, "data.target")
    others = [name for name in frame if name != file_column]
    usual = [name for name in others if fold(name) in _USUAL_TARGETS]
    if len(candidates := usual or others) != 1:
        raise ValueError(f"set data.target to the column that holds the labels. The columns are {listed(frame)}")
    return candidates[0]


def _read_labels(table: Path, folders: list[Path], images: list[Path], options: DataOptions) -> LabelledFiles:
    asked = None if options.labels is None and _named_table(options) else options.target
    request = ReadRequest(options, asked or "1", "data.")
    cells = read_table(table, request)
    frame = pd.DataFrame({name: without(column, options.missing_values) for name, column in cells.frame.items()})
    file_column, paths = _find_files(frame, table, folders, images)
    name = _target_column(frame, file_column, asked)
    cells.check_readable([name])
    reader = Reader(cells._replace(frame=frame), request, lambda: [name])
    column = read_target(reader, name, options.task, False)
    notes, groups = [f"The labels are the column {name!r} of {table.name}.", *cells.notes, *column.notes], None
    if options.group is not None:
        groups = with_own_groups(read_groups(frame[Names(frame).find(options.group, "data.group")]), table.name)
    elif options.split == "auto" and (subjects := find_subjects({each: reader for each in frame if each != name})):
        groups, notes = subjects.together, [*notes, subjects.note]
    rows = column.values.notna()
    labels = column.values[rows].to_numpy()
    with contextlib.suppress(TypeError):  # text
        labels = labels if (labels % 1).any() else labels.astype(np.int64)
    return LabelledFiles(paths[rows].tolist(), labels, None if groups is None else groups[rows].to_numpy(), notes)


def label_by_table(table: Path, folders: list[Path], options: DataOptions) -> list[LabelledFiles]:
    """The labelled images in each of the ``folders``, in the order of their paths."""
    images = [images_in(folder) for folder in folders]
    if not images[0]:
        raise ValueError(f"{str(folders[0])!r} holds no images")
    try:
        labelled = _read_labels(table, folders, [path for paths in images for path in paths], options)
    except ValueError as error:
        raise ValueError(f"the table of labels: {error}") from None
    row_of, parts = {path: row for row, path in enumerate(labelled.paths)}, list[LabelledFiles]()
    for folder, paths in zip(folders, images, strict=True):
        rows, notes = [row_of[path] for path in paths if path in row_of], [] if parts else list(labelled.notes)
        if unlabelled := [path.name for path in paths if path not in row_of]:
            notes.append(
                f"Left out {len(unlabelled):,} images in {folder.name!r} without a label: {listed(unlabelled)}."
            )
        groups = None if labelled.groups is None else labelled.groups[rows]
        parts.append(LabelledFiles([labelled.paths[row] for row in rows], labelled.labels[rows], groups, notes))
    if not parts[0].paths:
        raise ValueError(f"{table.name} has no label for any image in {str(folders[0])!r}")
    return parts
