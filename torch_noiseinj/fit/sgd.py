"""The fit of a model by SGD, and the solver that a run uses for ``solver=sgd``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from torch_noiseinj._util.checks import check_choice, check_drawn_copies, check_number
from torch_noiseinj.config.training import Training
from torch_noiseinj.fit.arguments import ReadoutModel, checked_design, checked_labels, checked_targets, store_solution
from torch_noiseinj.fit.iterative.descent import TOLERANCE, OptimizerFactory, SGDOptions, descend
from torch_noiseinj.fit.memory import sgd_bytes
from torch_noiseinj.fit.ridge import FitResult
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.labelled import with_labels
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import Descent, FitRequest, Solution
from torch_noiseinj.fit.solver import Solver, Workload, register
from torch_noiseinj.losses import LOSSES, SQUARED, Loss


@dataclass(frozen=True)
class SGDResult(FitResult):
    """What ``fit_sgd`` reports.

    ``history`` lists (step, train_error) at steps that are about evenly spaced in the logarithm.
    """

    steps: int
    lr: float
    history: list[tuple[int, float]]


def fit_sgd(
    model: ReadoutModel,
    x: Any,
    y: Any,
    *,
    augmentation: Any = None,
    copies: float = 1,
    ridge: float = 1e-3,
    seed: int = 0,
    intercept: bool = False,
    sample_weight: Any = None,
    tolerance: float = TOLERANCE,
    steps: int | None = None,
    batch_size: int = 256,
    lr: float | None = None,
    momentum: float = 0.9,
    average: bool = True,
    optimizer: OptimizerFactory | None = None,
    callback: Callable[[int, Tensor], None] | None = None,
    loss: str = SQUARED.name,
) -> SGDResult:
    """Minimise the objective of ``fit_ridge``, or of ``fit_logistic``, by minibatch steps from a zero readout.

    A finite ``copies`` trains on the very copies that ``fit_ridge`` uses for the same seed, and
    ``math.inf`` draws fresh ones at every step. Divergence raises ``NumericalError`` and leaves the model
    as it was.

    Args:
        sample_weight: Weights of the samples in the mean. Batches draw the samples in proportion to them.
        steps: ``None`` doubles the steps until that changes the objective by less than the fraction ``tolerance``.
        lr: ``None`` takes a stable step size from the data.
        average: Return a running average of the iterates, which removes the noise of a constant step.
        optimizer: Makes any ``torch.optim`` optimiser from a list of parameters, in place of SGD with
            ``lr`` and ``momentum``. The ridge is in the gradient already.
        callback: Called with the step and the weights at each step of the result's history.
        loss: ``"squared"``, or ``"logistic"``, for which ``y`` are labels as in ``fit_logistic``.
    """
    design = checked_design(model, x, augmentation, seed, intercept)
    check_choice("loss", loss, LOSSES)
    check_y = checked_labels if LOSSES[loss].classifies else checked_targets
    targets, shape = check_y(design, y, intercept, sample_weight)
    copies, ridge = check_drawn_copies(copies), check_number("ridge", ridge)
    if optimizer is not None and not callable(optimizer):
        raise ValueError(
            "optimizer must be a function that makes an optimiser from a list of parameters, such as "
            "lambda p: torch.optim.Adam(p)"
        )
    if optimizer is not None and lr is not None:
        raise ValueError(
            "lr and optimizer cannot both be given; put lr into the optimizer, as in "
            "lambda p: torch.optim.Adam(p, lr=1e-3)"
        )
    options = SGDOptions(steps, batch_size, lr, momentum, average, tolerance)
    shaped_callback = None if callback is None else lambda step, weights: callback(step, weights.view(shape))
    design = with_labels(design, targets)
    outcome = descend(design, targets, copies, ridge, options, optimizer, shaped_callback, loss=LOSSES[loss])
    store_solution(model, outcome.solution, shape, intercept)
    last_step, train_error = outcome.history[-1]
    return SGDResult(train_error, outcome.objective, outcome.solution.solver, last_step, outcome.lr, outcome.history)


@register
@dataclass(frozen=True)
class SGDSolver(Solver):
    """Trains each requested readout on its own by SGD, and records its progress."""

    name = "sgd"
    draws_copies = True

    options: SGDOptions

    @classmethod
    def configured(cls, training: Training) -> Self:
        return cls(SGDOptions(**training.sgd.model_dump()))

    def peak_bytes(self, workload: Workload) -> float:
        return super().peak_bytes(workload) + sgd_bytes(workload.size, workload.test_samples)

    def solve(self, design: Design, targets: Targets, requests: list[FitRequest], loss: Loss) -> list[Solution]:
        return [self._solve_one(design, targets, request, loss) for request in requests]

    def _solve_one(self, design: Design, targets: Targets, request: FitRequest, loss: Loss) -> Solution:
        """Train one readout. The solution's ``descent`` has the weights and the training error at the logged steps."""
        logged_weights: list[Tensor] = []

        def log(step: int, weights: Tensor) -> None:
            logged_weights.append(weights)

        width, copies, ridge = request
        outcome = descend(design.narrowed(width), targets, copies, ridge, self.options, callback=log, loss=loss)
        steps, errors = [step for step, _ in outcome.history], [error for _, error in outcome.history]
        return outcome.solution._replace(descent=Descent(outcome.lr, steps, errors, logged_weights))
