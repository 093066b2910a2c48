"""The strengths and ridges that the theory chooses where the configuration says ``tuned``."""

import numpy as np

from torch_noiseinj.augment import AUGMENTATIONS
from torch_noiseinj.experiment.records import Point
from torch_noiseinj.experiment.theory_at import columns_of, predicted_at, tuned_at
from torch_noiseinj.teacher import Teacher

HEAVY = 0.45  # a training error this near to the 0.5 of w = 0 means that the weights are shrunk hard
KEPT = 0.99
_STDS = np.geomspace(0.1, 100, 31)
_RIDGES = np.append(0, np.geomspace(1e-6, 1e8, 113))


def tuned(points: list[Point], teacher: Teacher) -> list[Point]:
    """Fill in points that share their activation, their method and what is tuned."""
    best = tuned_at(points[0], teacher, columns_of(points))
    found = []
    for index, point in enumerate(points):
        point = _with(point, best.level[index], best.ridge[index], str(best.note[index]))
        found.append(_lightened(point, teacher) if teacher.classifies and best.train_error[index] > HEAVY else point)
    return found


def _with(point: Point, level: float, ridge: float, note: str) -> Point:
    """Four digits cost nothing at an optimum, and can be typed into another command."""
    update = {"level": float(f"{level:.4g}")} if point.level_tuned else {}
    update |= {"ridge": float(f"{ridge:.4g}")} if point.ridge_tuned else {}
    return point.model_copy(update={**update, "note": note})


def _lightened(point: Point, teacher: Teacher) -> Point:
    """The setting that fits the training data best among those that keep most of the optimum's lead over chance.

    In the limit a classifier loses nothing by shrinking its weights, so optima can lie at enormous strengths.
    At a finite size the output's offset, of order 1/√n, does not shrink with them and then decides the class.
    """
    levels, ridges = np.array([point.level]), np.array([point.ridge])
    if point.level_tuned and point.level:
        grid = _STDS if AUGMENTATIONS[point.method].level_name == "std" else _STDS**2 / (1 + _STDS**2)
        levels = np.append(levels, grid[grid < point.level])
    if point.ridge_tuned:
        ridges = np.append(ridges, _RIDGES)
    errors = predicted_at(point, teacher, {"level": levels[:, None], "ridge": ridges[None]})
    lead = 0.5 - errors.test_error
    good = lead >= lead[0, 0] - (1 - KEPT) * abs(lead[0, 0])
    row, column = divmod(int(np.where(good, errors.train_error, np.inf).argmin()), len(ridges))
    if (row, column) == (0, 0):
        return point
    note = f"the optimum is too heavy for a finite size; this lighter setting keeps {KEPT:.0%} of its lead over chance"
    return _with(point, levels[row], ridges[column], note)
