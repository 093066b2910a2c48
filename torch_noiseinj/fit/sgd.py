"""The same objective as the closed form, minimised through ``torch.optim``."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from torch_noiseinj._util.checks import check_choice, check_copies, check_count, check_number, single
from torch_noiseinj._util.devices import full_precision
from torch_noiseinj.config.training import Training
from torch_noiseinj.errors import NumericalError, NumericalWarning
from torch_noiseinj.fit.design import Design, Targets
from torch_noiseinj.fit.lbfgs import SEPARABLE
from torch_noiseinj.fit.minibatches import Minibatches
from torch_noiseinj.fit.ridge import FitResult, Model, checked_design, checked_labels, checked_targets, set_fit
from torch_noiseinj.fit.solver import Solver, register
from torch_noiseinj.fit.solvers import Descent, Request, Solution
from torch_noiseinj.losses import LOSSES, SQUARED, Loss

MIN_STEPS = 2**10
MAX_STEPS = 2**19
SETTLED = 1e-3  # relative fall of the objective, over a doubling of the steps, at which training ends

OptimizerFactory = Callable[[list[Tensor]], torch.optim.Optimizer]


@dataclass(frozen=True)
class SGDResult(FitResult):
    """``history`` lists (step, train_error) at steps that are about evenly spaced in the logarithm."""

    steps: int
    lr: float
    history: list[tuple[int, float]]


@dataclass(frozen=True)
class Options:
    steps: int | None = None
    batch_size: int = 256
    lr: float | None = None
    momentum: float = 0.9
    average: bool = True

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        check_number("momentum", self.momentum, below=1)
        if self.steps is not None:
            check_count("steps", self.steps)
        if self.lr is not None:
            check_number("lr", self.lr, positive=True)

    def averaging_rate(self, step: int) -> float:
        """How far the returned weights move towards the iterate. The average forgets like step⁻⁴."""
        return 4 / (step + 3) if self.average else 1.0


def _is_logged(step: int) -> bool:
    """1, 2, ..., 8, 10, 12, 14, 16, 20, ...: four steps in each doubling."""
    return step % (1 << max(step.bit_length() - 3, 0)) == 0


def _warn_if_stalled(rows: Minibatches, weights: Tensor, objective: float) -> None:
    # Fresh copies are scored on a sample of them, which other weights can overfit.
    overfit = 2 * len(weights) / len(rows.fixed) if rows.fresh else 0.0
    if objective > (1.01 + overfit) * (lower := rows.within_reach(weights)):
        warnings.warn(
            f"SGD stalled at an objective of {objective:.3g}, although {lower:.3g} can be reached. Standardise the "
            "inputs, raise ridge, or use fit_ridge or fit_logistic",
            NumericalWarning,
            stacklevel=4,
        )


def descend(
    design: Design,
    targets: Targets,
    copies: float,
    ridge: float,
    options: Options,
    optimizer: OptimizerFactory | None = None,
    callback: Callable[[int, Tensor], None] | None = None,
    loss: Loss = SQUARED,
) -> tuple[Tensor, Tensor, SGDResult]:
    """Train from w = 0. Return the weights as (width, outputs), the intercept and the result."""
    y = targets.y
    with full_precision(y.device), torch.no_grad():
        rows = Minibatches(design, targets, copies, ridge, loss)
        w = rows.y.new_zeros(len(rows.penalties), y.shape[1], requires_grad=True)
        if optimizer is None:
            lr = options.lr or rows.step_size(options.batch_size, options.momentum)
            stepper: torch.optim.Optimizer = torch.optim.SGD([w], lr=lr, momentum=options.momentum)
        else:
            stepper = optimizer([w])
            lr = float(stepper.defaults.get("lr", math.nan))

        def closure() -> Any:
            x, wanted = batch
            with torch.no_grad():
                outputs = rows.outputs(x, w)
                w.grad = rows.pull(x, loss.slope(outputs, wanted)).addcmul_(rows.penalties, w)
                return loss.value(outputs, wanted).sum() / len(x) + rows.penalty(w)

        weights = torch.zeros_like(w)
        start = earlier = rows.error(weights)
        history, last = [], options.steps or MAX_STEPS
        for step in range(1, last + 1):
            batch = rows.batch(options.batch_size)
            stepper.step(closure)
            weights.lerp_(w, options.averaging_rate(step))
            if not (_is_logged(step) or step == last):
                continue
            error = rows.error(weights)
            objective = error + float(rows.penalty(weights))
            if not objective <= (10 if step == last else 1e4) * start:
                raise NumericalError(
                    f"SGD diverged by step {step} with lr={lr:g}. Lower lr, raise batch_size, or leave lr "
                    "unset so that it is taken from the data"
                )
            history.append((step, error))
            if callback is not None:
                callback(step, weights[: design.width].clone())
            if options.steps is None and step.bit_count() == 1:
                if loss.classifies and ridge == 0 and error < math.log(2) / len(rows.fixed) and not rows.fresh:
                    raise NumericalError(f"{SEPARABLE}, or set steps")
                if step >= MIN_STEPS and abs(earlier - objective) <= SETTLED * objective + 1e-10 * start:
                    _warn_if_stalled(rows, weights, objective - 1e-8 * start)
                    break
                earlier = objective
        else:
            if options.steps is None:
                message = f"SGD had not settled after {last} steps; raise ridge or steps"
                warnings.warn(message, NumericalWarning, stacklevel=3)
    return *rows.readout(weights), SGDResult(error, objective, "sgd", step, lr, history)


def solve_sgd(design: Design, targets: Targets, request: Request, options: Options, loss: Loss) -> Solution:
    """``descend`` as a solver, whose solution keeps the way that it took."""
    path: list[Tensor] = []
    narrow = design.narrowed(request.width)
    weights, intercept, result = descend(
        narrow, targets, request.copies, request.ridge, options, callback=lambda _, w: path.append(w), loss=loss
    )
    steps, errors = map(list, zip(*result.history, strict=True))
    return Solution(weights, intercept, result.train_error, "sgd", Descent(result.lr, steps, errors, path))


def fit_sgd(
    model: Model,
    x: Any,
    y: Any,
    *,
    augmentation: Any = None,
    copies: float = 1,
    ridge: float = 1e-3,
    seed: int = 0,
    steps: int | None = None,
    batch_size: int = 256,
    lr: float | None = None,
    momentum: float = 0.9,
    average: bool = True,
    optimizer: OptimizerFactory | None = None,
    callback: Callable[[int, Tensor], None] | None = None,
    intercept: bool = False,
    loss: str = SQUARED.name,
) -> SGDResult:
    """Minimise the objective of ``fit_ridge``, or of ``fit_logistic``, by minibatch steps from a zero readout.

    A finite ``copies`` trains on the very copies that ``fit_ridge`` uses for the same seed, and
    ``math.inf`` draws fresh ones at every step. Divergence raises ``NumericalError`` and leaves the model
    as it was.

    Args:
        steps: ``None`` doubles the steps until that changes the objective by less than 0.1%.
        lr: ``None`` takes a stable step size from the data.
        average: Return a running average of the iterates, which removes the noise of a constant step.
        optimizer: Makes any ``torch.optim`` optimiser from a list of parameters, in place of SGD with
            ``lr`` and ``momentum``. The ridge is in the gradient already.
        callback: Called with the step and the weights at each step of the result's history.
        loss: ``"squared"``, or ``"logistic"``, for which ``y`` are labels as in ``fit_logistic``.
    """
    design = checked_design(model, x, augmentation, seed, intercept)
    check_choice("loss", loss, LOSSES)
    targets, shape = (checked_labels if LOSSES[loss].classifies else checked_targets)(design, y, intercept)
    copies, ridge = single("copies", check_copies(copies)), check_number("ridge", ridge)
    if optimizer is not None and not callable(optimizer):
        raise ValueError("optimizer must make one from a list of parameters, as in lambda p: torch.optim.Adam(p)")
    if optimizer is not None and lr is not None:
        raise ValueError("give lr to your optimizer itself, as in lambda p: torch.optim.Adam(p, lr=1e-3)")
    options = Options(steps, batch_size, lr, momentum, average)
    shaped = None if callback is None else lambda step, weights: callback(step, weights.view(shape))
    weights, offset, result = descend(design, targets, copies, ridge, options, optimizer, shaped, LOSSES[loss])
    set_fit(model, weights.view(shape), offset if intercept else None)
    return result


@register
@dataclass(frozen=True)
class SGDSolver(Solver):
    name = "sgd"
    draws_copies = True

    options: Options

    @classmethod
    def configured(cls, training: Training) -> Self:
        return cls(Options(**training.sgd.model_dump()))

    def solve(self, design: Design, targets: Targets, requests: list[Request], loss: Loss) -> list[Solution]:
        return [solve_sgd(design, targets, request, self.options, loss) for request in requests]
