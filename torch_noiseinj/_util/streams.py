"""Independent random streams from one seed.

Torch's CPU generator keeps 32 bits of its seed, so seeds are hashed through ``SeedSequence`` first.
Stored runs depend on the numbers in ``Stream``: add to them, and never renumber.
"""

from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    """The purposes for which random numbers are drawn. Each has its own stream, so its draws do not move the others."""

    MATRIX = 0
    COPIES = 1
    BATCHES = 2
    TRIAL = 3
    TEACHER = 4
    TRAIN = 5
    TEST = 6
    GAUSSIAN = 7
    EQUIVALENCE = 8
    FOLDS = 9
    SPLIT = 10
    CURVES = 11
    BIAS = 12
    BLOCKS = 13
    SUBSAMPLE = 14
    CORRUPTION = 15
    TEST_COPIES = 16
    POOL = 17


def derive_seed(seed: int, *key: int) -> int:
    """Return a 64-bit seed for the stream that ``key`` names, such as ``(Stream.TRIAL, 3)``, under the main ``seed``.

    Different keys give independent streams.
    """
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64)[0])


def numpy_stream(seed: int, *key: int) -> np.random.Generator:
    """Return a new NumPy generator whose draws depend only on ``seed`` and ``key``, such as ``Stream.FOLDS``."""
    return np.random.default_rng(derive_seed(seed, *key))


def torch_stream(device: torch.device, seed: int, *key: int) -> torch.Generator:
    """Return a new torch generator on ``device``, seeded from ``seed`` and ``key``, such as ``Stream.COPIES``."""
    return torch.Generator(device).manual_seed(derive_seed(seed, *key))
