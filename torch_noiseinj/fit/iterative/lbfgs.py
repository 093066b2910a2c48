"""Minimise mean loss + ½λ‖w‖² for any convex loss, along a path of ridges.

L-BFGS refines an estimate of the Hessian by its latest steps. The estimate is computed anew from time to time, the more
often the cheaper it is. So the method is near to Newton's on few features, and needs only products on many.

Costs are counted in passes: a pass evaluates the loss and its gradient on all rows. An objective holds several
*problems*, such as the folds of a cross-validation, which are minimised together. Weights and gradients are
(width + 1, problems, outputs), and their last row is the intercept.
"""

import collections
import math
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from torch_noiseinj._util.devices import full_precision
from torch_noiseinj._util.grouping import group_by
from torch_noiseinj.errors import NumericalError
from torch_noiseinj.fit.iterative.curvature import InverseHessian, ObjectiveWithHessian
from torch_noiseinj.fit.iterative.pooled import PooledObjective, can_pool
from torch_noiseinj.fit.memory import LBFGS_KEPT_BYTES, check_width_fits, lbfgs_bytes
from torch_noiseinj.fit.rows.blocks import Blocks
from torch_noiseinj.fit.rows.design import Design
from torch_noiseinj.fit.rows.labelled import solve_in_span
from torch_noiseinj.fit.rows.moments import check_independent, is_linear
from torch_noiseinj.fit.rows.targets import Targets
from torch_noiseinj.fit.solution import NOT_FINITE, UNEQUAL_SCALES, FitRequest, Solution
from torch_noiseinj.losses import LOGISTIC, SQUARED, Loss

MAX_PASSES = 3000
TOLERANCE = 1e-12  # a fit ends when one more step would lower the objective by less than this fraction
SEPARABLE = (
    "the classes are separable, wholly or in part, so at ridge=0 the loss has no minimum, and the weights would grow "
    "for ever. Use a ridge above 0"
)
_HISTORY = 10  # steps that L-BFGS remembers
_SUFFICIENT_FALL = 1e-4  # Armijo's rule: a step must achieve this fraction of the fall that its slope promises
_STEP_GROWTH, _STEP_SHRINKAGE = 16, 4  # the factors on the step length, after an accepted and after a rejected step
_HISTORY_DISTRUST = 100  # at the end, the Hessian alone may promise at most this many times the tolerated fall
_ROUGH_TOLERANCE = 1e-8  # of the first of the two fits at ridge=0, whose difference shows separable samples
_MOST_DRIFT = 1.0  # if an output moves further than this between those fits, its sample is separable
_RUNG, _RUNG_TOLERANCE = math.e**2, 1e-3  # of a ladder of ridges. No list has that factor, so no rough fit is returned

_INTERVAL_GROWTH, _LONGEST_INTERVAL = 1.5, 100  # within one fit, each new Hessian makes the next one wait longer


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Return each problem's inner product of two sets of weights, as (problems, 1), which broadcasts against them."""
    return (a * b).sum(0).sum(-1, keepdim=True)


class Hessian(Protocol):
    """An estimate of an objective's Hessian, without the ridge."""

    @property
    def diagonal(self) -> Tensor: ...

    def inverse(self, ridge: float) -> InverseHessian: ...


class _History:
    """The latest steps of L-BFGS, and how the gradient changed over each."""

    def __init__(self) -> None:
        # Each entry is a step, the change of the gradient, and 1 / their inner product.
        self._entries: collections.deque[tuple[Tensor, Tensor, Tensor]] = collections.deque(maxlen=_HISTORY)

    def add(self, step: Tensor, gradient_change: Tensor) -> None:
        """Remember a step. For a problem that did not move, or whose objective did not curve, it has no effect."""
        curvature = _dot(step, gradient_change)
        self._entries.append(
            (step, gradient_change, torch.where(curvature > torch.finfo(step.dtype).tiny, 1 / curvature, 0))
        )

    def forget_last(self) -> None:
        """Forget the latest step, if any is remembered."""
        if self._entries:
            self._entries.pop()

    def direction(self, gradient: Tensor, inverse_hessian: InverseHessian) -> Tensor:
        """Return the quasi-Newton step, which is to be subtracted from the weights.

        This is the two-loop recursion of L-BFGS, with ``inverse_hessian`` as its starting estimate.
        """
        remainder, coefficients = gradient.clone(), []
        for step, change, reciprocal in reversed(self._entries):
            coefficients.append(reciprocal * _dot(step, remainder))
            remainder.addcmul_(coefficients[-1], change, value=-1)
        if not self._entries:
            return inverse_hessian(remainder)
        # Rescale the starting estimate to agree with the curvature along the latest step.
        _, change, reciprocal = self._entries[-1]
        direction, predicted_step = inverse_hessian(torch.cat([remainder, change], 1)).chunk(2, 1)
        direction = direction / torch.where(reciprocal > 0, reciprocal * _dot(change, predicted_step), 1)
        for step, change, reciprocal in self._entries:
            direction.addcmul_(coefficients.pop() - reciprocal * _dot(change, direction), step)
        return direction


class RidgePath:
    """The minimisers of an objective at any ridges, each as (width + 1, problems, outputs).

    They are computed on demand by L-BFGS, which starts from the nearest minimiser that is already known.
    """

    def __init__(
        self,
        objective: ObjectiveWithHessian | PooledObjective,
        tolerance: float = TOLERANCE,
        max_passes: int = MAX_PASSES,
    ) -> None:
        self.objective, self.tolerance, self.max_passes = objective, tolerance, max_passes
        self.passes = 0
        self._minimisers: dict[float, Tensor] = {}  # by ridge
        self._hessian: Hessian | None = None
        self._pass_of_hessian = 0
        self._value_at_zero, _ = self._evaluate(objective.zeros(), 0)
        if not self._value_at_zero.isfinite().all():
            raise ValueError(f"loss={objective.loss.name} is not finite on these targets, or {NOT_FINITE}")

    @property
    def _hessian_age(self) -> int:
        """The number of passes since the Hessian was last computed."""
        return self.passes - self._pass_of_hessian

    def _evaluate(self, weights: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        """Make one pass over the rows. Return each problem's loss plus its ridge penalty, and the gradient of that."""
        self.passes += 1
        loss, gradient = self.objective(weights)
        gradient[:-1].add_(weights[:-1], alpha=ridge)
        return loss[:, None] + ridge / 2 * _dot(weights[:-1], weights[:-1]), gradient

    def _inverse_hessian(self, weights: Tensor, ridge: float, renew: bool, softmax: bool = False) -> InverseHessian:
        """Return the inverse of the stored Hessian plus the ridge. With ``renew``, first recompute it at ``weights``.

        ``softmax`` asks that a new Hessian be the costly one over all classes.
        """
        if renew or self._hessian is None:
            self._hessian = self.objective.hessian(weights, softmax)
            self._pass_of_hessian = self.passes
            if not self._hessian.diagonal.isfinite().all():
                name = self.objective.loss.name
                raise ValueError(
                    f"the curvature of loss={name} is negative or not finite on this data, or {NOT_FINITE}"
                )
        return self._hessian.inverse(ridge)

    def _negligible_fall(self, value: Tensor, tolerance: float) -> Tensor:
        """Return the fall of the objective from ``value`` that is too small to be worth another step."""
        # Under a heavy ridge, all that can be gained over zero weights is a sliver of the objective.
        scale = torch.minimum(value.abs(), (self._value_at_zero - value).abs())
        return tolerance * scale + self.objective.rounding**2 * self._value_at_zero.abs()

    def _minimise(self, weights: Tensor, ridge: float, tolerance: float) -> Tensor:
        """Run L-BFGS from ``weights`` until all problems have converged, or raise ``NumericalError``.

        Each iteration tries one step for every problem, in one pass. A problem whose objective does not fall enough
        stays where it is, and tries a shorter step next. The Hessian estimate is renewed once it is older than twice
        ``interval`` passes; that starts as the cost of a Hessian, and grows.
        """
        interval = self.objective.hessian_cost
        history, first_pass = _History(), self.passes
        inverse = self._inverse_hessian(weights, ridge, renew=self._hessian_age >= interval)
        # The Hessian over all classes costs classes² times as much, so it comes only after that many more passes.
        classes = weights.shape[2]
        softmax_from = first_pass + interval * classes**2 if self.objective.has_softmax_hessian else math.inf
        value, gradient = self._evaluate(weights, ridge)
        length = torch.ones_like(value)  # of each problem's step, as a fraction of the quasi-Newton step
        accepted = torch.ones_like(value, dtype=torch.bool)  # whether each problem took its last step
        while self.passes - first_pass < self.max_passes:
            if self._hessian_age >= 2 * interval:
                is_softmax = self.passes >= softmax_from
                inverse = self._inverse_hessian(weights, ridge, renew=True, softmax=is_softmax)
                interval = min(_INTERVAL_GROWTH * interval, _LONGEST_INTERVAL)
                if is_softmax:  # this Hessian is nearly exact, and needs no correction by earlier steps
                    history = _History()

            direction = history.direction(gradient, inverse)
            promised_fall, negligible = _dot(gradient, direction), self._negligible_fall(value, tolerance)
            # Both answers are fetched together, so that the host waits for a GPU only once in an iteration.
            has_moved, promises_little = torch.stack([accepted.any(), (promised_fall <= negligible).all()]).tolist()
            if not has_moved:  # a step that no problem took tells nothing, and must not displace those that do
                history.forget_last()
                accepted = torch.ones_like(accepted)  # so that only this one step is forgotten
                continue
            # A poor history can promise too little, so the Hessian alone must not promise far more.
            if promises_little and (_dot(gradient, inverse(gradient)) <= _HISTORY_DISTRUST * negligible).all():
                return weights - direction
            if ridge == 0:
                self._check_not_separable(value)

            step = -length * direction
            new_value, new_gradient = self._evaluate(weights + step, ridge)
            rounding = self.objective.rounding * self._value_at_zero.abs()
            accepted = new_value <= value - _SUFFICIENT_FALL * length * promised_fall + rounding
            step = torch.where(accepted, step, 0)
            history.add(step, torch.where(accepted, new_gradient - gradient, 0))
            weights = weights + step
            value, gradient = torch.where(accepted, new_value, value), torch.where(accepted, new_gradient, gradient)
            length = torch.where(accepted, (_STEP_GROWTH * length).clamp(max=1), length / _STEP_SHRINKAGE)
        raise self._not_converged(ridge)

    def _not_converged(self, ridge: float) -> NumericalError:
        """Return the error for a fit that used up its passes."""
        loss = self.objective.loss
        is_built_in = loss in (SQUARED, LOGISTIC)
        hint = "" if is_built_in else ", or check that the loss's slope and curvature are really its derivatives"
        return NumericalError(
            f"loss={loss.name} did not converge in {self.max_passes} passes over the data at ridge={ridge:g}. Raise "
            f"the ridge{hint}. {UNEQUAL_SCALES}"
        )

    def _check_not_separable(self, value: Tensor) -> None:
        """Raise ``NumericalError`` if a classifier's mean loss ``value`` is so low that it separates the classes.

        A single row on the wrong side would add at least log 2 times its weight to the mean.
        """
        weights = self.objective.row_weights
        if self.objective.loss.classifies and value.min() < math.log(2) * weights[weights > 0].min():
            raise NumericalError(SEPARABLE)

    def _minimise_without_ridge(self, start: Tensor) -> Tensor:
        """Minimise at ridge 0, or raise ``NumericalError`` if the classes are separable, even in part.

        The outputs of separable samples keep growing while the objective hardly falls. So a rough and a precise fit
        are compared.
        """
        rough = self._minimise(start, 0, _ROUGH_TOLERANCE)
        precise = self._minimise(rough, 0, TOLERANCE)
        if self.objective.loss.classifies and self.objective.largest_output(precise - rough) > _MOST_DRIFT:
            raise NumericalError(SEPARABLE)
        return precise

    def _warm_start(self, ridge: float) -> Tensor:
        """Guess the minimiser at ``ridge`` from the known ones, or return zeros if none is known.

        The minimisers at the two next larger ridges are extrapolated in log(ridge), by at most the distance between
        them. Without two such, the guess is the minimiser at the next larger ridge, or else at the largest known one.
        """
        larger = sorted(known for known in self._minimisers if known > ridge)
        if not larger:
            return self._minimisers[max(self._minimisers)] if self._minimisers else self.objective.zeros()
        nearest = self._minimisers[larger[0]]
        if len(larger) == 1 or not ridge:
            return nearest
        relative_distance = math.log(larger[0] / ridge) / math.log(larger[1] / larger[0])
        return nearest + min(relative_distance, 1) * (nearest - self._minimisers[larger[1]])

    def at(self, ridge: float, narrower: Tensor | None = None) -> Tensor:
        """Return the minimiser at ``ridge``, computing it unless it is known.

        ``narrower`` is a minimiser on fewer features, the leading ones. The path's first fit starts from it. Below the
        objective's ``easy_ridge``, a ladder of rough fits down from there is faster than a start from zero.
        """
        if not self._minimisers and 0 < ridge < self.objective.easy_ridge:
            rungs = math.ceil(math.log(self.objective.easy_ridge / ridge, _RUNG))
            for larger in (ridge * _RUNG**rung for rung in range(rungs, 0, -1)):
                self._minimisers[larger] = self._minimise(self._warm_start(larger), larger, _RUNG_TOLERANCE)
        if ridge not in self._minimisers:
            start = self._warm_start(ridge)
            if narrower is not None and not self._minimisers:
                start[: len(narrower) - 1] = narrower[:-1]
                start[-1] = narrower[-1]  # the intercept
            minimiser = self._minimise(start, ridge, self.tolerance) if ridge else self._minimise_without_ridge(start)
            self._minimisers[ridge] = minimiser
        return self._minimisers[ridge]


def objective_of(
    design: Design,
    targets: Targets,
    copies: float,
    loss: Loss,
    sample_weights: Tensor,
    kept_bytes: int = LBFGS_KEPT_BYTES,
) -> ObjectiveWithHessian:
    """Build the mean loss over the design's copies, with one problem for each column of ``sample_weights``.

    The rows are kept in memory if they take at most ``kept_bytes``.
    """
    if copies == math.inf:
        check_independent(loss, design.augmentation, is_linear(design.features))
    if design.has_dense_rows:
        size = design.size(design.distinct_copies(copies))
        folds = sample_weights.shape[1] if sample_weights.shape[1] > 1 else 0  # a single problem is an ordinary fit
        check_width_fits(lbfgs_bytes(size, targets.y.shape[1], folds), size)
    blocks = Blocks(design, copies, targets.intercept, kept_bytes)
    return ObjectiveWithHessian(blocks, targets.y, sample_weights, targets.intercept, loss)


def solve_lbfgs(
    design: Design,
    targets: Targets,
    requests: Iterable[FitRequest],
    loss: Loss,
    tolerance: float = TOLERANCE,
    max_passes: int = MAX_PASSES,
    pools: bool = False,
) -> list[Solution]:
    """Minimise the penalised loss by L-BFGS for each request, and return the solutions in the requests' order.

    The work goes from narrow to wide and from large ridges to small, so that each fit starts near its minimum. With
    ``pools``, and always for class noise, infinitely many copies have the loss of ``pooled.py``.
    """
    requests = [request._replace(copies=design.distinct_copies(request.copies)) for request in requests]
    if design.needs_labels and any(request.width > len(design.x) for request in requests):
        settings = loss, tolerance, max_passes, pools
        return solve_in_span(design, requests, lambda reduced, asked: solve_lbfgs(reduced, targets, asked, *settings))
    groups = group_by(sorted(set(requests)), lambda request: (request.width, request.copies))
    solutions: dict[FitRequest, Solution] = {}
    widest_so_far: dict[tuple[float, float], Tensor] = {}  # the latest minimiser, by copies and ridge
    with full_precision(design.x.device), torch.no_grad():
        for (width, copies), group in groups.items():
            narrowed, weights = design.narrowed(width), targets.sample_weights[:, None]
            objective: ObjectiveWithHessian | PooledObjective
            draws_no_copies = copies == math.inf or not design.is_augmented
            if draws_no_copies and (pools or design.needs_labels) and can_pool(narrowed, loss):
                objective = PooledObjective(narrowed, targets, copies, weights, torch.float64)
                widest_so_far.clear()  # since each width has a basis of its own
            else:
                objective = objective_of(narrowed, targets, copies, loss, weights)
            path = RidgePath(objective, tolerance, max_passes)
            for request in reversed(group):
                minimiser = path.at(request.ridge, widest_so_far.get((copies, request.ridge)))
                widest_so_far[copies, request.ridge] = minimiser
                readout = objective.uncentred(minimiser)[:, 0]  # of the only problem
                train_error, _ = objective(minimiser)
                solutions[request] = Solution(readout[:-1], readout[-1], float(train_error), "lbfgs")
    return [solutions[request] for request in requests]
