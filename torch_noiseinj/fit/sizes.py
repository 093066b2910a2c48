"""The sizes that both the fits and the estimates of their memory depend on."""

import torch

from torch_noiseinj._util.memory import capacity

# Consecutive samples share a random generator in blocks of this many. It decides which random numbers a seed gives, so
# stored runs depend on it.
BLOCK = 256
_BLOCK_INPUTS = 2**23  # the most input values in a block, so that large samples share a generator in fewer rows
CHUNK_ROWS = 6144  # smaller chunks lose time in handing the cores from torch to BLAS and back
_CHUNK_INPUTS = 2**24  # the most input values in a chunk, so that large samples come in fewer rows
# A chunk on a GPU is up to so many times as large, as long as it takes no more than this share of the free memory.
_GPU_CHUNK_FACTOR, _GPU_CHUNK_SHARE = 4, 1 / 64
HELD_OUT_ROWS = 8 * BLOCK  # held-out samples whose features are held at once

FOLDS = 5  # of a cross-validation, unless the user gives their number
MOST_ROWS = 20_000  # with more samples, folds estimate as well as leaving one out, which holds every sample's features
MOST_EXACT_COPIES = 128  # exact leave-one-sample-out solves a system of this size for each sample and ridge


def input_block(inputs: int) -> int:
    """Return how many consecutive samples of that many ``inputs`` are perturbed together. It divides ``BLOCK``."""
    return min(BLOCK, 2 ** max(0, (_BLOCK_INPUTS // inputs).bit_length() - 1))


def chunk_rows(inputs: int, width: int, device: torch.device) -> int:
    """Return how many rows of ``width`` features are made at once, for samples that each have ``inputs`` values."""
    rows = min(CHUNK_ROWS, max(BLOCK, _CHUNK_INPUTS // inputs))
    if device.type == "cpu":
        return rows
    affordable_chunks = _GPU_CHUNK_SHARE * capacity(device) / (8 * rows * (inputs + width))
    return rows * max(1, min(_GPU_CHUNK_FACTOR, int(affordable_chunks)))
