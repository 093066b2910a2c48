"""Giving every sample a draw of its own, whatever a user's augmentation does with a batch.

Many transforms, such as torchvision's, draw once for each call and treat the whole batch alike. Those must be called
on one sample at a time. That is slow, so a function is first tried out, and gets whole batches if it can be shown to
draw only for each sample.
"""

import contextlib
import enum
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import seeded

Batch = Any  # a tensor, or a list of texts
Transform = Callable[[Batch], Batch]

# torch makes normal numbers sixteen at a time, so only in such batches does each sample take equally many.
_PROBE_SIZE = 16
_PROBE_SEEDS = 8  # a function that mixes samples in half of its calls escapes so many tries once in 256 times
_GROUP_SIZE = 32


class Calls(enum.Enum):
    """How an augmentation is called."""

    WHOLE_BATCH = "on whole batches"
    EACH_ALONE = "on each sample alone"
    # For one that also looks at other samples, as mixup does: each sample is kept from a call of its own on its group.
    EACH_IN_GROUP = "once for each sample of a group"


def _copy_of(batch: Batch, positions: Iterable[int]) -> Batch:
    """The samples at those positions, which wrap around the end of the batch."""
    wrapped = [position % len(batch) for position in positions]
    return batch[wrapped] if isinstance(batch, Tensor) else [batch[position] for position in wrapped]


def _joined(parts: list[Batch]) -> Batch:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else [text for part in parts for text in part]


def _are_equal(first: Batch, second: Batch) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else first == second


def _seeded_calls(transform: Transform, batches: list[Batch], seed: int) -> tuple[Batch, tuple[float, ...]]:
    """The last result, and the numbers that the global generators would give next."""
    device = getattr(batches[0], "device", CPU)
    with seeded(device, seed), torch.no_grad():
        results = [transform(batch) for batch in batches]
        upcoming = [float(torch.rand((), device=each)) for each in (CPU, device)]
        return results[-1], (*upcoming, np.random.random(), random.random())


def _draws_only_per_sample(transform: Transform, batch: Batch) -> bool:
    """Whether three calls on the thirds of a batch use up as many random numbers as one call on all of it.

    A draw for each call would show here even if it rarely has an effect. A generator of the function's own hides its
    draws, but shows in results that the seed does not repeat.
    """
    # Two calls would not do: normal numbers come in pairs, so two of them use up no more than one.
    whole, thirds = range(3 * _PROBE_SIZE), np.arange(3 * _PROBE_SIZE).reshape(3, -1).tolist()
    result, upcoming = _seeded_calls(transform, [_copy_of(batch, whole)], 0)
    if upcoming != _seeded_calls(transform, [_copy_of(batch, third) for third in thirds], 0)[1]:
        return False
    repeats = (_seeded_calls(transform, [_copy_of(batch, whole)], 0)[0] for _ in range(_PROBE_SEEDS))
    return all(_are_equal(result, again) for again in repeats)


def _works_on_one_sample(transform: Transform, batch: Batch) -> bool:
    """Whether it takes a batch of one, and makes the same of a sample whichever others come with it."""
    try:
        _seeded_calls(transform, [_copy_of(batch, [0])], 0)
    except (RuntimeError, ValueError, IndexError):
        return False
    for seed in range(_PROBE_SEEDS):
        companies = range(seed, seed + 8), [seed] * 8
        among_others, alone = (_seeded_calls(transform, [_copy_of(batch, each)], seed)[0][:1] for each in companies)
        if not _are_equal(among_others, alone):
            return False
    return True


def find_calls(transform: Transform, batch: Batch) -> Calls:
    """Try a function on the samples of a batch. The global generators are left as they were."""
    if _draws_only_per_sample(transform, batch):
        return Calls.WHOLE_BATCH
    if isinstance(batch, Tensor) and batch.device != CPU:  # a GPU's generator counts calls, and not numbers
        with contextlib.suppress(RuntimeError, TypeError):
            if _draws_only_per_sample(transform, batch[: 3 * _PROBE_SIZE].cpu()):
                return Calls.WHOLE_BATCH
    return Calls.EACH_ALONE if _works_on_one_sample(transform, batch) else Calls.EACH_IN_GROUP


def transformed(transform: Transform, batch: Batch, calls: Calls) -> Batch:
    """The batch, augmented by those ``calls``."""
    if calls is Calls.WHOLE_BATCH:
        return transform(batch)
    if calls is Calls.EACH_ALONE:
        return _joined([transform(_copy_of(batch, [position])) for position in range(len(batch))])
    groups = np.array_split(np.arange(len(batch)), -(-len(batch) // _GROUP_SIZE))
    return _joined([transform(_copy_of(batch, group))[i : i + 1] for group in groups for i in range(len(group))])
