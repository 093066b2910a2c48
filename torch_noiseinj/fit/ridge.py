"""The closed-form fit of a model, and the copies that it is fitted on."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import check_copies, check_count, check_number, single
from torch_noiseinj._util.devices import CPU, full_precision
from torch_noiseinj._util.memory import check_memory
from torch_noiseinj._util.tensors import as_tensor, sample_weights
from torch_noiseinj.augment import check_augmentation
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.marginal import DEFAULT_TOLERANCE
from torch_noiseinj.fit.models import features_of, frozen_features_of
from torch_noiseinj.fit.solve import solve
from torch_noiseinj.fit.solvers import Request
from torch_noiseinj.metrics import class_targets
from torch_noiseinj.model import RandomFeatures
from torch_noiseinj.probe import FrozenFeatures
from torch_noiseinj.samples.batches import Form

Model = RandomFeatures | FrozenFeatures


@dataclass(frozen=True)
class FitResult:
    """``train_error`` is half the mean squared residual on the copies; ``objective`` adds ½·ridge·‖w‖²."""

    train_error: float
    objective: float
    solver: str


def checked_design(model: Model, x: Any, augmentation: Any, seed: int, intercept: bool = False) -> Design:
    if not isinstance(model, Model):
        raise ValueError(f"model must be RandomFeatures or FrozenFeatures(network), got {type(model).__name__}")
    dtype, device = model.readout.dtype, model.readout.device
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"the fits need a float64 or float32 model, got {dtype}; call model.double()")
    if device.type == "mps":
        raise ValueError("the fits solve in float64, which MPS lacks; call model.cpu()")
    augmentation, seed = check_augmentation(augmentation), check_count("seed", seed, least=0)
    if isinstance(model, FrozenFeatures):
        rows, form = model.rows_of(x)
        return Design(rows, frozen_features_of(model, rows, form), augmentation, seed, dtype, form)
    x = as_tensor("x", x, device)
    is_shaped = x.ndim > 2 and x.shape[-1] != model.in_features
    if not (x.ndim == 2 or is_shaped) or x.shape[1:].numel() != model.in_features or not len(x):
        raise ValueError(f"x must have shape (samples, {model.in_features}), got {tuple(x.shape)}")
    features, augmentation = features_of(model, x, augmentation, intercept)
    return Design(x.flatten(1), features, augmentation, seed, dtype, Form(x.shape[1:], dtype) if is_shaped else None)


def checked_targets(design: Design, y: Any, intercept: bool = False) -> tuple[Targets, tuple[int, ...]]:
    """The targets, and the shape that the readout needs for them."""
    y, samples = as_tensor("y", y, design.x.device), len(design.x)
    if y.ndim not in (1, 2) or len(y) != samples or not y.numel():
        raise ValueError(f"y must have shape ({samples},) or ({samples}, outputs), got {tuple(y.shape)}")
    return Targets(y.reshape(samples, -1), None, bool(intercept)).checked(), (design.width, *y.shape[1:])


def checked_labels(
    design: Design, y: Any, intercept: bool, sample_weight: Any = None
) -> tuple[Targets, tuple[int, ...]]:
    """Likewise, from class labels."""
    labels, samples = as_tensor("y", y, CPU).numpy(), len(design.x)
    if labels.shape != (samples,):
        raise ValueError(f"y must be one label for each sample, of shape ({samples},), got {labels.shape}")
    labels = labels > 0 if (np.abs(labels) == 1).all() else labels
    if (wrong := (labels < 0) | (labels % 1 != 0)).any():
        raise ValueError(f"y must be labels 0, 1, 2, ..., or else -1 and 1; got {labels[wrong][0]:g}")
    masses = sample_weights(sample_weight, samples)
    present = np.unique(labels[masses > 0]).astype(int)
    if len(present) < 2:
        raise ValueError("y has only one class; a classifier needs two or more")
    if len(present) <= labels.max():
        lacking = np.setdiff1d(np.arange(len(present) + 1), present)[0]
        raise ValueError(f"no sample with a weight has the label {lacking}; number the classes from 0, without gaps")
    y = as_tensor("y", class_targets(labels.astype(int), len(present)), design.x.device)
    targets = Targets(y, None if sample_weight is None else y.new_tensor(masses), bool(intercept))
    return targets, (design.width,) if len(present) == 2 else (design.width, len(present))


def set_fit(model: Model, weights: Tensor, intercept: Tensor | None) -> None:
    model.set_readout(weights)
    if intercept is not None:
        model.readout_bias = intercept.view(weights.shape[1:]).to(model.readout)


def fit_ridge(
    model: Model,
    x: Any,
    y: Any,
    *,
    augmentation: Any = None,
    copies: float = 1,
    ridge: float = 1e-3,
    seed: int = 0,
    tolerance: float = DEFAULT_TOLERANCE,
    intercept: bool = False,
) -> FitResult:
    """Set the readout to the minimiser of 1/(2nℓ)·Σ_ij ‖y_i - wᵀx_ij‖² + ridge/2·‖w‖².

    x_ij are the features of copy j of sample i. ``ridge=0`` gives the minimum-norm solution.
    ``copies=math.inf`` gives the exact limit without sampling; under noise its covariances are right to
    the relative ``tolerance``. The work happens on the model's device. A problem too ill-conditioned for
    float64 raises ``NumericalError`` and leaves the model as it was.

    ``augmentation`` is one of this package's, or any module or function on a batch of inputs. ``intercept`` adds an
    unpenalised one, which the model keeps as ``model.readout_bias`` and adds to its outputs.
    """
    design = checked_design(model, x, augmentation, seed, intercept)
    targets, shape = checked_targets(design, y, intercept)
    request = Request(design.width, single("copies", check_copies(copies)), check_number("ridge", ridge))
    tolerance = check_number("tolerance", tolerance, positive=True, below=1)
    (solution,) = solve(design, targets, [request], limit_tolerance=tolerance)
    set_fit(model, solution.weights.reshape(shape), solution.intercept if intercept else None)
    penalty = request.ridge * float(solution.weights.square().sum()) / 2
    return FitResult(solution.train_error, solution.train_error + penalty, solution.solver)


def augmented_features(model: Model, x: Any, *, augmentation: Any = None, copies: int = 1, seed: int = 0) -> Tensor:
    """The features, as (copies, samples, num_features), on which the fits train for the same seed."""
    design = checked_design(model, x, augmentation, seed)
    copies = check_count("copies", copies)
    if design.x.is_sparse:
        return torch.stack([design.sparse_copies([copy]) for copy in range(copies)])
    size = math.prod((copies, len(design.x), design.width, design.dtype.itemsize))
    check_memory(size, design.x.device, f"lower copies={copies}")
    with full_precision(design.x.device), torch.no_grad():
        return design.materialised(copies)
