"""Choosing a strength and a ridge by cross-validation over samples, never over copies."""

import contextlib
import math
from collections.abc import Sequence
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
from torch_noiseinj.fit.kernels import product
from torch_noiseinj.fit.leave_one_out import held_out_predictions
from torch_noiseinj.fit.path import memory_needed, solve_sums
from torch_noiseinj.fit.scoring import losses
from torch_noiseinj.fit.solvers import Request
from torch_noiseinj.streams import Stream, derive_seed, numpy_stream

FOLDS = 5
MOST_COPIES = 128  # leave-one-out solves a system of this size for each sample and ridge


class Selection(NamedTuple):
    augmentation: Augmentation | None
    ridge: float
    error: float
    errors: Array  # (augmentations, ridges)
    scheme: str


def selection_memory(samples: int, inputs: int, width: int, copies: float, folds: int | None) -> float:
    """About how many bytes ``select`` takes at its peak."""
    rows = 3 * 256 * min(copies, MOST_COPIES) * width
    return memory_needed(samples, inputs, width, math.inf) + 8 * (rows + (folds or FOLDS) * width**2)


def fold_predictions(design: Design, targets: Targets, copies: float, ridges: Sequence[float], folds: int) -> Tensor:
    """Each sample's prediction by the fit without its fold, as (ridges, samples, outputs).

    The sums of a fold are made once, so all folds together cost one pass over the rows.
    """
    design, shift = design.in_float64(), targets.average(targets.y) * targets.intercept
    targets = targets._replace(y=targets.y - shift)
    order = torch.from_numpy(numpy_stream(design.seed, Stream.FOLDS).permutation(len(design.x)))
    members = order.to(design.x.device).tensor_split(folds)
    seeds = [derive_seed(design.seed, Stream.FOLDS, fold) for fold in range(folds)]
    parts = [
        Sums.of(replace(design, x=design.x[index], seed=seed), targets.select(index), copies)
        for index, seed in zip(members, seeds, strict=True)
    ]
    requests = [Request(design.width, copies, ridge) for ridge in ridges]
    result = targets.y.new_empty(len(ridges), *targets.y.shape)
    for index, own in zip(members, parts, strict=True):
        others = Sums.empty(design.width, targets)
        for part in parts:
            if part is not own:
                others.merge(part)
        solutions = solve_sums(others, requests)
        for rows in index.split(4096):
            features = design.clean(design.x[rows])
            for out, request in zip(result, requests, strict=True):
                out[rows] = product(features, solutions[request].weights) + solutions[request].intercept
    return result + shift


def select(
    design: Design,
    targets: Targets,
    augmentations: Sequence[Augmentation | None],
    ridges: Sequence[float],
    copies: float,
    classifies: bool,
    folds: int | None = None,
) -> Selection:
    """The candidate with the lowest held-out error; among equal error rates, the lowest squared error.

    Without ``folds`` it leaves one sample out, except where that has no usable closed form: with more than
    ``MOST_COPIES`` copies, or a ridge too small for a singular problem. All candidates share one scheme.
    """
    samples = len(design.x)
    if samples < (folds or 2):
        raise ValueError(f"cross-validation needs at least {folds or 2} samples, got n_samples={samples}")
    needed = selection_memory(samples, design.x.shape[1], design.width, copies, folds)
    check_memory(needed, design.x.device, f"lower num_features={design.width}")
    designs = [replace(design, augmentation=check_augmentation(candidate)) for candidate in augmentations]

    def score(predictions: Tensor) -> list[list[float]]:
        return [targets.average(losses(predictions, targets.y, kind).T).tolist() for kind in (classifies, False)]

    scores, scheme = None, "leave-one-sample-out"
    if folds is None and (copies <= MOST_COPIES or not any(each.random for each in designs)):
        with contextlib.suppress(NumericalError):
            finite = int(min(copies, MOST_COPIES))
            scores = [score(held_out_predictions(each, targets, finite, ridges)) for each in designs]
    if scores is None:
        folds = folds or min(FOLDS, samples)
        scheme = f"{folds}-fold"
        scores = [score(fold_predictions(each, targets, copies, ridges, folds)) for each in designs]
    errors, squared = np.array(scores).transpose(1, 0, 2)
    tied = errors <= errors.min() * (1 + 1e-9)
    row, column = divmod(int(np.where(tied, squared, np.inf).argmin()), len(ridges))
    return Selection(augmentations[row], ridges[column], float(errors[row, column]), errors, scheme)
