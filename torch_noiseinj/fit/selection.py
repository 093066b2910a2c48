"""Choosing a strength and a ridge by cross-validation over samples, never over copies."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj.augment import Augmentation, check_augmentation
from torch_noiseinj.checks import Array, check_memory
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.gram import Sums
from torch_noiseinj.fit.leave_one_out import held_out_predictions
from torch_noiseinj.fit.newton import solve_newton
from torch_noiseinj.fit.path import memory_needed, solve_sums
from torch_noiseinj.fit.solvers import Request, Solution
from torch_noiseinj.losses import SQUARED, Loss
from torch_noiseinj.metrics import SQUARED_ERROR, Metric
from torch_noiseinj.products import product
from torch_noiseinj.streams import Stream, derive_seed, numpy_stream

FOLDS = 5
MOST_COPIES = 128  # leave-one-out solves a system of this size for each sample and ridge


class Validation(NamedTuple):
    """How candidates are compared. Without ``folds``, one sample is left out at a time."""

    metric: Metric
    folds: int | None = None
    weights: Tensor | None = None  # of the samples in the metric, if not those of the fit


class Selection(NamedTuple):
    augmentation: Augmentation | None
    ridge: float
    score: float
    scores: Array  # (augmentations, ridges)
    scheme: str


def selection_memory(samples: int, inputs: int, width: int, copies: float, folds: int | None) -> float:
    """About how many bytes ``select`` takes at its peak."""
    rows = 3 * 256 * min(copies, MOST_COPIES) * width
    return memory_needed(samples, inputs, width, math.inf) + 8 * (rows + (folds or FOLDS) * width**2)


def _fold_design(design: Design, index: Tensor, fold: int) -> Design:
    return replace(design, x=design.x[index], seed=derive_seed(design.seed, Stream.FOLDS, fold))


def _from_sums(
    design: Design, targets: Targets, members: Sequence[Tensor], requests: list[Request]
) -> Iterator[list[Solution]]:
    """The sums of a fold are made once, so all folds together cost one pass over the rows."""
    targets, centre = targets.centred()
    parts = [
        Sums.of(_fold_design(design, index, fold), targets.select(index), requests[0].copies)
        for fold, index in enumerate(members)
    ]
    for own in parts:
        others = Sums.empty(design.width, targets)
        for part in parts:
            if part is not own:
                others.merge(part)
        solutions = solve_sums(others, requests)
        yield [solutions[request].shifted(centre) for request in requests]


def _from_refits(
    design: Design, targets: Targets, members: Sequence[Tensor], requests: list[Request], loss: Loss
) -> Iterator[list[Solution]]:
    for fold in range(len(members)):
        others = torch.cat([*members[:fold], *members[fold + 1 :]])
        yield solve_newton(_fold_design(design, others, fold), targets.select(others), requests, loss)


def fold_predictions(
    design: Design, targets: Targets, copies: float, ridges: Sequence[float], folds: int, loss: Loss = SQUARED
) -> Tensor:
    """Each sample's prediction by the fit without its fold, as (ridges, samples, outputs)."""
    design = design.in_float64()
    order = torch.from_numpy(numpy_stream(design.seed, Stream.FOLDS).permutation(len(design.x)))
    members = order.to(design.x.device).tensor_split(folds)
    requests = [Request(design.width, copies, ridge) for ridge in ridges]
    if loss is SQUARED:
        fits = _from_sums(design, targets, members, requests)
    else:
        fits = _from_refits(design, targets, members, requests, loss)
    result = targets.y.new_empty(len(ridges), *targets.y.shape)
    for index, solutions in zip(members, fits, strict=True):
        for rows in index.split(4096):
            features = design.clean(design.x[rows])
            for out, solution in zip(result, solutions, strict=True):
                out[rows] = product(features, solution.weights) + solution.intercept
    return result


def select(
    design: Design,
    targets: Targets,
    augmentations: Sequence[Augmentation | None],
    ridges: Sequence[float],
    copies: float,
    validation: Validation,
    loss: Loss = SQUARED,
) -> Selection:
    """The candidate with the best held-out score; among equals, the one with the lowest squared error.

    Folds take the place of leaving one sample out where that has no usable closed form: for another loss, with
    more than ``MOST_COPIES`` copies, or with a ridge too small for a singular problem. All candidates share one scheme.
    """
    metric, folds = validation.metric, validation.folds
    weights = targets.masses if validation.weights is None else validation.weights
    samples = len(design.x)
    if samples < (folds or 2):
        raise ValueError(f"cross-validation needs at least {folds or 2} samples, got n_samples={samples}")
    needed = selection_memory(samples, design.x.shape[1], design.width, copies, folds)
    check_memory(needed, design.x.device, f"lower num_features={design.width}")
    designs = [replace(design, augmentation=check_augmentation(candidate)) for candidate in augmentations]

    def score(predictions: Tensor) -> list[list[float]]:
        return [
            [float(judge.function(outputs, targets.y, weights)) for outputs in predictions]
            for judge in (metric, SQUARED_ERROR)
        ]

    table, scheme = None, "leave-one-sample-out"
    if folds is None and loss is SQUARED and (copies <= MOST_COPIES or not any(each.random for each in designs)):
        with contextlib.suppress(NumericalError):
            finite = int(min(copies, MOST_COPIES))
            table = [score(held_out_predictions(each, targets, finite, ridges)) for each in designs]
    if table is None:
        folds = folds or min(FOLDS, samples)
        scheme = f"{folds}-fold"
        table = [score(fold_predictions(each, targets, copies, ridges, folds, loss)) for each in designs]
    scores, squared = np.array(table).transpose(1, 0, 2)
    costs = np.nan_to_num(-scores if metric.higher_is_better else scores, nan=np.inf)  # NaN: the metric is undefined
    tied = costs <= costs.min() + 1e-9 * abs(costs.min())
    row, column = divmod(int(np.where(tied, squared, np.inf).argmin()), len(ridges))
    return Selection(augmentations[row], ridges[column], float(scores[row, column]), scores, scheme)
