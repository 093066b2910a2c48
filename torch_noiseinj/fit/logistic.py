"""The logistic fit of a model."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_noiseinj._util.checks import check_count, check_number
from torch_noiseinj.fit.arguments import (
    ReadoutModel,
    checked_design,
    checked_labels,
    checked_requests,
    shaped_readout,
    store_solution,
)
from torch_noiseinj.fit.iterative.lbfgs import MAX_PASSES, TOLERANCE, solve_lbfgs
from torch_noiseinj.fit.ridge import FitResult
from torch_noiseinj.fit.rows.labelled import with_labels
from torch_noiseinj.fit.rows.moments import is_approximate
from torch_noiseinj.losses import LOGISTIC


@dataclass(frozen=True)
class LogisticResult(FitResult):
    """What ``fit_logistic`` reports.

    ``train_error`` is the mean log-loss on the copies. ``path`` has the readout and the intercept at each ridge.
    """

    approximate: bool  # whether infinitely many copies were replaced by Gaussian outputs that are not exact
    path: list[tuple[Tensor, Tensor]]


def fit_logistic(
    model: ReadoutModel,
    x: Any,
    y: Any,
    *,
    augmentation: Any = None,
    copies: float = 1,
    ridge: Any = 1e-3,
    seed: int = 0,
    intercept: bool = False,
    sample_weight: Any = None,
    tolerance: float = TOLERANCE,
    max_passes: int = MAX_PASSES,
) -> LogisticResult:
    """Set the readout to the minimiser of the mean log-loss over samples and copies, plus ridge/2·‖w‖².

    The copies are those of ``fit_ridge`` for the same seed. Failing to converge, or separable classes at ``ridge=0``,
    raises ``NumericalError`` and leaves the model as it was.

    Args:
        y: Labels 0 and 1, or -1 and 1, for which the model then gives the log-odds of 1, as (n,); or labels from 0 to
            classes - 1, for which it gives logits, as (n, classes).
        copies: ``math.inf`` takes the output of a copy to be Gaussian, which is exact for noise and an approximation
            for dropout. It needs an augmentation after the inputs or a linear model. Under ``ClassNoise`` it minimises
            Jensen's upper bound on the mean loss.
        ridge: One value, or a list that is solved with warm starts. The model gets the last.
        sample_weight: Weights of the samples in the mean.
        tolerance: The fit ends when one more step would lower the objective by less than this fraction of it.
        max_passes: The most passes over the copies, for each ridge.
    """
    design = checked_design(model, x, augmentation, seed, intercept)
    targets, shape = checked_labels(design, y, intercept, sample_weight)
    design = with_labels(design, targets)
    requests = checked_requests(design, copies, ridge)
    tolerance = check_number("tolerance", tolerance, positive=True, below=1)
    solutions = solve_lbfgs(design, targets, requests, LOGISTIC, tolerance, check_count("max_passes", max_passes))
    last, path = solutions[-1], [shaped_readout(solution, shape) for solution in solutions]
    store_solution(model, last, shape, intercept)
    approximate = requests[-1].copies == math.inf and is_approximate(LOGISTIC, design.augmentation, targets.y.shape[1])
    return LogisticResult(last.train_error, last.objective(requests[-1].ridge), last.solver, approximate, path)
