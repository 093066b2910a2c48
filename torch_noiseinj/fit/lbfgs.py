"""Minimise mean loss + ½λ‖w‖² for any convex loss, along a path of ridges.

L-BFGS starts each of its estimates from a Hessian, which it renews when that costs less than going on without. So it is
near to Newton's method on few features, and needs only products on many.
"""

import collections
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from torch_noiseinj._util.devices import full_precision
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.blocks import KEPT_BYTES, Blocks
from torch_noiseinj.fit.curvature import Inverse, Joint, Shared, can_join, is_full
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.gram import NOT_FINITE
from torch_noiseinj.fit.independent import check_independent
from torch_noiseinj.fit.marginal import is_linear
from torch_noiseinj.fit.objective import Objective
from torch_noiseinj.fit.solvers import Request, Solution, grouped
from torch_noiseinj.losses import LOGISTIC, SQUARED, Loss

MAX_PASSES = 3000
TOLERANCE = 1e-12  # the fall that one more step promises, relative to the objective
SEPARABLE = (
    "the classes are separable, wholly or in part, so at ridge=0 the loss has no minimum, and the weights would grow "
    "for ever. Use a ridge above 0"
)
_HISTORY = 10
_ROUNDING = 1e-14  # of the objective at zero weights, and of its gradient


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """For each problem, in a shape that scales its weights."""
    return (a * b).sum(0).sum(-1, keepdim=True)


class _History:
    """The latest steps, and how the gradient changed over each."""

    def __init__(self) -> None:
        self._pairs: collections.deque[tuple[Tensor, Tensor, Tensor]] = collections.deque(maxlen=_HISTORY)

    def add(self, step: Tensor, change: Tensor) -> None:
        bend = _dot(step, change)
        self._pairs.append((step, change, torch.where(bend > 1e-300, 1 / bend, 0)))

    def direction(self, gradient: Tensor, inverse: Inverse) -> Tensor:
        rest, factors = gradient.clone(), []
        for step, change, scale in reversed(self._pairs):
            factors.append(scale * _dot(step, rest))
            rest.addcmul_(factors[-1], change, value=-1)
        if not self._pairs:
            return inverse(rest)
        _, change, scale = self._pairs[-1]
        found, undone = inverse(torch.cat([rest, change], 1)).chunk(2, 1)
        found = found / torch.where(scale > 0, scale * _dot(change, undone), 1)
        for step, change, scale in self._pairs:
            found.addcmul_(factors.pop() - scale * _dot(change, found), step)
        return found


class RidgePath:
    """The minimisers of an objective, as (width + 1, problems, outputs). Each starts from the nearest that is known."""

    def __init__(self, objective: Objective, tolerance: float = TOLERANCE, max_passes: int = MAX_PASSES) -> None:
        self.objective, self.tolerance, self.max_passes = objective, tolerance, max_passes
        self.passes = 0
        self._found: dict[float, Tensor] = {}
        self._curvature: Shared | Joint | None = None
        self._renewed = 0  # at which pass
        self._at_zero = self._evaluate(objective.zeros(), 0)[0]
        if not self._at_zero.isfinite().all():
            raise ValueError(f"loss={objective.loss.name} is not finite here, or {NOT_FINITE}")

    def _evaluate(self, weights: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        self.passes += 1
        loss, gradient = self.objective(weights)
        gradient[:-1].add_(weights[:-1], alpha=ridge)
        return loss[:, None] + ridge / 2 * _dot(weights[:-1], weights[:-1]), gradient

    def _patience(self) -> float:
        """About how many passes a new Hessian costs."""
        objective = self.objective
        if not (is_full(objective) and objective.blocks.are_kept):
            return 4
        rows, columns = len(objective.y) * objective.blocks.rows_per_sample, objective.zeros()[0].numel()
        return 3 + objective.width / 100 * (1 + objective.width / rows) / (1 + columns / 10)

    def _inverse(self, weights: Tensor, ridge: float, renews: bool, joins: bool = False) -> Inverse:
        if renews or self._curvature is None:
            self._curvature, self._renewed = (Joint if joins else Shared).of(self.objective, weights), self.passes
            if not self._curvature.diagonal.isfinite().all():
                raise ValueError(f"loss={self.objective.loss.name} is not finite and convex here, or {NOT_FINITE}")
        return self._curvature.inverse(ridge)

    def _minimise(self, weights: Tensor, ridge: float, tolerance: float) -> Tensor:
        patience, history, start = self._patience(), _History(), self.passes
        inverse = self._inverse(weights, ridge, self.passes - self._renewed >= patience)
        # The Hessian over all classes costs so much more that it comes only after as many passes.
        joins_at = start + patience * weights.shape[2] ** 2 if can_join(self.objective) else math.inf
        value, gradient = self._evaluate(weights, ridge)
        length = torch.ones_like(value)
        while self.passes - start < self.max_passes:
            if self.passes - self._renewed >= 2 * patience:
                inverse = self._inverse(weights, ridge, True, self.passes >= joins_at)
                patience = min(1.5 * patience, 100)
                if self.passes >= joins_at:
                    history = _History()
            direction = history.direction(gradient, inverse)
            promised = _dot(gradient, direction)
            # Under a heavy ridge all that can be gained is a sliver of the objective.
            scale = torch.minimum(value.abs(), (self._at_zero - value).abs())
            enough = tolerance * scale + _ROUNDING**2 * self._at_zero.abs()
            # A poor history can promise too little, so the Hessian alone must not promise far more.
            if (promised <= enough).all() and (_dot(gradient, inverse(gradient)) <= 100 * enough).all():
                return weights - direction
            if ridge == 0:
                self._check_overlap(value)
            step = -length * direction
            new_value, new_gradient = self._evaluate(weights + step, ridge)
            is_good = new_value <= value - 1e-4 * length * promised + _ROUNDING * self._at_zero.abs()
            if is_good.any():
                step, change = torch.where(is_good, step, 0), torch.where(is_good, new_gradient - gradient, 0)
                history.add(step, change)
                weights, gradient = weights + step, torch.where(is_good, new_gradient, gradient)
                value = torch.where(is_good, new_value, value)
            length = torch.where(is_good, (16 * length).clamp(max=1), length / 4)
        loss = self.objective.loss
        own = "" if loss in (SQUARED, LOGISTIC) else "; or check that its slope and curvature are its derivatives"
        raise NumericalError(
            f"loss={loss.name} did not converge in {self.max_passes} passes at ridge={ridge:g}. Raise ridge, or "
            f"standardise the inputs{own}"
        )

    def _check_overlap(self, value: Tensor, drift: float = 0.0) -> None:
        """A single row on the wrong side would cost more than ``value``; or the outputs still ``drift``."""
        shares = self.objective.shares
        if self.objective.loss.classifies and (drift > 1 or value.min() < math.log(2) * shares[shares > 0].min()):
            raise NumericalError(SEPARABLE)

    def _without_ridge(self, start: Tensor) -> Tensor:
        """Where only some samples are separable, their outputs keep growing while the objective hardly falls."""
        rough = self._minimise(start, 0, 1e-8)
        fine = self._minimise(rough, 0, TOLERANCE)
        drift = max(float(self.objective.outputs(block, fine - rough).abs().max()) for block in self.objective.blocks)
        self._check_overlap(self._at_zero, drift)
        return fine

    def _start(self, ridge: float) -> Tensor:
        """The nearest solution, moved on along the line from the one before it."""
        larger = sorted(each for each in self._found if each > ridge)
        if not larger:
            return self._found[max(self._found)] if self._found else self.objective.zeros()
        near = self._found[larger[0]]
        if len(larger) == 1 or not ridge:
            return near
        reach = math.log(larger[0] / ridge) / math.log(larger[1] / larger[0])
        return near + min(reach, 1) * (near - self._found[larger[1]])

    def at(self, ridge: float, narrower: Tensor | None = None) -> Tensor:
        """The first may start from the minimiser on ``narrower`` features, the leading ones."""
        if ridge not in self._found:
            start = self._start(ridge)
            if narrower is not None and not self._found:
                start[: len(narrower) - 1], start[-1] = narrower[:-1], narrower[-1]
            self._found[ridge] = self._minimise(start, ridge, self.tolerance) if ridge else self._without_ridge(start)
        return self._found[ridge]


def objective_of(
    design: Design, targets: Targets, copies: float, loss: Loss, masses: Tensor, kept_bytes: int = KEPT_BYTES
) -> Objective:
    """``masses`` are (samples, problems)."""
    if copies == math.inf:
        check_independent(loss, design.augmentation, is_linear(design.features), targets.y.shape[1])
    return Objective(Blocks(design, copies, targets.intercept, kept_bytes), targets.y, masses, targets.intercept, loss)


def solve_lbfgs(
    design: Design,
    targets: Targets,
    requests: Iterable[Request],
    loss: Loss,
    tolerance: float = TOLERANCE,
    max_passes: int = MAX_PASSES,
) -> list[Solution]:
    """Solve the requests, and return them in their order."""
    requests = [request if design.random else request._replace(copies=1) for request in requests]
    found: dict[Request, Solution] = {}
    latest: dict[tuple[float, float], Tensor] = {}  # by copies and ridge
    with full_precision(design.x.device), torch.no_grad():
        for group in (each for wide in grouped(set(requests), "width") for each in grouped(wide, "copies")):
            narrow = design.narrowed(group[0].width)
            objective = objective_of(narrow, targets, group[0].copies, loss, targets.masses[:, None])
            path = RidgePath(objective, tolerance, max_passes)
            for request in reversed(group):
                latest[request[1:]] = weights = path.at(request.ridge, latest.get(request[1:]))
                own = objective.uncentred(weights)[:, 0]
                found[request] = Solution(own[:-1], own[-1], float(objective(weights)[0]), "lbfgs")
    return [found[request] for request in requests]
