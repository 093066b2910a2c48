"""Giving every sample its own random draw, whatever a user's augmentation does with a batch.

Many transforms, such as torchvision's, draw once for each call and treat the whole batch alike. Those must be called
on one sample at a time. That is slow, so a function is first tried out, and gets whole batches if it can be shown to
draw only for each sample.
"""

import contextlib
import enum
import math
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.modules import seeded

Batch = Any  # a tensor, or a list of texts
Transform = Callable[[Batch], Batch]

# torch makes normal numbers sixteen at a time, so only in batches of such a size does each sample use equally many.
_PROBE_SIZE = 16
# A probe is split into so many calls. Two would not do: normal numbers come in pairs, so two use up no more than one.
_PROBE_PARTS = 3
_PROBE_SEEDS = 8  # a function that mixes samples in half of its calls escapes so many tries once in 256 times
_MIXING_PROBE_SIZE = 8  # the samples in each batch that tests whether a function mixes them
_GROUP_SIZE = 32  # the most samples that a function which mixes them gets in one call


class Calls(enum.Enum):
    """How a user's augmentation must be called, so that every sample gets an independent random draw."""

    WHOLE_BATCH = "on whole batches"
    EACH_ALONE = "on each sample alone"
    # For a function that also looks at other samples, as mixup does. It is called on a group of samples once for each
    # of them, and only that sample's result is kept from the call.
    EACH_IN_GROUP = "once for each sample of a group"


class _ProbeResult(NamedTuple):
    """The outcome of calling a transform on some batches in a row, from a fixed seed."""

    last_result: Batch
    next_numbers: tuple[float, ...]  # from the global generators; they show how many numbers the calls used up


def _samples_at(batch: Batch, positions: Iterable[int]) -> Batch:
    """Return a new batch with the samples at these ``positions``. Positions past the end wrap around."""
    wrapped = [position % len(batch) for position in positions]
    return batch[wrapped] if isinstance(batch, Tensor) else [batch[position] for position in wrapped]


def _concatenate(batches: list[Batch]) -> Batch:
    return torch.cat(batches) if isinstance(batches[0], Tensor) else [text for batch in batches for text in batch]


def _are_equal(first: Batch, second: Batch) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) else first == second


def _probe(transform: Transform, batch: Batch, calls: Iterable[Iterable[int]], seed: int = 0) -> _ProbeResult:
    """Seed the global generators, and call ``transform`` once for each list of positions in ``calls``.

    Each call gets a copy of the samples at those positions in the ``batch``. Return the last call's result, and the
    next number of each generator, which shows how far the calls have advanced it. The generators are then restored.
    """
    device = getattr(batch, "device", CPU)
    with seeded(device, seed), torch.no_grad():
        results = [transform(_samples_at(batch, positions)) for positions in calls]
        from_torch = [float(torch.rand((), device=torch_device)) for torch_device in (CPU, device)]
        return _ProbeResult(results[-1], (*from_torch, np.random.random(), random.random()))


def _draws_only_per_sample(transform: Transform, batch: Batch) -> bool:
    """Whether ``transform`` draws random numbers only for each sample, and none for a call as a whole.

    There are two tests. ``_probe`` seeds the global generators, calls ``transform`` on the samples at each range of
    positions, and returns the last result together with the generators' next numbers.

    First, one call on 48 samples must leave the generators in the same state as three calls on 16 samples each. A
    transform that draws once for each call uses up more numbers in three calls.

    Second, the same seed must always give the same result. Otherwise the transform has a private generator, whose draws
    the first test cannot see.
    """
    all_positions = range(_PROBE_PARTS * _PROBE_SIZE)
    thirds = [range(start, start + _PROBE_SIZE) for start in range(0, len(all_positions), _PROBE_SIZE)]
    in_one_call = _probe(transform, batch, calls=[all_positions])
    in_three_calls = _probe(transform, batch, calls=thirds)
    if in_one_call.next_numbers != in_three_calls.next_numbers:
        return False
    reruns = (_probe(transform, batch, calls=[all_positions]) for _ in range(_PROBE_SEEDS))
    return all(_are_equal(in_one_call.last_result, rerun.last_result) for rerun in reruns)


def _works_on_one_sample(transform: Transform, batch: Batch) -> bool:
    """Whether ``transform`` accepts a batch of one sample, and a sample's result does not depend on the others.

    For the latter, a sample is transformed twice from the same seed: at the head of a batch of other samples, and at
    the head of a batch of its own duplicates. Both must give it the same result.
    """
    try:
        _probe(transform, batch, calls=[[0]])
    except (RuntimeError, ValueError, IndexError):
        return False
    for seed in range(_PROBE_SEEDS):
        first = seed  # each try looks at another sample
        among_others = _probe(transform, batch, [range(first, first + _MIXING_PROBE_SIZE)], seed)
        among_duplicates = _probe(transform, batch, [[first] * _MIXING_PROBE_SIZE], seed)
        if not _are_equal(among_others.last_result[:1], among_duplicates.last_result[:1]):
            return False
    return True


def choose_calls(transform: Transform, batch: Batch) -> Calls:
    """Try ``transform`` on samples of the ``batch``, and return the fastest way to give each sample its own draw.

    The global random generators are left as they were.
    """
    if _draws_only_per_sample(transform, batch):
        return Calls.WHOLE_BATCH
    # A GPU's generator advances with each call and not with each number, so the test is repeated on the CPU.
    if isinstance(batch, Tensor) and batch.device != CPU:
        with contextlib.suppress(RuntimeError, TypeError):
            if _draws_only_per_sample(transform, batch[: _PROBE_PARTS * _PROBE_SIZE].cpu()):
                return Calls.WHOLE_BATCH
    return Calls.EACH_ALONE if _works_on_one_sample(transform, batch) else Calls.EACH_IN_GROUP


def transform_with_calls(transform: Transform, batch: Batch, calls: Calls) -> Batch:
    """Apply ``transform`` to the ``batch`` as ``calls`` says: whole, each sample alone, or each within its group."""
    if calls is Calls.WHOLE_BATCH:
        return transform(batch)
    if calls is Calls.EACH_ALONE:
        return _concatenate([transform(_samples_at(batch, [position])) for position in range(len(batch))])
    results = []
    for group in np.array_split(np.arange(len(batch)), math.ceil(len(batch) / _GROUP_SIZE)):
        for member in range(len(group)):
            transformed_group = transform(_samples_at(batch, group))
            results.append(transformed_group[member : member + 1])
    return _concatenate(results)
