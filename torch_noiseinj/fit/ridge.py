"""The closed-form fit of a model, and the copies that it is fitted on."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_noiseinj._util.checks import check_count, check_number
from torch_noiseinj._util.devices import full_precision
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj.fit.arguments import (
    ReadoutModel,
    checked_design,
    checked_labels,
    checked_requests,
    checked_targets,
    shaped_readout,
    store_solution,
)
from torch_noiseinj.fit.rows.labelled import with_labels
from torch_noiseinj.fit.rows.moments import DEFAULT_TOLERANCE
from torch_noiseinj.fit.solver import ClosedForm
from torch_noiseinj.losses import SQUARED


@dataclass(frozen=True)
class FitResult:
    """What every fit reports.

    ``train_error`` is the mean loss on the copies, which for least squares is half the mean squared residual.
    ``objective`` adds ½·ridge·‖w‖², and ``solver`` names the method that found the weights.
    """

    train_error: float
    objective: float
    solver: str


@dataclass(frozen=True)
class RidgeResult(FitResult):
    """What ``fit_ridge`` reports. ``path`` has the readout and the intercept at each ridge that was given."""

    path: list[tuple[Tensor, Tensor]] = field(compare=False, repr=False)


def fit_ridge(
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
    tolerance: float = DEFAULT_TOLERANCE,
) -> RidgeResult:
    """Set the readout to the minimiser of 1/(2nℓ)·Σ_ij ‖y_i - wᵀx_ij‖² + ridge/2·‖w‖².

    x_ij are the features of copy j of sample i. The work happens on the model's device. A problem too ill-conditioned
    for float64 raises ``NumericalError`` and leaves the model as it was.

    Args:
        augmentation: One of this package's, or any module or function on a batch of inputs.
        copies: The number ℓ of copies of each sample. ``math.inf`` gives the exact limit, without sampling.
        ridge: One value, or a list, whose fits share one pass over the copies. The model gets the last. 0 gives the
            minimum-norm solution.
        intercept: Whether to fit an unpenalised intercept, which the model keeps as ``model.readout_bias`` and adds to
            its outputs.
        sample_weight: Weights of the samples in the mean.
        tolerance: For infinitely many noisy copies, the relative error that is allowed in their covariances.
    """
    design = checked_design(model, x, augmentation, seed, intercept)
    targets, shape = checked_targets(design, y, intercept, sample_weight)
    requests = checked_requests(design, copies, ridge)
    tolerance = check_number("tolerance", tolerance, positive=True, below=1)
    solutions = ClosedForm(limit_tolerance=tolerance).solve(with_labels(design, targets), targets, requests, SQUARED)
    last, path = solutions[-1], [shaped_readout(solution, shape) for solution in solutions]
    store_solution(model, last, shape, intercept)
    return RidgeResult(last.train_error, last.objective(requests[-1].ridge), last.solver, path)


def augmented_features(
    model: ReadoutModel, x: Any, *, augmentation: Any = None, copies: int = 1, seed: int = 0, y: Any = None
) -> Tensor:
    """Return the features, as (copies, samples, num_features), on which the fits train for the same seed.

    Only ``ClassNoise`` needs ``y``, which are labels as in ``fit_logistic``.
    """
    design = checked_design(model, x, augmentation, seed)
    if y is not None:
        design = with_labels(design, checked_labels(design, y, intercept=False)[0])
    copies = check_count("copies", copies)
    check_memory(copies * design.bytes_of_one_copy(), design.x.device, f"lower copies={copies}")
    with full_precision(design.x.device), torch.no_grad():
        return design.materialised(copies)
