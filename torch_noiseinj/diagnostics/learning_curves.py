"""The squared error and the share of wrong classes against the samples and the copies: measured and predicted.

The theory takes the training rows for the population, so the measured fits draw their samples from those
rows with replacement. Both sides are scored on the held-out rows.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_noiseinj._util.products import symmetrised
from torch_noiseinj._util.streams import Stream, derive_seed, numpy_stream
from torch_noiseinj.config.quantities import TEST_ERROR
from torch_noiseinj.diagnostics.trace import Trace
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.gram import Sums
from torch_noiseinj.fit.path import solve_path
from torch_noiseinj.fit.scoring import HeldOut
from torch_noiseinj.fit.solvers import Request
from torch_noiseinj.metrics import SQUARED_ERROR, WRONG_CLASSES, class_index
from torch_noiseinj.theory.covariances import Pool, Readouts, Scoring, readouts

POOL_ROWS = 20_000
POOL_COPIES = 32
SAMPLES = (25, 50, 100, 200, 400, 800, 1600, 3200)
COPIES = (1, 2, 4, 8, 16)
COPIES_AT = 200  # samples, for the curve against the copies
REPEATS = 3
PAIRS = 3000  # samples of the pool whose own residuals enter the prediction of wrong classes
CLASS_ROWS = 2000  # test rows on which wrong classes are counted
LEAST_RIDGE = 1e-8  # the prediction inverts a matrix that can be singular without a ridge


def _moments(sums: Sums) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The second moments of [features, 1] and y."""
    top = torch.cat([symmetrised(sums.gram), sums.cross[:, -1:]], 1)
    second = torch.cat([top, torch.cat([sums.cross[:, -1], sums.targets[-1, -1:]])[None]])
    cross, mass = torch.cat([sums.cross[:, :-1], sums.targets[-1:, :-1]]), sums.targets[-1, -1]
    return ((second / mass).cpu().numpy(), (cross / mass).cpu().numpy(), (sums.targets[:-1, :-1] / mass).cpu().numpy())


def _with_constant(features: Tensor) -> np.ndarray:
    return np.pad(features.cpu().numpy(), [(0, 0), (0, 1)], constant_values=1)


def _pool(design: Design, targets: Targets, copies: int) -> Pool:
    """Split the second moment of a copy into the parts between and within samples, without bias."""
    rows, means = Sums.empty(design.width, targets), Sums.empty(design.width, targets)
    kept = []
    for chunk in design.chunks(0, copies):
        if chunk.copies.start == 0:
            total = torch.zeros_like(chunk.features[:1])
        total += chunk.features.sum(0)
        rows.add(chunk.features, targets.select(chunk.samples), design.ternary)
        if chunk.copies.stop == copies:
            means.add(total / copies, targets.select(chunk.samples))
            if chunk.samples.start < PAIRS:
                kept.append(total[0] / copies)
    second, cross, energy = _moments(rows)
    within = (second - _moments(means)[0]) * (copies / (copies - 1) if copies > 1 else 0)
    some = _with_constant(torch.cat(kept)[:PAIRS])
    return Pool(second - within, within, cross, energy, some, targets.y[: len(some)].cpu().numpy())


class _Curves:
    def __init__(self, design: Design, y: Tensor, test: HeldOut, copies: float, ridge: float, classifies: bool) -> None:
        self.design, self.ridge = replace(design.in_float64(), x=design.x[:POOL_ROWS]), max(ridge, LEAST_RIDGE)
        self.classifies, self.centre = classifies, y.mean(0)
        self.y, self.test = y[:POOL_ROWS] - self.centre, HeldOut(test.x[:POOL_ROWS], test.y[:POOL_ROWS])
        # A network's rows are dear: the pool has the copies that the trial has made already, and the fits are fewer.
        self.most_copies = min(max(copies, 2), POOL_COPIES) if design.features.is_costly else POOL_COPIES
        self.repeats = 1 if design.features.is_costly and design.random else REPEATS
        self.pool = _pool(self.design, Targets(self.y), int(self.most_copies) if design.random else 1)
        held_out = replace(self.design, x=self.test.x, augmentation=None)
        second, cross, energy = _moments(Sums.of(held_out, Targets(self.test.y - self.centre), 1))
        self.scoring = Scoring(second, cross, float(energy.trace()))
        self.counted = slice(None, None, -(-len(self.test.y) // CLASS_ROWS))
        self.features = _with_constant(self.design.clean(self.test.x[self.counted]))

    def measured(self, samples: int, counts: list[float]) -> np.ndarray:
        """For each count of copies, the two errors."""
        design, solutions, scores = self.design, [], []
        for repeat in range(self.repeats):
            seed = derive_seed(design.seed, Stream.CURVES, samples, repeat)
            index = torch.from_numpy(numpy_stream(seed).integers(len(self.y), size=samples)).to(self.y.device)
            requests = [Request(design.width, count, self.ridge) for count in counts]
            drawn = replace(design, x=design.x[index], seed=seed)
            solutions += solve_path(drawn, Targets(self.y[index], None, True), requests)
        y, weights, rows = self.test.y, self.y.new_ones(len(self.test.y)), self.counted
        for each, outputs in zip(
            solutions, self.test.outputs(design, [each.weights for each in solutions]), strict=True
        ):
            outputs = outputs + each.intercept + self.centre
            wrong = WRONG_CLASSES.function(outputs[rows], y[rows], weights[rows])
            scores.append([float(SQUARED_ERROR.function(outputs, y, weights)), float(wrong)])
        return np.reshape(scores, (self.repeats, len(counts), 2)).mean(0)

    def readouts(self, samples: int, copies: float) -> Readouts:
        ridges = np.append(np.full(self.design.width, self.ridge), 0)  # the last feature is the intercept
        return readouts(self.pool, samples, copies, ridges)

    def predicted(self, found: Readouts) -> tuple[float, float]:
        classes, offset = class_index(self.test.y[self.counted]).cpu().numpy(), self.centre.cpu().numpy()
        wrong = found.wrong_classes(self.pool, self.features, classes, offset) if self.classifies else math.nan
        return found.squared_error(self.scoring), wrong

    def tails(self, found: Readouts) -> float:
        """Among the training rows and the test rows, since outliers in either spoil the prediction."""
        return found.tails(np.concatenate([self.pool.means, self.features]))


def learning_curves(
    design: Design, y: Tensor, test: HeldOut, copies: float, ridge: float, classifies: bool
) -> dict[str, Trace]:
    curves = _Curves(design, y, test, copies, ridge, classifies)
    rows = len(curves.y)
    sizes, fixed = [samples for samples in SAMPLES if samples <= rows] or [rows], min(COPIES_AT, rows)
    counts: list[float] = [count for count in COPIES if count <= curves.most_copies]
    distinct: list[float] = counts if design.random else [1]
    at_sizes = [curves.readouts(samples, copies) for samples in sizes]
    tails = curves.tails(at_sizes[min(SAMPLES.index(COPIES_AT), len(sizes) - 1)])
    parts: dict[str, tuple[list[Any], list[np.ndarray], list[Readouts]]] = {
        "samples": (sizes, [curves.measured(samples, [copies])[0] for samples in sizes], at_sizes),
        "copies": (counts, list(curves.measured(fixed, distinct)), [curves.readouts(fixed, each) for each in distinct]),
    }
    traces = {}
    for axis, (x, measured, found) in parts.items():
        predicted, stretch = [curves.predicted(each) for each in found], len(x) // len(found)
        for column, name in enumerate([axis, f"{axis}_{TEST_ERROR}"] if classifies else [axis]):
            values = ([each[column] for each in errors] * stretch for errors in (measured, predicted))
            traces[name] = Trace(x=x, measured=next(values), predicted=next(values), tails=tails)
    return traces
