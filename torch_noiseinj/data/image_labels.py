"""The labels of image files: the names of their folders, or a table with a row for each file."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from torch_noiseinj.config.data import DataOptions
from torch_noiseinj.data.columns.decide import read_target
from torch_noiseinj.data.columns.fields import ColumnParser
from torch_noiseinj.data.columns.units import fill_missing_groups, find_subjects, read_groups
from torch_noiseinj.data.readers.cells import as_text, describe_first_cell, mask_missing_in_table
from torch_noiseinj.data.readers.folders import class_folders, files_in, images_in
from torch_noiseinj.data.readers.grids import ReadRequest
from torch_noiseinj.data.readers.names import ColumnFinder, errors_about, listed, normalize_name
from torch_noiseinj.data.readers.table_files import TABLE_SUFFIXES, read_table

_USUAL_TARGETS = ("label", "labels", "class", "target", "category")  # column names that need no data.target


class LabelledFiles(NamedTuple):
    """Image files with the label of each, their groups if they have any, and notes for the user."""

    paths: list[Path]
    labels: np.ndarray
    groups: np.ndarray | None
    notes: list[str]


def label_by_folders(folder: Path) -> LabelledFiles:
    """Label each image below ``folder`` with the name of its class's subfolder."""
    if not folder.is_dir():
        raise ValueError(f"there is no folder {str(folder)!r}")
    labels = {path: subfolder.name for subfolder in class_folders(folder) for path in images_in(subfolder)}
    if not labels:
        raise ValueError(
            f"{str(folder)!r} must hold a folder of images for each class, or IDX files; or set data.labels to a table "
            "of the images' labels"
        )
    other_files = sorted({*files_in(folder)} - {*labels})
    notes = [f"Left out what is no image in a class's folder: {listed(file.name for file in other_files)}."]
    return LabelledFiles(list(labels), np.array(list(labels.values())), None, notes if other_files else [])


def _named_table(options: DataOptions) -> Path | None:
    """Return the table of labels that ``data.labels`` names, or that ``data.target`` does if it is a file."""
    if options.labels is not None:
        return Path(options.labels).expanduser()
    path = Path(options.target or "").expanduser()
    return path if path.is_file() else None


def find_label_table(folder: Path, root: Path, options: DataOptions) -> Path | None:
    """Return the table that labels the images in ``folder``, or ``None`` if there is none.

    ``folder`` is the data's ``root``, or a part of it such as root/train. A table that the keys name comes first.
    Otherwise a table is sought in ``folder`` and then in ``root``, by preference one that is named after the folder,
    such as train.csv. If the images lie in a folder for each class, no table is sought, unless ``data.target`` asks for
    a column.
    """
    if named := _named_table(options):
        return named
    if not folder.is_dir() or (options.target is None and len(class_folders(folder)) > 1):
        return None
    for searched in (folder, root):
        tables = [path for path in sorted(searched.iterdir()) if path.suffix.lower() in TABLE_SUFFIXES]
        tables = [path for path in tables if folder.name.lower() in path.stem.lower()] or tables
        if len(tables) > 1:
            names = listed(path.name for path in tables)
            raise ValueError(f"{str(searched)!r} holds the tables {names}; set data.labels to that of the labels")
        if tables:
            return tables[0]
    return None


def _spellings(table: Path, folders: list[Path]) -> list[Callable[[Path], str]]:
    """Return a function for each way in which a table may name an image: by various paths, its name, or its stem."""

    def from_folder(path: Path) -> str:
        return next(path.relative_to(folder).as_posix() for folder in folders if path.is_relative_to(folder))

    return [
        lambda path: Path(os.path.relpath(path, table.parent)).as_posix(),
        lambda path: Path(os.path.abspath(path)).as_posix(),
        from_folder,
        lambda path: path.name,
        lambda path: path.stem,
    ]


def _best_file_column(
    frame: pd.DataFrame, table: Path, folders: list[Path], images: list[Path]
) -> tuple[str, pd.Series, pd.Series]:
    """Find the column of a table of labels that names the most ``images``.

    A table may spell an image as a path, as a file name, or without its suffix. So every column is tried with every
    spelling. Return the best column's name, its cells as file names, and the images indexed by the best spelling.
    """
    best, most_matches = None, 0
    for spelling in _spellings(table, folders):
        images_by_name = pd.Series(images, index=[spelling(path) for path in images])
        for column, cells in frame.items():
            names = as_text(cells).str.replace("\\", "/").str.removeprefix("./")
            matches = names[names.isin(images_by_name.index)].nunique()
            if matches > most_matches:
                best, most_matches = (column, names, images_by_name), matches
    if best is None:
        raise ValueError(
            f"no column of {table.name} names the images, such as {images[0].name!r}. Add a column of their file names"
        )
    return best


def _find_files(frame: pd.DataFrame, table: Path, folders: list[Path], images: list[Path]) -> tuple[str, pd.Series]:
    """Return the column of a table of labels that names the images, and the image file of each row.

    A name that fits several images, comes twice, or fits none is an error.
    """
    column, names, images_by_name = _best_file_column(frame, table, folders, images)
    cells = frame[column]
    is_shared = images_by_name.index.duplicated(keep=False)
    if (is_ambiguous := names.isin(images_by_name.index[is_shared])).any():
        raise ValueError(
            f"{describe_first_cell(cells, is_ambiguous)}, which several images are called; give their paths instead"
        )
    if (is_repeated := names.duplicated()).any():
        raise ValueError(f"{describe_first_cell(cells, is_repeated)} for the second time; give each image one row")
    if (is_absent := ~names.isin(images_by_name.index)).any():
        more = f", nor {is_absent.sum() - 1:,} more" if is_absent.sum() > 1 else ""
        raise ValueError(f"{describe_first_cell(cells, is_absent)}, but there is no such image{more}. Remove such rows")
    return column, names.map(images_by_name[~is_shared])


def _target_column(frame: pd.DataFrame, file_column: str, target_key: str | None) -> str:
    """Return the column of labels: the one that ``data.target`` names, one named like "label", or the only other."""
    if target_key is not None:
        return ColumnFinder(frame).find(target_key, "data.target")
    others = [name for name in frame if name != file_column]
    usual = [name for name in others if normalize_name(name) in _USUAL_TARGETS]
    if len(candidates := usual or others) != 1:
        raise ValueError(f"set data.target to the column that holds the labels. The columns are {listed(frame)}")
    return candidates[0]


def _read_image_groups(
    parser: ColumnParser, label_column: str, table: Path, options: DataOptions
) -> tuple[pd.Series | None, list[str]]:
    """Return each row's group, from ``data.group`` or a column of subjects, and a note if it was found unasked."""
    frame = parser.frame
    if options.group is not None:
        column = ColumnFinder(frame).find(options.group, "data.group")
        return fill_missing_groups(read_groups(frame[column]), table.name), []
    parsers = {name: parser for name in frame if name != label_column}
    if options.split == "auto" and (subjects := find_subjects(parsers)):
        return subjects.groups_or_times, [subjects.note]
    return None, []


def _read_labels(table: Path, folders: list[Path], images: list[Path], options: DataOptions) -> LabelledFiles:
    """Read a table of labels, and match its rows to the ``images``. Rows without a label are left out."""
    # data.target may name the table's file, and then names no column.
    target_is_the_file = options.labels is None and _named_table(options) is not None
    target_key = None if target_is_the_file else options.target
    request = ReadRequest(options, known_column=target_key or "1", prefix="data.")  # "1" is the first column
    cells = read_table(table, request)
    frame = mask_missing_in_table(cells.frame, options.missing_values)
    file_column, paths = _find_files(frame, table, folders, images)
    label_column = _target_column(frame, file_column, target_key)
    cells.check_readable([label_column])
    parser = ColumnParser(cells._replace(frame=frame), request, number_columns=[label_column])
    target = read_target(parser, label_column, options.task, categorical=False)
    groups, group_notes = _read_image_groups(parser, label_column, table, options)
    notes = [f"The labels are the column {label_column!r} of {table.name}.", *cells.notes, *target.notes, *group_notes]

    has_label = target.values.notna()
    labels = target.values[has_label].to_numpy()
    with contextlib.suppress(TypeError):  # whole numbers become integers, and text stays as it is
        labels = labels if (labels % 1).any() else labels.astype(np.int64)
    kept_groups = None if groups is None else groups[has_label].to_numpy()
    return LabelledFiles(paths[has_label].tolist(), labels, kept_groups, notes)


def label_by_table(table: Path, folders: list[Path], options: DataOptions) -> list[LabelledFiles]:
    """Label the images in each of the ``folders`` from one table, and return them in the order of their paths."""
    images = [images_in(folder) for folder in folders]
    if not images[0]:
        raise ValueError(f"{str(folders[0])!r} holds no images")
    with errors_about("the table of labels"):
        labelled = _read_labels(table, folders, [path for paths in images for path in paths], options)
    row_of = {path: row for row, path in enumerate(labelled.paths)}
    parts: list[LabelledFiles] = []
    for folder, paths in zip(folders, images, strict=True):
        rows = [row_of[path] for path in paths if path in row_of]
        notes = [] if parts else list(labelled.notes)  # the notes on the table go with the first folder only
        if unlabelled := [path.name for path in paths if path not in row_of]:
            names = listed(unlabelled)
            notes.append(f"Left out {len(unlabelled):,} images in {folder.name!r} without a label: {names}.")
        groups = None if labelled.groups is None else labelled.groups[rows]
        parts.append(LabelledFiles([labelled.paths[row] for row in rows], labelled.labels[rows], groups, notes))
    if not parts[0].paths:
        raise ValueError(f"{table.name} has no label for any image in {str(folders[0])!r}")
    return parts
