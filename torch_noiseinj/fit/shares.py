"""Dividing a pass over the rows among threads, each of which makes and sums the copies of its own samples.

That is up to twice as fast as dividing each step of each chunk, where the threads wait for one another many times.
"""

import itertools

import torch

from torch_noiseinj._util.memory import capacity
from torch_noiseinj._util.products import MOST_WHOLE
from torch_noiseinj.fit.design import Design, chunk_rows
from torch_noiseinj.fit.draws import BLOCK

_MOST_SHARES = 4  # each holds a chunk and Gram matrices of its own
_LEAST_WORK = 1e8  # multiplications in a share
_LEAST_ROWS = 2048  # in a share
_IMBALANCE = 1.15  # the largest share over the mean


def _most_shares(design: Design, copies: int) -> int:
    (samples, inputs), width, device = design.x.shape, design.width, design.x.device
    if device.type != "cpu" or width > MOST_WHOLE or not design.is_stateless:
        return 1
    rows = samples * copies
    most = min(_MOST_SHARES, torch.get_num_threads(), rows // _LEAST_ROWS, int(rows * width**2 / _LEAST_WORK))
    if most < 2:
        return 1
    share_bytes = 8 * 3 * (chunk_rows(inputs, device) * (width + inputs) + width**2)
    return min(most, capacity(device) // (4 * share_bytes))


def shares_of(design: Design, copies: int) -> list[slice]:
    """Near-equal runs of whole blocks of the samples; or all of them as one, where dividing is unsafe or no gain."""
    samples = len(design.x)
    for count in range(_most_shares(design, copies), 1, -1):
        ends = [BLOCK * round(samples * index / (count * BLOCK)) for index in range(count)] + [samples]
        shares = list(itertools.starmap(slice, itertools.pairwise(ends)))
        is_even = max(share.stop - share.start for share in shares) <= _IMBALANCE * samples / count
        if is_even and torch.get_num_threads() % count == 0:
            return shares
    return [slice(0, samples)]
