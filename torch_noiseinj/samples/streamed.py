"""Samples that are too large to hold in memory, and are read from disk whenever they are needed."""

import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import cachetools
import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.memory import trim_heap

MOST_HELD_BYTES = 2**28  # rows that take more than this are streamed
REMEMBERED_BYTES = 2**27  # of features, which streamed rows keep so that a second pass need not read them again
_PIECE_ENTRIES = 2**22  # that a plain pass over the rows reads at once

Selection = Tensor | np.ndarray | slice


class StreamedRows:
    """A matrix with one flat row for each sample, of which only the rows in use are in memory.

    It offers the little of a tensor's interface that the fits need. Indexing reads the rows and returns a tensor,
    while ``subset`` selects rows without reading them.

    ``read`` takes the positions of some of the ``count`` rows, and returns those rows on the CPU.
    """

    is_sparse, ndim = False, 2

    def __init__(self, read: Callable[[np.ndarray], Tensor], count: int, width: int, dtype: torch.dtype) -> None:
        self._read, self.width, self.dtype, self.device = read, width, dtype, CPU
        self._positions = np.arange(count)  # of the rows that are selected, as ``read`` numbers them
        # The cache of ``remembered``. An entry is a result with the objects that made it, and counts by its bytes.
        self._results = cachetools.LRUCache[Hashable, tuple[Tensor, object]](
            REMEMBERED_BYTES, lambda entry: entry[0].nbytes
        )

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def is_small(self) -> bool:
        """Whether all rows together could as well be held in memory."""
        return len(self) * self.width * self.dtype.itemsize <= MOST_HELD_BYTES

    def __getitem__(self, rows: Selection) -> Tensor:
        return self.subset(rows).to_dense()

    def to_dense(self) -> Tensor:
        """Read all rows."""
        trim_heap()
        return self._read(self._positions).to(self.device)

    def subset(self, rows: Selection) -> Self:
        """Return only these rows, still unread."""
        selected = copy.copy(self)
        selected._positions = self._positions[rows.cpu().numpy() if isinstance(rows, Tensor) else rows]
        return selected

    def to(self, device: torch.device) -> Self:
        """Return the same rows, each of which is moved to the ``device`` when it has been read."""
        moved = copy.copy(self)
        moved.device = device
        return moved

    def new_zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "StreamedRows":
        """Return the rows as ``function`` changes them. It must treat each row on its own."""
        example = function(self[:1])
        return self._derived(lambda positions: function(self[positions]), example)

    def mapped_in_blocks(self, function: Callable[[Tensor, slice], Tensor], block_rows: int) -> "StreamedRows":
        """Return the rows as ``function`` changes them, which gets a block of consecutive rows and their slice.

        A row is always read with its whole block, so the result does not depend on which rows are asked for.
        """

        def read(positions: np.ndarray) -> Tensor:
            rows = self.new_zeros(len(positions), self.width, dtype=self.dtype)
            block_numbers = positions // block_rows
            for number in np.unique(block_numbers).tolist():
                block = slice(number * block_rows, min((number + 1) * block_rows, len(self)))
                wanted = np.flatnonzero(block_numbers == number)
                rows[wanted] = function(self[block], block)[positions[wanted] - block.start]
            return rows

        return self._derived(read, self[:1])

    def _derived(self, read: Callable[[np.ndarray], Tensor], example: Tensor) -> "StreamedRows":
        return StreamedRows(read, len(self), example.shape[1], example.dtype).to(self.device)

    def remembered(self, compute: Callable[[], Tensor], owners: tuple[Any, ...], *settings: Hashable) -> Tensor:
        """Return the result of ``compute`` for exactly these rows, from a cache if it is still there.

        The cache's key is made of the rows' positions, of the objects that make the result (``owners``), such as a
        feature map, and of any further ``settings``. The caller must not change the result.
        """
        key = self._positions.tobytes(), *map(id, owners), *settings
        if (entry := self._results.get(key)) is None:
            entry = compute(), owners  # while the owners are kept alive, no other object can get their ids
            if entry[0].nbytes <= REMEMBERED_BYTES:
                self._results[key] = entry
        return entry[0]


Rows = Tensor | StreamedRows


def pieces(rows: Rows) -> Iterator[Tensor]:
    """Yield all dense rows in order, a few megabytes at a time."""
    step = max(1, _PIECE_ENTRIES // rows.shape[1])
    return (rows[start : start + step] for start in range(0, len(rows), step))


def a_few(rows: Any, count: int = 16) -> Any:
    """Return a few evenly spaced samples, by which all of them are judged where reading all would take too long."""
    return rows[np.unique(np.linspace(0, len(rows) - 1, count).astype(int))]


def held_if_small(rows: Rows) -> Rows:
    """Read streamed rows into memory if they take at most ``MOST_HELD_BYTES``."""
    return torch.cat(list(pieces(rows))) if isinstance(rows, StreamedRows) and rows.is_small else rows
