"""The errors of an SGD fit against the step: measured, predicted, and at the closed form."""

import math

from torch import Tensor

from torch_noiseinj._util.checks import required
from torch_noiseinj.config.quantities import TEST_ERROR, TRAIN_ERROR
from torch_noiseinj.diagnostics.loop_problem import least_squares_of
from torch_noiseinj.diagnostics.trace import Trace
from torch_noiseinj.fit.averaging.held_out import HeldOut
from torch_noiseinj.fit.closed_form.path import solve_path
from torch_noiseinj.fit.iterative.descent import SGDOptions
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.moments import has_limit
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import FitRequest
from torch_noiseinj.fit.solver import Fit
from torch_noiseinj.metrics import Metric
from torch_noiseinj.theory.descent import expected_test_error, trajectory

STAND_IN_COPIES = 256  # for the closed form and the prediction, where infinitely many have no exact form


def sgd_curves(
    design: Design, y: Tensor, copies: float, fit: Fit, options: SGDOptions, test: HeldOut, error: Metric
) -> dict[str, Trace]:
    """Return the test error and the training error of an SGD ``fit`` against its steps, as two traces.

    Each trace has the measured errors, the theory's prediction of them, and the error of the closed form.
    """
    descent = required("a descent", fit.solution.descent)
    if copies == math.inf and design.augmentation is not None and not has_limit(design.features, design.augmentation):
        copies = STAND_IN_COPIES
    design = design.in_float64()
    (exact,) = solve_path(design, Targets(y), [FitRequest(design.width, copies, fit.ridge)])
    *errors, exact_error = test.scores(design, error, [*descent.weights, exact.weights])

    # The theory follows the single output in the eigenbasis of the Gram matrix.
    problem, basis = least_squares_of(design, y, copies, intercept=False)
    predicted = trajectory(
        problem.curvature,
        problem.rhs[0],
        problem.y_square.item(),
        descent.steps,
        ridge=fit.ridge,
        lr=descent.lr,
        batch_size=options.batch_size,
        momentum=options.momentum,
        averaging_rate=options.averaging_rate,
    )
    features = (design.clean(test.x) @ basis).cpu().numpy()
    expected = expected_test_error(predicted, features, test.y[:, 0].cpu().numpy(), error.task == "classification")
    steps: list[float] = [*descent.steps]
    return {
        f"sgd_{TEST_ERROR}": Trace(x=steps, measured=errors, predicted=list(expected), closed_form=exact_error),
        f"sgd_{TRAIN_ERROR}": Trace(
            x=steps, measured=descent.train_errors, predicted=list(predicted.train_error), closed_form=exact.train_error
        ),
    }
