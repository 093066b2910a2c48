"""Samples that stay in their files until they are needed: a list of images, or the rows of an NPY file."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_ENDS = 4096  # bytes at each end of a file, which a quick checksum covers
_PIECE_ENTRIES = 2**22  # that a pass over all samples reads at once
_CHUNK = 2**20  # bytes that a full checksum reads at once


def _checksum(path: Path, checksum: int, is_quick: bool) -> int:
    """Continue a ``checksum`` over a file: over all of it, or if ``is_quick`` over its size and its two ends."""
    with path.open("rb") as file:
        if not is_quick:
            while chunk := file.read(_CHUNK):
                checksum = zlib.crc32(chunk, checksum)
            return checksum
        start, size = file.read(_ENDS), path.stat().st_size
        file.seek(max(size - _ENDS, 0))
        return zlib.crc32(str(size).encode() + start + file.read(), checksum)


@dataclass(frozen=True)
class OnDisk:
    """An array of samples that is read piece by piece. Indexing it by an array of positions reads those samples."""

    read: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype
    files: Sequence[Path]
    # Whether each trial uses so small a part that the rest is never read. Repeats are then sought in each trial.
    is_read_in_part: bool = False

    @classmethod
    def of_npy(cls, path: Path) -> "OnDisk":
        """Map an NPY file into memory anew for each read, so that the pages that were read do not stay resident."""
        array = np.load(path, mmap_mode="r")
        return cls(lambda positions: np.load(path, mmap_mode="r")[positions], array.shape, array.dtype, [path])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        return self.read(positions)

    @property
    def bytes_as_floats(self) -> int:
        """The memory that all samples would take in a fit, which holds them in float32 or more."""
        return math.prod(self.shape) * max(self.dtype.itemsize, 4)

    def pieces(self) -> Iterator[np.ndarray]:
        """Yield all samples in order and as they are stored, a few megabytes at a time."""
        count = min(len(self), 1 + math.prod(self.shape) // _PIECE_ENTRIES)
        return map(self.read, np.array_split(np.arange(len(self)), count))

    def extremes(self) -> tuple[float, float, bool]:
        """Return the lowest and the highest value of all samples, and whether all values are whole numbers."""
        of_pieces = [(piece.min(), piece.max(), not (piece % 1).any()) for piece in self.pieces()]
        lows, highs, are_whole = zip(*of_pieces, strict=True)
        return float(np.min(lows)), float(np.max(highs)), all(are_whole)

    def checksum(self) -> int:
        """Return a number that changes with the files' contents.

        If there are many files, of which a run reads only some, the checksum covers only the size and the ends of each
        file.
        """
        checksum = 0
        for path in self.files:
            checksum = _checksum(path, checksum, is_quick=self.is_read_in_part and len(self.files) > 1)
        return checksum
