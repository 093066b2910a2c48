"""The rows on which SGD trains, and on which its progress is judged."""

import math

import torch
from torch import Tensor

from torch_noiseinj._util.memory import check_memory
from torch_noiseinj._util.streams import Stream, torch_stream
from torch_noiseinj.augment.base import check_keeps_zeros
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.draws import fresh_copies
from torch_noiseinj.fit.gram import NOT_FINITE
from torch_noiseinj.fit.lbfgs import solve_lbfgs
from torch_noiseinj.fit.solve import has_closed_form
from torch_noiseinj.fit.solvers import Request
from torch_noiseinj.losses import Loss
from torch_noiseinj.samples.sparse import take, with_values

PROBE_ROWS = 2**11  # from which the step size is estimated
SCORING_ROWS = 2**14  # fresh copies are scored on at least this many fixed ones


class Minibatches:
    """Drawn with replacement, from the closed form's copies or from fresh ones.

    For an intercept, dense features are centred. Under the squared loss so are the targets, which settles it;
    otherwise it is one more weight, without a penalty.
    """

    def __init__(self, design: Design, targets: Targets, copies: float, ridge: float, loss: Loss) -> None:
        self.design, self.targets, self.ridge, self.loss = design, targets, ridge, loss
        self.is_quadratic = has_closed_form(design, loss)
        self.learns_intercept = targets.intercept and not self.is_quadratic
        self.y_mean = torch.zeros_like(targets.y[0]) if loss.classifies else targets.centre(targets.y)
        self.y = y = (targets.y - self.y_mean).to(design.dtype)
        self.penalties = y.new_full((design.width + self.learns_intercept, 1), ridge)
        self.penalties[design.width :] = 0
        self.generator = torch_stream(y.device, design.seed, Stream.BATCHES)
        self.perturb = None
        if (acting := design.acting) is not None and copies == math.inf:
            self.perturb = fresh_copies(acting, self.generator, design.form)
        self.fresh = self.perturb is not None
        self.stored = math.ceil(SCORING_ROWS / len(y)) if self.fresh else int(copies) if design.random else 1
        size = 24 * len(design.x.values()) if design.x.is_sparse else len(y) * design.width * design.dtype.itemsize
        advice = "SGD keeps its fixed copies in memory; lower copies or num_features, or use copies=inf"
        check_memory((self.stored + self.fresh) * size, y.device, advice)
        self.x_mean = y.new_zeros(design.width)
        if design.x.is_sparse:
            check_keeps_zeros(design.augmentation, has_limit=False)
            self.fixed = design.sparse_copies(range(self.stored)).to(design.dtype)
        else:
            self.fixed = design.materialised(self.stored).flatten(0, 1)
            if targets.intercept:
                self.x_mean = self.fixed.mean(0)
                self.fixed -= self.x_mean
        self.fixed_y = y.repeat(self.stored, 1)
        self.source = design.before_augmentation(design.x) if self.fresh else self.fixed

    def batch(self, size: int) -> tuple[Tensor, Tensor]:
        index = torch.randint(len(self.source), (size,), device=self.y.device, generator=self.generator)
        rows = take(self.source, index)
        if self.perturb is not None and rows.is_sparse:
            rows = with_values(rows, self.perturb(rows.values()))
        elif self.perturb is not None:
            rows = self.design.after_augmentation(self.perturb(rows)) - self.x_mean
        return rows, self.y[index % len(self.y)]

    def outputs(self, rows: Tensor, weights: Tensor) -> Tensor:
        return rows @ weights[:-1] + weights[-1] if self.learns_intercept else rows @ weights

    def pull(self, rows: Tensor, slopes: Tensor) -> Tensor:
        """From the slopes of the rows' losses to that of their mean in the weights."""
        found = rows.t() @ slopes / len(rows)
        return torch.cat([found, slopes.mean(0, keepdim=True)]) if self.learns_intercept else found

    def penalty(self, weights: Tensor) -> Tensor:
        return (self.penalties * weights.square()).sum() / 2

    def error(self, weights: Tensor) -> float:
        return float(self.loss.value(self.outputs(self.fixed, weights), self.fixed_y).sum(-1).mean(dtype=torch.float64))

    def readout(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weights of the features as they are, and the intercept."""
        own = weights[: self.design.width]
        return own, self.y_mean + weights[self.design.width :].sum(0) - self.x_mean @ own

    def within_reach(self, weights: Tensor) -> float:
        """An objective that a few steps of a better method reach; unlike SGD, they cross a plateau."""
        if not self.is_quadratic:
            request = Request(self.design.width, self.stored, self.ridge)
            (found,) = solve_lbfgs(self.design, self.targets, [request], self.loss, tolerance=1e-3)
            return found.train_error + self.ridge * float(found.weights.square().sum()) / 2
        tiny = torch.finfo(weights.dtype).tiny
        direction = descent = self.pull(self.fixed, self.fixed_y - self.fixed @ weights) - self.ridge * weights
        for _ in range(16):  # conjugate gradients
            curved, size = (
                self.pull(self.fixed, self.fixed @ direction) + self.ridge * direction,
                descent.square().sum(),
            )
            length = size / (direction * curved).sum().clamp(min=tiny)
            weights, descent = weights + length * direction, descent - length * curved
            direction = descent + descent.square().sum() / size.clamp(min=tiny) * direction
        return self.error(weights) + float(self.penalty(weights))

    def step_size(self, batch_size: int, momentum: float) -> float:
        """Well inside both limits of stability: the largest curvature, and the noise of a minibatch."""
        rows = self.batch(PROBE_ROWS)[0]
        probe = torch.empty_like(self.penalties).normal_(generator=self.generator)
        for _ in range(12):
            probe = self.pull(rows, self.outputs(rows, torch.nn.functional.normalize(probe, dim=0)))
        norms = self.fixed.square().sum(1).to_dense().sqrt() if self.fixed.is_sparse else self.fixed.norm(dim=-1)
        squares = norms.double().square() + self.learns_intercept
        trace = float(squares.square().sum() / squares.sum().clamp(min=1e-300))  # large rows count more
        if not math.isfinite(trace):
            raise ValueError(NOT_FINITE)
        noise = 2 * trace / (batch_size * (1 - momentum))
        bend = 0.5 if self.loss.classifies else 1.0  # the most that the loss curves
        return 1 / ((bend * (float(probe.norm()) + noise) + self.ridge) or 1.0)
