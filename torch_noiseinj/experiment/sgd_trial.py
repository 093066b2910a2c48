"""One SGD fit with its errors against the step: measured, predicted, and at the closed form."""

import math

import torch
from torch import Tensor

from torch_noiseinj.experiment.records import Measurement, Point, Trace
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.gram import Sums
from torch_noiseinj.fit.kernels import symmetrised
from torch_noiseinj.fit.path import solve_path
from torch_noiseinj.fit.scoring import HeldOut
from torch_noiseinj.fit.sgd import Options, descend
from torch_noiseinj.fit.solvers import Request
from torch_noiseinj.theory.descent import expected_test_error, trajectory

STAND_IN_COPIES = 256  # for the closed form and the prediction, where infinitely many have no exact form


def measure_sgd(design: Design, y: Tensor, point: Point, options: Options, test: HeldOut) -> tuple[Tensor, Measurement]:
    ridge, copies, path = point.ridge or 0.0, point.copies, []
    weights, result = descend(design, y, copies, ridge, options, callback=lambda _, w: path.append(w))
    steps, train = map(list, zip(*result.history, strict=True))

    if copies == math.inf and design.augmentation is not None and not design.augmentation.law_is_exact:
        copies = STAND_IN_COPIES
    design = design.in_float64()
    (solution,) = solve_path(design, Targets(y), [Request(design.width, copies, ridge)])
    *errors, closed_form_error = test.errors(design.clean, design.width, [*path, solution.weights])

    equations = Sums.of(design, Targets(y), copies).normal_equations(design.width)
    curvature, basis = torch.linalg.eigh(symmetrised(equations.gram))
    predicted = trajectory(
        curvature.clamp(min=0).cpu().numpy(),
        (basis.T @ equations.rhs)[:, 0].cpu().numpy(),
        equations.energy,
        steps,
        ridge=ridge,
        lr=result.lr,
        batch_size=options.batch_size,
        momentum=options.momentum,
        averaging_rate=options.averaging_rate,
    )
    features = (design.clean(test.x) @ basis).cpu().numpy()
    predicted_errors = expected_test_error(predicted, features, test.y[:, 0].cpu().numpy(), test.classifies)
    traces = {
        "sgd_test_error": Trace(
            x=steps, measured=errors, predicted=list(predicted_errors), closed_form=closed_form_error
        ),
        "sgd_train_error": Trace(
            x=steps, measured=train, predicted=list(predicted.train_error), closed_form=solution.train_error
        ),
    }
    return weights, Measurement(train_error=result.train_error, test_error=errors[-1], solver="sgd", traces=traces)
