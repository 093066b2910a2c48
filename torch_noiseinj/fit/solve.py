"""The exact minimum: by the closed form where there is one, and by L-BFGS elsewhere."""

import math

from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.closed_form.path import has_closed_form, solve_path
from torch_noiseinj.fit.closed_form.wide import is_wide
from torch_noiseinj.fit.iterative.lbfgs import TOLERANCE, solve_lbfgs
from torch_noiseinj.fit.memory import check_width_fits, closed_form_bytes
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.moments import DEFAULT_TOLERANCE
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import FitRequest, Solution
from torch_noiseinj.losses import SQUARED, Loss


def solve(
    design: Design,
    targets: Targets,
    requests: list[FitRequest],
    loss: Loss = SQUARED,
    tolerance: float = TOLERANCE,
    limit_tolerance: float = DEFAULT_TOLERANCE,
) -> list[Solution]:
    """Minimise the penalised loss for each request: in closed form for dense least squares, and otherwise by L-BFGS.

    ``tolerance`` is that of L-BFGS. ``limit_tolerance`` is the relative error that the closed form allows in the
    covariance of infinitely many noisy copies.
    """
    if has_closed_form(design, loss):
        widest = max(requests)
        narrowed = design.narrowed(widest.width)
        size = narrowed.size(design.distinct_copies(widest.copies))._replace(is_wide=is_wide(narrowed, widest.copies))
        check_width_fits(closed_form_bytes(size), size)
        solutions = solve_path(design, targets, requests, limit_tolerance)
    else:
        solutions = solve_lbfgs(design, targets, requests, loss, tolerance)
    if not all(math.isfinite(solution.train_error) for solution in solutions):
        raise NumericalError("the training error overflows; scale the inputs and the targets down")
    return solutions
