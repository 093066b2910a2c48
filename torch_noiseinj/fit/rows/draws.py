"""The randomness of the copies.

It depends only on the seed, the copy's number and the sample's position. So fewer copies or a narrower F give a
part of the same rows, and the rows can be made again instead of kept.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from torch_noiseinj._util.modules import in_mode, seeded
from torch_noiseinj._util.streams import Stream, derive_seed, torch_stream
from torch_noiseinj._util.user_code import inputs_given_as_bytes
from torch_noiseinj.augment import Augmentation
from torch_noiseinj.augment.base import InputsToFeatures, acts_entrywise, same_batch
from torch_noiseinj.augment.composed import OnInputs
from torch_noiseinj.fit.sizes import BLOCK, input_block
from torch_noiseinj.samples.batches import Form

# These three, like BLOCK, decide which random numbers a seed gives, so stored runs depend on them.
TILE = 128  # columns that a CPU draws in one call
_GPU_CELL = 8, 1024, 512  # copies, samples and columns that a GPU draws in one call
_MOST_COLUMNS_IN_CELLS = 4 * _GPU_CELL[2]  # wider draws that need no tiles are made a block at a time on a GPU too

Draw = Callable[[tuple[int, ...], torch.device, torch.Generator], Tensor]  # as ``Augmentation.draw``


def _seeded_blocks(
    seed: int, key: tuple[int, ...], copies: slice, samples: slice, block_rows: int
) -> Iterator[tuple[slice, int]]:
    """Yield, for each copy and each block of samples, the block's position within ``samples`` and its own seed.

    ``key`` names the random stream. A block has ``block_rows`` samples, and ``samples`` must start where a block does.
    """
    count = samples.stop - samples.start
    for copy in range(copies.start, copies.stop):
        for start in range(0, count, block_rows):
            block = (samples.start + start) // block_rows
            yield slice(start, min(start + block_rows, count)), derive_seed(seed, *key, copy, block)


def _overlapped_cells(part: slice, cell_size: int) -> list[tuple[int, slice]]:
    """Cut an axis into cells of ``cell_size``. Return each cell that ``part`` overlaps, as (number, overlap in it)."""
    numbers = range(part.start // cell_size, math.ceil(part.stop / cell_size))
    return [(cell, slice(max(part.start - cell * cell_size, 0), part.stop - cell * cell_size)) for cell in numbers]


def _draw_in_cells(
    draw: Draw, device: torch.device, seed: int, key: tuple[int, ...], parts: tuple[slice, ...]
) -> Tensor:
    """Draw random numbers on a GPU for ``parts``, which are slices of the copies, the samples and the columns.

    A GPU draws many numbers as fast as few. So whole cells of a fixed three-dimensional grid are drawn, each from a
    seed of its own, and what lies outside the ``parts`` is thrown away. ``key`` names the random stream.
    """

    def joined(cell: tuple[int, ...], overlaps: tuple[slice, ...]) -> Tensor:
        """Draw and concatenate all cells whose numbers on the leading axes are ``cell``, cut to those ``overlaps``."""
        axis = len(cell)
        if axis == len(parts):  # this is a single cell
            copies, samples, columns = _GPU_CELL
            generator = torch_stream(device, seed, *key, *cell)
            return draw((copies * samples, columns), device, generator).view(_GPU_CELL)[overlaps]
        along_axis = _overlapped_cells(parts[axis], _GPU_CELL[axis])
        return torch.cat([joined((*cell, number), (*overlaps, overlap)) for number, overlap in along_axis], axis)

    return joined(cell=(), overlaps=())


def draws(
    draw: Draw, like: Tensor, seed: int, key: tuple[int, ...], copies: slice, samples: slice, *, tiled: bool
) -> Tensor:
    """Return reproducible random numbers from ``draw``, as (copies, samples, columns).

    ``like`` gives the device and the number of columns, and ``key`` names the random stream. With ``tiled``, the
    columns are drawn a tile at a time, so that a draw of fewer columns equals the leading columns of this one.
    """
    device, columns = like.device, like.shape[1]
    if device.type != "cpu" and (tiled or columns <= _MOST_COLUMNS_IN_CELLS):
        return _draw_in_cells(draw, device, seed, key, (copies, samples, slice(0, columns)))

    def draw_block(rows: slice, block_seed: int) -> Tensor:
        generator, count = torch.Generator(device).manual_seed(block_seed), rows.stop - rows.start
        if not tiled:
            return draw((count, columns), device, generator)
        tiles = [draw((count, TILE), device, generator) for _ in range(math.ceil(columns / TILE))]
        return torch.cat(tiles, 1)[:, :columns]

    seeded_blocks = _seeded_blocks(seed, key, copies, samples, BLOCK if tiled else input_block(columns))
    blocks = [draw_block(rows, block_seed) for rows, block_seed in seeded_blocks]
    return torch.cat(blocks).view(copies.stop - copies.start, samples.stop - samples.start, columns)


def _is_built_in(augmentation: Augmentation) -> bool:
    """Whether the augmentation, with all its parts, runs none of a user's code."""
    parts = [part for part in augmentation.modules() if not isinstance(part, nn.ModuleList)]
    wraps_user_code = any(isinstance(part, OnInputs | InputsToFeatures) for part in parts)
    return not wraps_user_code and all(type(part).__module__.startswith("torch_noiseinj.") for part in parts)


def _call_module(augmentation: Augmentation, values: Tensor, seed: int, form: Form | None) -> Tensor:
    """Perturb the flat rows ``values`` by calling the augmentation as a module in training mode, and return flat rows.

    The global random generators are seeded for the call, since the module may draw from them. An augmentation of the
    inputs gets them in the shape and dtype that ``form`` describes, if there is one.
    """
    returns_features = augmentation.stage == "whole"  # it takes inputs, and also computes their features
    if augmentation.stage != "input" and not returns_features:
        form = None
    batch = values.clone() if form is None else form.batch(values)
    are_bytes = form is not None and form.is_bytes
    with seeded(values.device, seed), in_mode(augmentation, training=True), inputs_given_as_bytes(are_bytes):
        result = augmentation.applied(batch)
    # Checking the result makes the host wait for a GPU. The package's own code needs no check on continuous values.
    is_trusted = _is_built_in(augmentation) and (form is None or form.is_continuous)
    if not is_trusted:
        expected_like = result if returns_features else batch  # features need not have the inputs' shape
        result = same_batch(augmentation.title, expected_like, result)
    if returns_features:
        return result.to(values)
    return result if form is None else form.rows(result, values)


def _can_draw_directly(augmentation: Augmentation, form: Form | None) -> bool:
    """Whether copies can be made by the augmentation's ``draw`` and ``perturb``, without calling it as a module.

    That is false for inputs that are texts or IDs, so that the module gets to refuse them.
    """
    return acts_entrywise(augmentation) and (augmentation.stage != "input" or form is None or form.is_continuous)


def perturbed_copies(
    augmentation: Augmentation, values: Tensor, seed: int, copies: slice, samples: slice, form: Form | None
) -> Tensor:
    """Return the perturbed ``copies`` of ``values``, as (copies, samples, columns). A seed always gives the same ones.

    ``values`` has a row for each of the ``samples``, whose positions in the training set decide the random numbers.
    """
    key = (Stream.COPIES,)
    if _can_draw_directly(augmentation, form):
        tiled = augmentation.stage != "input"  # so that a narrower model gets the leading columns of the same draw
        return augmentation.perturb(values, draws(augmentation.draw, values, seed, key, copies, samples, tiled=tiled))
    takes_inputs = augmentation.stage in ("input", "whole")
    block_rows = input_block(values.shape[1]) if takes_inputs else BLOCK
    seeded_blocks = _seeded_blocks(seed, key, copies, samples, block_rows)
    blocks = [_call_module(augmentation, values[rows], block_seed, form) for rows, block_seed in seeded_blocks]
    return torch.cat(blocks).view(copies.stop - copies.start, len(values), -1)


def fresh_copies(
    augmentation: Augmentation, generator: torch.Generator, form: Form | None
) -> Callable[[Tensor], Tensor]:
    """Return a function that perturbs a batch of rows, with new random numbers from ``generator`` at each call."""

    def by_drawing(values: Tensor) -> Tensor:
        return augmentation.perturb(values, augmentation.draw(values.shape, values.device, generator))

    def by_module(values: Tensor) -> Tensor:
        seed = int(torch.randint(2**62, (), device=values.device, generator=generator))
        return _call_module(augmentation, values, seed, form)

    return by_drawing if _can_draw_directly(augmentation, form) else by_module
