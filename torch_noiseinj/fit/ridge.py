"""The closed-form fit of a model, and the copies that it is fitted on."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.checks import as_tensor, check_copies, check_count, check_memory, check_number, single
from torch_noiseinj.devices import full_precision
from torch_noiseinj.features.models import features_of
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.marginal import DEFAULT_TOLERANCE
from torch_noiseinj.fit.path import check_fits, solve_path
from torch_noiseinj.fit.solvers import Request
from torch_noiseinj.model import RandomFeatures


@dataclass(frozen=True)
class FitResult:
    """``train_error`` is half the mean squared residual on the copies; ``objective`` adds ½·ridge·‖w‖²."""

    train_error: float
    objective: float
    solver: str


def checked_design(model: RandomFeatures, x: Any, augmentation: Augmentation | None, seed: int) -> Design:
    dtype, device = model.F.dtype, model.F.device
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"the fits need a float64 or float32 model, got {dtype}; call model.double()")
    if device.type == "mps":
        raise ValueError("the fits solve in float64, which MPS lacks; call model.cpu()")
    x = as_tensor("x", x, device)
    if x.ndim != 2 or x.shape[1] != model.in_features or not len(x):
        raise ValueError(f"x must have shape (samples, {model.in_features}), got {tuple(x.shape)}")
    seed = check_count("seed", seed, least=0)
    return Design(x, *features_of(model, x, check_augmentation(augmentation)), seed, dtype)


def checked_targets(design: Design, y: Any) -> tuple[Targets, tuple[int, ...]]:
    """The targets, and the shape that the readout needs for them."""
    y, samples = as_tensor("y", y, design.x.device), len(design.x)
    if y.ndim not in (1, 2) or len(y) != samples or not y.numel():
        raise ValueError(f"y must have shape ({samples},) or ({samples}, outputs), got {tuple(y.shape)}")
    return Targets(y.reshape(samples, -1)), (design.width, *y.shape[1:])


def fit_ridge(
    model: RandomFeatures,
    x: Any,
    y: Any,
    *,
    augmentation: Augmentation | None = None,
    copies: float = 1,
    ridge: float = 1e-3,
    seed: int = 0,
    tolerance: float = DEFAULT_TOLERANCE,
) -> FitResult:
    """Set the readout to the minimiser of 1/(2nℓ)·Σ_ij ‖y_i - wᵀx_ij‖² + ridge/2·‖w‖².

    x_ij are the features of copy j of sample i. ``ridge=0`` gives the minimum-norm solution.
    ``copies=math.inf`` gives the exact limit without sampling; under noise its covariances are right to
    the relative ``tolerance``. The work happens on the model's device. A problem too ill-conditioned for
    float64 raises ``NumericalError`` and leaves the model as it was.
    """
    design = checked_design(model, x, augmentation, seed)
    targets, shape = checked_targets(design, y)
    request = Request(design.width, single("copies", check_copies(copies)), check_number("ridge", ridge))
    tolerance = check_number("tolerance", tolerance, positive=True, below=1)
    check_fits(design, request.copies)
    (solution,) = solve_path(design, targets, [request], tolerance)
    model.set_readout(solution.weights.view(shape))
    penalty = request.ridge * float(solution.weights.square().sum()) / 2
    return FitResult(solution.train_error, solution.train_error + penalty, solution.solver)


def augmented_features(
    model: RandomFeatures, x: Any, *, augmentation: Augmentation | None = None, copies: int = 1, seed: int = 0
) -> Tensor:
    """The features, as (copies, samples, num_features), on which the fits train for the same seed."""
    design = checked_design(model, x, augmentation, seed)
    copies = check_count("copies", copies)
    size = math.prod((copies, len(design.x), design.width, design.dtype.itemsize))
    check_memory(size, design.x.device, f"lower copies={copies}")
    with full_precision(design.x.device), torch.no_grad():
        return design.materialised(copies)
