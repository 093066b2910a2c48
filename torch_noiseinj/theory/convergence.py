"""How many copies keep most of what infinitely many would gain."""

import math
from typing import Any

import numpy as np

from torch_noiseinj._util.checks import Array, check_number, single
from torch_noiseinj.activations import Function
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.teacher import Teacher
from torch_noiseinj.theory.moments import moments
from torch_noiseinj.theory.prediction import Setting
from torch_noiseinj.theory.tuning import best_plain_error

KEPT_GAIN = 0.9
_LEAST_GAIN = 1e-7  # in the test error; the search for plain ridge's best error is no more precise


def copies_needed(
    *,
    augmentation: Augmentation | None,
    activation: str | Function,
    teacher: Teacher,
    samples_per_dim: float,
    features_per_sample: float,
    ridge: float,
    margin: float | None = None,
    spectrum: Any = None,
    test_std: float = 0.0,
    samples: float = math.inf,
) -> float:
    """The fewest copies from which on the setting keeps 90% of its gain over plain ridge with a tuned ridge.

    The gain is the one that infinitely many copies give at this strength and ridge. With a ``margin``, the test error
    must instead stay within that share of its value at infinitely many copies, which may lose the whole gain.

    "From which on" matters, because the error peaks where the copies equal ``features_per_sample``. The answer is a
    whole number. It is ``math.inf`` if the setting has no gain to keep, or if 10¹² copies are not enough. The other
    arguments are those of ``predict``.
    """
    ridge = check_number("ridge", ridge)
    setting = Setting.checked(
        activation, teacher, math.inf, samples_per_dim, features_per_sample, spectrum, test_std, samples=samples
    )
    mu = moments(setting.activation, augmentation)
    limit = single("each argument", setting.errors(mu, ridge)[1])
    if margin is not None:
        reach = check_number("margin", margin, positive=True) * limit + 1e-14
        lowest, highest = limit - reach, limit + reach
    elif check_augmentation(augmentation) is None:
        return 1
    else:
        gain = best_plain_error(setting) - limit
        if not gain > _LEAST_GAIN:
            return math.inf
        lowest, highest = 0.0, limit + (1 - KEPT_GAIN) * gain

    def outside(copies: Array) -> np.ndarray:
        errors = setting.with_copies(copies).errors(mu, ridge)[1]
        return (errors < lowest) | (errors > highest)

    peak = np.clip([np.floor(setting.eta), np.ceil(setting.eta)], 1, None)
    grid = np.union1d(np.geomspace(1, 1e12, 1000).round(), peak)
    (misses,) = outside(grid).nonzero()
    if not misses.size:
        return 1
    if misses[-1] == len(grid) - 1:
        return math.inf
    too_few, enough = (int(copies) for copies in grid[misses[-1] : misses[-1] + 2])
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (middle, enough) if outside(np.array(middle)) else (too_few, middle)
    return enough
