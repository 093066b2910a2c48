"""The errors of an SGD fit against the step: measured, predicted, and at the closed form."""

import math

import torch
from torch import Tensor

from torch_noiseinj._util.products import symmetrised
from torch_noiseinj.config.quantities import TEST_ERROR, TRAIN_ERROR
from torch_noiseinj.diagnostics.trace import Trace
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.gram import Sums
from torch_noiseinj.fit.marginal import has_limit
from torch_noiseinj.fit.path import solve_path
from torch_noiseinj.fit.scoring import HeldOut
from torch_noiseinj.fit.sgd import Options
from torch_noiseinj.fit.solvers import Request
from torch_noiseinj.fit.training import Fit
from torch_noiseinj.metrics import Metric
from torch_noiseinj.theory.descent import expected_test_error, trajectory

STAND_IN_COPIES = 256  # for the closed form and the prediction, where infinitely many have no exact form


def sgd_curves(
    design: Design, y: Tensor, copies: float, fit: Fit, options: Options, test: HeldOut, error: Metric
) -> dict[str, Trace]:
    descent = fit.solution.descent
    assert descent is not None
    if copies == math.inf and design.augmentation is not None and not has_limit(design.features, design.augmentation):
        copies = STAND_IN_COPIES
    design = design.in_float64()
    (exact,) = solve_path(design, Targets(y), [Request(design.width, copies, fit.ridge)])
    *errors, exact_error = (score for (score,) in test.scores(design, [error], [*descent.weights, exact.weights]))

    equations = Sums.of(design, Targets(y), copies).normal_equations(design.width)
    curvature, basis = torch.linalg.eigh(symmetrised(equations.gram))
    predicted = trajectory(
        curvature.clamp(min=0).cpu().numpy(),
        (basis.T @ equations.rhs)[:, 0].cpu().numpy(),
        equations.energy,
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
