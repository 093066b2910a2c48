"""Checking the arguments that ``fit_ridge``, ``fit_logistic`` and ``fit_sgd`` share, and storing their result."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.checks import check_count, check_drawn_copies, number_list
from torch_noiseinj._util.devices import CPU
from torch_noiseinj._util.tensors import as_tensor, sample_weights
from torch_noiseinj.augment import check_augmentation
from torch_noiseinj.fit.models import features_of, frozen_features_of
from torch_noiseinj.fit.rows.design import Design, design_of
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import FitRequest, Solution
from torch_noiseinj.metrics import class_targets
from torch_noiseinj.model import RandomFeatures
from torch_noiseinj.probe import FrozenFeatures
from torch_noiseinj.samples.batches import Form

ReadoutModel = RandomFeatures | FrozenFeatures


def checked_design(model: ReadoutModel, x: Any, augmentation: Any, seed: int, intercept: bool = False) -> Design:
    """Check a user's model, inputs, augmentation and seed, and return the ``Design`` that makes the rows from them.

    ``intercept`` says that the fit will set one, which a model that overrides ``forward`` must then add to its output.
    """
    if not isinstance(model, ReadoutModel):
        raise ValueError(f"model must be RandomFeatures or FrozenFeatures(network), got {type(model).__name__}")
    dtype, device = model.readout.dtype, model.readout.device
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"the fits need a float64 or float32 model, got {dtype}; call model.double()")
    if device.type == "mps":
        raise ValueError("the fits solve in float64, which Apple's MPS device lacks; call model.cpu()")
    augmentation, seed = check_augmentation(augmentation), check_count("seed", seed, least=0)
    if isinstance(model, FrozenFeatures):
        rows, form = model.rows_of(x)
        return design_of(rows, frozen_features_of(model, rows, form), augmentation, seed, dtype, form)
    x = as_tensor("x", x, device)
    needs_flattening = x.ndim > 2 and x.shape[-1] != model.in_features  # as images do
    has_right_shape = (x.ndim == 2 or needs_flattening) and x.shape[1:].numel() == model.in_features
    if not has_right_shape or len(x) == 0:
        raise ValueError(f"x must have shape (samples, {model.in_features}), got {tuple(x.shape)}")
    features, augmentation = features_of(model, x, augmentation, intercept)
    sample_form = Form(x.shape[1:], dtype) if needs_flattening else None
    return Design(x.flatten(1), features, augmentation, seed, dtype, sample_form)


def checked_targets(
    design: Design, y: Any, intercept: bool = False, sample_weight: Any = None
) -> tuple[Targets, tuple[int, ...]]:
    """Check a user's real-valued targets and sample weights. Return them, and the shape that the readout needs."""
    y, samples = as_tensor("y", y, design.x.device), len(design.x)
    if y.ndim not in (1, 2) or len(y) != samples or not y.numel():
        raise ValueError(f"y must have shape ({samples},) or ({samples}, outputs), got {tuple(y.shape)}")
    weights = None if sample_weight is None else y.new_tensor(sample_weights(sample_weight, samples))
    return Targets(y.reshape(samples, -1), weights, bool(intercept)).checked(), (design.width, *y.shape[1:])


def _class_numbers(y: Any, samples: int) -> np.ndarray:
    """Check that ``y`` has a label for each sample, and return the labels as 0, 1, 2, ... (-1 and 1 become 0 and 1)."""
    labels = as_tensor("y", y, CPU).numpy()
    if labels.shape != (samples,):
        raise ValueError(f"y must be one label for each sample, of shape ({samples},), got {labels.shape}")
    if (np.abs(labels) == 1).all():
        return labels > 0
    if (is_invalid := (labels < 0) | (labels % 1 != 0)).any():
        raise ValueError(f"y must be labels 0, 1, 2, ..., or else -1 and 1; got {labels[is_invalid][0]:g}")
    return labels


def checked_labels(
    design: Design, y: Any, intercept: bool, sample_weight: Any = None
) -> tuple[Targets, tuple[int, ...]]:
    """Check a user's class labels and sample weights. Return them as ±1 targets, and the shape the readout needs."""
    labels, weights = _class_numbers(y, len(design.x)), sample_weights(sample_weight, len(design.x))
    classes = np.unique(labels[weights > 0]).astype(int)
    if len(classes) < 2:
        raise ValueError("y has only one class; a classifier needs two or more")
    if len(classes) <= labels.max():  # some number below the largest label is not among the classes
        missing = np.setdiff1d(np.arange(len(classes) + 1), classes)[0]
        raise ValueError(
            f"no sample with a weight above 0 has the label {missing}; number the classes from 0, without gaps"
        )
    y = as_tensor("y", class_targets(labels.astype(int), len(classes)), design.x.device)
    targets = Targets(y, None if sample_weight is None else y.new_tensor(weights), bool(intercept))
    return targets, (design.width,) if len(classes) == 2 else (design.width, len(classes))


def checked_requests(design: Design, copies: Any, ridge: Any) -> list[FitRequest]:
    """Check a user's ``copies`` and ``ridge``, which may be a list. Return one request for each ridge."""
    copies = check_drawn_copies(copies)
    return [FitRequest(design.width, copies, value) for value in number_list("ridge", ridge)]


def shaped_readout(solution: Solution, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return a solution's weights in the readout's ``shape``, and its intercept in the shape of one output."""
    return solution.weights.reshape(shape), solution.intercept.reshape(shape[1:])


def store_solution(model: ReadoutModel, solution: Solution, shape: tuple[int, ...], has_intercept: bool) -> None:
    """Make the solution the model's readout, of that ``shape``. With ``has_intercept``, set ``readout_bias`` too."""
    weights, intercept = shaped_readout(solution, shape)
    model.set_readout(weights)
    if has_intercept:
        model.readout_bias = intercept.to(model.readout)
