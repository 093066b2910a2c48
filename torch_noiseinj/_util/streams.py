"""Independent random streams from one seed.

Torch's CPU generator keeps 32 bits of its seed, so seeds are hashed through ``SeedSequence`` first.
Stored runs depend on the numbers in ``Stream``: add to them, and never renumber.
"""

from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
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


def derive_seed(seed: int, *key: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64)[0])


def numpy_stream(seed: int, *key: int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *key))


def torch_stream(device: torch.device, seed: int, *key: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, *key))
