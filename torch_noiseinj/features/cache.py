"""Keeping the features that a network has computed, so that an input that comes again costs almost nothing.

Many copies are equal: a flip has only two outcomes, and every trial tests on the same samples. Rows and features stay
on their device. Only a short hash of each row goes to the host.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from torch_noiseinj._util.streams import torch_stream

CACHE_BYTES = 2**29  # the most that one cache may hold
_ENTRY_OVERHEAD = 300  # bytes that an entry is taken to need besides its features, as for its key
_HASHES = 2  # two rows share one of them with a chance below 2^-32
_WORDS_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}  # that are hashed together; on a CPU they fit in its cache

_Key = tuple[Hashable, ...]


@functools.lru_cache(4)
def _multipliers(words: int, device: torch.device) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (_HASHES, words), generator=torch_stream(device, 0), device=device)


def _row_hashes(rows: Tensor) -> list[_Key]:
    """Hash each row by random linear combinations of its 32-bit words, in integers that wrap around."""
    words = rows.contiguous().view(torch.int32)
    multipliers = _multipliers(words.shape[1], rows.device)  # (hashes, words), in int64
    rows_at_once = max(1, _WORDS_AT_ONCE.get(rows.device.type, 2**18) // words.shape[1])
    hashes = multipliers.new_empty(len(words), _HASHES)
    for some_words, their_hashes in zip(words.split(rows_at_once), hashes.split(rows_at_once), strict=True):
        torch.sum(some_words[:, None] * multipliers, -1, out=their_hashes)
    return list(map(tuple, hashes.tolist()))


class FeatureCache:
    """The features of the rows that were used most recently, on one device."""

    def __init__(self) -> None:
        self._table = torch.empty(0, 0)
        self._slots = collections.OrderedDict[_Key, int]()  # each row's line in the table, least recently used first

    def features(self, rows: Tensor, compute: Callable[[list[int]], Tensor], *labels: Sequence[Hashable]) -> Tensor:
        """Return the features of float32 or float64 ``rows``, and compute only those that are not in the table.

        ``compute`` gets the positions of the distinct unknown rows, and returns their features. Each of the ``labels``
        has an entry for each row, on which its features depend too.
        """
        keys = list(zip(_row_hashes(rows), *labels, strict=True))
        known = [key for key in dict.fromkeys(keys) if key in self._slots]
        unknown = {key: position for position, key in enumerate(keys) if key not in self._slots}
        parts = [self._table[[self._slots[key] for key in known]]] if known else []
        for key in known:
            self._slots.move_to_end(key)
        if unknown:
            parts.append(compute(list(unknown.values())))
            self._store(list(unknown), parts[-1])
        # ``parts`` has one line for each distinct row: first the known ones, and then the new ones.
        lines = {key: line for line, key in enumerate([*known, *unknown])}
        return torch.cat(parts)[[lines[key] for key in keys]]

    @torch.inference_mode(False)  # the table is written to again later, in any mode
    def _store(self, keys: list[_Key], features: Tensor) -> None:
        """Add features to the table. Once it is full, they replace those that have gone unused for the longest."""
        capacity = max(1, CACHE_BYTES // (features[0].nbytes + _ENTRY_OVERHEAD))
        keys, features = keys[-capacity:], features[-capacity:]
        needed = min(len(self._slots) + len(keys), capacity)
        if needed > len(self._table):  # grow the table, with room to spare
            larger = features.new_empty(min(2 * needed, capacity), features.shape[1])
            if self._slots:
                larger[: len(self._table)] = self._table
            self._table = larger
        for key in keys:
            line = len(self._slots)  # the first free one
            if line == capacity:
                _, line = self._slots.popitem(last=False)  # that of the least recently used row
            self._slots[key] = line
        self._table[[self._slots[key] for key in keys]] = features
