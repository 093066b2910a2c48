"""Minimise mean loss + ½λ‖w‖² for any convex loss, by Newton's method on streamed copies."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_noiseinj.devices import full_precision
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.gram import NOT_FINITE
from torch_noiseinj.fit.solvers import Request, Solution
from torch_noiseinj.losses import Loss
from torch_noiseinj.products import add_gram, symmetrised

MAX_PASSES = 300
TOLERANCE = 1e-12  # the fall that one more step promises, relative to the objective
_DAMPING = 1e-6  # times the gradient's norm; it gives a step where the loss has no curvature


class _Local(NamedTuple):
    """The problem around one set of weights, whose last entry is the intercept."""

    weights: Tensor
    mean_loss: float
    objective: float
    gradient: Tensor
    hessian: Tensor


def check_request(loss: Loss, copies: float, ridge: float) -> None:
    if copies == math.inf:
        raise ValueError(f"copies=inf has no exact form for loss={loss.name}; use a finite number of copies")
    if ridge == 0:
        raise ValueError(f"loss={loss.name} needs a ridge above 0, without which its minimum may not exist")


def _expand(design: Design, targets: Targets, loss: Loss, request: Request, weights: Tensor) -> _Local:
    """One pass over the rows, for targets with one output."""
    copies = int(request.copies)
    shares = targets.masses / (copies * targets.masses.sum())
    penalty = torch.cat([weights.new_full((design.width,), request.ridge), weights.new_zeros(1)])
    total, gradient, hessian = weights.new_zeros(()), penalty * weights, penalty.diag()
    for _, samples, features in design.chunks(0, copies):
        constant = features.new_full((*features.shape[:2], 1), float(targets.intercept))
        rows = torch.cat([features, constant], -1).flatten(0, 1)
        outputs = rows @ weights
        y, share = targets.y[samples, 0].repeat(len(features)), shares[samples].repeat(len(features))
        total += share @ loss.value(outputs, y)
        gradient += (share * loss.slope(outputs, y)) @ rows
        add_gram(hessian, rows.mul_((share * loss.curvature(outputs, y)).sqrt()[:, None]))
    objective = float(total + penalty @ weights.square() / 2)
    return _Local(weights, float(total), objective, gradient, symmetrised(hessian))


def _minimise(design: Design, targets: Targets, loss: Loss, request: Request, start: Tensor) -> _Local:
    here, length = _expand(design, targets, loss, request, start), 1.0
    if not math.isfinite(here.objective) or not here.hessian.isfinite().all():
        raise ValueError(f"loss={loss.name} is not finite and convex here, or {NOT_FINITE}")
    for _ in range(MAX_PASSES):
        if not here.gradient.any():
            return here
        damping = torch.full_like(start, _DAMPING * float(here.gradient.norm())).diag()
        step = torch.linalg.solve(here.hessian + damping, here.gradient)
        promised = float(here.gradient @ step)
        there = _expand(design, targets, loss, request, here.weights - length * step)
        if promised <= TOLERANCE * abs(here.objective):
            return there
        if there.objective <= here.objective - 1e-4 * length * promised:
            here, length = there, min(1.0, 16 * length)
        else:
            length /= 4
    raise NumericalError(
        f"loss={loss.name} was not minimised in {MAX_PASSES} passes at ridge={request.ridge:g}. Raise ridge, or check "
        "that its slope and curvature are the derivatives of its value"
    )


def solve_newton(design: Design, targets: Targets, requests: Iterable[Request], loss: Loss) -> list[Solution]:
    """Solve the requests, in their order. Each ridge starts from the solution at the next larger one."""
    requests = [request if design.random else request._replace(copies=1) for request in requests]
    starts: dict[tuple[int, float], Tensor] = {}
    found: dict[Request, Solution] = {}
    with full_precision(design.x.device), torch.no_grad():
        for request in sorted(set(requests), reverse=True):
            check_request(loss, request.copies, request.ridge)
            narrow = design.in_float64().narrowed(request.width)
            start = starts.get(request[:2], targets.y.new_zeros(request.width + 1, targets.y.shape[1]))
            outputs = [
                _minimise(narrow, targets._replace(y=y[:, None]), loss, request, weights)
                for y, weights in zip(targets.y.T, start.T, strict=True)
            ]
            starts[request[:2]] = weights = torch.stack([output.weights for output in outputs], 1)
            found[request] = Solution(weights[:-1], weights[-1], sum(each.mean_loss for each in outputs), "newton")
    return [found[request] for request in requests]
