"""Dividing a pass over the rows among threads, each of which makes and sums the copies of its own slice of samples.

That is up to twice as fast as dividing each step of each chunk, where the threads wait for one another many times.
"""

import itertools

import torch

from torch_noiseinj._util.memory import capacity
from torch_noiseinj._util.products import MOST_UNTILED_COLUMNS
from torch_noiseinj.fit.memory import FitSize, thread_bytes
from torch_noiseinj.fit.sizes import BLOCK

_MOST_SLICES = 4  # each holds a chunk and Gram matrices of its own
_LEAST_MULTIPLICATIONS = 1e8  # that make a slice worth a thread
_LEAST_ROWS = 2048  # that make a slice worth a thread
_MOST_IMBALANCE = 1.15  # the size of the largest slice, divided by the mean size
_MEMORY_FRACTION = 0.25  # of the machine's memory, which all slices together may take


def _most_slices(size: FitSize) -> int:
    """Return the largest number of threads for which there are enough cores, enough work and enough memory."""
    if size.device.type != "cpu" or size.width > MOST_UNTILED_COLUMNS:
        return 1
    rows = size.samples * int(size.copies)
    by_work = min(rows // _LEAST_ROWS, int(rows * size.width**2 / _LEAST_MULTIPLICATIONS))
    most = min(_MOST_SLICES, torch.get_num_threads(), by_work)
    if most < 2:
        return 1
    return min(most, int(_MEMORY_FRACTION * capacity(size.device) / thread_bytes(size)))


def thread_slices(size: FitSize) -> list[slice]:
    """Divide the samples into nearly equal slices of whole blocks, one for each thread.

    The result is a single slice of all samples where several threads would gain nothing.
    """
    samples = size.samples
    for count in range(_most_slices(size), 1, -1):
        ends = [BLOCK * round(samples * index / (count * BLOCK)) for index in range(count)] + [samples]
        slices = [slice(start, stop) for start, stop in itertools.pairwise(ends)]
        is_balanced = max(part.stop - part.start for part in slices) <= _MOST_IMBALANCE * samples / count
        if is_balanced and torch.get_num_threads() % count == 0:
            return slices
    return [slice(0, samples)]
