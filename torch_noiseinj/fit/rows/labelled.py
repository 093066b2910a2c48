"""Giving class noise the training labels, and keeping its fits within the span of the samples."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torch_noiseinj.augment.class_noise import NEEDS_CLASSES, NEEDS_DENSE, NEEDS_TWO, ClassNoise, class_residuals
from torch_noiseinj.features import Identity
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import FitRequest, Solution, grouped


def classes_of(targets: Targets) -> Tensor:
    """Return each sample's class, from targets that have two values: in one column, or as one-hot rows.

    Raise ``ValueError`` for other targets, and if no class has two samples.
    """
    y = targets.y
    is_high = y == y.max()
    is_one_hot = y.shape[1] == 1 or (is_high.sum(1) == 1).all()
    if not (is_one_hot and (is_high | (y == y.min())).all()):
        raise ValueError(NEEDS_CLASSES)
    classes = is_high[:, 0].long() if y.shape[1] == 1 else y.argmax(1)
    if classes[targets.sample_weights > 0].bincount().max() < 2:
        raise ValueError(NEEDS_TWO)
    return classes


def with_labels(design: Design, targets: Targets, classes: Tensor | None = None) -> Design:
    """Return the design with any class noise estimated from its own samples. ``classes`` are those of the targets."""
    if not isinstance(design.augmentation, ClassNoise) or design.augmentation.factor is not None:
        return design
    if not design.has_dense_rows:
        raise ValueError(NEEDS_DENSE)
    classes = classes_of(targets) if classes is None else classes
    factor = class_residuals(design.in_float64().clean_features(), classes, targets.sample_weights)
    if len(factor) > design.width:  # a triangle gives the same covariance from fewer random numbers
        factor = torch.linalg.qr(factor, mode="r").R
    return replace(design, augmentation=design.augmentation.with_factor(factor))


def solve_in_span(
    design: Design, requests: list[FitRequest], solve: Callable[[Design, list[FitRequest]], list[Solution]]
) -> list[Solution]:
    """Let ``solve`` fit a design under class noise in an orthonormal basis of the span of its samples.

    Every copy lies in that span, and so do the best weights. With fewer samples than features, the fit then needs no
    matrix over the features.
    """
    noise, solutions = design.augmentation, {}
    assert isinstance(noise, ClassNoise) and noise.factor is not None
    for of_one_width in grouped(set(requests), "width"):
        width = of_one_width[0].width
        basis, triangle = torch.linalg.qr(design.narrowed(width).in_float64().clean_features().T)
        rotated = noise.with_factor(noise.factor[:, :width] @ basis)
        reduced = Design(triangle.T.contiguous(), Identity(len(triangle)), rotated, design.seed, design.dtype)
        found = solve(reduced, [request._replace(width=reduced.width) for request in of_one_width])
        for request, solution in zip(of_one_width, found, strict=True):
            solutions[request] = solution._replace(weights=basis @ solution.weights)
    return [solutions[request] for request in requests]
