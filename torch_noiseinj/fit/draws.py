"""The randomness of the copies.

It depends only on the seed, the copy's number and the sample's position. So fewer copies or a narrower F give a
part of the same rows, and the rows can be made again instead of kept.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_noiseinj._util.modules import in_mode, seeded
from torch_noiseinj._util.streams import Stream, derive_seed, torch_stream
from torch_noiseinj._util.threads import in_parallel
from torch_noiseinj._util.user_code import inputs_given_as_bytes
from torch_noiseinj.augment import Augmentation, Dropout, GaussianNoise
from torch_noiseinj.augment.base import acts_entrywise, same_batch
from torch_noiseinj.samples.batches import Form

# BLOCK and TILE decide which random numbers a seed gives, so stored runs depend on them.
BLOCK = 256  # samples that share a generator
TILE = 128  # features drawn in one call
_GPU_CELL = 8, 1024, 512  # copies, samples and columns that a GPU draws in one call
_PARALLEL_FROM = 2**20  # numbers
_SEQUENTIAL = GaussianNoise.draw, Dropout.draw  # one call for several tiles gives what a call for each would

Draw = Callable[[tuple[int, ...], torch.device, torch.Generator], Tensor]


def _blocks(seed: int, key: tuple[int, ...], copies: slice, samples: slice) -> Iterator[tuple[slice, int]]:
    """For each copy and block: its rows among ``samples``, which must be whole blocks, and its seed."""
    count = samples.stop - samples.start
    for copy in range(copies.start, copies.stop):
        for start in range(0, count, BLOCK):
            block = (samples.start + start) // BLOCK
            yield slice(start, min(start + BLOCK, count)), derive_seed(seed, *key, copy, block)


def _cells(part: slice, size: int) -> list[tuple[int, slice]]:
    """The cells of a grid that ``part`` overlaps: each one's number, and the overlap within it."""
    numbers = range(part.start // size, -(-part.stop // size))
    return [(number, slice(max(part.start - number * size, 0), part.stop - number * size)) for number in numbers]


def _in_cells(draw: Draw, device: torch.device, seed: int, key: tuple[int, ...], parts: tuple[slice, ...]) -> Tensor:
    """A GPU draws a large cell as fast as a small one. What lies outside the ``parts`` is thrown away."""

    def joined(numbers: tuple[int, ...], overlaps: tuple[slice, ...]) -> Tensor:
        if (axis := len(numbers)) < len(parts):
            cells = _cells(parts[axis], _GPU_CELL[axis])
            return torch.cat([joined((*numbers, number), (*overlaps, overlap)) for number, overlap in cells], axis)
        shape = _GPU_CELL[0] * _GPU_CELL[1], _GPU_CELL[2]
        return draw(shape, device, torch_stream(device, seed, *key, *numbers)).view(_GPU_CELL)[overlaps]

    return joined((), ())


def draws(
    draw: Draw, like: Tensor, seed: int, key: tuple[int, ...], copies: slice, samples: slice, *, tiled: bool
) -> Tensor:
    """One draw for each copy of ``like``. If ``tiled``, fewer columns get the leading ones of the same draws."""
    device, columns = like.device, like.shape[1]
    if device.type != "cpu" and (tiled or columns <= 4 * _GPU_CELL[2]):
        return _in_cells(draw, device, seed, key, (copies, samples, slice(0, columns)))

    def drawn(block: tuple[slice, int]) -> Tensor:
        generator, count = torch.Generator(device).manual_seed(block[1]), block[0].stop - block[0].start
        if not tiled:
            return draw((count, columns), device, generator)
        tiles = -(-columns // TILE)
        if getattr(draw, "__func__", None) in _SEQUENTIAL:
            return draw((tiles, count, TILE), device, generator).transpose(0, 1).flatten(1)[:, :columns]
        return torch.cat([draw((count, TILE), device, generator) for _ in range(tiles)], 1)[:, :columns]

    blocks = list(_blocks(seed, key, copies, samples))
    shape = copies.stop - copies.start, samples.stop - samples.start, columns
    is_large = device.type == "cpu" and math.prod(shape) >= _PARALLEL_FROM
    return torch.cat(in_parallel(drawn, blocks, uses_torch=True) if is_large else list(map(drawn, blocks))).view(shape)


def called(augmentation: Augmentation, values: Tensor, seed: int, form: Form | None) -> Tensor:
    """What the module itself makes of some rows, in training mode. It may draw from the global generators.

    Rows of inputs reach it in their ``form``, if they have one.
    """
    form = form if augmentation.stage in ("input", "whole") else None
    batch = values.clone() if form is None else form.batch(values)
    are_bytes = form is not None and form.is_bytes
    with seeded(values.device, seed), in_mode(augmentation, training=True), inputs_given_as_bytes(are_bytes):
        result = augmentation.applied(batch)
    if augmentation.stage == "whole":
        return same_batch(augmentation.title, result, result).to(values)
    result = same_batch(augmentation.title, batch, result)
    return result if form is None else form.rows(result, values)


def _is_entrywise(augmentation: Augmentation, form: Form | None) -> bool:
    """Text and IDs go to the module, which refuses them."""
    return acts_entrywise(augmentation) and (augmentation.stage != "input" or form is None or form.is_continuous)


def perturbed_copies(
    augmentation: Augmentation, values: Tensor, seed: int, copies: slice, samples: slice, form: Form | None
) -> Tensor:
    """From the ``values`` of ``samples`` to (copies, samples, columns)."""
    key = (Stream.COPIES,)
    if _is_entrywise(augmentation, form):
        tiled = augmentation.stage != "input"
        return augmentation.perturb(values, draws(augmentation.draw, values, seed, key, copies, samples, tiled=tiled))
    blocks = [called(augmentation, values[rows], each, form) for rows, each in _blocks(seed, key, copies, samples)]
    return torch.cat(blocks).view(copies.stop - copies.start, len(values), -1)


def fresh_copies(
    augmentation: Augmentation, generator: torch.Generator, form: Form | None
) -> Callable[[Tensor], Tensor]:
    """A function that perturbs a batch anew at each call."""

    def entrywise(values: Tensor) -> Tensor:
        return augmentation.perturb(values, augmentation.draw(values.shape, values.device, generator))

    def by_module(values: Tensor) -> Tensor:
        seed = int(torch.randint(2**62, (), device=values.device, generator=generator))
        return called(augmentation, values, seed, form)

    return entrywise if _is_entrywise(augmentation, form) else by_module
