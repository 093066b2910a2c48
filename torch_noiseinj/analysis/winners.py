"""Which method the theory predicts to win in each cell of a map over width and sample size."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_noiseinj._util.checks import Array
from torch_noiseinj.store.records import WinnerMap

TIE = 1e-4  # a method has to beat the ones before it by this much to count as the winner


class Winners(NamedTuple):
    """The best method in each cell of a map. The arrays are (samples_per_dim, features_per_sample)."""

    methods: list[str]
    winner: NDArray[np.intp]  # positions in ``methods``
    margin: Array  # the second lowest test error minus the lowest


def find_winners(stored: WinnerMap) -> Winners:
    """Find the method with the lowest predicted test error in each cell. The earlier method wins a tie."""
    errors = np.array(list(stored.errors.values()))
    lowest, second_lowest = np.sort(errors, 0)[:2]
    is_best = errors <= errors.min(0) + TIE
    return Winners(list(stored.errors), is_best.argmax(0), second_lowest - lowest)
