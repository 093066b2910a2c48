"""LIBSVM's format: each line has a target, and then the entries that are not 0, as ``index:value``."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from torch_noiseinj._util.files import DAMAGE
from torch_noiseinj.data.readers.limits import count_lines, open_text, plain_suffix

_SUFFIXES = (".libsvm", ".svm", ".svmlight")
_FIRST_LINE = re.compile(r"(?:#.*\n)*[-+.\deE]+(?:[ \t]+qid:\d+)?(?:[ \t]+\d+:[-+.\deE]+)+[ \t]*(?:#.*)?(?:\n|\Z)")
_HEAD_CHARACTERS = 4096  # how much of a file is read to recognise the format


class SparseSamples(NamedTuple):
    """The inputs and the targets in a LIBSVM file."""

    x: Any  # a sparse matrix, whose column i holds the entries with the index i
    y: np.ndarray

    @property
    def first_index(self) -> int:
        """The index from which the file counts its columns: 0 if it uses that index, and otherwise 1.

        Most files count from 1, but scikit-learn writes them from 0.
        """
        return 0 if self.x[:, [0]].nnz else 1

    def columns(self, first_index: int, width: int | None = None) -> Any:
        """Return the inputs from column ``first_index`` on, padded with zeros or cut to ``width`` if it is given.

        A file does not state its width, so a test file may seem narrower or wider than its training file.
        """
        x = scipy.sparse.csr_array(self.x[:, first_index:])
        if width is not None:
            x.resize((x.shape[0], width))
        return x


def is_libsvm(path: Path) -> bool:
    """Return whether a file is in LIBSVM's format, by its suffix or, since many have none, by its first line."""
    if plain_suffix(path) in _SUFFIXES:
        return True
    if plain_suffix(path) in (".csv", ".tsv") or not path.is_file():
        return False
    try:
        with open_text(path, "utf-8-sig") as file:
            head = file.read(_HEAD_CHARACTERS)
    except DAMAGE:
        return False
    if len(head) == _HEAD_CHARACTERS:  # its last entry may have been cut in two
        head, _, _ = head.rpartition(" ")
    return bool(_FIRST_LINE.match(head))


def read_libsvm(path: Path) -> SparseSamples:
    """Read a LIBSVM file as a sparse matrix and its targets, which become integers if they are all whole."""
    from sklearn.datasets import load_svmlight_file  # slow to import

    try:
        with open_text(path, "utf-8-sig") as file:
            count_lines(file)  # which refuses a file that is too large
        x, y = load_svmlight_file(str(path), zero_based=True)
    except (*DAMAGE, OverflowError) as error:
        raise ValueError(f"cannot read {path.name} as a LIBSVM file: {error}") from error
    return SparseSamples(x, y if (y % 1).any() else y.astype(np.int64))
