"""Minimise mean loss + ½λ‖w‖² by minibatch steps of a ``torch.optim`` optimiser."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_noiseinj._util.checks import check_count, check_number
from torch_noiseinj._util.devices import full_precision
from torch_noiseinj.errors import NumericalError, NumericalWarning
from torch_noiseinj.fit.closed_form.path import has_closed_form
from torch_noiseinj.fit.iterative.lbfgs import SEPARABLE, solve_lbfgs
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.minibatches import Minibatches
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import NOT_FINITE, FitRequest, Solution
from torch_noiseinj.losses import SQUARED, Loss
from torch_noiseinj.samples.sparse import squared_norms

# If the number of steps is not given, it lies between these:
MIN_STEPS = 2**10
MAX_STEPS = 2**19
TOLERANCE = 1e-3  # training ends when doubling the steps changes the objective by less than this fraction

_PROBE_ROWS = 2**11  # on which the largest curvature is estimated
_POWER_ITERATIONS = 12  # for that estimate
# Training has diverged if the objective exceeds its starting value by these factors, on the way and at the end.
_MOST_GROWTH, _MOST_FINAL_GROWTH = 1e4, 10
# Training has stalled if a better method reaches an objective that is lower by this fraction.
_STALLED_GAP = 0.01
_CONJUGATE_STEPS, _LBFGS_TOLERANCE = 16, 1e-3  # how far those better methods are run
# Changes and gaps below these fractions of the starting objective count as rounding.
_NEGLIGIBLE_CHANGE, _NEGLIGIBLE_GAP = 1e-10, 1e-8

OptimizerFactory = Callable[[list[Tensor]], torch.optim.Optimizer]


@dataclass(frozen=True)
class SGDOptions:
    """The settings of an SGD fit, which ``fit_sgd`` describes."""

    steps: int | None = None
    batch_size: int = 256
    lr: float | None = None
    momentum: float = 0.9
    average: bool = True
    tolerance: float = TOLERANCE

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        check_number("momentum", self.momentum, below=1)
        check_number("tolerance", self.tolerance, positive=True, below=1)
        if self.steps is not None:
            check_count("steps", self.steps)
        if self.lr is not None:
            check_number("lr", self.lr, positive=True)

    def averaging_rate(self, step: int) -> float:
        """Return how far the averaged weights move towards the latest iterate at ``step``, from 0 to 1.

        An early iterate's part in the average falls like step⁻⁴. Without averaging the rate is 1.
        """
        return 4 / (step + 3) if self.average else 1.0


class SGDOutcome(NamedTuple):
    solution: Solution
    objective: float
    lr: float
    history: list[tuple[int, float]]  # (step, training error), at the logged steps and at the last one


class _BatchObjective:
    """The objective that SGD minimises, as a function of its parameters, which are (features, outputs).

    For an intercept, dense features are centred. For least squares on them, centring the targets too settles the
    intercept. In other cases it is one more row of parameters, without a penalty.
    """

    def __init__(self, design: Design, targets: Targets, copies: float, ridge: float, loss: Loss) -> None:
        self.design, self.targets, self.ridge, self.loss = design, targets, ridge, loss
        self.batches = Minibatches(design, copies, targets.weights, centres=targets.intercept)
        self._is_least_squares = has_closed_form(design, loss)
        self._learns_intercept = targets.intercept and not self._is_least_squares
        self._y_mean = torch.zeros_like(targets.y[0]) if loss.classifies else targets.centre(targets.y)
        self._y = (targets.y - self._y_mean).to(design.dtype)
        self._stored_y = self._y.repeat(self.batches.stored_copies, 1)
        parameter_rows = design.width + 1 if self._learns_intercept else design.width
        self._ridges = self._y.new_full((parameter_rows, 1), ridge)  # of each parameter
        self._ridges[design.width :] = 0

    def zeros(self) -> Tensor:
        """Return parameters that are all 0."""
        return self._y.new_zeros(len(self._ridges), self._y.shape[1])

    def _outputs(self, rows: Tensor, parameters: Tensor) -> Tensor:
        return rows @ parameters[:-1] + parameters[-1] if self._learns_intercept else rows @ parameters

    def _mean_gradient(self, rows: Tensor, slopes: Tensor) -> Tensor:
        """Return the gradient of the rows' mean loss in the parameters, given each loss's slope in its output."""
        gradient = rows.t() @ slopes / len(rows)
        return torch.cat([gradient, slopes.mean(0, keepdim=True)]) if self._learns_intercept else gradient

    def penalty(self, parameters: Tensor) -> Tensor:
        """Return ½·ridge·‖w‖², in which the intercept has no part."""
        return (self._ridges * parameters.square()).sum() / 2

    def on_batch(self, rows: Tensor, samples: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the penalised mean loss on ``rows``, which are copies of the ``samples``, and its gradient."""
        outputs, y = self._outputs(rows, parameters), self._y[samples]
        gradient = self._mean_gradient(rows, self.loss.slope(outputs, y)).addcmul_(self._ridges, parameters)
        return self.loss.value(outputs, y).sum() / len(rows) + self.penalty(parameters), gradient

    def train_error(self, parameters: Tensor) -> float:
        """Return the weighted mean loss on all stored copies, without the penalty."""
        losses = self.loss.value(self._outputs(self.batches.stored, parameters), self._stored_y)
        return float(self.batches.weighted(losses).sum(-1).mean(dtype=torch.float64))

    def readout(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Convert the parameters to the weights and the intercept for features and targets that are not centred."""
        weights, learned_intercept = parameters[: self.design.width], parameters[self.design.width :].sum(0)
        return weights, self._y_mean + learned_intercept - self.batches.centre @ weights

    def proves_separable(self, train_error: float) -> bool:
        """Whether an unpenalised classifier's error is so low that no stored row can be on the wrong side.

        Such a row would have a log-loss of at least log 2.
        """
        if not self.loss.classifies or self.ridge != 0 or self.batches.are_fresh:
            return False
        weights = self.batches.stored_weights
        least_weight = 1.0 if weights is None else float(weights[weights > 0].min())
        return train_error < math.log(2) * least_weight / len(self.batches.stored)

    def reachable_objective(self, parameters: Tensor) -> float:
        """Return the objective that a few steps of a better method reach. Unlike SGD, they cross a plateau."""
        if self._is_least_squares:
            improved = self._conjugate_gradients(parameters)
            return self.train_error(improved) + float(self.penalty(improved))
        request = FitRequest(self.design.width, self.batches.stored_copies, self.ridge)
        (solution,) = solve_lbfgs(self.design, self.targets, [request], self.loss, _LBFGS_TOLERANCE)
        return solution.objective(self.ridge)

    def _conjugate_gradients(self, weights: Tensor) -> Tensor:
        """Improve ``weights`` by a few conjugate-gradient steps of ridge regression on the stored rows."""
        rows, weighted = self.batches.stored, self.batches.weighted  # ``weighted`` multiplies by the rows' weights
        tiny = torch.finfo(weights.dtype).tiny
        negative_gradient = self._mean_gradient(rows, weighted(self._stored_y - rows @ weights)) - self.ridge * weights
        direction = negative_gradient
        for _ in range(_CONJUGATE_STEPS):
            hessian_product = self._mean_gradient(rows, weighted(rows @ direction)) + self.ridge * direction
            squared_norm = negative_gradient.square().sum()
            length = squared_norm / (direction * hessian_product).sum().clamp(min=tiny)
            weights = weights + length * direction
            negative_gradient = negative_gradient - length * hessian_product
            direction = negative_gradient + negative_gradient.square().sum() / squared_norm.clamp(min=tiny) * direction
        return weights

    def _largest_eigenvalue(self) -> float:
        """Estimate the largest eigenvalue of the rows' second moment, by power iteration on one large batch."""
        rows, _ = self.batches.draw(_PROBE_ROWS)
        vector = torch.empty_like(self._ridges).normal_(generator=self.batches.generator)
        for _ in range(_POWER_ITERATIONS):
            vector = self._mean_gradient(rows, self._outputs(rows, torch.nn.functional.normalize(vector, dim=0)))
        return float(vector.norm())

    def stable_lr(self, batch_size: int, momentum: float) -> float:
        """Return a step size at which neither the largest curvature nor the noise of the batches makes SGD diverge.

        That is 1/(c·(largest eigenvalue + 2·‖x‖²/(batch_size·(1 - momentum))) + ridge), where c bounds the loss's
        second derivative. ‖x‖² is a typical squared norm of a row, E‖x‖⁴/E‖x‖², in which large rows count more.
        """
        largest_eigenvalue = self._largest_eigenvalue()
        intercept_feature = 1 if self._learns_intercept else 0
        row_squares = squared_norms(self.batches.stored)[:, None] + intercept_feature
        weighted_squares = self.batches.weighted(row_squares)
        typical_squared_norm = float((weighted_squares * row_squares).sum() / weighted_squares.sum().clamp(min=1e-300))
        if not math.isfinite(typical_squared_norm):
            raise ValueError(NOT_FINITE)
        batch_noise = 2 * typical_squared_norm / (batch_size * (1 - momentum))
        most_loss_curvature = 0.5 if self.loss.classifies else 1.0
        curvature = most_loss_curvature * (largest_eigenvalue + batch_noise) + self.ridge
        return 1 / (curvature or 1.0)


def _is_logged(step: int) -> bool:
    """Whether the training error is recorded at ``step``: at 1, 2, ..., 8, 10, 12, 14, 16, 20, ..., four a doubling."""
    return step % (1 << max(step.bit_length() - 3, 0)) == 0


class _Progress:
    """Follows the objective of the averaged weights along the steps, and tells when it has diverged or settled."""

    def __init__(self, objective: _BatchObjective) -> None:
        self.objective = objective
        self.history: list[tuple[int, float]] = []  # (step, training error)
        self.value = self._start_value = self._value_at_half_the_steps = objective.train_error(objective.zeros())

    def record(self, step: int, parameters: Tensor) -> None:
        error = self.objective.train_error(parameters)
        self.history.append((step, error))
        self.value = error + float(self.objective.penalty(parameters))

    def has_diverged(self, is_last_step: bool) -> bool:
        return not self.value <= (_MOST_FINAL_GROWTH if is_last_step else _MOST_GROWTH) * self._start_value

    def has_settled(self, tolerance: float) -> bool:
        """Whether the last doubling of the steps has hardly changed the objective. Ask this at each power of two."""
        step, error = self.history[-1]
        if self.objective.proves_separable(error):
            raise NumericalError(f"{SEPARABLE}, or set steps")
        change = abs(self._value_at_half_the_steps - self.value)
        self._value_at_half_the_steps = self.value
        return step >= MIN_STEPS and change <= tolerance * self.value + _NEGLIGIBLE_CHANGE * self._start_value

    def warn_if_stalled(self, parameters: Tensor) -> None:
        """Warn if a better method quickly gets clearly below the objective at which SGD has settled."""
        batches, reachable = self.objective.batches, self.objective.reachable_objective(parameters)
        # Fresh copies are scored on a stored sample of them, which that method can overfit by about this fraction.
        overfit = 2 * len(parameters) / len(batches.stored) if batches.are_fresh else 0.0
        if self.value - _NEGLIGIBLE_GAP * self._start_value > (1 + _STALLED_GAP + overfit) * reachable:
            warnings.warn(
                f"SGD stalled at an objective of {self.value:.3g}, although {reachable:.3g} can be reached. "
                "Standardise the inputs, raise ridge, or use fit_ridge or fit_logistic",
                NumericalWarning,
                stacklevel=4,
            )


def _optimizer_and_lr(
    objective: _BatchObjective, parameters: Tensor, options: SGDOptions, factory: OptimizerFactory | None
) -> tuple[torch.optim.Optimizer, float]:
    """Make the user's optimiser with ``factory``, or else SGD with momentum. Return it with its step size."""
    if factory is not None:
        optimizer = factory([parameters])
        return optimizer, float(optimizer.defaults.get("lr", math.nan))
    lr = options.lr or objective.stable_lr(options.batch_size, options.momentum)
    return torch.optim.SGD([parameters], lr=lr, momentum=options.momentum), lr


def descend(
    design: Design,
    targets: Targets,
    copies: float,
    ridge: float,
    options: SGDOptions,
    make_optimizer: OptimizerFactory | None = None,
    callback: Callable[[int, Tensor], None] | None = None,
    loss: Loss = SQUARED,
) -> SGDOutcome:
    """Train a readout by minibatch steps from zero weights, for ``options.steps`` or until the objective settles.

    ``callback`` gets the step and the weights at each logged step. Divergence raises ``NumericalError``.
    """
    with full_precision(design.x.device), torch.no_grad():
        objective = _BatchObjective(design, targets, copies, ridge, loss)
        iterate, averaged = objective.zeros().requires_grad_(), objective.zeros()
        optimizer, lr = _optimizer_and_lr(objective, iterate, options, make_optimizer)

        @torch.no_grad()
        def value_and_gradient(rows: Tensor, samples: Tensor) -> Any:
            batch_value, iterate.grad = objective.on_batch(rows, samples, iterate)
            return batch_value

        progress, last_step = _Progress(objective), options.steps or MAX_STEPS
        for step in range(1, last_step + 1):
            rows, samples = objective.batches.draw(options.batch_size)
            optimizer.step(functools.partial(value_and_gradient, rows, samples))
            averaged.lerp_(iterate, options.averaging_rate(step))
            if not (_is_logged(step) or step == last_step):
                continue
            progress.record(step, averaged)
            if progress.has_diverged(step == last_step):
                raise NumericalError(
                    f"SGD diverged by step {step} with lr={lr:g}. Lower lr, raise batch_size, or leave lr "
                    "unset so that it is taken from the data"
                )
            if callback is not None:
                callback(step, averaged[: design.width].clone())
            may_stop = options.steps is None and step.bit_count() == 1  # at a power of two
            if may_stop and progress.has_settled(options.tolerance):
                progress.warn_if_stalled(averaged)
                break
            if options.steps is None and step == last_step:
                message = f"SGD had not settled after {last_step} steps, and was stopped; raise ridge, or set steps"
                warnings.warn(message, NumericalWarning, stacklevel=3)
    _, train_error = progress.history[-1]
    return SGDOutcome(Solution(*objective.readout(averaged), train_error, "sgd"), progress.value, lr, progress.history)
