"""How many copies of each sample give most of the gain that infinitely many would."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from torch_noiseinj._util.checks import Array, check_number, single
from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.theory.prediction import checked_setting, takes_shared_arguments
from torch_noiseinj.theory.tuning import error_at_best_ridge

KEPT_GAIN = 0.9  # the share of the gain over plain ridge that counts as enough
_LEAST_GAIN = 1e-7  # in the test error; the search for plain ridge's best error is no more precise
_ROUNDING = 1e-14  # added to a margin, so that an error of 0 still has a range around it
_MOST_COPIES = 1e12  # where the search gives up
_GRID_POINTS = 1000  # numbers of copies that are tried at first, evenly spaced on a log scale


@takes_shared_arguments(without=("copies", "loss"))
def copies_needed(
    *, augmentation: Augmentation | None, ridge: float, margin: float | None = None, **shared: Any
) -> float:
    """Return the fewest copies such that this number, and every larger one, keeps 90% of the augmentation's gain.

    The gain is the predicted test error of plain ridge with a tuned ridge, minus that of infinitely many copies at this
    strength and ridge. With a ``margin``, such as 0.01, the test error must instead stay within that share of its value
    at infinitely many copies. That criterion may give up the whole gain.

    Larger numbers are checked too, because the error peaks where the copies equal ``features_per_sample``. The answer
    is a whole number. It is ``math.inf`` if the setting has no gain to keep, or if 10¹² copies are not enough. The
    other arguments are those of ``predict``, but must be single numbers.
    """
    plain = checked_setting(copies=math.inf, **shared)
    setting = replace(plain.with_augmentation(augmentation), ridge=np.asarray(check_number("ridge", ridge)))
    error_in_limit = single("each argument of copies_needed", setting.test_error())
    if margin is not None:
        tolerance = check_number("margin", margin, positive=True) * error_in_limit + _ROUNDING
        lowest_error, highest_error = error_in_limit - tolerance, error_in_limit + tolerance
    elif check_augmentation(augmentation) is None:  # all copies of a sample are then the same
        return 1
    else:
        gain = error_at_best_ridge(plain) - error_in_limit
        if not gain > _LEAST_GAIN:
            return math.inf
        lowest_error, highest_error = 0.0, error_in_limit + (1 - KEPT_GAIN) * gain

    def are_too_few(copies: Array) -> np.ndarray:
        errors = setting.test_error(copies=copies)
        return (errors < lowest_error) | (errors > highest_error)

    return _fewest_that_always_suffice(are_too_few, peak=setting.features_per_sample)


def _fewest_that_always_suffice(are_too_few: Callable[[Array], np.ndarray], peak: Array) -> float:
    """Return one more than the largest number of copies for which ``are_too_few`` holds, or inf if it never stops.

    A grid finds the last number that fails, and bisection refines it. The error has a narrow maximum at ``peak``
    copies, so the whole numbers next to that are on the grid too.
    """
    next_to_peak = np.clip([np.floor(peak), np.ceil(peak)], 1, None)
    grid = np.union1d(np.geomspace(1, _MOST_COPIES, _GRID_POINTS).round(), next_to_peak)
    (failures,) = are_too_few(grid).nonzero()
    if not failures.size:
        return 1
    last_failure = failures[-1]
    if last_failure == len(grid) - 1:
        return math.inf
    too_few, enough = int(grid[last_failure]), int(grid[last_failure + 1])
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if are_too_few(np.array(middle)):
            too_few = middle
        else:
            enough = middle
    return enough
