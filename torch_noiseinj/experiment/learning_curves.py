"""Squared error against the samples and the copies: measured, and predicted from covariances.

The theory takes the training rows for the population, so the measured fits draw their samples from those
rows with replacement. Both sides are scored on the held-out rows.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj.experiment.records import Trace
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.gram import Sums
from torch_noiseinj.fit.path import solve_path
from torch_noiseinj.fit.scoring import HeldOut
from torch_noiseinj.fit.solvers import Request
from torch_noiseinj.metrics import SQUARED_ERROR
from torch_noiseinj.products import symmetrised
from torch_noiseinj.streams import Stream, derive_seed, numpy_stream
from torch_noiseinj.theory.covariances import Pool, Scoring, squared_error

POOL_ROWS = 20_000
POOL_COPIES = 32
SAMPLES = (25, 50, 100, 200, 400, 800, 1600, 3200)
COPIES = (1, 2, 4, 8, 16)
COPIES_AT = 200  # samples, for the curve against the copies
REPEATS = 3
LEAST_RIDGE = 1e-8  # the prediction inverts a matrix that can be singular without a ridge


def _moments(sums: Sums) -> tuple[np.ndarray, np.ndarray, float]:
    """The second moments of [features, 1] and y."""
    top = torch.cat([symmetrised(sums.gram), sums.cross[:, -1:]], 1)
    second = torch.cat([top, torch.cat([sums.cross[:, -1], sums.targets[-1, -1:]])[None]])
    cross, mass = torch.cat([sums.cross[:, :-1], sums.targets[-1:, :-1]]), sums.targets[-1, -1]
    return ((second / mass).cpu().numpy(), (cross / mass).cpu().numpy(), float(sums.targets[:-1, :-1].trace() / mass))


def _pool(design: Design, targets: Targets) -> Pool:
    """Split the second moment of a copy into the parts between and within samples, without bias."""
    copies = POOL_COPIES if design.random else 1
    rows, means = Sums.empty(design.width, targets), Sums.empty(design.width, targets)
    for chunk in design.chunks(0, copies):
        if chunk.copies.start == 0:
            total = torch.zeros_like(chunk.features[:1])
        total += chunk.features.sum(0)
        rows.add(chunk.features, targets.select(chunk.samples), design.ternary)
        if chunk.copies.stop == copies:
            means.add(total / copies, targets.select(chunk.samples))
    second, cross, energy = _moments(rows)
    within = (second - _moments(means)[0]) * (copies / (copies - 1) if copies > 1 else 0)
    return Pool(second - within, within, cross, energy)


def learning_curves(design: Design, y: Tensor, test: HeldOut, copies: float, ridge: float) -> dict[str, Trace]:
    design, ridge = replace(design.in_float64(), x=design.x[:POOL_ROWS]), max(ridge, LEAST_RIDGE)
    y, test = y[:POOL_ROWS] - y.mean(0), HeldOut(test.x[:POOL_ROWS], test.y[:POOL_ROWS] - y.mean(0))
    pool = _pool(design, Targets(y))
    scoring = Scoring(*_moments(Sums.of(replace(design, x=test.x, augmentation=None), Targets(test.y), 1)))
    ridges = np.append(np.full(design.width, ridge), 0)  # the last feature is the intercept

    def errors(samples: int, counts: list[float]) -> list[tuple[float, float]]:
        solutions = []
        for repeat in range(REPEATS):
            seed = derive_seed(design.seed, Stream.CURVES, samples, repeat)
            index = torch.from_numpy(numpy_stream(seed).integers(len(y), size=samples)).to(y.device)
            requests = [Request(design.width, count, ridge) for count in counts]
            solutions += solve_path(
                replace(design, x=design.x[index], seed=seed), Targets(y[index], None, True), requests
            )
        readouts, intercepts = [each.weights for each in solutions], [each.intercept for each in solutions]
        scores = test.scores(design, [SQUARED_ERROR], readouts, intercepts)
        measured = np.reshape(scores, (REPEATS, -1)).mean(0)
        return list(
            zip(measured, (squared_error(pool, scoring, samples, count, ridges) for count in counts), strict=True)
        )

    def trace(x: list[float], pairs: list[tuple[float, float]]) -> Trace:
        return Trace(x=x, measured=[pair[0] for pair in pairs], predicted=[pair[1] for pair in pairs])

    sizes = [samples for samples in SAMPLES if samples <= len(y)] or [len(y)]
    against_copies = errors(min(COPIES_AT, len(y)), list(COPIES) if design.random else [1])
    return {
        "samples": trace(list(sizes), [errors(samples, [copies])[0] for samples in sizes]),
        "copies": trace(list(COPIES), against_copies * (len(COPIES) // len(against_copies))),
    }
